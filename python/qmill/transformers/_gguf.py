"""Loads a GGUF file into a transformers model, without expanding its matrices."""

import os
import re
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn

from qmill._checkpoint import Checkpoint, DecoderConfig, StoredTensor, read_decoder
from qmill._frameworks import torch_dtype
from qmill._hub import locate
from qmill._weight import Weight
from qmill.torch._modules import Embedding, Experts, Linear, torch_device
from qmill.transformers._config import config_of
from qmill.transformers._gguf_delta import load_delta_layer
from qmill.transformers._methods import adapt_methods
from qmill.transformers._tensors import Order, Tensors

# GGUF's name for each module, apart from the layer's number.
_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.router": "ffn_gate_inp",
    "mlp.experts": "ffn_{}_exps",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}
_NEWER_NAMES = _NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_GEMMA4_NAMES = _NEWER_NAMES | {
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "router.proj": "ffn_gate_inp",
    "experts": "ffn_{}_exps",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}
# Gemma 4's tensors that are no module's weight. They are ones where a file lacks them.
_SCALES = {
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}
_MODULE = re.compile(r"(?:model\.layers\.(\d+)\.)?(.*)")


def from_gguf(
    path: str | os.PathLike[str],
    device: Any = "auto",
    dtype: torch.dtype | str | None = None,
    *,
    device_map: Any = None,
    **options: Any,
) -> Any:
    """A causal language model whose matrices, embeddings and experts stay quantized.

    `path` is a GGUF file or a hub name such as `org/repo:Q4_K_M`. `dtype` is that of the
    activations: by default bfloat16 on a GPU and float32 on the CPU. `device_map` may take the
    place of `device`. `options`, such as `attn_implementation`, go to
    `AutoModelForCausalLM.from_config`.
    """
    file = locate(path)
    if file.is_dir():
        raise ValueError(f"{path} is not a GGUF file")
    device = _one_device(device, device_map)
    dtype = _activation_type(options.pop("torch_dtype", None) or dtype, device)
    decoder, checkpoint = read_decoder(file)
    config = config_of(file, decoder, checkpoint)
    # transformers' default would leave a cap out, and with sinks it would form every score.
    if getattr(config, "attn_logit_softcapping", None) or config.model_type == "gpt_oss":
        options.setdefault("attn_implementation", "qmill")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **options)
    _Loader(Tensors(file, checkpoint, device), checkpoint, decoder, model, dtype).load()
    model.generation_config.suppress_tokens = decoder.suppressed_ids or None
    adapt_methods(model)
    return model.eval().requires_grad_(False)


def _one_device(device: Any, device_map: Any) -> str:
    if device_map is None or device_map in ("auto", "balanced", "sequential"):
        return torch_device(device)
    places = [*device_map.values()] if isinstance(device_map, dict) else [device_map]
    if len(set(map(str, places))) != 1:
        raise ValueError(f"device_map is {device_map}, and from_gguf loads onto one device")
    mapped = torch_device(places[0])
    if device != "auto" and torch_device(device) != mapped:
        raise ValueError(f"device is {device!r} and device_map is {device_map!r}: give one of them")
    return mapped


def _activation_type(dtype: torch.dtype | str | None, device: str) -> torch.dtype:
    if dtype in (None, "auto"):
        return torch.float32 if device == "cpu" else torch.bfloat16
    if (found := torch_dtype(dtype)) not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"dtype is {dtype!r}, and must be auto, float32, float16 or bfloat16")
    return found


