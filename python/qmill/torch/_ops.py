"""The ops as Torch knows them. Each public function has the signature of its namesake in `qmill`.

A weight crosses the dispatcher as its packed bytes and a list of integers.
"""

from typing import Any

import torch
from torch import Tensor

import qmill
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


def matmul(x: Tensor, w: Weight, *, bias: Tensor | None = None, out_dtype: Any = None) -> Tensor:
    return _matmul(x, *_flat(w), bias, out_dtype)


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
    "expert_matmul(Tensor x, Tensor packed, int[] w, Tensor ids, ScalarType? out_dtype) -> Tensor",
    lambda x, packed, w, ids, out_dtype: x.new_empty((*ids.shape, w[2]), dtype=out_dtype),
)
def _expert_matmul(x: Tensor, packed: Tensor, w: list[int], ids: Tensor, out_dtype: Any) -> Tensor:
    return qmill.expert_matmul(x, Weight._over(packed, w, rank=3), ids, out_dtype=out_dtype)


def expert_matmul(x: Tensor, w: Weight, ids: Tensor, *, out_dtype: Any = None) -> Tensor:
    return _expert_matmul(x, *_flat(w), ids, out_dtype)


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
