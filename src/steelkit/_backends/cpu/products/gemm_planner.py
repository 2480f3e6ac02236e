"""Plans for a ProductProblem with many rows and columns: the rectangles that threads take."""

import itertools
import math

from steelkit._backends.cpu.plan import FMAS_FOR_EACH_READ, Plan
from steelkit._backends.cpu.products.gemm import gemm
from steelkit._backends.cpu.products.gemm_tiles import Tiling
from steelkit._backends.cpu.products.segments import SegmentedProblem, grain
from steelkit._backends.cpu.products.splits import Splits, splitting
from steelkit._backends.cpu.simd.target import Target
from steelkit._integers import ceil_div, round_up
from steelkit._ir.problems import ProductProblem

_MIN_SIDE = 32  # of a rectangle that is cut to feed more cores
_MIN_SPLIT_DEPTH = 1024
_STAGING_COST, _STREAMING_COST = 24, 12  # of an element, in FMAs
_CACHED_ELEMENTS, _CACHED_STAGING_COST = 1 << 17, 8  # for a `b` that is in L2 already
_EDGE_COST = 0.1  # what a narrow tile adds to the time of its columns
_STRAGGLING = 0.05  # the part of an item by which the last thread is expected to end late


def add_to(plan: Plan, problem: ProductProblem) -> None:
    if problem.b_format is None and _is_better_transposed(problem, plan.target):
        problem = problem.transpose()
    m, n, _ = problem.sizes
    squares = ceil_div(m, _MIN_SIDE) * ceil_div(n, _MIN_SIDE)
    with splitting(plan, problem, squares, _MIN_SPLIT_DEPTH) as splits:
        tiling = Tiling.choose(problem, plan.target)
        rows, columns = _rectangle(problem, splits, tiling, plan.target.cores)
        grid = (*splits.batch_shape, ceil_div(m, rows), ceil_div(n, columns))
        items, work = math.prod(grid), min(rows, m) * min(columns, n) * splits.depth
        # A small product also stages and stores, for about as long again.
        tasks = items, grain(plan, problem, items, ceil_div(2 * work, FMAS_FOR_EACH_READ))
        unit = splits.setting.block_size or splits.setting.width
        if problem.b_format and problem.b_format.along_k:
            unit = problem.b_format.group_size
        depth = tiling.chunk_depth(splits.depth, unit)
        arguments = grid, (rows, columns), depth, splits.arguments
        plan.launches.append(gemm(*tasks, *arguments, setting=splits.setting, tiling=tiling))


def _is_better_transposed(problem: ProductProblem, target: Target) -> bool:
    """Vectors should run along the result's rows in memory, unless that leaves lanes idle."""
    m, n, _ = problem.sizes
    if min(m, n) < target.lanes(problem.accumulator):
        return n < m
    return problem.out.strides[-2] == 1


def _rectangle(
    problem: ProductProblem, splits: Splits, tiling: Tiling, cores: int
) -> tuple[int, int]:
    """The item size that should finish soonest: large to stage little, small to share evenly."""
    (m, n, k), masks, batch = problem.sizes, problem.masks, math.prod(splits.batch_shape)
    if isinstance(problem, SegmentedProblem):  # as much work, in members of the longest kind
        batch = max(batch * problem.piece.mean // problem.piece.longest, 1)
    width = splits.setting.width
    b_cost = _STAGING_COST if n * k > _CACHED_ELEMENTS else _CACHED_STAGING_COST
    a_cost = _STREAMING_COST if problem.a.strides[-1] == 1 else 2 * _STAGING_COST

    def sides(size: int, unit: int, limit: int) -> list[int]:
        fewest = ceil_div(size, limit // unit * unit)
        counts = range(fewest, max(fewest, min(size // _MIN_SIDE, fewest + 2 * cores)) + 1)
        return sorted({round_up(ceil_div(size, count), unit) for count in counts})

    def time(size: tuple[int, int]) -> float:
        rows, columns = size
        rounds: float = ceil_div(batch * ceil_div(m, rows) * ceil_div(n, columns), cores)
        rounds += _STRAGGLING if cores > 1 else 0
        edges = -ceil_div(columns, width) % tiling.tile_vectors * tiling.edge_vectors * width
        return rounds * (rows * (columns + _EDGE_COST * edges) + a_cost * rows + b_cost * columns)

    row_unit = masks.block_size if masks else tiling.strip_rows
    column_unit = masks.block_size if masks and (masks.rhs or masks.out) else width
    if problem.b_format and not problem.b_format.along_k:
        column_unit = problem.b_format.group_size
    heights, widths = sides(m, row_unit, tiling.max_rows), sides(n, column_unit, tiling.max_columns)
    return min(itertools.product(heights, widths), key=time)
