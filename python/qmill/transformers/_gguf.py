"""Loads a GGUF file into a transformers model, without expanding its matrices."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
import transformers
from torch import Tensor, nn

from qmill._checkpoint import Checkpoint, StoredTensor, read_decoder
from qmill._frameworks import torch_dtype
from qmill._hub import locate
from qmill._weight import Weight
from qmill.torch._modules import Embedding, Experts, Linear, torch_device
from qmill.transformers._config import config_of
from qmill.transformers._methods import adapt_methods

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
    "mlp.experts": "ffn_{}_exps",
}
_GEMMA_NAMES = _NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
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
    if getattr(config, "attn_logit_softcapping", None):  # The default would leave the cap out.
        options.setdefault("attn_implementation", "qmill")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **options)
    _Loader(file, checkpoint, model, device, dtype).load()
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
        self, path: Path, checkpoint: Checkpoint, model: Any, device: str, dtype: torch.dtype
    ) -> None:
        self._path, self._model, self._device, self._dtype = path, model, device, dtype
        self._unused = {tensor.name: tensor for tensor in checkpoint.tensors}
        self._first_layer = {name for name in self._unused if name.startswith("blk.0.")}
        self._pairs_neighbours = checkpoint.metadata["general.architecture"] == "llama"
        self._is_gemma = checkpoint.metadata["general.architecture"].startswith("gemma")

    def load(self) -> None:
        names = _GEMMA_NAMES if self._is_gemma else _NAMES
        for name, module in list(self._model.named_modules()):
            layer, kind = _MODULE.findall(name)[0]
            if kind in names:
                stem = f"blk.{layer}.{names[kind]}" if layer else names[kind]
                self._model.set_submodule(name, self._loaded(module, stem).to(self._dtype))

        rope = type(self._model.model.rotary_emb)(self._model.config).to(self._device)
        if "rope_freqs.weight" in self._unused:  # Llama 3's scaling, worked out.
            rope.inv_freq = rope.inv_freq / self._floats("rope_freqs.weight", rope.inv_freq.shape)
        self._model.model.rotary_emb = rope

        for name in self._unused:
            raise ValueError(f"{self._path} has the tensor {name}, which the model does not use")
        for name, parameter in self._model.named_parameters():
            if parameter.is_meta:
                raise RuntimeError(f"this version of transformers has the unknown parameter {name}")

    def _loaded(self, module: nn.Module, stem: str) -> nn.Module:
        if stem == "output" and self._model.config.tie_word_embeddings:
            return Linear(self._model.model.embed_tokens.weight)
        if stem.endswith("_exps"):
            return self._experts(module, stem)
        name, shape = f"{stem}.weight", module.weight.shape
        if isinstance(module, nn.Embedding):
            scale = getattr(module, "scalar_embed_scale", None)
            return Embedding(self._weight(name, shape), self._dtype, scale)
        if isinstance(module, nn.Linear):
            # transformers' settings cannot say which single projections have a bias.
            biased = re.sub(r"\d+", "0", f"{stem}.bias") in self._first_layer
            bias = self._floats(f"{stem}.bias", shape[:1]) if biased else None
            if self._pairs_neighbours and stem.endswith(("attn_q", "attn_k")):
                # The file makes neighbours of the two rows that RoPE turns together.
                pairs = np.arange(shape[0]).reshape(-1, self._model.config.head_dim // 2, 2)
                order = pairs.transpose(0, 2, 1).ravel()
                return Linear(
                    self._weight(name, shape, order), None if bias is None else bias[order]
                )
            return Linear(self._weight(name, shape), bias)
        # Gemma adds 1 to the weights of its norms, and the file holds the sums.
        weight = self._floats(name, shape) - float(self._is_gemma)
        module.weight = nn.Parameter(weight.to(self._dtype))
        return module

    def _experts(self, module: nn.Module, stem: str) -> Experts:
        experts, hidden, width = module.down_proj.shape
        gate, up = (self._stack(stem.format(p), (experts, width, hidden)) for p in ("gate", "up"))
        if gate.type != up.type:
            raise ValueError(f"{self._path}: {gate.name} and {up.name} must have one type")
        blocks = np.stack([gate.rows, up.rows], axis=2).reshape(experts, 2 * width, -1)
        down = self._stack(stem.format("down"), (experts, hidden, width))
        return Experts(
            Weight.from_gguf(blocks, gate.type, self._device),
            Weight.from_gguf(down.rows, down.type, self._device),
        )

    def _stack(self, stem: str, shape: tuple[int, ...]) -> StoredTensor:
        """A module's experts. Early files have a tensor for each."""
        names = [f"{stem.removesuffix('_exps')}.{expert}.weight" for expert in range(shape[0])]
        if names[0] not in self._unused:
            return self._take(f"{stem}.weight", shape)
        parts = [self._take(name, shape[1:]) for name in names]
        if len({part.type for part in parts}) > 1:
            raise ValueError(f"{self._path}: {names[0]} and its fellow experts must have one type")
        return StoredTensor(names[0], parts[0].type, shape, np.concatenate([p.data for p in parts]))

    def _weight(
        self, name: str, shape: Any, order: npt.NDArray[Any] | slice = slice(None)
    ) -> Weight:
        tensor = self._take(name, shape)
        return Weight.from_gguf(tensor.rows[order], tensor.type, self._device)

    def _floats(self, name: str, shape: Any) -> Tensor:
        tensor = self._take(name, shape)
        values = Weight.from_gguf(np.atleast_2d(tensor.rows), tensor.type, "cpu").to_numpy()
        return torch.from_numpy(values).reshape(shape).to(self._device)

    def _take(self, name: str, shape: Any) -> StoredTensor:
        if name not in self._unused:
            raise OSError(f"{self._path} has no tensor {name}")
        tensor = self._unused.pop(name)
        if tensor.shape != tuple(shape):
            raise OSError(f"{self._path}: {name} is {list(tensor.shape)}, not {list(shape)}")
        return tensor
