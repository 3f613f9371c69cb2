"""Fast kernels and a small engine for quantized transformer inference."""

from qmill._attention import BlockSparsity, attention, t5_buckets
from qmill._experts import expert_feed_forward, expert_matmul, route
from qmill._gather import gather_rows
from qmill._matmul import matmul
from qmill._model import Model
from qmill._native import OutOfMemoryError
from qmill._recurrence import causal_conv, rg_lru
from qmill._weight import Weight

__all__ = [
    "BlockSparsity",
    "Model",
    "OutOfMemoryError",
    "Weight",
    "attention",
    "causal_conv",
    "expert_feed_forward",
    "expert_matmul",
    "gather_rows",
    "matmul",
    "rg_lru",
    "route",
    "t5_buckets",
]
