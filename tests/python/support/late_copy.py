"""A kernel that lets the next one start long before it has written its result."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents


@triton.jit
def _copy(target, source, count, block: tl.constexpr):
    gdc_launch_dependents()
    for first in range(0, count, block):
        i = first + tl.arange(0, block)
        tl.store(target + i, tl.load(source + i, i < count), i < count)


def late_copy(target, source):
    """One warp copies the contiguous tensor, which takes milliseconds."""
    _copy[(1,)](target, source, source.numel(), block=32, num_warps=1)
