"""Mixtures of experts. As with `matmul`, nothing waits for a GPU, and a graph can capture each."""

import math

from qmill._frameworks import DType, Tensor, export_named, framework_of
from qmill._native import kernels, library, without_kernels
from qmill._ops.registry import TRACEABLE
from qmill._ops.tracing import traceable
from qmill._options import ACTIVATIONS, PATHS, PRECISIONS, choice, integer, real
from qmill._records import records
from qmill._weight import Weight

_SCORES = {"softmax": 0, "sigmoid": 1}


@traceable()
def route(
    logits: Tensor,
    top_k: int,
    *,
    score: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    scales: Tensor | None = None,
    shared: bool = False,
) -> tuple[Tensor, Tensor]:
    """Chooses each token's experts: [T, E] -> (weights, ids), float32 and int32 [T, top_k].

    They come best first, and the lower id first among equals. The weights are their "softmax" or
    "sigmoid" scores, divided by their sum with `renormalize`. `bias` is added to the logits first,
    and `scales` multiply the weights last. Both are float32 [E].

    With `shared`, the last expert is not among the choices. Each token gets it as one more entry,
    whose score is the sigmoid of its logit.
    """
    source = _operand("route: logits", logits, "tokens", "experts")
    shared = bool(shared)
    tokens, experts = logits.shape[0], logits.shape[1] - int(shared)
    top_k = integer("route: top_k", top_k)
    if not 1 <= top_k <= experts:
        raise ValueError(f"route: top_k is {top_k}, and must be from 1 to {experts}")
    kind = choice("route: score", score, _SCORES)
    framework = framework_of("route: logits", logits)
    weights = framework.empty(logits, (tokens, top_k + shared), "float32")
    ids = framework.empty(logits, (tokens, top_k + shared), "int32")
    call = records.RouteArgs(
        logits=source,
        weights=weights,
        ids=ids,
        score=kind,
        renormalize=bool(renormalize),
        shared=shared,
        **export_named("route", bias=bias, scales=scales),
    )
    kernels().route(call)
    return framework.result(logits, weights), framework.result(logits, ids)


@traceable()
def expert_matmul(
    x: Tensor,
    w: Weight,
    ids: Tensor,
    *,
    out_dtype: DType | None = None,
    path: str = "auto",
    precision: str = "16-bit",
) -> Tensor:
    """`y[t, u] = x[t, u % inputs] @ w[ids[t, u]].T`: [T, inputs, K] -> [T, U, N].

    `ids` is int32 [T, U], and `inputs` divides U. An id outside [0, E) gives a row of zeros. `path`
    and `precision` are as for `matmul`.
    """
    source = _operand("expert_matmul: x", x, "tokens", "inputs", "cols")
    chosen = _operand("expert_matmul: ids", ids, "tokens", "used")
    experts = _experts("expert_matmul: w", w)
    framework = framework_of("expert_matmul: x", x)
    y = framework.empty(x, (x.shape[0], ids.shape[1], w.shape[1]), out_dtype)
    forced = choice("expert_matmul: path", path, PATHS)
    operands = choice("expert_matmul: precision", precision, PRECISIONS)
    kernels().expert_matmul(
        records.ExpertMatmulArgs(
            x=source, w=experts, ids=chosen, out=y, path=forced, precision=operands
        )
    )
    return framework.result(x, y)


def describe_expert_matmul(
    x: Tensor, w: Weight, ids: Tensor, *, path: str = "auto", precision: str = "16-bit"
) -> str:
    """The kernel and work split that `expert_matmul` would use, as a line for people to read."""
    with without_kernels() as launches:
        expert_matmul(x, w, ids, path=path, precision=precision)
    return str(library().describe_expert_matmul(*launches[0]))


@traceable()
def batched_matmul(
    x: Tensor, w: Weight, *, inner_weights: int | None = None, out_dtype: DType | None = None
) -> Tensor:
    """Products over two batch axes: [outer, inner, M, K] -> [outer, inner, M, N].

    The E matrices of `w` are taken as [E / inner_weights, inner_weights], by default [1, E]. Each
    count divides that of its axis of `x`, along which consecutive entries share a matrix.
    """
    source = _operand("batched_matmul: x", x, "outer", "inner", "tokens", "cols")
    weights = _experts("batched_matmul: w", w)
    framework = framework_of("batched_matmul: x", x)
    y = framework.empty(x, (*x.shape[:3], w.shape[1]), out_dtype)
    inner = (
        w.shape[0]
        if inner_weights is None
        else integer("batched_matmul: inner_weights", inner_weights)
    )
    kernels().batched_matmul(
        records.BatchedMatmulArgs(x=source, w=weights, inner_weights=inner, out=y)
    )
    return framework.result(x, y)


