"""Plans for a ProductProblem with quantized weights."""

from steelkit._backends.cuda.hardware import Hardware
from steelkit._backends.cuda.plan import Plan
from steelkit._backends.cuda.planners.arithmetic import choose_arithmetic
from steelkit._backends.cuda.planners.matrices import LEAST_BLOCK
from steelkit._backends.cuda.planners.products import gemm_tiles, hopper_packed
from steelkit._backends.cuda.planners.products.gemm import plan_gemm
from steelkit._backends.cuda.planners.products.gemm_tiles import GemmTiling
from steelkit._backends.cuda.portable.matrices import Arithmetic
from steelkit._integers import ceil_div, clamp, power_of_two_above
from steelkit._ir.formats import Affine
from steelkit._ir.problems import ProductProblem

_LEAST_CODES = 32  # of a tile's side along the lines: a whole number of words, for any bits
_FEW_ROWS = 32
_PROGRAMS = 16  # for each processor, when unpacking takes longer than multiplying
_LEAST_STEPS_PER_SPLIT = 4


def plan_packed_product(plan: Plan, problem: ProductProblem, packing: Affine) -> None:
    if fast := hopper_packed.choose_tiling(problem, packing, plan.hardware):
        hopper_packed.plan_hopper_packed(plan, problem, packing, fast)
        return
    # Beside anything but its scale's own half, a weight is as wide as the sums.
    is_uniform = problem.a.dtype is packing.scales.dtype is packing.biases.dtype
    views = [problem.a, problem.a if is_uniform else problem.b]
    arithmetic = choose_arithmetic(views, problem.accumulator, problem.sizes[2], plan.hardware)
    plan_gemm(plan, problem, arithmetic, _choose_tiling(problem, arithmetic, plan.hardware))


def _choose_tiling(
    problem: ProductProblem, arithmetic: Arithmetic, hardware: Hardware
) -> GemmTiling:
    """A block is unpacked once for all the rows of its tile, so tiles are high."""
    (m, n, k), itemsize = problem.sizes, arithmetic.operand.itemsize
    rows = clamp(
        power_of_two_above(m), LEAST_BLOCK, min(256 // itemsize, hardware.longest_tile_side)
    )
    columns = clamp(power_of_two_above(n), _LEAST_CODES, 128 if rows == 128 else 64)
    depth = clamp(
        power_of_two_above(k), _LEAST_CODES, (256 if rows <= _FEW_ROWS else 128) // itemsize
    )
    wanted = hardware.sm_count * (_PROGRAMS if rows <= _FEW_ROWS else 1)
    tiles = gemm_tiles.count_tiles(problem, (rows, columns))
    splits = clamp(wanted // tiles, 1, ceil_div(k, depth) // _LEAST_STEPS_PER_SPLIT)
    use_tma = hardware.has_tma and rows > _FEW_ROWS and gemm_tiles.is_large(problem, hardware)
    warps = 8 if rows == 128 else 4
    return GemmTiling(rows, columns, depth, 1, splits, warps, 3, use_tma, persistent=False)
