"""outputs[t] = epilogue(the fold of the seed and prologue(inputs[:t + 1]), *operands[t]).

A program scans the whole axis, tile by tile, for some kept positions. It keeps two carries: `outer`
for the earlier runs of RUN tiles, and `inner` for the tiles of the current run. So no chain of
roundings is longer than RUN, as long as the axis has at most RUN squared tiles.

Bound by memory bandwidth, if there are enough kept positions to give every SM work.
"""

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.folds.carries import FoldTile, kept_positions, select, spread
from steelkit._backends.cuda.portable.folds.scan_tile import ScanMode, scan_tile, store_tile
from steelkit._backends.cuda.portable.operands import load_all
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels

RUN = tl.constexpr(64)


@triton.jit
def sequential_scan(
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
    kept = kept_positions(tl.program_id(0).to(length.dtype), kept_shape, kept_count, TILE)
    outer = spread(MODE.seed(*load_all(initial, (kept,))), kept.inside)
    inner = spread(FOLD.identity(), kept.inside)
    for number in tl.range(tl.cdiv(length, TILE.span), num_stages=STAGES):
        first = number * TILE.span
        tile = scan_tile(inputs, operands, kept, first, length, FOLD, TILE, MODE, True)
        before = FOLD.combine(*outer, *inner)
        store_tile(outputs, before, tile, kept, first, length, FOLD, TILE, MODE, True)

        inner = FOLD.combine(*inner, *tile.total)
        run_ends = number % RUN == RUN - 1
        outer = spread(select(run_ends, FOLD.combine(*outer, *inner), outer), kept.inside)
        inner = spread(select(run_ends, FOLD.identity(), inner), kept.inside)
