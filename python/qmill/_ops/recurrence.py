"""Ops that carry a state along each sequence. docs/recurrence.md has their formulas."""

import numpy as np

from qmill._frameworks import Tensor, export_named, export_output, export_required, framework_of
from qmill._native import kernels
from qmill._ops.tracing import traceable
from qmill._options import integer
from qmill._records import records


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
def causal_conv(
    x: Tensor,
    weight: Tensor,
    state: Tensor,
    bias: Tensor | None = None,
    resume: bool | Tensor = False,
    *,
    lengths: Tensor | None = None,
    ends: Tensor | None = None,
    slots: Tensor | None = None,
) -> Tensor:
    """A depthwise convolution over each token and those before it.

    `weight` is [channels, width], with the current token's last. `state` is float32
    [slots, width - 1, channels], and holds the last inputs. The rest is as for `rg_lru`.
    """
    inputs = export_required("causal_conv", x=x, weight=weight) | export_named(
        "causal_conv", bias=bias
    )
    batch = _batch("causal_conv", ends, lengths, slots, resume)
    framework = framework_of("causal_conv: x", x)
    out = framework.empty(x, x.shape, None)
    held = export_output("causal_conv: state", state)
    kernels().causal_conv(records.CausalConvArgs(**inputs, sequences=batch, state=held, out=out))
    return framework.result(x, out)


def _batch(
    op: str, ends: Tensor | None, lengths: Tensor | None, slots: Tensor | None, resume: object
) -> object:
    every = isinstance(resume, bool | np.bool_)
    each = None if every else resume
    arrays = export_named(op, ends=ends, lengths=lengths, slots=slots, resume=each)
    return records.RecurrentBatch(**arrays, resume_all=every and bool(resume))
