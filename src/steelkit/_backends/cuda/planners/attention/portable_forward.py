"""Plans for the attention that the portable kernel takes."""

from dataclasses import replace

from steelkit._backends.cuda.hardware import Hardware
from steelkit._backends.cuda.plan import Descriptor, Launch, Plan
from steelkit._backends.cuda.planners.arithmetic import needs_column_major
from steelkit._backends.cuda.planners.attention import arguments as shared
from steelkit._backends.cuda.planners.attention import forward_tiles, merges, sequences
from steelkit._backends.cuda.planners.attention.arguments import ROW_AXES
from steelkit._backends.cuda.planners.attention.block_mask import plan_block_mask
from steelkit._backends.cuda.planners.attention.forward_tiles import AttentionTiling
from steelkit._backends.cuda.planners.attention.sequences import Selection
from steelkit._backends.cuda.planners.matrices import (
    LEAST_BLOCK,
    can_describe,
    in_fast_layout,
    is_transposed,
    matrices_argument,
    pointer_matrices,
)
from steelkit._backends.cuda.planners.operands import divisor, dtype_names, strided
from steelkit._backends.cuda.portable.attention.forward import AttentionTile, attention
from steelkit._backends.cuda.portable.matrices import Arithmetic, Matrices
from steelkit._integers import ceil_div
from steelkit._ir.problems import AttentionProblem
from steelkit._ir.view import View
from steelkit._sizes import at_most

# Up to these, a step of decoding is bound by latency: each program has a block of keys, or a few.
_MOST_SHORT_BYTES, _MOST_SHORT_PACKS = 36 << 20, 64
_SHORT_HEADS = range(32, 257)
_SHORT_KEYS, _SHORT_PROGRAMS_PER_SM = 64, 2


def is_short(problem: AttentionProblem, selection: Selection, hardware: Hardware) -> bool:
    """Whether it is a compiled program's decoding on a small cache, which waits late."""
    q, k, v = problem.q, problem.k, problem.v
    packs = problem.batch * k.shape[1]
    key_bytes = (k.shape[3] + v.shape[3]) * k.dtype.itemsize
    return (
        shared.may_wait_late(problem)
        and hardware.starts_kernels_early
        and selection.is_streamed
        and selection.most_queries == q.shape[2]
        and selection.usual_queries * problem.group <= LEAST_BLOCK
        and all(x.dtype.is_half and x.shape[3] in _SHORT_HEADS for x in (q, k, v))
        and packs <= _MOST_SHORT_PACKS
        and packs * problem.mean_lengths[1] * key_bytes <= _MOST_SHORT_BYTES
    )


def plan_attention(plan: Plan, problem: AttentionProblem, selection: Selection) -> None:
    arithmetic = shared.arithmetic(problem, plan.hardware)
    tiling = forward_tiles.choose_tiling(problem, selection, arithmetic, plan.hardware)
    if waits_late := is_short(problem, selection, plan.hardware):
        resident = _SHORT_PROGRAMS_PER_SM * plan.hardware.sm_count
        tiling = replace(tiling, keys=min(tiling.keys, _SHORT_KEYS), stages=1, resident=resident)
        selection = selection._replace(start_keys=0, least_share_keys=tiling.keys)
    q, splits, packed_heads = problem.q, tiling.splits, tiling.packed_heads
    packs, column_tiles = q.shape[1] // packed_heads, ceil_div(problem.v.shape[3], tiling.value_dim)
    layout = sequences.plan_layout(plan, problem, selection, packed_heads, tiling.rows, tiling.keys)
    in_l2 = at_most(shared.heads_in_l2(problem) // packed_heads, packs * problem.batch)
    order = sequences.tile_order(problem, selection, packs, packed_heads, tiling.rows, in_l2)
    stream = partial = None
    if selection.is_streamed:
        shares = tiling.resident // (packs * column_tiles)
        stream = sequences.stream_of(selection, shares, tiling.keys)
        partial = merges.slots_for(plan, problem, layout, stream, tiling.rows)
    elif splits > 1:
        partial = merges.partial_softmax(plan, problem, problem.out.shape[:3], splits)

    def blocks_of(view: View, *block: int) -> Descriptor | Matrices:
        return matrices_argument(view, (block[0], block[1]), plan.hardware, use_tma=tiling.use_tma)

    keys: Descriptor | Matrices
    values: Descriptor | Matrices
    if layout.table:  # their rows are gathered, wherever they lie
        keys, values = pointer_matrices(problem.k), pointer_matrices(problem.v)
        transposed = True, False
    else:
        k_t, v = _keys_and_values(plan, problem, arithmetic, tiling)
        keys = blocks_of(k_t, tiling.head_dim, tiling.keys)
        values = blocks_of(v, tiling.keys, tiling.value_dim)
        transposed = is_transposed(k_t), is_transposed(v)
    whole_head = tiling.head_dim >= q.shape[3]
    takes_block = tiling.use_tma and whole_head and packed_heads == 1
    takes_block &= can_describe(q, plan.hardware)
    arguments = {
        "q": blocks_of(q, tiling.rows, tiling.head_dim) if takes_block else strided(q, ROW_AXES, 1),
        "k": keys,
        "v": values,
        "block_mask": plan_block_mask(
            plan, problem, layout, packed_heads, tiling.rows, tiling.keys
        ),
        "out": None if splits > 1 else strided(problem.out, ROW_AXES, 1),
        "extras": None if splits > 1 else shared.extras(problem, layout),
        "partial": partial,
        "layout": layout,
        "rules": shared.rules(problem),
        "unit": shared.unit(problem),
        "order": order,
        "stream": stream,
        "splits": divisor(splits),
        "column_tiles": divisor(column_tiles),
        "TILE": AttentionTile(
            tiling.rows,
            tiling.keys,
            tiling.head_dim,
            tiling.value_dim,
            whole_head,
            *transposed,
            shared.hides_keys(problem) or problem.score_mod is not None,
            waits_late,
            *(x.dtype if x.dtype.is_float8 else None for x in (problem.k, problem.v)),
        ),
        "ARITHMETIC": arithmetic,
        "FUNCTIONS": shared.functions(problem),
    }
    programs = (stream.shares * packs if stream else order.tiles * splits) * column_tiles
    names = dtype_names([q, problem.k, problem.v])
    traits = f"{names}_{tiling.rows}x{tiling.keys}x{tiling.head_dim}"
    warps, stages = tiling.warps, tiling.stages
    launch = Launch(attention, traits, programs, arguments, warps, stages, contracts=False)
    if waits_late:
        early = shared.slots_of(layout)
        launch = replace(launch, reads_early=early, triggers_at_start=True)
    plan.launches.append(launch)
    if stream and partial:
        rows = tiling.rows, selection.usual_queries * packed_heads
        merges.plan_merge_of_pieces(plan, problem, partial, layout, stream, *rows, waits_late)
    elif partial:
        merges.plan_merge_of_splits(plan, problem, partial, layout, splits)


def _keys_and_values(
    plan: Plan, problem: AttentionProblem, arithmetic: Arithmetic, tiling: AttentionTiling
) -> list[View]:
    """The right operands of the two products: k transposed, and v."""
    reuse = problem.q.shape[2] * problem.group
    column_major = needs_column_major(arithmetic, plan.hardware)
    return [
        in_fast_layout(plan, view, reuse, use_tma=tiling.use_tma, column_major=column_major)
        for view in (problem.k.transpose(), problem.v)
    ]
