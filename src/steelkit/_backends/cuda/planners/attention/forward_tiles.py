"""The tile rules of attention."""

from dataclasses import dataclass

from steelkit._backends.cuda.hardware import BARRIER_BYTES, WARPGROUP_ROWS, Hardware
from steelkit._backends.cuda.planners.attention.arguments import keys_reached
from steelkit._backends.cuda.planners.attention.merges import MAX_SPLITS
from steelkit._backends.cuda.planners.attention.sequences import Selection
from steelkit._backends.cuda.planners.matrices import LEAST_BLOCK
from steelkit._backends.cuda.portable.matrices import Arithmetic
from steelkit._integers import ceil_div, clamp, power_of_two_above, tile_side
from steelkit._ir.problems import AttentionProblem
from steelkit._sizes import recorded

MAX_HEAD_BYTES = 512  # of one row of a block of queries, keys or values
SLICE_BYTES = 128  # of a head in each step, if the head is larger than that
_LEAST_UNPACKED_QUERIES = 256  # these fill tiles by themselves, which TMA can then load
_STREAMED_STEP_BYTES = 64 << 10
_MOST_STREAMING_WAVES = 5
_LONG_STREAM_BYTES = 128 << 10  # for each SM: for less, descriptors cost more than they save

# Triton spends two stages on each load that depends on another, so five stages are two buffers.
_GATHERED_KEYS, _GATHERED_STAGES, _GATHERED_BUFFERS = 64, 5, 2

# Costs, in units of one step through the keys.
_STEPS_PER_START = 1
_STEPS_PER_MERGE = 2


@dataclass(frozen=True)
class AttentionTiling:
    packed_heads: int  # heads in the rows of one tile
    rows: int
    keys: int
    head_dim: int
    value_dim: int
    warps: int
    stages: int
    splits: int
    use_tma: bool
    resident: int  # programs that the GPU runs at once


def _best_tile(itemsize: int, head: int, hardware: Hardware) -> tuple[int, int, int]:
    """Rows, keys and stages."""
    if itemsize > 2:
        return (128 if itemsize == 4 else 64), 32, 2
    if head > 128:
        return 128, 32, 4
    if not hardware.has_tma:
        return 128, 64, 3
    # Two small programs share an SM, so one's exponentials run during the other's products.
    return (64, 128, 2) if head <= 64 else (64, 64, 3)


def choose_tiling(
    problem: AttentionProblem, selection: Selection, arithmetic: Arithmetic, hardware: Hardware
) -> AttentionTiling:
    (batch, heads, _, head_dim), value_dim = problem.q.shape, problem.v.shape[3]
    queries, is_listed = selection.usual_queries, problem.sequences is not None
    packed_heads = problem.group if queries < _LEAST_UNPACKED_QUERIES else 1
    packs, rows = batch * heads // packed_heads, queries * packed_heads
    itemsize: int = arithmetic.operand.itemsize
    widest = MAX_HEAD_BYTES // itemsize
    tile_head_dim = max(power_of_two_above(head_dim), LEAST_BLOCK)
    if tile_head_dim > widest:
        tile_head_dim = SLICE_BYTES // itemsize
    tile_value_dim = tile_side(value_dim, LEAST_BLOCK, widest)

    longest = hardware.longest_tile_side
    most_rows, tile_keys, stages = _best_tile(
        itemsize, max(tile_head_dim, tile_value_dim), hardware
    )
    tile_rows = tile_side(rows, LEAST_BLOCK, min(most_rows, longest))
    is_streaming = tile_rows < WARPGROUP_ROWS and itemsize == 2 and hardware.has_tma
    is_gathering = problem.pages is not None and tile_rows < WARPGROUP_ROWS and itemsize == 2
    if is_gathering:
        tile_keys, stages = _GATHERED_KEYS, _GATHERED_STAGES
    elif is_streaming:  # one program on each SM, with long runs of keys in flight
        step_keys = _STREAMED_STEP_BYTES // (2 * max(tile_head_dim, tile_value_dim) * itemsize)
        tile_keys, stages = min(step_keys, 128), 3
    if problem.mask is not None:
        tile_keys = min(tile_keys, 64)
    tile_keys = min(tile_keys, longest)

    def shared_bytes() -> int:
        buffers = _GATHERED_BUFFERS if is_gathering else stages
        pipeline = buffers * tile_keys * (tile_head_dim + tile_value_dim)
        return (tile_rows * tile_head_dim + pipeline) * itemsize

    while shared_bytes() > hardware.shared_bytes - BARRIER_BYTES:
        if stages > 2:
            stages -= 1
        elif tile_rows > 64:
            tile_rows //= 2
        else:
            tile_keys //= 2

    programs = packs * ceil_div(rows, tile_rows) * ceil_div(value_dim, tile_value_dim)
    reached = keys_reached(problem)
    is_alone = tile_rows == 128 or 2 * shared_bytes() > hardware.shared_bytes
    resident = hardware.sm_count * (1 if is_alone else 2)
    steps = ceil_div(reached, tile_keys)
    [splits] = (1,) if is_listed else _choose_splits(programs, resident, steps, is_streaming)
    streamed_bytes = programs * reached * (tile_head_dim + tile_value_dim) * itemsize
    is_long = is_streaming and streamed_bytes >= hardware.sm_count * _LONG_STREAM_BYTES
    use_tma = not is_listed and (tile_rows >= WARPGROUP_ROWS or is_long)
    warps = 8 if tile_rows == 128 else 4
    return AttentionTiling(
        packed_heads,
        tile_rows,
        tile_keys,
        tile_head_dim,
        tile_value_dim,
        warps,
        stages,
        splits,
        use_tma,
        resident,
    )


@recorded
def _choose_splits(programs: int, resident: int, steps: int, is_streaming: bool) -> tuple[int]:
    """The number of splits with which the last wave of programs ends soonest."""

    def time(splits: int) -> int:
        waves = ceil_div(programs * splits, resident)
        return waves * (ceil_div(steps, splits) + _STEPS_PER_START) + _STEPS_PER_MERGE * (
            splits > 1
        )

    # Partial results are small only for a tile of few rows.
    most_programs = resident * (_MOST_STREAMING_WAVES if is_streaming else 1)
    return (min(range(1, clamp(most_programs // programs, 1, MAX_SPLITS) + 1), key=time),)
