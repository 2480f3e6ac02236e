"""The tile rules of the portable `gemm`, and what those of `sm90_gemm` share with them."""

import math
from dataclasses import dataclass, replace
from typing import TypeAlias

from steelkit._backends.cuda.hardware import BARRIER_BYTES, WARP_THREADS, WARPGROUP_ROWS, Hardware
from steelkit._backends.cuda.plan import Constant
from steelkit._backends.cuda.planners.matrices import (
    LEAST_BLOCK,
    can_store_by_tma,
    has_wide_rows,
    is_transposed,
)
from steelkit._backends.cuda.planners.operands import dtype_names, extent, largest, vector_width
from steelkit._backends.cuda.planners.products.loaders import LEAST_DECODED, arithmetic_of
from steelkit._backends.cuda.portable.matrices import Arithmetic
from steelkit._backends.cuda.portable.products.one_row import span_of
from steelkit._backends.cuda.portable.products.tiles import Sizes
from steelkit._integers import ceil_div, clamp, tile_side
from steelkit._ir.dtypes import DType
from steelkit._ir.formats import Format
from steelkit._ir.problems import ProductProblem
from steelkit._ir.problems.products import SCALED_BLOCK
from steelkit._ir.view import View, only_views
from steelkit._sizes import at_least, at_most, recorded

Tile: TypeAlias = tuple[int, int]

LONGEST_SIDE = 256

# The speed of each tile on an H100, relative to the best. Small tiles load more for each FLOP.
_TILE_SPEEDS = {
    (128, 256): 1.0,
    (256, 128): 0.99,
    (128, 128): 0.95,
    (256, 64): 0.9,
    (64, 256): 0.9,
    (64, 128): 0.8,
    (128, 64): 0.7,
    (64, 64): 0.55,
}

_MAX_AREAS = {1: 128 * 128, 2: 128 * 128, 4: 128 * 128, 8: 64 * 64}  # by an operand's itemsize
STEP_BYTES = 128  # of K in each step: the widest swizzle of shared memory
_LEAST_STEPS_PER_SPLIT = 8
_LEAST_STEPS_TO_SPLIT = 6  # the launch that adds the splits costs as much as four
_LEAST_K_TO_SPLIT = 2048
_TILE_GROUP_SIDE = 2048  # rows or columns: the tiles that run together then form a rough square
_MASKED_TILE_GROUP_BYTES = 16 << 20  # masked tiles do not move in step, so a group must stay in L2
_MAX_STAGES = 6
_MASKED_STREAM_BYTES = 80 << 10  # a step of all the programs of one SM
_UNPIPELINED_PROGRAMS = 6  # for each SM, to hide narrow loads
_MAX_PIECE_ROWS = 128  # half a piece is wasted at the end of each segment

_ONE_ROW_COLUMNS = 4
_ONE_ROW_REGISTERS = 128  # ptxas would take fewer, and put off some loads
_FEW_ROWS = 32  # up to which decoding the weights takes longer than multiplying by them
_DECODING_PROGRAMS = 16  # for each SM, with so few rows
_LEAST_DECODED_STEPS_PER_SPLIT = 4

# For each SM. Below these, descriptors cost the host more than they save the GPU.
_LARGE_MULTIPLICATIONS = 1 << 20
_LARGE_ELEMENTS = 1 << 17


@dataclass(frozen=True)
class GemmTiling:
    m: int
    n: int
    k: int
    arithmetic: Arithmetic
    splits: int
    warps: int
    stages: int
    use_tma: bool
    slices: int = 1
    persistent: bool = False
    registers: int | None = None  # the most for each thread


def is_large(problem: ProductProblem, hardware: Hardware, least_rows: int = 1) -> bool:
    m, (_, n, k) = at_least(problem.sizes[0], least_rows), problem.sizes
    matrices, sms = math.prod(problem.batch_shape), hardware.sm_count
    needed = at_most(_LARGE_ELEMENTS * at_most(m, n), _LARGE_MULTIPLICATIONS)
    return matrices * m * n * k >= sms * needed


