"""The steps of attention that an engine needs when it multiplies the matrices itself."""

from typing import TYPE_CHECKING

from qmill._frameworks import Tensor, export_input, export_named, export_output, framework_of
from qmill._native import kernels
from qmill._ops.attention_rules import Rules, rules_record
from qmill._ops.tracing import traceable
from qmill._records import records

if TYPE_CHECKING:
    from typing_extensions import Unpack


@traceable(writes=("out",))
def softmax(
    x: Tensor,
    causal: bool = False,
    *,
    query_lengths: Tensor | None = None,
    key_lengths: Tensor | None = None,
    out: Tensor | None = None,
    **rules: "Unpack[Rules]",
) -> Tensor:
    """The weights that `attention` gives for the dot products `x` [batch, heads, queries, keys].

    The options are those of `attention`, but `scale` is 1 by default. A hidden key gets exactly 0,
    and so does all of a row that sees none. `out` has any float type, and may be `x` itself.
    """
    framework = framework_of("softmax: x", x)
    y = framework.empty(x, x.shape, None) if out is None else export_output("softmax: out", out)
    args = records.SoftmaxArgs(
        x=export_input("softmax: x", x),
        **export_named("softmax", query_lengths=query_lengths, key_lengths=key_lengths),
        out=y,
        causal=bool(causal),
        rules=rules_record("softmax", rules),
    )
    kernels().softmax(args)
    return framework.result(x, y) if out is None else out


@traceable(writes=("out",))
def convert(
    x: Tensor,
    out: Tensor,
    *,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    gain: Tensor | None = None,
    rows: Tensor | None = None,
) -> Tensor:
    """Writes `(x * scale + bias) * gain` to `out`, and returns that.

    `x` and `out` are float32, float16, bfloat16, float8_e4m3fn or int8. They have one shape of up
    to four axes, and any outer strides. The last two types saturate. `scale` is float32 [1]; the
    outer axes of `bias` and `gain` are broadcast. `out` is `x` itself or does not overlap it.

    With int32 `rows` [batch, tokens], one of the two is [batch, tokens, heads, dim] and the other
    [rows, heads, dim]. A token whose row is -1 is padding, which in `out` becomes zeros.
    """
    args = records.ConvertArgs(
        x=export_input("convert: x", x),
        out=export_output("convert: out", out),
        **export_named("convert", scale=scale, bias=bias, gain=gain, rows=rows),
    )
    kernels().convert(args)
    return out
