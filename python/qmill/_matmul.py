"""The product with a quantized weight."""

from typing import Any

from qmill._frameworks import Tensor, export, framework_of
from qmill._native import library
from qmill._tracing import traceable
from qmill._weight import Weight


@traceable
def matmul(x: Tensor, w: Weight, *, bias: Tensor | None = None, out_dtype: Any = None) -> Tensor:
    """`x @ w.T + bias`: [..., K] -> [..., N], summed in float32.

    `x` is float32, float16 or bfloat16, on `w`'s device, with any strides. `bias` is float32 [N].
    The output has `x`'s type, unless `out_dtype` names another of `x`'s framework.

    A Torch tensor on a GPU is multiplied on the current stream without waiting, so a CUDA graph
    can capture the call.
    """
    framework = framework_of("matmul: x", x)
    if not isinstance(w, Weight):
        raise ValueError(f"matmul: w is a {type(w).__name__}, and must be a qmill.Weight")
    if len(w.shape) != 2:
        raise ValueError(f"matmul: w has shape {list(w.shape)}; for experts, use expert_matmul")
    rows, cols = w.shape
    shape = tuple(x.shape)
    if shape[-1:] != (cols,):
        raise ValueError(f"matmul: x has shape {list(shape)}, and w takes {cols} columns")
    source = framework.export(framework.rows(x))
    y = framework.empty(x, (*shape[:-1], rows), out_dtype)
    library().matmul(source, *w._arguments, export("matmul: bias", bias), y)
    return framework.result(x, y)
