"""qmill in PyTorch: quantized modules, attention, and both over several processes."""

from qmill.torch._attention import scaled_dot_product_attention
from qmill.torch._modules import Linear
from qmill.torch._parallel import ColumnParallelLinear, RowParallelLinear
from qmill.torch._ulysses import ulysses_attention

__all__ = [
    "ColumnParallelLinear",
    "Linear",
    "RowParallelLinear",
    "scaled_dot_product_attention",
    "ulysses_attention",
]
