"""What a model's files say, without loading its weights."""

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import numpy.typing as npt

from qmill._native import library


@dataclass(frozen=True)
class StoredTensor:
    name: str
    type: str
    shape: tuple[int, ...]
    data: npt.NDArray[np.uint8]
    """The stored bytes, in the mapped file."""

    @property
    def bytes(self) -> int:
        return self.data.size

    @property
    def rows(self) -> npt.NDArray[np.uint8]:
        """`data` as [..., row_bytes]."""
        return self.data.reshape(*self.shape[:-1], -1)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Checkpoint:
    metadata: dict[str, Any]
    """A GGUF file's key-values, or a config.json with nested keys joined by dots."""
    tensors: list[StoredTensor]


class LayerSizes(TypedDict):
    kv_heads: int
    head_dim: int
    kv_projections: int
    """2, or 1 if keys also serve as values, or 0 if the layer reads another's cache."""
    feed_forward: int


@dataclass(frozen=True)
class DecoderConfig:
    """A model's settings, as the engine understands them."""

    windows: list[int]
    """For each layer, the tokens that attention sees. 0 is all."""
    recurrent: list[bool]
    """For each layer, whether the gated delta rule takes the place of attention."""
    sizes: list[LayerSizes]
    layer_input: int
    """The width of the embedding that a token has for each layer, or 0."""
    suppressed_ids: list[int]
    hidden: int
    vocab: int
    context: int
    heads: int
    kv_heads: int
    head_dim: int
    rope: dict[str, Any]
    """With the keys of transformers' `rope_parameters`."""
    window_rope: dict[str, Any]
    attention_scale: float | None
    attention_cap: float
    attention_bias: bool
    query_beta: float
    query_interval: int
    delta_key_heads: int
    delta_value_heads: int
    delta_key_dim: int
    delta_value_dim: int
    delta_tiled: bool
    """Whether value head h is stored as one of key head h % delta_key_heads."""
    conv_width: int
    feed_forward: int
    feed_forward_bias: bool
    experts: int
    experts_used: int
    expert_width: int
    shared_expert_width: int
    swiglu: dict[str, float]
    """Options of `expert_feed_forward`, if they are not the defaults."""
    renormalize: bool
    norm_eps: float
    logit_cap: float


def read_checkpoint(path: Path) -> Checkpoint:
    return _checkpoint(*library().read_checkpoint(os.fsencode(path)))


def read_decoder(path: Path) -> tuple[DecoderConfig, Checkpoint]:
    """A GGUF file's language model. Its towers are left out, and fused tensors are split."""
    config, metadata, tensors = library().read_decoder(os.fsencode(path))
    return DecoderConfig(**json.loads(config)), _checkpoint(metadata, tensors)


def _checkpoint(metadata: str, tensors: Any) -> Checkpoint:
    return Checkpoint(json.loads(metadata), [_stored_tensor(*tensor) for tensor in tensors])


def _stored_tensor(name: Any, kind: Any, shape: Any, mapped: Any) -> StoredTensor:
    data = np.from_dlpack(mapped).view(np.uint8)
    data.flags.writeable = False
    return StoredTensor(bytes(name).decode(errors="replace"), str(kind), tuple(shape), data)
