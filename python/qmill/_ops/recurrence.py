"""Ops that carry a state along each sequence. docs/recurrence.md has their formulas."""

import numpy as np

from qmill._frameworks import (
    Tensor,
    export_input,
    export_named,
    export_output,
    export_required,
    framework_of,
)
from qmill._native import kernels
from qmill._ops.tracing import traceable
from qmill._options import choice, integer, real
from qmill._records import records

_HEAD_ORDERS = {"grouped": 0, "tiled": 1}


@traceable(writes=("state",))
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
    lengths: Tensor | None = None,
    ends: Tensor | None = None,
    slots: Tensor | None = None,
) -> Tensor:
    """The gated linear recurrence of RecurrentGemma, on x [batch, tokens, channels].

    `decay_param` is before its softplus, and the gates before their sigmoid. `state` is float32
    [slots, channels]: it is always written, and read only with `resume`. The output is multiplied
    by `y`, or with `y_bias` by `gelu(y + y_bias)`.

    In place of `gate_x` and `gate_a`, `gates` may hold both, alternating every `gate_block`
    channels. `lengths`, `ends`, `slots` and a `resume` that is a tensor are int32 [batch]. With
    `ends`, the running total of the lengths, x is packed as [rows, channels].
    """
    if (gate_block := integer("rg_lru: gate_block", gate_block)) < 0:
        raise ValueError(f"rg_lru: gate_block is {gate_block}, and must divide the channels")
    inputs = export_required("rg_lru", x=x, decay_param=decay_param) | export_named(
        "rg_lru",
        gate_x=gate_x,
        gate_a=gate_a,
        gate_x_bias=gate_x_bias,
        gate_a_bias=gate_a_bias,
        gates=gates,
        gates_bias=gates_bias,
        y=y,
        y_bias=y_bias,
    )
    batch = _batch("rg_lru", ends, lengths, slots, resume)
    framework = framework_of("rg_lru: x", x)
    out = framework.empty(x, x.shape, None)
    held = export_output("rg_lru: state", state)
    kernels().rg_lru(
        records.RgLruArgs(**inputs, gate_block=gate_block, sequences=batch, state=held, out=out)
    )
    return framework.result(x, out)


@traceable(writes=("state",))
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    resume: bool | Tensor = False,
    *,
    z: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    head_order: str = "grouped",
    lengths: Tensor | None = None,
    ends: Tensor | None = None,
    slots: Tensor | None = None,
    drafts: Tensor | None = None,
) -> Tensor:
    """The linear attention of Qwen3.5 and Qwen3-Next, with its l2 norms and gates.

    `state` is float32 [slots, value_heads, key_dim, value_dim]. q and k are
    [batch, tokens, key_heads * key_dim], and v, z and the result
    [batch, tokens, value_heads * value_dim]. a and b are [batch, tokens, value_heads]: a token
    decays the state by `exp(-exp(a_log) * softplus(a + dt_bias))`, and writes with the strength
    `sigmoid(b)`. With `z`, each head of the result is `rms_norm(out) * norm_weight * silu(z)`.

    The value heads that share a key head are consecutive if `head_order` is "grouped", and
    `key_heads` apart if it is "tiled". `drafts` is int32 [batch], and counts each sequence's last
    tokens that get outputs but stay out of `state`. The rest is as for `rg_lru`.
    """
    op = "gated_delta_rule"
    order = choice(f"{op}: head_order", head_order, _HEAD_ORDERS)
    eps = real(f"{op}: norm_eps", norm_eps)
    inputs = export_required(op, q=q, k=k, v=v, a=a, b=b, a_log=a_log, dt_bias=dt_bias)
    inputs |= export_named(op, z=z, norm_weight=norm_weight, drafts=drafts)
    batch = _batch(op, ends, lengths, slots, resume)
    framework = framework_of(f"{op}: v", v)
    out = framework.empty(v, v.shape, None)
    held = export_output(f"{op}: state", state)
    kernels().gated_delta_rule(
        records.GatedDeltaRuleArgs(
            **inputs, head_order=order, norm_eps=eps, sequences=batch, state=held, out=out
        )
    )
    return framework.result(v, out)


