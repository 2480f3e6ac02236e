"""Plans for a ProductProblem with a few rows or columns: which GEMV, and the columns of an item.

The large operand is called `b`; if it is on the left, the problem is transposed.
"""

import math
from typing import Any

from steelkit._backends.cpu.plan import MIN_TASK_WORK, Plan
from steelkit._backends.cpu.products import factoring, gemv, gemv_axpy, gemv_dot
from steelkit._backends.cpu.products.masks import BLOCK_UNIT
from steelkit._backends.cpu.products.segments import grain
from steelkit._backends.cpu.products.splits import Splits, splitting
from steelkit._backends.cpu.simd.target import Target
from steelkit._integers import ceil_div, round_up
from steelkit._ir.problems import ProductProblem

_MIN_DOT_DEPTH = 8  # below this, gathering across columns beats adding across lanes
_MIN_DOT_SPLIT, _MIN_AXPY_SPLIT = 1 << 14, 128  # of K
_DOT_COLUMN_UNIT = 16
_MAX_STREAMS = 4
_MAX_CUTS = 4  # an item can be cut to a quarter of its columns before it gets much slower


def suits(problem: ProductProblem) -> bool:
    m, n, _ = problem.sizes
    return (m if problem.b_format else min(m, n)) <= gemv.MAX_ROWS


def add_to(plan: Plan, problem: ProductProblem) -> None:
    if problem.b_format is None and problem.sizes[0] > problem.sizes[1]:
        problem = problem.transpose()
    m, n, k = problem.sizes
    rows_at_once = ceil_div(m, ceil_div(m, plan.target.vector_registers // 4))
    if problem.b_format:
        by_dots = problem.b_format.along_k
    else:
        k_stride, n_stride = map(abs, problem.b.strides[-2:])
        by_dots = n == 1 or (k >= _MIN_DOT_DEPTH and k_stride <= n_stride)
    (_add_dots if by_dots else _add_axpy)(plan, problem, rows_at_once)


def _add_dots(plan: Plan, problem: ProductProblem, rows_at_once: int) -> None:
    m, n, _ = problem.sizes
    block_size = problem.masks.block_size if problem.masks else 0
    columns = block_size or gemv_dot.max_columns(is_packed=problem.b_format is not None)
    streams = min(_MAX_STREAMS, _fitting_streams(plan.target, problem, rows_at_once), n)
    with splitting(plan, problem, ceil_div(_MAX_CUTS * n, columns), _MIN_DOT_SPLIT) as splits:
        if not block_size:
            columns = round_up(_columns_for_cores(plan, splits, n, columns), _DOT_COLUMN_UNIT)
        chunk_depth = gemv_dot.chunk_elements(splits.setting) // m // BLOCK_UNIT * BLOCK_UNIT
        launch = gemv_dot.gemv_dot(
            *_common_arguments(plan, problem, splits, columns),
            chunk_depth,
            streams=streams,
            setting=splits.setting,
            rows_at_once=rows_at_once,
        )
        plan.launches.append(launch)


def _add_axpy(plan: Plan, problem: ProductProblem, rows_at_once: int) -> None:
    """Long rows stream best, so K is split before N is."""
    n = problem.sizes[1]
    columns = round_up(ceil_div(n, ceil_div(n, gemv_axpy.MAX_COLUMNS)), BLOCK_UNIT)
    min_depth = max(_MIN_AXPY_SPLIT, 2 * MIN_TASK_WORK // n)
    with splitting(plan, problem, ceil_div(_MAX_CUTS * n, columns), min_depth) as splits:
        columns = round_up(_columns_for_cores(plan, splits, n, columns), BLOCK_UNIT)
        launch = gemv_axpy.gemv_axpy(
            *_common_arguments(plan, problem, splits, columns),
            setting=splits.setting,
            rows_at_once=rows_at_once,
        )
        plan.launches.append(launch)


def _columns_for_cores(plan: Plan, splits: Splits, n: int, most: int) -> int:
    """As many items for each core, and no more than that takes: long streams are fastest."""
    sharers = ceil_div(plan.target.cores, math.prod(splits.batch_shape))
    return ceil_div(n, round_up(ceil_div(n, most), sharers))


def _common_arguments(
    plan: Plan, problem: ProductProblem, splits: Splits, columns: int
) -> tuple[Any, ...]:
    """The items and grain of a launch, then what a kernel makes its Product from."""
    m, n, _ = problem.sizes
    grid = (*splits.batch_shape, 1, ceil_div(n, columns))
    items, work = math.prod(grid), min(columns, n) * splits.depth
    return items, grain(plan, problem, items, work), grid, (m, columns), splits.arguments


def _fitting_streams(target: Target, problem: ProductProblem, rows: int) -> int:
    """Each stream has registers for its sums, and more as the comments say."""
    registers, packing = target.vector_registers, problem.b_format
    if packing is None:
        return registers * 3 // 4 // (rows + 2)  # a pair to be widened in
    if factoring.pays(target, packing.bits, problem.accumulator, rows):
        return (registers - 3) // (2 * rows + 1)  # a step's sums, and its codes
    return (registers - 2) // (rows + 3)  # its scale, its bias and its weights
