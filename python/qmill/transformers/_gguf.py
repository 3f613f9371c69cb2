"""Loads a GGUF file into a transformers model, without expanding its matrices."""

import os
from typing import Any

import torch
import transformers
from torch import nn

from qmill._checkpoint import Checkpoint, DecoderConfig, read_decoder
from qmill._frameworks import torch_dtype
from qmill._hub import locate
from qmill.torch._modules import Embedding, Experts, Linear, torch_device
from qmill.transformers._config import config_of
from qmill.transformers._gguf_delta import load_delta_layer
from qmill.transformers._methods import adapt_methods
from qmill.transformers._names import Names, split_name
from qmill.transformers._tensors import Tensors

# Gemma 4's tensors that are no module's weight. They are ones where a file lacks them.
_SCALES = {
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}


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
        self._names = Names(checkpoint, decoder)

    def load(self) -> None:
        tensors = self._tensors
        for name, module in list(self._model.named_modules()):
            at, kind = split_name(name)
            if stem := self._names.stem(name):
                self._model.set_submodule(name, self._loaded(module, stem).to(self._dtype))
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

        tensors.refuse(tensors.unused)
        for name, parameter in self._model.named_parameters():
            if parameter.is_meta:
                raise RuntimeError(f"this version of transformers has the unknown parameter {name}")

    def _load_scales(self) -> None:
        for name, tensor in [*self._model.named_parameters(), *self._model.named_buffers()]:
            at, kind = split_name(name)
            if kind not in _SCALES:
                continue
            values = torch.ones(tensor.shape, device=self._tensors.device)
            if (stored := at + _SCALES[kind]) in self._tensors.unused:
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
        offset = self._names.offset(stem)
        for name, parameter in list(module.named_parameters()):  # Of a norm or a router.
            values = self._tensors.floats(f"{stem}.{name}", parameter.shape) - offset
            setattr(module, name, nn.Parameter(values))
        return module

    def _linear(self, stem: str, shape: torch.Size) -> Linear:
        order, biased = self._names.order(stem, shape[0]), self._names.has_bias(stem)
        bias = self._tensors.floats(f"{stem}.bias", shape[:1])[order] if biased else None
        return Linear(self._tensors.weight(f"{stem}.weight", shape, order), bias)

    def _experts(self, stem: str) -> Experts:
        tensors, decoder = self._tensors, self._decoder
        experts, hidden, width = decoder.experts, decoder.hidden, decoder.expert_width
        gate, up, down = tensors.experts(stem, experts, width, hidden)
        model_type = self._model.config.model_type
        biases = {}
        if model_type == "gpt_oss":
            gate_bias, up_bias, down_bias = (
                tensors.floats(f"{stem.format(part)}.bias", (experts, rows))
                for part, rows in (("gate", width), ("up", width), ("down", hidden))
            )
            biases["gate_up_bias"] = torch.stack([gate_bias, up_bias], -1).flatten(1)
            biases["down_bias"] = down_bias
        return Experts(
            gate.interleaved(up).packed(tensors.device),
            down.packed(tensors.device),
            "gelu_tanh" if model_type == "gemma4_text" else "silu",
            swiglu=decoder.swiglu,
            biases=biases,
        )
