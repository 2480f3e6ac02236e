"""Primitives for which libdevice's own function will not do."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def hypot(x, y):
    """libdevice's may round the largest float up to infinity, however small the other side is."""
    longer = tl.maximum(tl.abs(x), tl.abs(y), tl.PropagateNan.ALL)
    ratio = tl.minimum(tl.abs(x), tl.abs(y)) / longer
    return tl.where(1 + ratio * ratio == 1, longer, libdevice.hypot(x, y))
