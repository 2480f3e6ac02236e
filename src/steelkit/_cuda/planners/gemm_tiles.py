"""The tile rules of the dense and the masked GEMM."""

import math
from dataclasses import dataclass

from steelkit._cuda.hardware import Hardware
from steelkit._cuda.kernels.matrices import Arithmetic
from steelkit._cuda.planners.matrices import LEAST_BLOCK
from steelkit._cuda.planners.operands import clamp, power_of_two_above
from steelkit._integers import ceil_div
from steelkit._problems import ProductProblem

# The speed of each tile on an H100, as a share of the best. Small ones load more for each product.
_TILE_SPEEDS = {(128, 256): 1.0, (256, 128): 0.97, (128, 128): 0.88, (64, 256): 0.8}
_TILE_SPEEDS |= {(256, 64): 0.75, (64, 128): 0.65, (128, 64): 0.64, (64, 64): 0.45}

_STEP_BYTES = 128  # of depth in each step: the widest swizzle of shared memory
_LEAST_STEPS_PER_SPLIT = 8
_MAX_STAGES = 5
_LEAST_TMA_WORK = 1 << 20  # multiplications for each processor; descriptors cost host time


@dataclass(frozen=True)
class GemmTiling:
    m: int
    n: int
    k: int
    warps: int
    stages: int
    splits: int
    slices: int
    use_tma: bool
    persistent: bool


def choose_tiling(
    problem: ProductProblem,
    arithmetic: Arithmetic,
    hardware: Hardware,
    limits: tuple[int, int, int] = (256, 256, 256),
    scaled: bool = False,
) -> GemmTiling:
    """With no side of a tile above its limit. A `scaled` sum needs a second accumulator."""
    m, n, k = problem.sizes
    batch = math.prod(problem.batch_shape)
    itemsize = arithmetic.operand.itemsize
    most_elements = {2: 128 * 256, 4: 128 * 128, 8: 64 * 64}[itemsize] // (1 + scaled)
    if hardware.shared_bytes < 160 << 10:
        most_elements = min(most_elements, 128 * 128)

    def fitted(size: int, side: int, limit: int) -> int:
        return clamp(power_of_two_above(size), LEAST_BLOCK, min(side, limit))

    def count(tile: tuple[int, int]) -> int:
        return batch * ceil_div(m, tile[0]) * ceil_div(n, tile[1])

    def time(tile: tuple[int, int]) -> float:
        speed = _TILE_SPEEDS[max(tile[0], 64), max(tile[1], 64)]
        return ceil_div(count(tile), hardware.processors) * math.prod(tile) / speed

    candidates = [
        (fitted(m, rows, limits[0]), fitted(n, columns, limits[1]))
        for rows, columns in _TILE_SPEEDS
    ]
    most_elements = max(most_elements, min(map(math.prod, candidates)))
    tile_m, tile_n = min((t for t in candidates if math.prod(t) <= most_elements), key=time)
    is_skinny = min(tile_m, tile_n) < 64
    tile_k = fitted(k, _STEP_BYTES * (2 if is_skinny else 1) // itemsize, limits[2])

    tiles, steps = count((tile_m, tile_n)), ceil_div(k, tile_k)
    splits = clamp(hardware.processors // tiles, 1, steps // _LEAST_STEPS_PER_SPLIT)
    use_tma = hardware.has_tma and batch * m * n * k >= _LEAST_TMA_WORK * hardware.processors
    warps = 8 if tile_m * tile_n * itemsize * (1 + scaled) >= 128 * 256 * 2 else 4
    persistent = use_tma and problem.masks is None and itemsize == 2 and warps == 8
    slices = 2 if persistent else 1

    stage_bytes = tile_k * (tile_m * problem.a.dtype.itemsize + tile_n * problem.b.dtype.itemsize)
    staging_bytes = tile_m * tile_n * problem.out.dtype.itemsize // slices if persistent else 0
    stages = clamp((hardware.shared_bytes - staging_bytes - 1024) // stage_bytes, 1, _MAX_STAGES)
    if not persistent:
        stages = min(stages, 4 if itemsize == 2 else 3)
    return GemmTiling(tile_m, tile_n, tile_k, warps, stages, splits, slices, use_tma, persistent)
