"""From a step that is written as Expressions to a RecurrenceProblem."""

from collections.abc import Sequence

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.arrays import as_function, in_memory_order
from steelkit._ir.expr.expressions import Expression, leaf, meanings, to_graph
from steelkit._ir.expr.graph import Graph
from steelkit._ir.problems import DeltaRule, RecurrenceProblem
from steelkit._ir.view import Operand, Shape, View
from steelkit._ops.tape.tape import Assignments, write
from steelkit._runtime.builder import Builder

MAX_ROW, MAX_STATE = 4096, 16384  # values of a row, and of all the parts of its state together


def state_leaves(dtypes: Sequence[DType], first: int = 0) -> list[Expression]:
    """They stand for the state. All other leaves of a step stand for operands."""
    return [leaf(dtype, number) for number, dtype in enumerate(dtypes, first)]


def step_function(values: Sequence[Expression], count: int) -> tuple[Graph, tuple[Operand, ...]]:
    """The Graph that takes `count` values of states, and then the operands that it reads."""
    inputs = in_memory_order([x for x in meanings(values) if not isinstance(x, int)])
    return to_graph(values, [*range(count), *inputs]), inputs


def emit_recurrence(
    builder: Builder,
    shape: Shape,
    initial: Sequence[Expression],
    final: Assignments,
    results: Assignments,
    reverse: bool = False,
    sequences: Sequence[View] = (),
    delta_rule: DeltaRule | None = None,
) -> None:
    """`final` has each part's array and its next value. Arrays broadcast to the `shape`, which has
    any kept axes, time and a row.
    """
    *kept, steps, row = shape
    if row > MAX_ROW or row * len(final) > MAX_STATE:
        raise ValueError(
            f"the state has {len(final)} parts in rows of {row:,}, but a row may have at most "
            f"{MAX_ROW:,} values, and all its parts {MAX_STATE:,}; run the steps one by one"
        )
    if row == 0 and any(view.size for view, _ in results):
        raise ValueError("the axis that the step reduces along is empty, but needs an element")
    if 0 in kept or row == 0:
        return
    if steps == 0:
        write(builder, zip([view for view, _ in final], initial, strict=True))
        return
    step, inputs = step_function([value for _, value in (*final, *results)], len(final))
    outputs, last = (tuple(view for view, _ in group) for group in (results, final))
    seed, starts = as_function(initial)
    problem = RecurrenceProblem(
        step,
        seed,
        starts,
        inputs,
        outputs,
        last,
        reverse,
        sequences=(*sequences,),
        delta_rule=delta_rule,
    )
    builder.problems.append(problem.with_each(lambda x: x.broadcast_to(shape)).arranged())