def choose_tiling(problem: ProductProblem, hardware: Hardware) -> GemmTiling:
    (m, n, k), limits = problem.sizes, tile_limits(problem)
    arithmetic = arithmetic_of(problem, hardware)
    converts_steps = arithmetic.operand.is_float != problem.accumulator.is_float
    converts_steps |= arithmetic.operand.is_float8
    accumulators = 1 + (scales_blocks(problem) or converts_steps)
    itemsize = arithmetic.operand.itemsize
    use_tma = hardware.has_tma and is_large(problem, hardware, least_rows=LEAST_BLOCK)
    is_pipelined = has_wide_rows(largest([problem.a, problem.b]))
    # The largest tiles leave room for one program only, which must then hide its own epilogue.
    may_persist = (
        use_tma
        and not (problem.schedule or problem.scales)
        and itemsize == 2
        and not converts_steps
    )
    may_persist &= hardware.shared_bytes > 200 << 10
    max_area = 128 * 256 if may_persist else _MAX_AREAS[itemsize] // accumulators
    tile = _fastest_tile(problem, hardware, limits, max_area)

    step_bytes = STEP_BYTES
    if at_most(m, n) < WARPGROUP_ROWS:  # bound by reading the larger operand: keep many loads going
        step_bytes *= 2
        if count_tiles(problem, tile) < hardware.sm_count // 2 or not is_pipelined:
            tile = (min(tile[0], 32), min(tile[1], 32))
            step_bytes *= 1 + is_pipelined
    least_k = LEAST_BLOCK * (2 if itemsize == 1 else 1)
    tile_k = tile_side(k, least_k, min(step_bytes // itemsize, limits[2]))

    tiles, steps, area = count_tiles(problem, tile), ceil_div(k, tile_k), math.prod(tile)
    wanted = hardware.sm_count * (1 if is_pipelined or area > 64 * 64 else _UNPIPELINED_PROGRAMS)
    stage_bytes = tile_k * (tile[0] * problem.a.dtype.itemsize + tile[1] * problem.b.dtype.itemsize)
    is_masked_gemv = problem.masks is not None and at_most(m, n) <= LEAST_BLOCK
    if is_masked_gemv:  # lists differ in length, and more splits even out the work
        wanted = max(wanted, hardware.sm_count * (_MASKED_STREAM_BYTES // stage_bytes))
    splits = clamp(wanted // tiles, 1, steps // _LEAST_STEPS_PER_SPLIT * may_split(problem))
    if at_most(m, n) < WARPGROUP_ROWS and problem.schedule is None and may_split(problem):
        splits = at_least(splits, splits_to_fill(hardware.sm_count, tiles, steps))
    persistent = may_persist and area >= 128 * 128

    room = hardware.shared_bytes - BARRIER_BYTES
    slices = 1
    if (
        persistent and not problem.totals
    ):  # the pipeline never drains, so the epilogue needs shared memory of its own
        slices = 2 if can_store_by_tma(problem.out, hardware) and problem.out.dtype.is_half else 4
        room -= area * problem.out.dtype.itemsize // slices
    elif tiles * splits > hardware.sm_count and 2 * 3 * stage_bytes <= room:
        room //= 2  # two programs on an SM hide each other's waits
    most_stages = _MAX_STAGES if persistent else 5 if itemsize == 2 and not is_masked_gemv else 3
    stages = clamp(room // stage_bytes, 1, at_most(most_stages, steps + 1))

    warps = 8 if area * itemsize * accumulators >= 128 * 256 * 2 else 4
    return GemmTiling(*tile, tile_k, arithmetic, splits, warps, stages, use_tma, slices, persistent)


def splits_to_fill(programs: int, tiles: int, steps: int) -> int:
    """While SMs are idle, even a split of one slow step pays."""
    return clamp(programs // tiles, 1, steps) if steps >= _LEAST_STEPS_TO_SPLIT else 1


def choose_one_row_tiling(problem: ProductProblem, hardware: Hardware) -> GemmTiling | None:
    """For quantized weights, in one launch. Each program takes a few whole columns."""
    (m, _, k), packed = problem.sizes, problem.b_format
    if m > 1 or problem.schedule or not (packed and packed.along_k):
        return None
    # Small programs spread evenly over the SMs, but it takes many to keep the memory busy.
    warps = 2 if count_tiles(problem, (1, _ONE_ROW_COLUMNS)) >= 4 * hardware.sm_count else 4
    of_warp = WARP_THREADS * _span(problem.a, packed)
    tile_k = tile_side(k, LEAST_DECODED, warps * of_warp)
    arithmetic = Arithmetic(problem.accumulator, problem.accumulator, "ieee")
    tiling = GemmTiling(1, _ONE_ROW_COLUMNS, tile_k, arithmetic, 1, warps, 1, use_tma=False)
    return replace(tiling, warps=ceil_div(tile_k, of_warp), registers=_ONE_ROW_REGISTERS)


def in_spans(row: View, k: int, packed: Format) -> View:
    """As a matrix with a row for each thread's span of K, and none for any padding."""
    (*batch, _, (_, stride)), span = row.axes(), _span(row, packed)
    return row.with_axes([*batch, (k // span, span * stride), (span, stride)])


def _span(row: View, packed: Format) -> int:
    return int(span_of(packed.encoding.bits, 8 * row.dtype.itemsize))


def choose_quantized_tiling(problem: ProductProblem, hardware: Hardware) -> GemmTiling:
    """A block of `b` is decoded once for all the rows of its tile, so tiles are tall."""
    (m, n, k), (m_limit, n_limit, k_limit) = problem.sizes, tile_limits(problem)
    arithmetic = arithmetic_of(problem, hardware)
    itemsize = arithmetic.operand.itemsize
    fills_gpu = m > 128 and 2 * count_tiles(problem, (128, 128)) >= hardware.sm_count
    most_rows = 128 if itemsize == 4 and fills_gpu else 256 // itemsize
    most_rows = min(most_rows, hardware.longest_tile_side, m_limit)
    rows = tile_side(m, LEAST_BLOCK, most_rows)
    columns = tile_side(n, LEAST_DECODED, min(128 if rows == 128 else 64, n_limit))
    step_bytes = STEP_BYTES * (2 if rows <= _FEW_ROWS else 1)
    tile_k = tile_side(k, LEAST_DECODED, min(step_bytes // itemsize, k_limit))
    wanted = hardware.sm_count * (_DECODING_PROGRAMS if rows <= _FEW_ROWS else 1)
    tiles, steps = count_tiles(problem, (rows, columns)), ceil_div(k, tile_k)
    splits = clamp(wanted // tiles, 1, steps // _LEAST_DECODED_STEPS_PER_SPLIT * may_split(problem))
    if problem.schedule is None:
        splits = at_least(
            splits, splits_to_fill(at_most(wanted, 2 * hardware.sm_count), tiles, steps)
        )
    use_tma = hardware.has_tma and rows > _FEW_ROWS and is_large(problem, hardware)
    return GemmTiling(
        rows, columns, tile_k, arithmetic, splits, 8 if rows == 128 else 4, 3, use_tma
    )


def tile_limits(problem: ProductProblem) -> tuple[int, int, int]:
    """The longest sides that the schedule allows. A tile never spans blocks whose masks differ."""
    if (masks := problem.masks) is None:
        m_limit = _MAX_PIECE_ROWS if problem.segmented_axis == "m" else LONGEST_SIDE
        return m_limit, LONGEST_SIDE, SCALED_BLOCK if problem.scales else LONGEST_SIDE
    by_row = any(mask.strides[-2] for mask in only_views([masks.out, masks.lhs]))
    by_column = any(mask.strides[-1] for mask in only_views([masks.out, masks.rhs]))
    block = masks.block_size
    return block * (1 if by_row else 4), block * (1 if by_column else 4), block


def scales_blocks(problem: ProductProblem) -> bool:
    """Whether each block's product is multiplied by a number: a scale, or one that a mask holds."""
    masks = [problem.masks.out, problem.masks.lhs, problem.masks.rhs] if problem.masks else []
    return bool(problem.scales) or any(mask.dtype is not DType.bool for mask in only_views(masks))


def may_split(problem: ProductProblem) -> bool:
    """Adding the splits writes all of `out`, but segments may have to leave a part unwritten."""
    if problem.segmented_axis in ("", "k"):
        return not (is_sparse(problem) or problem.totals)
    # Quantized experts need splits to fill the GPU. Their rows in no range get NaN afterwards.
    return bool(problem.b_format and problem.segments and problem.segments.groups)


def needs_splits(problem: ProductProblem, hardware: Hardware) -> bool:
    """Whether even small tiles would leave most SMs idle, for long enough to matter."""
    leaves_idle = 3 * count_tiles(problem, (WARPGROUP_ROWS,) * 2) <= hardware.sm_count
    return leaves_idle and problem.sizes[2] >= _LEAST_K_TO_SPLIT


def gemv_on_tensor_cores(problem: ProductProblem, hardware: Hardware) -> bool:
    """For m = 1. They widen halves for free, which makes up for a nearly empty tile."""
    a, b = problem.a, problem.b
    fills_tiles = at_most(*b.shape[-2:]) >= 64 and is_large(problem, hardware)
    return a.dtype is b.dtype and b.dtype.is_half and has_wide_rows(b) and fills_tiles


def swizzles_columns(problem: ProductProblem) -> bool:
    """Whether the order of the tiles keeps a panel of `b` in L2, rather than one of `a`."""
    return bool(problem.masks and problem.masks.lhs and not problem.masks.rhs)


def sizes_argument(problem: ProductProblem, tile: Tile, splits: int | Constant) -> Sizes:
    (m, n, k), side = problem.sizes, max(tile[swizzles_columns(problem)], WARPGROUP_ROWS)
    length = _TILE_GROUP_SIDE
    if problem.masks:
        length = clamp(_MASKED_TILE_GROUP_BYTES // (k * problem.a.dtype.itemsize), side, length)
    width = vector_width(problem.a, problem.b, problem.out, *problem.others)
    m_width = width if n == 1 else 1  # only a GEMV loads or stores vectors along m
    return Sizes(problem.batch_shape, extent(m, m_width), extent(n, width), splits, length // side)


def gemm_name(problem: ProductProblem, *tile: int) -> str:
    layouts = "".join("t" if is_transposed(view) else "n" for view in (problem.a, problem.b))
    dtypes = dtype_names([problem.a, problem.b, problem.out])
    return f"{layouts}_{dtypes}_{'x'.join(map(str, tile))}"


def _fastest_tile(
    problem: ProductProblem, hardware: Hardware, limits: tuple[int, int, int], max_area: int
) -> Tile:
    """The one whose last wave of tiles ends first."""
    longest = hardware.longest_tile_side

    def fitted(tile: Tile) -> Tile:
        rows, columns = (
            tile_side(size, LEAST_BLOCK, min(side, limit, longest))
            for size, side, limit in zip(problem.sizes, tile, limits, strict=False)
        )
        return rows, columns

    candidates = (tile for tile in _TILE_SPEEDS if math.prod(tile) <= max(max_area, 64 * 64))
    allowed = tuple(dict.fromkeys(map(fitted, candidates)))
    waves = (ceil_div(count_tiles(problem, tile), hardware.sm_count) for tile in allowed)
    [best] = _first_to_end(allowed, *waves)
    return allowed[best]


@recorded
def _first_to_end(tiles: tuple[Tile, ...], *waves: int) -> tuple[int]:
    def time(at: int) -> float:
        rows, columns = tiles[at]
        return waves[at] * rows * columns / _TILE_SPEEDS[max(rows, 64), max(columns, 64)]

    return (min(range(len(tiles)), key=time),)


def is_sparse(problem: ProductProblem) -> bool:
    return problem.segments is not None and problem.segments.is_sparse


def reuse_of_b(problem: ProductProblem) -> int:
    """How many rows meet an element of `b`. Most experts of sparse groups meet none."""
    return 0 if is_sparse(problem) and problem.segmented_axis == "m" else problem.sizes[0]


def count_tiles(problem: ProductProblem, tile: Tile) -> int:
    """For segments of m or n, this is only an upper bound."""
    down, across = map(ceil_div, problem.sizes, tile)
    if problem.segmented_axis == "m" and not problem.out.strides[0]:
        return count_pieces(problem, tile[0]) * across
    if problem.segmented_axis == "n" and not problem.out.strides[0]:
        return count_pieces(problem, tile[1]) * down
    if problem.segments and problem.segments.is_sparse:
        return problem.segments.bounds.shape[0] * down * across
    return math.prod(problem.batch_shape) * down * across


def count_pieces(problem: ProductProblem, side: int) -> int:
    """An upper bound. A segment may end in a ragged piece, and along n also begin with one."""
    assert problem.segments is not None
    along_n = problem.segments.axis == "n"
    size = problem.sizes[along_n]
    segments = at_most(problem.batch_shape[0], size // problem.segments.unit)
    return size // side + (1 + along_n) * segments
