"""Rows of a quantized weight, as an embedding looks them up."""

from qmill._frameworks import DType, Tensor, export_strided, framework_of
from qmill._native import kernels
from qmill._ops.tracing import traceable
from qmill._weight import Weight


@traceable()
def gather_rows(w: Weight, ids: Tensor, *, out_dtype: DType | None = None) -> Tensor:
    """`w[ids]`, decoded exactly: int32 [...] -> [..., K], in float32 unless `out_dtype` is given.

    An id outside the weight gives a row of zeros.
    """
    framework = framework_of("gather_rows: ids", ids)
    if not isinstance(w, Weight) or len(w.shape) != 2:
        raise ValueError("gather_rows: w must be a qmill.Weight of shape [N, K]")
    flat = ids.reshape(-1)
    dtype = "float32" if out_dtype is None else out_dtype
    out = framework.empty(ids, (flat.shape[0], w.shape[1]), dtype)
    kernels().gather_rows(w._record, export_strided("gather_rows: ids", flat), out)
    return framework.result(ids, out).reshape(*ids.shape, w.shape[1])