class _Loader:
    def __init__(
        self,
        tensors: Tensors,
        checkpoint: Checkpoint,
        decoder: DecoderConfig,
        model: Any,
        dtype: torch.dtype,
    ) -> None:
        self._tensors, self._decoder, self._model, self._dtype = tensors, decoder, model, dtype
        self._kinds = {_kind_of(name) for name in tensors.unused}
        architecture = checkpoint.metadata["general.architecture"]
        self._pairs_neighbours = architecture in ("llama", "mistral3")
        # These models add 1 to the weights of their norms, and the file holds the sums.
        self._norm_offset = float(
            architecture in ("gemma2", "gemma3") or decoder.delta_key_heads > 0
        )
        self._names = _NEWER_NAMES if "post_attention_norm.weight" in self._kinds else _NAMES
        if architecture == "gemma4":
            self._names = _GEMMA4_NAMES

    def load(self) -> None:
        tensors = self._tensors
        for name, module in list(self._model.named_modules()):
            layer, kind = _MODULE.findall(name)[0]
            at = f"blk.{layer}." if layer else ""
            if kind in self._names:
                loaded = self._loaded(module, at + self._names[kind])
                self._model.set_submodule(name, loaded.to(self._dtype))
            elif kind == "linear_attn":
                load_delta_layer(module, tensors, at, self._decoder, self._dtype)
            elif kind == "self_attn" and hasattr(module, "sinks"):
                sinks = tensors.floats(f"{at}attn_sinks.weight", module.sinks.shape)
                module.sinks = nn.Parameter(sinks.to(self._dtype))

        self._load_scales()

        rope = type(self._model.model.rotary_emb)(self._model.config).to(tensors.device)
        if "rope_freqs.weight" in tensors.unused:  # Llama 3's scaling, or Gemma 4's still pairs.
            name = "inv_freq" if hasattr(rope, "inv_freq") else "full_attention_inv_freq"
            plain = getattr(rope, name)
            setattr(rope, name, plain / tensors.floats("rope_freqs.weight", plain.shape))
        self._model.model.rotary_emb = rope

        for name in tensors.unused:
            raise ValueError(f"{tensors.path} has the tensor {name}, which the model does not use")
        for name, parameter in self._model.named_parameters():
            if parameter.is_meta:
                raise RuntimeError(f"this version of transformers has the unknown parameter {name}")

    def _load_scales(self) -> None:
        for name, tensor in [*self._model.named_parameters(), *self._model.named_buffers()]:
            layer, kind = _MODULE.findall(name)[0]
            if kind not in _SCALES:
                continue
            values = torch.ones(tensor.shape, device=self._tensors.device)
            if (stored := f"blk.{layer}.{_SCALES[kind]}") in self._tensors.unused:
                values = self._tensors.floats(stored, tensor.shape)
            held = nn.Parameter if isinstance(tensor, nn.Parameter) else nn.Buffer
            module, _, attribute = name.rpartition(".")
            setattr(self._model.get_submodule(module), attribute, held(values.to(self._dtype)))

    def _loaded(self, module: nn.Module, stem: str) -> nn.Module:
        if stem == "output" and self._model.config.tie_word_embeddings:
            return Linear(self._model.model.embed_tokens.weight)
        if stem.endswith("_exps"):
            return self._experts(stem)
        if isinstance(module, nn.Embedding):
            scale = getattr(module, "scalar_embed_scale", None)
            weight = self._tensors.weight(f"{stem}.weight", module.weight.shape)
            return Embedding(weight, self._dtype, scale)
        if isinstance(module, nn.Linear):
            return self._linear(stem, module.weight.shape)
        offset = self._norm_offset if stem.endswith("norm") else 0.0
        for name, parameter in list(module.named_parameters()):  # Of a norm or a router.
            values = self._tensors.floats(f"{stem}.{name}", parameter.shape) - offset
            setattr(module, name, nn.Parameter(values))
        return module

    def _linear(self, stem: str, shape: torch.Size) -> Linear:
        order: Order = slice(None)
        if self._pairs_neighbours and stem.endswith(("attn_q", "attn_k")):
            # The file makes neighbours of the two rows that RoPE turns together.
            pairs = np.arange(shape[0]).reshape(-1, self._decoder.head_dim // 2, 2)
            order = pairs.transpose(0, 2, 1).ravel()
        # transformers' settings cannot say which single projections have a bias.
        biased = _kind_of(f"{stem}.bias") in self._kinds
        bias = self._tensors.floats(f"{stem}.bias", shape[:1])[order] if biased else None
        return Linear(self._tensors.weight(f"{stem}.weight", shape, order), bias)

    def _experts(self, stem: str) -> Experts:
        tensors, decoder = self._tensors, self._decoder
        experts, hidden, width = decoder.experts, decoder.hidden, decoder.expert_width
        gate_stem, up_stem, down_stem = map(stem.format, ("gate", "up", "down"))
        halves = {f"{gate_stem}.weight": width, f"{up_stem}.weight": width}
        tensors.split(stem.format("gate_up") + ".weight", halves, hidden, experts)
        gate, up = (self._stack(half, (experts, width, hidden)) for half in (gate_stem, up_stem))
        if gate.type != up.type:
            raise ValueError(f"{tensors.path}: {gate.name} and {up.name} must have one type")
        blocks = np.stack([gate.rows, up.rows], axis=2).reshape(experts, 2 * width, -1)
        down = self._stack(down_stem, (experts, hidden, width))
        scales, scale = (tensors.scale(gate), tensors.scale(up)), None
        if any(own is not None for own in scales):
            pair = [torch.ones(experts) if own is None else own for own in scales]
            scale = torch.stack(pair, dim=1).repeat(1, width)
        biases = {}
        if self._model.config.model_type == "gpt_oss":
            both = [
                tensors.floats(f"{half}.bias", (experts, width)) for half in (gate_stem, up_stem)
            ]
            biases["gate_up_bias"] = torch.stack(both, -1).flatten(1)
            biases["down_bias"] = tensors.floats(f"{down_stem}.bias", (experts, hidden))
        return Experts(
            Weight.from_gguf(blocks, gate.type, tensors.device, scale),
            Weight.from_gguf(down.rows, down.type, tensors.device, tensors.scale(down)),
            "gelu_tanh" if self._names is _GEMMA4_NAMES else "silu",
            swiglu=decoder.swiglu,
            biases=biases,
        )

    def _stack(self, stem: str, shape: tuple[int, ...]) -> StoredTensor:
        """A module's experts. Early files have a tensor for each."""
        tensors = self._tensors
        names = [f"{stem.removesuffix('_exps')}.{expert}.weight" for expert in range(shape[0])]
        if names[0] not in tensors.unused:
            return tensors.take(f"{stem}.weight", shape)
        parts = [tensors.take(name, shape[1:]) for name in names]
        if len({part.type for part in parts}) > 1:
            raise ValueError(
                f"{tensors.path}: {names[0]} and its fellow experts must have one type"
            )
        return StoredTensor(names[0], parts[0].type, shape, np.concatenate([p.data for p in parts]))


def _kind_of(name: str) -> str:
    """A tensor's name without its layer."""
    return re.sub(r"^blk\.\d+\.", "", name)
