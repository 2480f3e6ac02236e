"""Cuts sequences into *pieces*: blocks of their rows, or splits of their keys.

An item of a kernel is one piece of one key head. In a dense batch every sequence has as many
pieces. Otherwise a launch lists them, and so decides how many items the next launch has.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from steelkit._backends.cpu.attention import cuts
from steelkit._backends.cpu.attention.kv_layout import KVLayout
from steelkit._backends.cpu.attention.traits import KEY_TILE
from steelkit._backends.cpu.plan import ENOUGH_ITEMS, MIN_TASK_WORK, Plan
from steelkit._backends.cpu.runtime.launch import RunTimeCount, kernel
from steelkit._backends.simd.control import loop, split_off, unravel, when
from steelkit._backends.simd.memory import Tensor
from steelkit._backends.simd.values import Value, Variable, larger, smaller, where
from steelkit._integers import ceil_div, round_up
from steelkit._ir.dtypes import DType
from steelkit._ir.problems import AttentionProblem
from steelkit._ir.view import View
from steelkit._sizes import at_least, at_most

_MIN_SPLIT_KEYS = 256  # of all the heads of a run together
_FIELDS = 3  # of an entry of a list: the sequence, the entry of its first piece, and their count


class Piece(NamedTuple):
    batch: Value
    key_head: Value
    number: Value
    total: Value  # of its sequence
    first: Value  # the place of its sequence's first piece, among those of all sequences


class Pieces(NamedTuple):
    """What a planner knows of them."""

    items: int | RunTimeCount
    argument: tuple[Any, ...]  # for `locate`
    most: int  # for one key head

    @staticmethod
    def alike(batch: int, heads: int, count: int, items_for_each: int = 1) -> "Pieces":
        return Pieces(batch * heads * count * items_for_each, (None, (batch, heads, count)), count)

    def grain(self, plan: Plan, work: int) -> int:
        """Listed items are uneven, so their tasks are as small as is worthwhile."""
        if isinstance(self.items, RunTimeCount):
            return ceil_div(MIN_TASK_WORK, work)
        return plan.grain(self.items, work)


def locate(item: Value, argument: Sequence[Any]) -> Piece:
    entries, grid = argument
    if entries is None:
        batch, key_head, number = unravel(item, grid)
        return Piece(batch, key_head, number, grid[2], batch * grid[2])
    batch, first, count = (entries[item // grid, at].load() for at in range(_FIELDS))
    return Piece(batch, *split_off(item - first * grid, count), count, first)


def in_blocks(
    plan: Plan,
    problem: AttentionProblem,
    table: View | None,
    block_rows: int,
    *,
    heads: int,
    least_queries: int = 1,
) -> Pieces:
    """Listed sequences with fewer than `least_queries` have none."""
    if table is None:
        count = ceil_div(problem.q.shape[2] * problem.group, block_rows)
        return Pieces.alike(problem.batch, heads, count)
    most = problem.most_row_tiles(problem.group, block_rows)
    entries, items = (plan.temporary(shape, DType.int64) for shape in [(most, _FIELDS), (1,)])
    sizes = problem.batch, heads, problem.group, block_rows, least_queries
    layout = KVLayout.arguments(problem, table)
    plan.launches.append(list_blocks(1, 1, sizes, layout, entries, items))
    return Pieces(RunTimeCount(items, most * heads), (entries, heads), most)


@kernel
def list_blocks(
    item: Value, sizes: Sequence[Value], kv_layout: Sequence[Any], entries: Tensor, items: Tensor
) -> None:
    (batch, heads, group, block_rows, least_queries), listed = sizes, Variable(0)
    for number in loop(0, batch):
        queries = KVLayout(kv_layout, number).queries
        with when(queries >= least_queries):
            _append(entries, listed, number, ceil_div(queries * group, block_rows))
    items[0].store(listed.value * heads)


def in_splits(
    plan: Plan,
    problem: AttentionProblem,
    table: View | None,
    most_queries: int,
    runs: int,
    run_heads: int,
) -> tuple[Pieces, Pieces | None]:
    """The splits of sequences that have up to `most_queries`, with an item for each of the `runs`.

    If any sequence may have several, there is also an item for each query head to merge them. The
    splits depend on the arguments alone, so the bits do not depend on the thread count.
    """
    batch, heads = problem.batch, problem.q.shape[1]
    fixed = cuts.most_for(problem.most_keys) if problem.is_invariant else None
    least = round_up(ceil_div(_MIN_SPLIT_KEYS, run_heads), KEY_TILE)
    if table is None:
        (lowest, highest), queries = problem.diagonals, problem.q.shape[2]
        seen = at_least(at_most(highest + queries, problem.most_keys) - at_least(lowest, 0), 1)
        wanted = ceil_div(ENOUGH_ITEMS, batch * runs)
        keys = round_up(at_least(ceil_div(seen, wanted), least), KEY_TILE)
        splits = Pieces.alike(batch, runs, fixed or ceil_div(seen, keys))
        merges = Pieces(batch * heads, (None, (batch, heads, 1)), batch * splits.most)
        return splits, merges if splits.most > 1 else None

    wanted = ceil_div(ENOUGH_ITEMS, runs)
    most, most_merged = (batch * fixed,) * 2 if fixed else (batch + wanted, 2 * wanted)
    shapes = (most, _FIELDS), (1,), (1,)
    entries, items, merged = (plan.temporary(shape, DType.int64) for shape in shapes)
    sizes = batch, most_queries, wanted, least, runs, heads
    layout = KVLayout.arguments(problem, table)
    counts = items, merged
    plan.launches.append(list_splits(1, 1, sizes, layout, entries, counts, is_fixed=bool(fixed)))
    return (
        Pieces(RunTimeCount(items, most * runs), (entries, runs), most),
        Pieces(RunTimeCount(merged, most_merged * heads), (entries, heads), most_merged),
    )


def seen_keys(layout: KVLayout) -> tuple[Value, Value]:
    """The first key in the diagonal range of any query, and how many follow."""
    lowest, highest = layout.diagonals
    start = larger(lowest, 0)
    return start, larger(smaller(highest + layout.queries, layout.keys) - start, 0)


@kernel
def list_splits(
    item: Value,
    sizes: Sequence[Value],
    kv_layout: Sequence[Any],
    entries: Tensor,
    counts: Sequence[Tensor],
    *,
    is_fixed: bool,
) -> None:
    """A split has an equal share of all the live keys, or else lies between fixed `cuts`.

    Sequences that have several come first.
    """
    batch, most_queries, wanted, least, items_for_each, merges_for_each = sizes

    def live_keys(number: Value) -> Value:
        """0 only for a sequence that is left out."""
        layout = KVLayout(kv_layout, number)
        is_taken = (layout.queries > 0) & (layout.queries <= most_queries)
        return where(is_taken, larger(seen_keys(layout)[1], 1), 0)

    total, listed = Variable(0), Variable(0)
    for number in loop(0, batch):
        total.value += live_keys(number)
    split_keys = larger(ceil_div(total.value, wanted), least)
    for takes_long in (True, False):
        for number in loop(0, batch):
            count = ceil_div(live_keys(number), split_keys)
            if is_fixed:
                first, seen = seen_keys(KVLayout(kv_layout, number))
                count = where(count > 0, cuts.count_for(where(seen > 0, first + seen, 0)), 0)
            with when((count > 1) == takes_long):
                _append(entries, listed, number, count)
        counts[takes_long][0].store(
            listed.value * (merges_for_each if takes_long else items_for_each)
        )


def _append(entries: Tensor, listed: Variable, sequence: Value, count: Value) -> None:
    first = listed.value
    for entry in loop(first, first + count):
        for at, value in enumerate((sequence, first, count)):
            entries[entry, at].store(value)
    listed.value += count
