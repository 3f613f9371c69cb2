"""Rows of a quantized weight, as an embedding looks them up."""

from typing import Any

from qmill._frameworks import Tensor, export_strided, framework_of
from qmill._native import library
from qmill._tracing import traceable
from qmill._weight import Weight


@traceable
def gather_rows(w: Weight, ids: Tensor, *, out_dtype: Any = None) -> Tensor:
    """`w[ids]`, decoded exactly: int32 [...] -> [..., K], in float32 unless `out_dtype` is given.

    An id outside the weight gives a row of zeros.
    """
    framework = framework_of("gather_rows: ids", ids)
    if not isinstance(w, Weight) or len(w.shape) != 2:
        raise ValueError("gather_rows: w must be a qmill.Weight of shape [N, K]")
    flat = ids.reshape(-1)
    out = framework.empty(ids, (flat.shape[0], w.shape[1]), out_dtype or "float32")
    library().gather_rows(*w._arguments, export_strided("gather_rows: ids", flat), out)
    return framework.result(ids, out).reshape(*ids.shape, w.shape[1])
