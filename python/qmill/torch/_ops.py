"""The ops as Torch knows them. Each public function has the signature of its namesake in `qmill`.

A weight crosses the dispatcher as its packed bytes and a list of integers.
"""

from typing import Any

import torch
from torch import Tensor

import qmill
from qmill._native import library
from qmill._weight import Weight
from qmill.torch._attention import attention as attention
from qmill.torch._registry import register

_BATCH = "Tensor? lengths, Tensor? ends, Tensor? slots, Tensor? resumed, bool resume"


def _flat(w: Weight) -> tuple[Tensor, list[int]]:
    return w._tensor, list(w._arguments[1:])


def _like(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


@register(
    "matmul(Tensor x, Tensor packed, int[] w, Tensor? bias, ScalarType? out_dtype) -> Tensor",
    lambda x, packed, w, bias, out_dtype: x.new_empty((*x.shape[:-1], w[1]), dtype=out_dtype),
)
def _matmul(x: Tensor, packed: Tensor, w: list[int], bias: Tensor | None, out_dtype: Any) -> Tensor:
    return qmill.matmul(x, Weight._over(packed, w, rank=2), bias=bias, out_dtype=out_dtype)


@register(
    "fused_matmul(Tensor x, Tensor[] packed, int[] w, Tensor? bias, Tensor? norm_weight,"
    " float norm_eps, str? activation, ScalarType out_dtype, str path) -> Tensor",
    lambda x, _, w, _0, _1, _2, activation, out_dtype, _3: x.new_empty(
        (*x.shape[:-1], w[1] if activation is None else w[1] // 2), dtype=out_dtype
    ),
)
def _fused_matmul(
    x: Tensor,
    packed: list[Tensor],
    w: list[int],
    bias: Tensor | None,
    norm_weight: Tensor | None,
    norm_eps: float,
    activation: str | None,
    out_dtype: Any,
    path: str,
) -> Tensor:
    """`packed` and `w` hold the weight, and then those of any adapter."""
    weight, *lora = (Weight._over(data, w[3 * i : 3 * i + 3], 2) for i, data in enumerate(packed))
    return qmill.matmul(
        x,
        weight,
        bias=bias,
        norm_weight=norm_weight,
        norm_eps=norm_eps,
        lora=(lora[0], lora[1]) if lora else None,
        activation=activation,
        out_dtype=out_dtype,
        path=path,
    )


def matmul(
    x: Tensor,
    w: Weight,
    *,
    bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-5,
    lora: tuple[Weight, Weight] | None = None,
    activation: str | None = None,
    out: Tensor | None = None,
    accumulate: bool = False,
    out_dtype: Any = None,
    path: str = "auto",
) -> Tensor:
    plain = norm_weight is None and lora is None and activation is None and out is None
    if plain and not accumulate and path == "auto" and x.is_floating_point():
        return _matmul(x, *_flat(w), bias, out_dtype)
    if accumulate and out is None:
        raise ValueError("matmul: accumulate adds to out, which is missing")
    if out is not None:
        out_dtype = torch.float32 if accumulate else out.dtype
    dtype = out_dtype or (torch.float32 if x.dtype == torch.uint8 else x.dtype)
    flat = [_flat(weight) for weight in (w, *(lora or ()))]
    packed, numbers = [data for data, _ in flat], [n for _, own in flat for n in own]
    y = _fused_matmul(x, packed, numbers, bias, norm_weight, norm_eps, activation, dtype, path)
    if out is None:
        return y
    return out.add_(y) if accumulate else out.copy_(y)


@register(
    "quantize_activations(Tensor x, Tensor? norm_weight, float norm_eps) -> Tensor",
    lambda x, *_: x.new_empty(
        (*x.shape[:-1], library().quantized_row_bytes(x.is_cuda, int(x.shape[-1]))),
        dtype=torch.uint8,
    ),
)
def _quantize_activations(x: Tensor, norm_weight: Tensor | None, norm_eps: float) -> Tensor:
    return qmill.quantize_activations(x, norm_weight=norm_weight, norm_eps=norm_eps)


def quantize_activations(
    x: Tensor, *, norm_weight: Tensor | None = None, norm_eps: float = 1e-5
) -> Tensor:
    return _quantize_activations(x, norm_weight, norm_eps)


@register(
    "batched_matmul(Tensor x, Tensor packed, int[] w, int? inner, ScalarType? out_dtype) -> Tensor",
    lambda x, packed, w, inner, out_dtype: x.new_empty((*x.shape[:3], w[2]), dtype=out_dtype),
)
def _batched_matmul(
    x: Tensor, packed: Tensor, w: list[int], inner: int | None, out_dtype: Any
) -> Tensor:
    weights = Weight._over(packed, w, rank=3)
    return qmill.batched_matmul(x, weights, inner_weights=inner, out_dtype=out_dtype)


def batched_matmul(
    x: Tensor, w: Weight, *, inner_weights: int | None = None, out_dtype: Any = None
) -> Tensor:
    return _batched_matmul(x, *_flat(w), inner_weights, out_dtype)


@register(
    "gather_rows(Tensor ids, Tensor packed, int[] w, ScalarType? out_dtype) -> Tensor",
    lambda ids, packed, w, out_dtype: ids.new_empty(
        (*ids.shape, w[2]), dtype=out_dtype or torch.float32
    ),
)
def _gather_rows(ids: Tensor, packed: Tensor, w: list[int], out_dtype: Any) -> Tensor:
    return qmill.gather_rows(Weight._over(packed, w, rank=2), ids, out_dtype=out_dtype)


def gather_rows(w: Weight, ids: Tensor, *, out_dtype: Any = None) -> Tensor:
    return _gather_rows(ids, *_flat(w), out_dtype)


@register(
    "route(Tensor logits, int top_k, str score, bool renormalize) -> (Tensor, Tensor)",
    lambda logits, top_k, *_: tuple(
        logits.new_empty((logits.shape[0], top_k), dtype=dtype)
        for dtype in (torch.float32, torch.int32)
    ),
)
def _route(logits: Tensor, top_k: int, score: str, renormalize: bool) -> tuple[Tensor, Tensor]:
    return qmill.route(logits, top_k, score=score, renormalize=renormalize)


def route(logits: Tensor, top_k: int, *, score: str = "softmax", renormalize: bool = True) -> Any:
    return _route(logits, top_k, score, renormalize)


@register(
    "expert_matmul(Tensor x, Tensor packed, int[] w, Tensor ids, ScalarType? out_dtype,"
    ' str path="auto") -> Tensor',
    lambda x, packed, w, ids, out_dtype, *_: x.new_empty((*ids.shape, w[2]), dtype=out_dtype),
)
def _expert_matmul(
    x: Tensor, packed: Tensor, w: list[int], ids: Tensor, out_dtype: Any, path: str = "auto"
) -> Tensor:
    return qmill.expert_matmul(
        x, Weight._over(packed, w, rank=3), ids, out_dtype=out_dtype, path=path
    )


def expert_matmul(
    x: Tensor, w: Weight, ids: Tensor, *, out_dtype: Any = None, path: str = "auto"
) -> Tensor:
    return _expert_matmul(x, *_flat(w), ids, out_dtype, path)


@register(
    "expert_feed_forward(Tensor x, Tensor gate_up_packed, int[] gate_up, Tensor down_packed,"
    " int[] down, Tensor weights, Tensor ids, str activation, ScalarType? out_dtype) -> Tensor",
    lambda x, _0, _1, _2, down, *rest: x.new_empty((x.shape[0], down[2]), dtype=rest[-1]),
)
def _expert_feed_forward(
    x: Tensor,
    gate_up_packed: Tensor,
    gate_up: list[int],
    down_packed: Tensor,
    down: list[int],
    weights: Tensor,
    ids: Tensor,
    activation: str,
    out_dtype: Any,
) -> Tensor:
    first, second = Weight._over(gate_up_packed, gate_up, 3), Weight._over(down_packed, down, 3)
    return qmill.expert_feed_forward(
        x, first, second, weights, ids, activation=activation, out_dtype=out_dtype
    )


def expert_feed_forward(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    weights: Tensor,
    ids: Tensor,
    *,
    activation: str = "silu",
    out_dtype: Any = None,
) -> Tensor:
    return _expert_feed_forward(
        x, *_flat(gate_up), *_flat(down), weights, ids, activation, out_dtype
    )


def _flat_batch(
    resume: bool | Tensor,
    lengths: Tensor | None = None,
    ends: Tensor | None = None,
    slots: Tensor | None = None,
) -> tuple[Any, ...]:
    flags = (resume, False) if isinstance(resume, Tensor) else (None, resume)
    return lengths, ends, slots, *flags


def _batch(lengths: Any, ends: Any, slots: Any, resumed: Any, resume: bool) -> dict[str, Any]:
    flag = resume if resumed is None else resumed
    return {"lengths": lengths, "ends": ends, "slots": slots, "resume": flag}


@register(
    "rg_lru(Tensor x, Tensor decay_param, Tensor? gate_x, Tensor? gate_a, Tensor(a!) state,"
    " Tensor? y, Tensor? y_bias, Tensor? gate_x_bias, Tensor? gate_a_bias,"
    f" Tensor? gates, Tensor? gates_bias, int gate_block, {_BATCH}) -> Tensor",
    _like,
)
def _rg_lru(*args: Any) -> Tensor:
    fused: dict[str, Any] = dict(
        zip(("gates", "gates_bias", "gate_block"), args[9:12], strict=True)
    )
    options = fused | _batch(*args[12:])
    return qmill.rg_lru(*args[:9], **options)


def rg_lru(
    x: Tensor,
    decay_param: Tensor,
    gate_x: Tensor | None,
    gate_a: Tensor | None,
    state: Tensor,
    y: Tensor | None = None,
    y_bias: Tensor | None = None,
    gate_x_bias: Tensor | None = None,
    gate_a_bias: Tensor | None = None,
    resume: bool | Tensor = False,
    *,
    gates: Tensor | None = None,
    gates_bias: Tensor | None = None,
    gate_block: int = 0,
    **batch: Tensor | None,
) -> Tensor:
    leading = (x, decay_param, gate_x, gate_a, state, y, y_bias, gate_x_bias, gate_a_bias)
    return _rg_lru(*leading, gates, gates_bias, gate_block, *_flat_batch(resume, **batch))


@register(
    f"causal_conv(Tensor x, Tensor weight, Tensor(a!) state, Tensor? bias, {_BATCH}) -> Tensor",
    _like,
)
def _causal_conv(
    x: Tensor, weight: Tensor, state: Tensor, bias: Tensor | None, *batch: Any
) -> Tensor:
    return qmill.causal_conv(x, weight, state, bias, **_batch(*batch))


def causal_conv(
    x: Tensor,
    weight: Tensor,
    state: Tensor,
    bias: Tensor | None = None,
    resume: bool | Tensor = False,
    **batch: Tensor | None,
) -> Tensor:
    return _causal_conv(x, weight, state, bias, *_flat_batch(resume, **batch))
