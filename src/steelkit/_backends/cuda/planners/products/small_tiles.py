"""Tilings for float32 and float64 products that large tiles would serve badly.

A step on such operands takes about half a microsecond whatever its tile, so a product with few
tiles is bound by the length of its mainloop. One with a short K is bound by its stores and FMAs.
The rules were fitted to 80 drawn shapes on an H200.
"""

import math

from steelkit._backends.cuda.hardware import WARPGROUP_ROWS, Hardware
from steelkit._backends.cuda.planners.arithmetic import LEAST_TF32X3_K
from steelkit._backends.cuda.planners.matrices import LEAST_BLOCK, is_transposed
from steelkit._backends.cuda.planners.products.gemm_tiles import (
    STEP_BYTES,
    GemmTiling,
    Tile,
    count_tiles,
    is_large,
    may_split,
    splits_to_fill,
    tile_limits,
)
from steelkit._backends.cuda.planners.products.loaders import arithmetic_of
from steelkit._backends.cuda.portable.matrices import Arithmetic
from steelkit._integers import ceil_div, clamp, tile_side
from steelkit._ir.dtypes import DType
from steelkit._ir.problems import ProductProblem
from steelkit._sizes import at_most

_PROGRAMS_PER_SM = 2
_WIDE_TILE_MULTIPLICATIONS = 1 << 18  # for each SM. With fewer, more and smaller tiles end sooner.
_LEAST_ROWS_TO_TRANSPOSE = 1024  # of `a`, for which a column-major copy of `b` pays

# Up to this K, outer products beat `tl.dot`, which pads K to 16. With a column-major `b` it also
# meets bank conflicts.
_MAX_OUTER_K = {False: 4, True: 8}


def choose_tiling(problem: ProductProblem, hardware: Hardware) -> GemmTiling | None:
    (m, n, k), arithmetic = problem.sizes, arithmetic_of(problem, hardware)
    if arithmetic.operand.itemsize <= 2 or problem.segments or problem.scales:
        return None
    is_float32 = arithmetic.operand is DType.float32
    if is_float32 and arithmetic.precision == "ieee" and k < LEAST_TF32X3_K:
        return _for_short_k(problem, arithmetic, hardware)
    tiles = count_tiles(problem, (WARPGROUP_ROWS,) * 2)
    is_narrow = at_most(m, n) < WARPGROUP_ROWS or tiles < _PROGRAMS_PER_SM * hardware.sm_count
    return (
        _for_few_tiles(problem, arithmetic, hardware) if is_narrow and not problem.masks else None
    )


def _fitted(
    problem: ProductProblem, hardware: Hardware, tile: Tile, least: int = LEAST_BLOCK
) -> Tile:
    rows, columns = (
        tile_side(size, least, min(side, limit, hardware.longest_tile_side))
        for size, side, limit in zip(problem.sizes, tile, tile_limits(problem), strict=False)
    )
    return rows, columns


def _for_short_k(problem: ProductProblem, arithmetic: Arithmetic, hardware: Hardware) -> GemmTiling:
    (m, n, k), by_columns = problem.sizes, is_transposed(problem.b)
    if k <= _MAX_OUTER_K[by_columns]:
        tile = _fitted(problem, hardware, (32, 64 if m <= 16 else 32), least=8)
        return GemmTiling(*tile, tile_side(k, 1, 8), arithmetic, 1, 2, 1, use_tma=False)
    rows = 32 if not by_columns or n <= 32 else 128 if n <= 64 else 64
    tile = _fitted(problem, hardware, (rows, 128 if by_columns or m <= 16 else 64))
    if count_tiles(problem, tile) < _PROGRAMS_PER_SM * hardware.sm_count:
        tile, warps = _fitted(problem, hardware, (16, 32)), 2
    else:
        warps = clamp(math.prod(tile) // (512 if LEAST_BLOCK in tile else 1024), 1, 4)
    stages = 2 if k > LEAST_BLOCK else 1
    return GemmTiling(*tile, LEAST_BLOCK, arithmetic, 1, warps, stages, use_tma=False)


def _for_few_tiles(
    problem: ProductProblem, arithmetic: Arithmetic, hardware: Hardware
) -> GemmTiling:
    """Tiles of under 64 rows take `mma.sync`, which needs no column-major `b`."""
    (m, n, k), sms, itemsize = problem.sizes, hardware.sm_count, arithmetic.operand.itemsize
    tile, tile_k = (32, 32), tile_side(k, LEAST_BLOCK, STEP_BYTES // itemsize)
    steps, work = ceil_div(k, tile_k), math.prod(problem.batch_shape) * m * n * k
    wide_tiles = count_tiles(problem, (WARPGROUP_ROWS,) * 2)
    can_fill = 2 * wide_tiles * splits_to_fill(sms, 1, steps) >= 3 * sms
    if can_fill and work >= _WIDE_TILE_MULTIPLICATIONS * sms:
        suits_wgmma = is_transposed(problem.b) or m >= _LEAST_ROWS_TO_TRANSPOSE
        tile = (64, 64) if suits_wgmma and at_most(m, n) > 32 else (32, 512 // itemsize)
    tile = _fitted(problem, hardware, tile)
    tiles, area = count_tiles(problem, tile), math.prod(tile)
    # Two warps are slower over a step, but more such programs fit on an SM.
    is_crowded = area <= 512 and tiles * steps >= 16 * sms
    resident = 4 if is_crowded else 3 if area <= 1024 else _PROGRAMS_PER_SM
    splits = splits_to_fill(resident * sms, tiles, steps) if may_split(problem) else 1
    use_tma = hardware.has_tma and tile[0] == WARPGROUP_ROWS and is_large(problem, hardware)
    warps, stages = 2 if is_crowded else 4, 3 if steps > 1 else 1
    return GemmTiling(*tile, tile_k, arithmetic, splits, warps, stages, use_tma)
