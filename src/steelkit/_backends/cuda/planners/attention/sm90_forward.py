"""Plans for the attention that `sm90_attention` can take, and its tile rules."""

from dataclasses import dataclass

from steelkit._backends.cuda.hardware import LINE_BYTES, WARPGROUP_ROWS, Hardware
from steelkit._backends.cuda.plan import Descriptor, Launch, Plan
from steelkit._backends.cuda.planners.attention import arguments as shared
from steelkit._backends.cuda.planners.attention import sequences
from steelkit._backends.cuda.planners.attention.block_mask import plan_block_mask
from steelkit._backends.cuda.planners.attention.score_parts import cut_parts
from steelkit._backends.cuda.planners.attention.sequences import Selection
from steelkit._backends.cuda.planners.elementwise import plan_zeros
from steelkit._backends.cuda.planners.matrices import (
    can_describe,
    can_store_by_tma,
    in_fast_layout,
    is_transposed,
    matrices_argument,
    reaches_tma,
    windows,
)
from steelkit._backends.cuda.planners.operands import dtype_names
from steelkit._backends.cuda.portable.attention.forward import AttentionTile
from steelkit._backends.cuda.sm90.traits import AttentionTraits, start_registers
from steelkit._integers import ceil_div, power_of_two_above, shared_factor
from steelkit._ir.dtypes import DType
from steelkit._ir.problems import AttentionProblem
from steelkit._ir.view import View
from steelkit._sizes import at_most

ROWS = 2 * WARPGROUP_ROWS
MAX_HEAD_DIM = 256
LEAST_QUERIES = 96  # fewer fill tiles better when a group's heads are packed

_LEAST_SLICE_ROWS = 16  # of a page: smaller copies would be too many for one warp to start
_LEAST_KEYS_TO_SPLIT = 1024


@dataclass(frozen=True)
class Sm90Tiling:
    keys: int
    query_stages: int
    key_stages: int


def choose_tiling(
    problem: AttentionProblem, selection: Selection, hardware: Hardware
) -> Sm90Tiling | None:
    """None if the portable kernel must be used, or is the faster."""
    q, k, v, out = problem.q, problem.k, problem.v, problem.out
    head, reuse = max(q.shape[3], v.shape[3]), q.shape[2] * problem.group

    def can_load(view: View) -> bool:
        return (
            can_describe(view, hardware)
            if problem.sequences
            else reaches_tma(view, reuse, hardware)
        )

    is_possible = (
        hardware.has_gluon
        and q.dtype is k.dtype is v.dtype
        and q.dtype.is_half
        and head <= MAX_HEAD_DIM
        and can_describe(q, hardware)
        and can_load(k)
        and can_load(v)
        and can_store_by_tma(out, hardware)
        and (problem.pages is None or k.shape[2] % _LEAST_SLICE_ROWS == 0)
    )
    is_faster = not selection.is_streamed if problem.sequences else fills_tiles(problem, hardware)
    if not is_possible or not is_faster:
        return None
    if head > 128:
        return Sm90Tiling(keys=64, query_stages=1, key_stages=2)
    return Sm90Tiling(keys=128, query_stages=2, key_stages=2 if head > 64 else 3)


def fills_tiles(problem: AttentionProblem, hardware: Hardware) -> bool:
    """Whether a batch that is not ragged has enough queries that its keys need no splits."""
    batch, heads, queries, _ = problem.q.shape
    leaves_idle = 3 * batch * heads * ceil_div(queries, ROWS) <= hardware.sm_count
    needs_splits = leaves_idle and shared.keys_reached(problem) >= _LEAST_KEYS_TO_SPLIT
    return queries >= LEAST_QUERIES and not needs_splits


def result_argument(problem: AttentionProblem, view: View, columns: int) -> Descriptor:
    rows = windows(view, WARPGROUP_ROWS) if problem.sequences else view
    return Descriptor(rows, (WARPGROUP_ROWS, columns))


