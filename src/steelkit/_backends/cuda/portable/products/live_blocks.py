"""For each block of a product, the list of the blocks along the depth that no mask removes.

With the lists, a masked product's loop is as long as its live blocks, and has no branch to keep
its loads from being pipelined. Blocks that no mask tells apart share one list. A program makes
one list; its time is that of a launch, since masks are a thousandth of their matrices or less.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.operands import Positions, below, load_all, locate, unravel
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels


class LiveBlocks(NamedTuple):
    """Each is Strided over the batch and the product's blocks, and points at a contiguous list."""

    counts: Any
    blocks: Any
    scales: Any  # one array, of the masks' products, or none if all the masks are boolean


@triton.jit
def live_blocks(masks, live, list_shape, depth_blocks, WIDTH: tl.constexpr):
    follow_earlier_kernels()
    place = Positions(unravel(tl.program_id(0).to(depth_blocks.dtype), list_shape), True)
    count = 0
    for first in range(0, depth_blocks, WIDTH):
        block = below(first + tl.arange(0, WIDTH), depth_blocks)
        values = load_all(masks, (place, block))
        is_live = block.inside
        for mask in tl.static_range(len(masks)):
            is_live = is_live & (values[mask] != 0)
        entry = count + tl.cumsum(is_live.to(tl.int32), 0) - 1
        tl.store(locate(live.blocks, (place,)) + entry, block.indices[0], is_live)
        if len(live.scales) > 0:
            scales = locate(live.scales[0], (place,))
            scale = tl.full((WIDTH,), 1, scales.dtype.element_ty)
            for mask in tl.static_range(len(masks)):
                scale *= values[mask].to(scale.dtype)
            tl.store(scales + entry, scale, is_live)
        count += tl.sum(is_live.to(tl.int32))
    tl.store(locate(live.counts, (place,)), count)


@triton.jit
def share_of_list(live, place, split, splits):
    """How many entries a split takes: every `splits`-th, from number `split` on."""
    return tl.cdiv(tl.load(locate(live.counts, (place,))) - split, splits)
