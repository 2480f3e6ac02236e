"""Plans an AttentionProblem: `attention` for sequences of many queries, and `decode` for few.

A ragged batch may have both kinds. A kernel is then compiled only once some sequence needs it.
"""

from steelkit._backends.cpu.attention import block_mask, pieces, sequences
from steelkit._backends.cpu.attention.decoding import decode
from steelkit._backends.cpu.attention.decoding_rows import Run
from steelkit._backends.cpu.attention.epilogue import Epilogue, merge_splits
from steelkit._backends.cpu.attention.forward import attention
from steelkit._backends.cpu.attention.kv_layout import KVLayout
from steelkit._backends.cpu.attention.score_matrix import ScoreMatrix
from steelkit._backends.cpu.attention.strips import MAX_STRIPS
from steelkit._backends.cpu.attention.traits import KEY_TILE, Functions, Traits
from steelkit._backends.cpu.plan import ENOUGH_ITEMS, FMAS_FOR_EACH_READ, MIN_TASK_WORK, Plan
from steelkit._backends.simd.target import Target
from steelkit._integers import ceil_div, clamp
from steelkit._ir.problems import AttentionProblem
from steelkit._ir.view import View
from steelkit._sizes import at_most

# A run's present and next tiles of k and v should take a small part of L2.
_MOST_RUN_HEADS, _RUN_TILE_BYTES, _LEAST_RUN_KEYS = 8, 64 << 10, 16


def most_decoded_queries(problem: AttentionProblem, target: Target) -> int:
    """`decode` takes the sequences whose rows fit in one vector."""
    return target.lanes(problem.accumulator) // problem.group


def add_to(plan: Plan, problem: AttentionProblem) -> None:
    tile = (8, 2) if plan.hardware.vector_registers >= 32 else (4, 3)
    traits, few = (
        Traits.of(problem, plan.hardware, *tile),
        most_decoded_queries(problem, plan.hardware),
    )
    table = sequences.add_table(plan, problem, traits.strip_rows)
    for output, value in problem.fill_values:
        sequences.add_filling(plan, problem.query_bounds, output, value)
    all_have_few = problem.q.shape[2] <= few
    if all_have_few or (problem.query_bounds and few > 0):
        _add_decode(plan, problem, table, at_most(few, problem.q.shape[2]))
    if not all_have_few:
        _add_prefill(plan, problem, table, traits, few + 1)


def _add_prefill(
    plan: Plan, problem: AttentionProblem, table: View | None, traits: Traits, least_queries: int
) -> None:
    key_heads, (queries, keys) = problem.k.shape[1], problem.mean_lengths
    # A strip's results do not depend on its block, so the blocks may follow the number of cores.
    all_strips = key_heads * problem.most_row_tiles(problem.group, traits.strip_rows)
    strips = at_most(ceil_div(all_strips, 4 * plan.hardware.cores), MAX_STRIPS)
    block_rows = traits.strip_rows * strips
    kinds = block_mask.add_to(plan, problem, table, traits.strip_rows)
    blocks = pieces.in_blocks(
        plan, problem, table, block_rows, heads=key_heads, least_queries=least_queries
    )
    rows = at_most(queries * problem.group, block_rows)
    fmas = rows * keys * (traits.head_dim + traits.value_dim)
    launch = attention(
        blocks.items,
        # Tasks are as small as is worthwhile, since masks make the items very uneven.
        ceil_div(MIN_TASK_WORK, fmas // FMAS_FOR_EACH_READ + 1),
        blocks.argument,
        block_rows,
        ScoreMatrix.arguments(problem, table),
        problem.scale,
        (problem.q, problem.k, problem.v, kinds),
        Epilogue.arguments(problem),
        functions=Functions.of(problem),
        traits=traits,
        has_cuts=problem.is_invariant,
    )
    plan.launches.append(launch)


def _run_of(k: View, row_tiles: int, in_order: bool) -> Run:
    _, key_heads, _, size = k.shape
    single = Run(row_tiles, in_order=in_order)
    if k.strides[1] != size:
        return single
    fitting = _RUN_TILE_BYTES // (int(size) * k.dtype.itemsize)
    most = min(fitting // _LEAST_RUN_KEYS, _MOST_RUN_HEADS)
    heads = next((count for count in range(most, 1, -1) if key_heads % count == 0), 1)
    if single.in_order:  # which has whole tiles
        return single._replace(heads=heads)
    keys = clamp(fitting // heads // _LEAST_RUN_KEYS * _LEAST_RUN_KEYS, _LEAST_RUN_KEYS, KEY_TILE)
    return Run(row_tiles, heads, keys) if heads > 1 else single


def _add_decode(
    plan: Plan, problem: AttentionProblem, table: View | None, most_queries: int
) -> None:
    (batch, heads, _, head_dim), value_dim = problem.q.shape, problem.v.shape[3]
    queries, keys = problem.mean_lengths
    # Beside long sequences, the short ones most likely have one query.
    rows = problem.group * (queries if queries <= most_queries else 1)
    registers = plan.hardware.vector_registers
    tile_rows = int(ceil_div(rows, ceil_div(rows, registers // 4)))
    tile_columns = 4 if (tile_rows + 1) * 4 < registers else 2
    traits = Traits.of(problem, plan.hardware, tile_rows, tile_columns)

    run = _run_of(problem.k, int(ceil_div(rows, tile_rows)), problem.is_invariant)
    runs = problem.k.shape[1] // run.heads
    splits, merges = pieces.in_splits(plan, problem, table, most_queries, runs, run.heads)
    partials = merges and plan.temporary(
        (merges.most, heads, most_queries, value_dim + 2), traits.dtype
    )
    lowest, highest = problem.diagonals
    seen = clamp(highest - lowest + queries, 1, keys)
    work = (
        ceil_div(seen, 1 if table else splits.most)
        * run.heads
        * run.row_tiles
        * (head_dim + value_dim)
    )
    outputs, most_items = (
        Epilogue.arguments(problem),
        ENOUGH_ITEMS if table else batch * runs * splits.most,
    )
    launch = decode(
        splits.items,
        # Splits are about equal, and each prefetches the start of the next.
        1 if table and work >= MIN_TASK_WORK else plan.grain(most_items, work),
        splits.argument,
        ScoreMatrix.arguments(problem, table),
        problem.scale,
        (problem.q, problem.k, problem.v),
        partials,
        None if partials and not table else outputs,
        functions=Functions.of(problem),
        traits=traits,
        run=run,
    )
    plan.launches.append(launch)
    if merges:
        count = None if table else splits.most
        grain = merges.grain(plan, queries * (count or 1) * value_dim)
        arguments = (count, value_dim), KVLayout.arguments(problem, table), partials, outputs
        launch = merge_splits(merges.items, grain, merges.argument, *arguments, width=traits.width)
        plan.launches.append(launch)
