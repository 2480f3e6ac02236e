"""out = epilogue(a @ b), where K and one side of the result are short.

`gemm` would spend longer on staging and storing such a product than on its FMAs. Here an item is a
block that fits L1. Operands are read in place where they can be, and tiles go from their registers
straight to `out`. Nothing is ragged: a tile's last rows and vectors overlap those before, and store
the same values again. Bound by the FMA units, or by the stores if K is tiny.
"""

import math
from collections.abc import Sequence

from steelkit._backends.cpu import tiles
from steelkit._backends.cpu.panels import padded, runs_down_columns, stage
from steelkit._backends.cpu.plan import FMAS_FOR_EACH_READ, Plan, count_operations
from steelkit._backends.cpu.products.work_tiles import store_result
from steelkit._backends.cpu.relayout import TILE_SIDE, row_major
from steelkit._backends.cpu.runtime.launch import kernel
from steelkit._backends.simd.control import Lanes, loop, unravel
from steelkit._backends.simd.function import current
from steelkit._backends.simd.memory import Source, Tensor, scratch
from steelkit._backends.simd.values import Value, smaller
from steelkit._integers import ceil_div, power_of_two_below
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.graph import Graph
from steelkit._ir.problems import ProductProblem
from steelkit._sizes import at_most

_MAX_SMALLER_OPERAND = 1024  # elements. Beyond that, `gemm` repays its staging.
_MIN_GEMV_K = 24
_MAX_ROWS_OF_WIDE = 16  # each is a stream of stores
_MAX_EPILOGUE_OPERATIONS = 4  # each register of a tile has its own copy of the epilogue


def suits(problem: ProductProblem) -> bool:
    if not problem.has_plain_factors or problem.schedule or problem.accumulates:
        return False
    m, n, k = _along_out(problem).sizes
    side = at_most(m, n)
    if k > TILE_SIDE or side > TILE_SIDE:
        return False
    if side * k > _MAX_SMALLER_OPERAND or (side == 1 and k >= _MIN_GEMV_K):
        return False
    if n > TILE_SIDE and m > _MAX_ROWS_OF_WIDE:
        return False
    return count_operations(problem.epilogue) <= _MAX_EPILOGUE_OPERATIONS


def _along_out(problem: ProductProblem) -> ProductProblem:
    """Transposed, if vectors would otherwise run across the result's contiguous axis."""
    *_, down, across = problem.out.strides
    return problem.transpose() if across != 1 and down == 1 else problem


def add_to(plan: Plan, problem: ProductProblem) -> None:
    problem = _along_out(problem)
    (m, n, k), dtype, target = problem.sizes, problem.accumulator, plan.hardware
    width = target.lanes(dtype) if n >= target.lanes(dtype) else power_of_two_below(n)
    grid = (*problem.batch_shape, ceil_div(m, TILE_SIDE), ceil_div(n, TILE_SIDE))
    columns = ceil_div(n, grid[-1])
    vectors = ceil_div(columns, width)
    nr_vectors = 1 if vectors == 1 else 3 if vectors % 3 == 0 and target.has_fma else 2
    mr = 1 if m == 1 else 4 if m <= 4 else target.vector_registers // 4
    items = math.prod(grid)
    steps = at_most(m, TILE_SIDE) * vectors * (k + 2)  # a store costs about two FMAs
    work = ceil_div(steps * target.lanes(dtype), FMAS_FOR_EACH_READ)
    arrays = problem.a, problem.b, problem.operands, problem.outputs
    plan.launches.append(
        small_gemm(
            *(items, plan.grain(items, work), grid, (m, n, k), *arrays),
            dtype=dtype,
            tile_shape=(mr, nr_vectors, width),
            epilogue=problem.epilogue,
        )
    )


@kernel
def small_gemm(
    item: Value,
    grid: Sequence[Value],
    sizes: Sequence[Value],
    a: Tensor,
    b: Tensor,
    operands: Sequence[Source],
    outputs: Sequence[Tensor],
    *,
    dtype: DType,
    tile_shape: tuple[int, int, int],
    epilogue: Graph,
) -> None:
    (*batch, down, across), (m, n, k) = unravel(item, grid), sizes
    mr, nr_vectors, width = tile_shape
    # The columns are shared evenly, so that no item has less than a vector of them.
    top, left = down * TILE_SIDE, across * n // grid[-1]
    rows, columns = smaller(TILE_SIDE, m - top), (across + 1) * n // grid[-1] - left
    a = _widened(a[*batch, top:, :], rows, k, dtype)
    outputs = [output[*batch, top:, left:] for output in outputs]
    operands = [operand[*batch, top:, left:] for operand in operands]

    with row_major([b[*batch, :, left:]], [], k, columns) as ([block], _):
        for first_row in loop(0, rows, mr):
            lines = [smaller(first_row + i, rows - 1) for i in range(mr)]
            a_rows = [a[line].settled() for line in lines]
            for first in loop(0, columns, nr_vectors * width):
                starts = [smaller(first + j * width, columns - width) for j in range(nr_vectors)]
                tile = tiles.zero_tile(mr, nr_vectors, dtype, width)
                for step in loop(0, k):
                    right = [block[step, at].load(Lanes(width)).to(dtype) for at in starts]
                    tiles.add_outer_product(tile, (row[step].load() for row in a_rows), right)
                for line, cells in zip(lines, tile, strict=True):
                    for at, cell in zip(starts, cells, strict=True):
                        store_result(
                            epilogue, cell.value, operands, outputs, (line, at), Lanes(width)
                        )


def _widened(a: Tensor, rows: Value, k: Value, dtype: DType) -> Tensor:
    """Converting whole vectors is far quicker than converting each element that is broadcast."""
    if a.dtype is dtype:
        return a
    staged = scratch(dtype, TILE_SIDE, padded(TILE_SIDE, dtype))
    width = current().target.lanes(dtype)
    if runs_down_columns(a):
        stage(staged, a.T, k, rows, width)
        return staged.T
    stage(staged, a, rows, k, width)
    return staged