@traceable(writes=("state",))
def causal_conv(
    x: Tensor,
    weight: Tensor,
    state: Tensor,
    bias: Tensor | None = None,
    resume: bool | Tensor = False,
    *,
    silu: bool = False,
    lengths: Tensor | None = None,
    ends: Tensor | None = None,
    slots: Tensor | None = None,
    drafts: Tensor | None = None,
) -> Tensor:
    """A depthwise convolution over each token and those before it.

    `weight` is [channels, width], with the current token's last. `state` is float32
    [slots, width - 1, channels], and holds the last inputs. `silu` applies SiLU to the result. The
    rest is as for `gated_delta_rule`.
    """
    inputs = export_required("causal_conv", x=x, weight=weight) | export_named(
        "causal_conv", bias=bias, drafts=drafts
    )
    batch = _batch("causal_conv", ends, lengths, slots, resume)
    framework = framework_of("causal_conv: x", x)
    out = framework.empty(x, x.shape, None)
    held = export_output("causal_conv: state", state)
    kernels().causal_conv(
        records.CausalConvArgs(**inputs, silu=bool(silu), sequences=batch, state=held, out=out)
    )
    return framework.result(x, out)


@traceable(writes=("conv_state", "state"))
def convolved_delta_rule(
    qkv: Tensor,
    conv_weight: Tensor,
    conv_state: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    resume: bool | Tensor = False,
    *,
    z: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    head_order: str = "grouped",
    lengths: Tensor | None = None,
    ends: Tensor | None = None,
    slots: Tensor | None = None,
    drafts: Tensor | None = None,
) -> Tensor:
    """`causal_conv` with SiLU, and then `gated_delta_rule` on the q, k and v that this gives.

    They lie side by side in `qkv`. A GPU takes a few short sequences through both in one kernel.
    """
    op = "convolved_delta_rule"
    framework = framework_of(f"{op}: qkv", qkv)
    held = export_output(f"{op}: state", state)
    if len(qkv.shape) < 2 or len(state.shape) != 4:
        raise ValueError(
            f"{op}: qkv has shape {list(qkv.shape)} and state has {list(state.shape)}, and they "
            "must be [..., tokens, channels] and [slots, value_heads, key_dim, value_dim]"
        )
    out = framework.empty(qkv, (*qkv.shape[:-1], state.shape[1] * state.shape[3]), None)
    common = {"sequences": _batch(op, ends, lengths, slots, resume)}
    common |= export_named(op, drafts=drafts)
    convolution = records.CausalConvArgs(
        **common,
        x=export_input(f"{op}: qkv", qkv),
        weight=export_input(f"{op}: conv_weight", conv_weight),
        silu=True,
        state=export_output(f"{op}: conv_state", conv_state),
        out=framework.empty(qkv, qkv.shape, None),
    )
    rule = records.GatedDeltaRuleArgs(
        **common,
        **export_required(op, a=a, b=b, a_log=a_log, dt_bias=dt_bias),
        **export_named(op, z=z, norm_weight=norm_weight),
        head_order=choice(f"{op}: head_order", head_order, _HEAD_ORDERS),
        norm_eps=real(f"{op}: norm_eps", norm_eps),
        state=held,
        out=out,
    )
    kernels().convolved_delta_rule(convolution, rule)
    return framework.result(qkv, out)


def _batch(
    op: str, ends: Tensor | None, lengths: Tensor | None, slots: Tensor | None, resume: object
) -> object:
    every = isinstance(resume, bool | np.bool_)
    each = None if every else resume
    arrays = export_named(op, ends=ends, lengths=lengths, slots=slots, resume=each)
    return records.RecurrentBatch(**arrays, resume_all=every and bool(resume))