def _keys_argument(problem: AttentionProblem, view: View, keys: int) -> Descriptor:
    rows = shared_factor(view.shape[2], keys) if problem.pages else keys
    return Descriptor(view, (rows, block_dim(view) if rows == keys else slice_width(view)))


def slice_width(result: View) -> int:
    """The columns that one copy stores: a cache line."""
    return LINE_BYTES // result.dtype.itemsize


def block_dim(view: View) -> int:
    return max(power_of_two_above(view.shape[3]), slice_width(view))


def plan_counter(plan: Plan, problem: AttentionProblem, tiles: int) -> tuple[View, ...]:
    """The tile scheduler's counter, or none if tiles are equal and can be assigned round-robin."""
    is_even = (
        not (problem.sequences or shared.hides_keys(problem)) or tiles <= plan.hardware.sm_count
    )
    return () if is_even else (plan_zeros(plan, (1,), DType.int64),)


def plan_attention(
    plan: Plan, problem: AttentionProblem, selection: Selection, tiling: Sm90Tiling
) -> None:
    from steelkit._backends.cuda.sm90.attention.forward import sm90_attention
    from steelkit._backends.cuda.sm90.attention.producers import Schedule
    from steelkit._backends.cuda.sm90.attention.scores import Parts

    q, out, hardware = problem.q, problem.out, plan.hardware
    batch, heads, queries, _ = q.shape
    head_dim, value_dim = block_dim(q), block_dim(problem.v)
    keys: object
    values: object
    if problem.sequences:  # a block may start at any key, so the keys must be rows
        keys, values = (_keys_argument(problem, x, tiling.keys) for x in (problem.k, problem.v))
        layouts = True, False
    else:
        k_t, v = (
            in_fast_layout(plan, view, queries * problem.group, use_tma=True)
            for view in (problem.k.transpose(), problem.v)
        )
        keys = matrices_argument(k_t, (head_dim, tiling.keys), hardware, use_tma=True)
        values = matrices_argument(v, (tiling.keys, value_dim), hardware, use_tma=True)
        layouts = is_transposed(k_t), is_transposed(v)

    layout = sequences.plan_layout(plan, problem, selection, 1, ROWS, tiling.keys)
    in_l2 = ceil_div(batch * heads, ceil_div(batch * heads, shared.heads_in_l2(problem)))
    order = sequences.tile_order(problem, selection, heads, 1, ROWS, in_l2)
    counter = plan_counter(plan, problem, order.tiles)
    links = tuple(plan.temporary((order.tiles,), DType.int64) for _ in counter)
    # Two slices fit in shared memory. If that is the whole result, one copy needs fewer barriers.
    is_whole = value_dim <= 2 * slice_width(out)
    staged, stored_columns = (1, value_dim) if is_whole else (2, slice_width(out))
    functions, parts = cut_parts(shared.functions(problem), len(problem.operands))
    arguments = {
        "q": Descriptor(q, (WARPGROUP_ROWS, head_dim)),
        "k": keys,
        "v": values,
        "block_mask": plan_block_mask(plan, problem, layout, 1, ROWS, tiling.keys),
        "out": result_argument(problem, out, stored_columns),
        "extras": shared.extras(problem, layout),
        "schedule": Schedule(order, counter, links),
        "layout": layout,
        "rules": shared.rules(problem),
        "unit": shared.unit(problem),
        "TILE": AttentionTile(ROWS, tiling.keys, head_dim, value_dim, True, *layouts),
        "TRAITS": AttentionTraits(tiling.query_stages, tiling.key_stages, staged),
        "FUNCTIONS": functions,
        "PARTS": Parts(*parts),
    }
    traits = f"{dtype_names([q])}_{ROWS}x{tiling.keys}x{head_dim}"
    programs = at_most(order.tiles, hardware.sm_count)
    plan.launches.append(
        Launch(
            sm90_attention,
            traits,
            programs,
            arguments,
            registers=start_registers(),
            contracts=False,
        )
    )
