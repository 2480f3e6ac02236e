"""The gradient of a product whose rows are folded. Each chunk is stored, and has its own Tape."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from steelkit._ir.expr.arrays import read
from steelkit._ir.problems import Problem, ProductProblem, with_operands
from steelkit._ir.view import View, only_views
from steelkit._ops.tape.tape import Tape, write
from steelkit._runtime.builder import Builder

# From Problems and the wanted arrays to simplified Problems, their active slots, and their rules.
Differentiate: TypeAlias = Callable[
    [Builder, Sequence[Problem], Sequence[View]],
    tuple[Sequence[Problem], set[int], Callable[[Tape], None]],
]


def pull_back_in_chunks(tape: Tape, problem: ProductProblem, differentiate: Differentiate) -> None:
    builder, chunks = tape.builder, problem.chunks(problem.sizes[1])
    inputs = problem.a, problem.b, *problem.operands
    targets = {at: tape.target(x.without_repeats()) for at, x in enumerate(inputs) if tape.wants(x)}
    seeds = [tape.gradient(x) if tape.is_reached(x) else None for x in problem.outputs]
    sums: dict[int, View] = {}  # over the chunks so far, for the inputs that they share
    for number, place in enumerate(chunks, 1):
        chunk, axis = problem.narrow(*place), place[0]
        shared = [at for at, x in targets.items() if x.shape[axis] == 1]
        if 1 in targets and 1 not in shared and chunk.b is problem.b:  # it has no axis of rows
            shared.append(1)
        own_seeds = [seed and seed.narrow(*place) for seed in seeds]
        found = _of_chunk(tape, chunk, own_seeds, [*targets], shared, differentiate)
        for (at, target), gradient in zip(targets.items(), found, strict=True):
            value = read(gradient) + read(sums[at]) if at in sums else read(gradient)
            if at not in shared:
                target = target.narrow(*place)
            elif number < len(chunks):
                target = sums[at] = builder.temporary_like(gradient, gradient.dtype)
            write(builder, [(target, value)])


def _of_chunk(
    outer: Tape,
    chunk: ProductProblem,
    seeds: Sequence[View | None],
    wanted: Sequence[int],
    shared: Sequence[int],
    differentiate: Differentiate,
) -> list[View]:
    """The gradients of the inputs at the places `wanted`. The `shared` ones are not rounded.

    The totals are computed again too, since another kernel's extremum may equal no element here.
    """
    assert chunk.totals
    builder, values = outer.builder, dict[int, View]()

    def as_whole(x: Any) -> Any:
        """In a slot of its own, so that the Tape takes the chunk for the whole array."""
        if not isinstance(x, View):
            return x
        alias = builder.placeholder(x)
        values[alias.slot] = outer.value(x)
        return alias

    def stored(x: Any) -> Any:
        value = values.get(x.slot)
        return replace(x, slot=value.slot, aligned=value.aligned) if value else x

    a, b, *operands = inputs = [*map(as_whole, (chunk.a, chunk.b, *chunk.operands))]
    totals = [builder.temporary(x.without_repeats().shape, x.dtype) for x in chunk.outputs]
    outputs = tuple(x.broadcast_to(chunk.out.shape) for x in totals)
    chunk = replace(
        chunk, a=a, b=b, operands=(*operands,), totals=replace(chunk.totals, outputs=outputs)
    )
    product = builder.temporary(chunk.out.shape, chunk.accumulator)
    wholes = [inputs[at].without_repeats() for at in wanted]
    problems, active, pull_back = differentiate(
        builder, [chunk.into(product), chunk.from_stored(product)], wholes
    )
    builder.problems += (with_operands(problem, stored) for problem in problems)

    fresh = (builder.allocations.get(slot) for slot in active)
    tape = Tape(builder, {x.slot: x for x in only_views([*fresh, *wholes])}, values, active)
    tape.is_gated = outer.is_gated
    tape.gradient_dtypes |= {inputs[at].slot: inputs[at].dtype.widened for at in shared}
    for total, seed in zip(totals, seeds, strict=True):
        if seed and tape.wants(total):
            tape.seed(total, seed.narrow(-1, 0, 1))
    pull_back(tape)
    outer.is_gated = tape.is_gated
    return [*map(tape.total, wholes)]
