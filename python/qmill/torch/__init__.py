"""qmill in PyTorch: quantized modules, and the ops as `torch.ops.qmill.*`."""

from qmill.torch._modules import Linear
from qmill.torch._parallel import ColumnParallelLinear, RowParallelLinear

__all__ = ["ColumnParallelLinear", "Linear", "RowParallelLinear"]
