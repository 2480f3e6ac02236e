"""Sorts the tiles of attention's scores by what an array mask does to them.

A program reads one tile of the mask and writes one byte. Bound by reading the mask, once.
"""

import triton
import triton.language as tl

from steelkit._cuda.kernels.operands import along, below, load, unravel
from steelkit._cuda.kernels.overlap import follow_earlier_kernels
from steelkit._cuda.kernels.softmax import fold_rows

DEAD = tl.constexpr(0)  # no score is kept
MIXED = tl.constexpr(1)
CLEAR = tl.constexpr(2)  # every score is kept as it is


@triton.jit
def mask_tiles(mask, kinds, kinds_shape, lengths, ROWS: tl.constexpr, KEYS: tl.constexpr):
    follow_earlier_kernels()
    program = tl.program_id(0).to(lengths.keys.dtype)
    batch, stack, row_tile, key_tile = unravel(program, kinds_shape)
    rows = fold_rows(batch, stack, row_tile * ROWS, lengths, ROWS)
    keys = below(along(key_tile * KEYS, KEYS, 1), lengths.keys)
    values = load(mask, (rows, keys))
    if values.dtype.is_floating():
        kept = values != float("-inf")
        changed = values != 0
    else:
        kept = values
        changed = ~values
    inside = rows.inside & keys.inside
    any_kept = tl.max((inside & kept).to(tl.int32)) > 0
    any_changed = tl.max((inside & changed).to(tl.int32)) > 0
    tl.store(kinds + program, tl.where(any_kept, tl.where(any_changed, MIXED, CLEAR), DEAD))
