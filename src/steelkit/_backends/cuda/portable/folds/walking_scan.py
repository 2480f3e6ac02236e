"""outputs[t] = epilogue(the fold of the seed and prologue(inputs[:t + 1]), *operands[t]).

A program walks the whole axis, tile by tile, for some kept positions. The carry has two levels, the
tiles of the current run and the runs before it, so that no chain of roundings is longer than RUN
while the axis has at most RUN squared tiles.

Bound by memory bandwidth, if there are enough kept positions to give every processor work.
"""

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.folds.carries import FoldTile, select, spread
from steelkit._backends.cuda.portable.folds.scan_tile import ScanMode, scan_tile, store_tile
from steelkit._backends.cuda.portable.operands import Positions, along, load_all, unravel
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels

RUN = tl.constexpr(64)


@triton.jit
def walking_scan(
    inputs,
    initial,
    operands,
    outputs,
    kept_shape,
    kept_count,
    length,
    FOLD: tl.constexpr,
    TILE: FoldTile,
    MODE: ScanMode,
    STAGES: tl.constexpr,
):
    follow_earlier_kernels()
    flat = along(tl.program_id(0).to(length.dtype) * TILE.kept, TILE.kept, 1 - TILE.axis)
    kept = Positions(unravel(flat, kept_shape), flat < kept_count)
    far = spread(MODE.seed(*load_all(initial, (kept,))), flat)
    near = spread(FOLD.identity(), flat)
    for number in tl.range(tl.cdiv(length, TILE.span), num_stages=STAGES):
        first = number * TILE.span
        tile = scan_tile(inputs, operands, kept, first, length, FOLD, TILE, MODE, True)
        before = FOLD.combine(*far, *near)
        store_tile(outputs, before, tile, kept, first, length, FOLD, TILE, MODE, True)

        near = FOLD.combine(*near, *tile.total)
        run_ends = number % RUN == RUN - 1
        far = spread(select(run_ends, FOLD.combine(*far, *near), far), flat)
        near = spread(select(run_ends, FOLD.identity(), near), flat)