@traceable()
def expert_feed_forward(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    weights: Tensor,
    ids: Tensor,
    *,
    activation: str = "silu",
    out_dtype: DType | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    swiglu_alpha: float = 1.0,
    swiglu_beta: float = 0.0,
    swiglu_limit: float = math.inf,
    precision: str = "16-bit",
    bf16_intermediates: bool = False,
) -> Tensor:
    """The gated feed-forward of each token's experts, summed with `weights`: [T, K] -> [T, N].

    Row 2i of an expert in `gate_up` is row i of its gate matrix, and row 2i + 1 is row i of its up
    matrix. `weights` and `ids` are as `route` gives them. `activation` is "silu" or "gelu_tanh".
    The biases are float32, with an entry for each row of each expert.
    `precision` is as for `matmul`. With `bf16_intermediates`, a GPU may round the gated product
    and each expert's output to bfloat16, which is faster for many tokens.

    With "silu" and `g = min(gate, limit)`, the gated product is
    `g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + beta)`.
    """
    op = "expert_feed_forward"
    inputs = {
        "x": _operand(f"{op}: x", x, "tokens", "cols"),
        "gate_up": _experts(f"{op}: gate_up", gate_up),
        "down": _experts(f"{op}: down", down),
        "weights": _operand(f"{op}: weights", weights, "tokens", "used"),
        "ids": _operand(f"{op}: ids", ids, "tokens", "used"),
        "activation": choice(f"{op}: activation", activation, ACTIVATIONS),
        "swiglu_alpha": real(f"{op}: swiglu_alpha", swiglu_alpha),
        "swiglu_beta": real(f"{op}: swiglu_beta", swiglu_beta),
        "swiglu_limit": real(f"{op}: swiglu_limit", swiglu_limit),
        "precision": choice(f"{op}: precision", precision, PRECISIONS),
        "bf16_intermediates": bool(bf16_intermediates),
        **export_named(op, gate_up_bias=gate_up_bias, down_bias=down_bias),
    }
    framework = framework_of(f"{op}: x", x)
    y = framework.empty(x, (x.shape[0], down.shape[1]), out_dtype)
    kernels().expert_feed_forward(records.ExpertFeedForwardArgs(**inputs, out=y))
    return framework.result(x, y)


@traceable()
def routed_feed_forward(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    logits: Tensor,
    top_k: int,
    *,
    score: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    scales: Tensor | None = None,
    shared: bool = False,
    activation: str = "silu",
    out_dtype: DType | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    swiglu_alpha: float = 1.0,
    swiglu_beta: float = 0.0,
    swiglu_limit: float = math.inf,
    precision: str = "16-bit",
    bf16_intermediates: bool = False,
) -> Tensor:
    """`expert_feed_forward` with the choice that `route` makes, and with the options of both.

    For a batch of a few tokens, a GPU routes within the products' kernels.
    """
    with without_kernels() as launches:  # Torch must not trace these two as ops of their own.
        weights, ids = TRACEABLE["route"].function(
            logits,
            top_k,
            score=score,
            renormalize=renormalize,
            bias=bias,
            scales=scales,
            shared=shared,
        )
        y = TRACEABLE["expert_feed_forward"].function(
            x,
            gate_up,
            down,
            weights,
            ids,
            activation=activation,
            out_dtype=out_dtype,
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
            swiglu_alpha=swiglu_alpha,
            swiglu_beta=swiglu_beta,
            swiglu_limit=swiglu_limit,
            precision=precision,
            bf16_intermediates=bf16_intermediates,
        )
    kernels().routed_feed_forward(*launches[0], *launches[1])
    return y


def _operand(name: str, x: Tensor, *axes: str) -> object:
    """`x` as the library takes it, copied if its last axis has gaps."""
    framework = framework_of(name, x)
    if len(x.shape) != len(axes):
        raise ValueError(f"{name} has shape {list(x.shape)}, and must be [{', '.join(axes)}]")
    return framework.export(framework.strided(x))


def _experts(name: str, w: Weight) -> object:
    if not isinstance(w, Weight) or len(w.shape) != 3:
        found = repr(w) if isinstance(w, Weight) else f"a {type(w).__name__}"
        raise ValueError(f"{name} is {found}, and must be a qmill.Weight of shape [E, N, K]")
    return w._record
