"""For each block of a masked product's result, the list of the blocks along K that no mask removes.

With these lists the mainloop runs only over live blocks, and has no branch that would keep its
loads from being pipelined. Blocks that no mask tells apart share one list. Each program makes one
list. That takes about as long as a launch, as masks are at most a thousandth of their matrices.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.operands import Positions, below, load_all, locate, unravel
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels


class LiveBlocks(NamedTuple):
    """Each array is Strided over the batch and the result's blocks. A list is contiguous."""

    counts: Any
    blocks: Any
    scales: Any  # one array, of the masks' products, or none if all the masks are boolean
    block_size: Any  # a constant


@triton.jit
def live_blocks(masks, live, list_shape, k_blocks, WIDTH: tl.constexpr):
    follow_earlier_kernels()
    place = Positions(unravel(tl.program_id(0).to(k_blocks.dtype), list_shape), True)
    count = 0
    for first in range(0, k_blocks, WIDTH):
        block = below(first + tl.arange(0, WIDTH), k_blocks)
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
