"""The RMS norm on its own."""

from qmill._frameworks import Tensor, export_input, export_output, framework_of
from qmill._native import kernels
from qmill._ops.tracing import traceable
from qmill._options import real


@traceable(writes=("out",))
def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-5,
    *,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    """`x * weight / sqrt(mean(x ** 2) + eps)` over the last axis. `weight` is float32 [K].

    `out` takes the result, or with `accumulate` has it added. It has any float type, and may be `x`
    itself. Before a product, `matmul`'s `norm_weight` saves this pass over memory.
    """
    framework = framework_of("rms_norm: x", x)
    if len(x.shape) == 0:
        raise ValueError("rms_norm: x has no axis")
    if out is None and accumulate:
        raise ValueError("rms_norm: accumulate adds to out, which is missing")
    y = framework.empty(x, x.shape, None) if out is None else export_output("rms_norm: out", out)
    if out is not None and tuple(out.shape) != tuple(x.shape):
        raise ValueError(f"rms_norm: out has shape {list(out.shape)}, and x {list(x.shape)}")
    kernels().rms_norm(
        framework.export(framework.rows(x)),
        export_input("rms_norm: weight", weight),
        y,
        real("rms_norm: eps", eps),
        bool(accumulate),
    )
    return framework.result(x, y) if out is None else out
