"""The tile rules of attention."""

from dataclasses import dataclass

from steelkit._cuda.hardware import Hardware
from steelkit._cuda.kernels.matrices import Arithmetic
from steelkit._cuda.planners.matrices import LEAST_BLOCK
from steelkit._cuda.planners.operands import clamp, power_of_two_above
from steelkit._integers import ceil_div
from steelkit._problems import AttentionProblem

MAX_SPLITS = 128

_MAX_HEAD_BYTES = 512  # of one row of a block of queries, keys or values
_SLICE_BYTES = 128  # of the depth in each step, if a head is deeper than that
_LEAST_TILES_PER_SPLIT = 4
_LEAST_TMA_WORK = 1 << 14  # scores for each processor; descriptors cost host time


@dataclass(frozen=True)
class AttentionTiling:
    rows: int
    keys: int
    depth: int
    value_depth: int
    warps: int
    stages: int
    splits: int
    use_tma: bool


def choose_tiling(
    problem: AttentionProblem, arithmetic: Arithmetic, hardware: Hardware
) -> AttentionTiling:
    batch, key_heads, keys, depth = problem.k.shape
    rows, value_depth = problem.q.shape[2] * problem.group, problem.v.shape[3]
    itemsize = arithmetic.operand.itemsize
    widest = _MAX_HEAD_BYTES // itemsize
    tile_depth = max(power_of_two_above(depth), LEAST_BLOCK)
    if tile_depth > widest:
        tile_depth = _SLICE_BYTES // itemsize
    tile_value_depth = clamp(power_of_two_above(value_depth), LEAST_BLOCK, widest)

    is_half = itemsize == 2
    tile_rows = clamp(power_of_two_above(rows), LEAST_BLOCK, 128 if is_half else 64)
    if LEAST_BLOCK < tile_rows < 64:
        tile_rows = 64 if is_half else tile_rows
    tile_keys = {2: 128 if tile_value_depth <= 128 else 64, 4: 32, 8: 32}[itemsize]
    if tile_rows < 128 or problem.mask is not None or not hardware.has_tma:
        tile_keys = min(tile_keys, 64)
    stages = 3 if is_half else 2

    def shared_bytes() -> int:
        pipeline = stages * tile_keys * (tile_depth + tile_value_depth)
        return (tile_rows * tile_depth + pipeline) * itemsize

    while shared_bytes() > hardware.shared_bytes - 1024:
        if stages > 2:
            stages -= 1
        elif tile_rows > 64:
            tile_rows //= 2
        else:
            tile_keys //= 2

    heads = batch * key_heads
    programs = heads * ceil_div(rows, tile_rows) * ceil_div(value_depth, tile_value_depth)
    lowest, highest = problem.band
    reached = min(keys, highest - lowest + problem.q.shape[2])
    resident = hardware.processors * (2 if tile_rows < 128 else 1)
    most_splits = min(reached // (tile_keys * _LEAST_TILES_PER_SPLIT), MAX_SPLITS)
    splits = clamp(resident // programs, 1, most_splits)
    use_tma = tile_rows >= 64 and heads * rows * reached >= _LEAST_TMA_WORK * hardware.processors
    warps = 8 if tile_rows == 128 else 4
    return AttentionTiling(
        tile_rows, tile_keys, tile_depth, tile_value_depth, warps, stages, splits, use_tma
    )
