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
_LEAST_UNFOLDED_QUERIES = 256  # these fill tiles by themselves, which TMA can then load
_LEAST_TILES_PER_SPLIT = 4
_LEAST_TMA_WORK = 1 << 14  # scores for each processor; descriptors cost host time


@dataclass(frozen=True)
class AttentionTiling:
    fold: int  # heads in the rows of one tile
    rows: int
    keys: int
    depth: int
    value_depth: int
    warps: int
    stages: int
    splits: int
    use_tma: bool


def _best_tile(itemsize: int, head: int, hardware: Hardware) -> tuple[int, int, int]:
    """Rows, keys and stages."""
    if itemsize > 2:
        return (128 if itemsize == 4 else 64), 32, 2
    if head > 128:
        return 128, 32, 4
    if not hardware.has_tma:
        return 128, 64, 3
    # Two small programs on a processor: one's exponentials run during the other's products.
    return (64, 128, 2) if head <= 64 else (64, 64, 3)


def choose_tiling(
    problem: AttentionProblem, arithmetic: Arithmetic, hardware: Hardware
) -> AttentionTiling:
    batch, heads, queries, depth = problem.q.shape
    keys, value_depth = problem.v.shape[2:]
    fold = problem.group if queries < _LEAST_UNFOLDED_QUERIES else 1
    stacks, rows = batch * heads // fold, queries * fold
    itemsize: int = arithmetic.operand.itemsize
    widest = _MAX_HEAD_BYTES // itemsize
    tile_depth = max(power_of_two_above(depth), LEAST_BLOCK)
    if tile_depth > widest:
        tile_depth = _SLICE_BYTES // itemsize
    tile_value_depth = clamp(power_of_two_above(value_depth), LEAST_BLOCK, widest)

    most_rows, tile_keys, stages = _best_tile(itemsize, max(tile_depth, tile_value_depth), hardware)
    tile_rows = clamp(power_of_two_above(rows), LEAST_BLOCK, most_rows)
    if problem.mask is not None:
        tile_keys = min(tile_keys, 64)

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

    programs = stacks * ceil_div(rows, tile_rows) * ceil_div(value_depth, tile_value_depth)
    lowest, highest = problem.band
    reached = min(keys, highest - lowest + queries)
    resident = hardware.processors * (2 if tile_rows < 128 else 1)
    most_splits = min(reached // (tile_keys * _LEAST_TILES_PER_SPLIT), MAX_SPLITS)
    splits = clamp(resident // programs, 1, most_splits)
    use_tma = tile_rows >= 64 and stacks * rows * reached >= _LEAST_TMA_WORK * hardware.processors
    warps = 8 if tile_rows == 128 else 4
    return AttentionTiling(
        fold, tile_rows, tile_keys, tile_depth, tile_value_depth, warps, stages, splits, use_tma
    )
