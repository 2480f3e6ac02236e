"""Plans for the attention that `sm90_attention` can take, and its tile rules."""

from dataclasses import dataclass

from steelkit._backends.cuda.hardware import LINE_BYTES, WARPGROUP_ROWS, Hardware
from steelkit._backends.cuda.plan import Descriptor, Launch, Plan
from steelkit._backends.cuda.planners.attention import arguments as shared
from steelkit._backends.cuda.planners.attention.block_mask import plan_block_mask
from steelkit._backends.cuda.planners.attention.score_parts import cut_parts
from steelkit._backends.cuda.planners.elementwise import plan_zeros
from steelkit._backends.cuda.planners.matrices import (
    can_describe,
    can_store_by_tma,
    in_fast_layout,
    is_transposed,
    matrices_argument,
    reaches_tma,
)
from steelkit._backends.cuda.planners.operands import dtype_names
from steelkit._backends.cuda.portable.attention.forward import AttentionTile
from steelkit._backends.cuda.sm90.traits import AttentionTraits, start_registers
from steelkit._integers import ceil_div, power_of_two_above
from steelkit._ir.dtypes import DType
from steelkit._ir.problems import AttentionProblem
from steelkit._ir.view import View
from steelkit._sizes import at_most

ROWS = 2 * WARPGROUP_ROWS

_MAX_HEAD_DIM = 256
_LEAST_QUERIES = 96  # fewer fill tiles better when a group's heads are packed
_LEAST_KEYS_TO_SPLIT = 1024


@dataclass(frozen=True)
class Sm90Tiling:
    keys: int
    query_stages: int
    key_stages: int


def choose_tiling(problem: AttentionProblem, hardware: Hardware) -> Sm90Tiling | None:
    """None if the portable kernel must be used, or is the faster."""
    q, k, v, out = problem.q, problem.k, problem.v, problem.out
    head, reuse = max(q.shape[3], v.shape[3]), q.shape[2] * problem.group
    is_possible = (
        hardware.has_gluon
        and q.dtype is k.dtype is v.dtype
        and q.dtype.is_half
        and head <= _MAX_HEAD_DIM
        and can_describe(q, hardware)
        and reaches_tma(k, reuse, hardware)
        and reaches_tma(v, reuse, hardware)
        and can_store_by_tma(out, hardware)
    )
    leaves_idle = 3 * _count_tiles(problem) <= hardware.sm_count
    needs_splits = leaves_idle and shared.keys_reached(problem) >= _LEAST_KEYS_TO_SPLIT
    if not is_possible or q.shape[2] < _LEAST_QUERIES or needs_splits:
        return None
    if head > 128:
        return Sm90Tiling(keys=64, query_stages=1, key_stages=2)
    return Sm90Tiling(keys=128, query_stages=2, key_stages=2 if head > 64 else 3)


def _count_tiles(problem: AttentionProblem) -> int:
    batch, heads, queries, _ = problem.q.shape
    return batch * heads * ceil_div(queries, ROWS)


def slice_width(result: View) -> int:
    """The columns that one copy stores: a cache line."""
    return LINE_BYTES // result.dtype.itemsize


def block_dim(view: View) -> int:
    return max(power_of_two_above(view.shape[3]), slice_width(view))


def plan_counter(plan: Plan, problem: AttentionProblem, tiles: int) -> tuple[View, ...]:
    """The tile scheduler's counter, or none if tiles are equal and can be assigned round-robin."""
    is_even = not shared.hides_keys(problem) or tiles <= plan.hardware.sm_count
    return () if is_even else (plan_zeros(plan, (1,), DType.int64),)


def plan_attention(plan: Plan, problem: AttentionProblem, tiling: Sm90Tiling) -> None:
    from steelkit._backends.cuda.sm90.attention.forward import sm90_attention
    from steelkit._backends.cuda.sm90.attention.producers import Schedule
    from steelkit._backends.cuda.sm90.attention.scores import Parts

    q, out, hardware = problem.q, problem.out, plan.hardware
    batch, heads, queries, _ = q.shape
    k_t, v = (
        in_fast_layout(plan, view, queries * problem.group, use_tma=True)
        for view in (problem.k.transpose(), problem.v)
    )
    head_dim, value_dim = block_dim(q), block_dim(v)

    tiles = _count_tiles(problem)
    counter = plan_counter(plan, problem, tiles)
    links = tuple(plan.temporary((tiles,), DType.int64) for _ in counter)
    groups = ceil_div(batch * heads, shared.heads_in_l2(problem))
    layouts = is_transposed(k_t), is_transposed(v)
    # Two slices fit in shared memory. If that is the whole result, one copy needs fewer barriers.
    is_whole = value_dim <= 2 * slice_width(out)
    staged, stored_columns = (1, value_dim) if is_whole else (2, slice_width(out))
    functions, parts = cut_parts(shared.functions(problem), len(problem.operands))
    arguments = {
        "q": Descriptor(q, (WARPGROUP_ROWS, head_dim)),
        "k": matrices_argument(k_t, (head_dim, tiling.keys), hardware, use_tma=True),
        "v": matrices_argument(v, (tiling.keys, value_dim), hardware, use_tma=True),
        "block_mask": plan_block_mask(plan, problem, 1, ROWS, tiling.keys),
        "out": Descriptor(out, (WARPGROUP_ROWS, stored_columns)),
        "extras": shared.extras(problem),
        "schedule": Schedule(batch * heads, ceil_div(batch * heads, groups), tiles, counter, links),
        "layout": shared.kv_layout(problem, packed_heads=1),
        "rules": shared.rules(problem),
        "unit": shared.exponent_scale(problem) or 1.0,
        "TILE": AttentionTile(ROWS, tiling.keys, head_dim, value_dim, True, *layouts),
        "TRAITS": AttentionTraits(tiling.query_stages, tiling.key_stages, staged),
        "FUNCTIONS": functions,
        "PARTS": Parts(*parts),
    }
    traits = f"{dtype_names([q])}_{ROWS}x{tiling.keys}x{head_dim}"
    programs = at_most(tiles, hardware.sm_count)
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
