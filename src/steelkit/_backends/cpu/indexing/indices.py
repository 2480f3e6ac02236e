"""Checking a call's indices before any kernel trusts them, and grouping their positions."""

from dataclasses import replace

from steelkit._backends.cpu.indexing.sort import sorted_positions
from steelkit._backends.cpu.plan import Plan
from steelkit._backends.cpu.runtime.interrupts import fail
from steelkit._backends.cpu.runtime.launch import kernel
from steelkit._backends.simd.control import loop, loop_while, when
from steelkit._backends.simd.memory import Tensor
from steelkit._backends.simd.values import Value, Variable, smaller, where
from steelkit._ir.dtypes import DType
from steelkit._ir.problems import GroupProblem
from steelkit._ir.view import View


def add_check(plan: Plan, what: str, indices: View, count: int, in_order: bool = False) -> None:
    errors = (
        f"{what} has {{}} at position {{}}, but with {{}} matrices an index must be from 0 to {{}}",
        f"{what} has {{}} after {{}} at position {{}}, so it is not sorted; "
        "sort it, or leave out sorted_indices=True",
    )
    launch = check_indices(1, 1, indices.size, count, indices, in_order=in_order)
    plan.launches.append(replace(launch, errors=errors))


@kernel
def check_indices(
    item: Value, size: Value, count: Value, indices: Tensor, *, in_order: bool
) -> None:
    for position in loop(0, size):
        index = indices[position].load()
        with when(index.to(DType.uint64) >= count.to(DType.uint64)):  # or it is negative
            fail(0, index, position, count, count - 1)
    for position in loop(1, size) if in_order else ():
        before, index = indices[position - 1].load(), indices[position].load()
        with when(index < before):
            fail(1, index, before, position)


def add_to(plan: Plan, problem: GroupProblem) -> None:
    """A bad index raises, so the groups' `faults` are never written or read."""
    groups, size, order = problem.groups, problem.indices.size, problem.order
    add_check(plan, problem.what, problem.indices, groups.count, in_order=order is None)
    if order:
        spare = plan.temporary((2 * size,), DType.int64)
        arrays = problem.indices, spare, groups.keys, order, problem.places
        plan.launches.append(sort_indices(1, 1, size, groups.count, *arrays))
    arguments = size, groups.bounds.shape[0], groups.keys, groups.bounds
    plan.launches.append(find_groups(1, 1, *arguments, is_sparse=groups.is_sparse))


@kernel
def sort_indices(
    item: Value,
    size: Value,
    count: Value,
    indices: Tensor,
    spare: Tensor,
    keys: Tensor,
    order: Tensor,
    places: Tensor | None,
) -> None:
    found = sorted_positions(size, lambda at: indices[at].load().to(DType.int64), count - 1, spare)
    for rank in loop(0, size):
        order[rank].store(position := found[rank].load())
        keys[rank].store(indices[position].load())
        if places is not None:
            places[position].store(rank)


@kernel
def find_groups(
    item: Value, size: Value, ranges: Value, keys: Tensor, bounds: Tensor, *, is_sparse: bool
) -> None:
    """Among sparse groups, each index's first position gets its range, and the rest empty ones."""

    def key_at(position: Value) -> Value:
        return keys[smaller(position, size - 1)].load().to(DType.int64)  # type: ignore[no-any-return]

    stop = Variable(0)
    for number in loop(0, ranges):
        start, key = (number, key_at(number)) if is_sparse else (stop.value, number)
        is_first = start == stop.value
        for _ in loop_while(lambda: (stop.value < size) & (key_at(stop.value) == key)):
            stop.value += 1
        bounds[number, 0].store(start)
        bounds[number, 1].store(where(is_first, stop.value, start))
