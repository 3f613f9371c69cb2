"""`torch.autocast` for the layers that stand in for Torch's own."""

from typing import Any

import torch


def autocast(x: Any) -> Any:
    """`x` in the type that Torch's products and attention would take it in.

    As in Torch, only tensors of floats other than float64 are cast.
    """
    if not isinstance(x, torch.Tensor):
        return x
    device = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(device) and x.is_floating_point() and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(device))
    return x
