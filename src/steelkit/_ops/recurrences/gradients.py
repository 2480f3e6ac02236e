"""The gradient of a recurrence is another, which runs the other way on the state's gradient.

No state is saved. A first pass stores one for each chunk of steps, from which the second computes
the chunk's own again. So a decay is never divided by.
"""

from dataclasses import replace

from steelkit._ir.expr.arrays import as_function, read
from steelkit._ir.expr.derivatives import gradients_of_nodes, has_choice, has_gate, zero_like
from steelkit._ir.expr.expressions import Expression, constant, nodes_of, to_graph
from steelkit._ir.problems import DeltaRule, RecurrenceProblem
from steelkit._ir.problems.recurrences import ROW, TIME, varies_along_row, with_columns_innermost
from steelkit._ir.problems.rows import nodes_per_row
from steelkit._ir.view import Operand, View, first_along
from steelkit._ops.recurrences.lowering import state_leaves, step_function
from steelkit._ops.tape.tape import NotDifferentiable, Tape
from steelkit._runtime.builder import Builder


def pull_back_recurrence(tape: Tape, problem: RecurrenceProblem) -> None:
    if problem.replay or problem.checkpoints:
        raise NotDifferentiable(
            "a second derivative through a recurrence is not supported; detach its inputs, or "
            "write it with sk.scan"
        )
    builder, shape, dtypes = tape.builder, problem.shape, problem.state_dtypes
    saved = _with_checkpoints(tape, problem)
    floats = [at for at, dtype in enumerate(dtypes) if dtype.is_float]
    wanted = [(at, view) for at, view in enumerate(problem.inputs) if tape.wants(view)]
    # An input that is the same at each step has its terms added up in one more part of the state.
    steady = [(at, view) for at, view in wanted if shape[TIME] > 1 and not view.strides[TIME]]
    carried = state_leaves([*(dtypes[at] for at in floats), *(x.dtype.widened for _, x in steady)])
    of_state, of_inputs = _gradients(
        tape, problem, dict(zip(floats, carried, strict=False)), len(carried)
    )

    new = [of_state[at] for at in floats]
    new += [x + of_inputs[at] for x, (at, _) in zip(carried[len(floats) :], steady, strict=True)]
    varies = [*[True] * len(floats), *(varies_along_row(view) for _, view in steady)]
    final = [_state_array(builder, shape, x, flag) for x, flag in zip(new, varies, strict=True)]
    starts = tape.read_gradients(problem.final[at] for at in floats)
    starts += [constant(0, x.dtype) for x in carried[len(floats) :]]
    if not final:  # a Problem has its shape from them
        new = starts = [constant(0, dtypes[0])]
        final = [_state_array(builder, shape, new[0], False)]

    results, sums, targets = [], [], {}
    for at, view in wanted:
        if (at, view) in steady or of_inputs[at].is_constant(0):
            continue
        targets[view] = target = tape.target(view.without_repeats()).broadcast_to(shape)
        if any(
            axis < len(shape) + TIME and axis not in problem.sequence_axes
            for axis in view.broadcast_axes
        ):
            sums.append((target, of_inputs[at]))
            continue
        if problem.sequences:  # they may leave out some steps
            builder.clear(target.without_repeats())
        results.append((target, of_inputs[at].to(target.dtype)))

    # The replayed step's inputs come first, so that both Graphs can take the same list.
    values, count = [*new, *(value for _, value in (*results, *sums))], len(final) + len(dtypes)
    inputs = tuple(dict.fromkeys([*saved.inputs, *step_function(values, count)[1]]))
    backward = RecurrenceProblem(
        to_graph(values, [*range(count), *inputs]),
        *as_function(starts),
        inputs,
        tuple(view for view, _ in results),
        tuple(x.broadcast_to(shape) for x in final),
        not problem.reverse,
        tuple(view for view, _ in sums),
        saved.checkpoints,
        saved,
        saved.sequences,
        _backward_rule(tape, problem.delta_rule, targets),
    )
    tape.emit(backward)

    for (_, view), total in zip(steady, final[len(floats) :], strict=False):
        tape.add(
            [first_along(view, [TIME] if varies_along_row(view) else [TIME, ROW])], [read(total)]
        )
    initial: list[Operand] = [first_along(x, [TIME]) for x in problem.initial]
    by_part = dict(zip(floats, map(read, final), strict=False))
    gradients = [by_part.get(at, constant(0, dtype)) for at, dtype in enumerate(dtypes)]
    tape.add(initial, tape.pull_back(problem.seed, tape.read(initial), gradients))


def _with_checkpoints(tape: Tape, problem: RecurrenceProblem) -> RecurrenceProblem:
    """The forward pass again, for its checkpoints alone."""
    builder, shape, step = tape.builder, problem.shape, problem.step
    state = state_leaves(problem.state_dtypes)
    values = nodes_of(step, [*state, *tape.read(problem.inputs)])
    graph, inputs = step_function([values[at] for at in step.outputs[: len(state)]], len(state))
    rule = problem.delta_rule
    problem = replace(problem, delta_rule=rule and DeltaRule(rule.inputs, None))
    return replace(
        problem.with_each(tape.value),
        step=graph,
        inputs=inputs,
        results=(),
        final=tuple(_state_array(builder, shape, x, True).broadcast_to(shape) for x in state),
        checkpoints=problem.new_checkpoints(builder.temporary),
    )


def _backward_rule(
    tape: Tape, rule: DeltaRule | None, targets: dict[View, View]
) -> DeltaRule | None:
    """Both of its passes have the same inputs, so that a back end chooses one kernel for both."""
    if rule is None:
        return None
    d_out = tape.gradient(rule.out) if rule.out and tape.is_reached(rule.out) else None
    inputs, gradients = rule.inputs, tuple(x and targets.get(x) for x in rule.inputs[:5])
    return DeltaRule(tuple(x and tape.value(x) for x in inputs), d_out, gradients)


def _gradients(
    tape: Tape, problem: RecurrenceProblem, of_new_state: dict[int, Expression], first: int
) -> tuple[list[Expression], list[Expression]]:
    """Of one step's state and inputs. Its state's leaves are numbered from `first` on."""
    graph, state = problem.step, state_leaves(problem.state_dtypes, max(first, 1))
    arguments = [*state, *tape.read(problem.inputs)]
    gradients = [of_new_state.get(at, zero_like(x)) for at, x in enumerate(state)]
    gradients += tape.read_gradients(problem.results)
    per_row = nodes_per_row(graph, [*map(varies_along_row, (*problem.final, *problem.inputs))])
    outputs = enumerate((*problem.final, *problem.results))
    totals = [number for number, view in outputs if not varies_along_row(view)]
    # A later step's choice may leave no gradient for an earlier step whose slope is not finite.
    are_gated = tape.is_gated or has_choice(graph)
    of_nodes = gradients_of_nodes(
        graph, nodes_of(graph, arguments), gradients, are_gated, per_row, totals
    )
    tape.is_gated |= has_gate(graph)
    by_number = {int(x.value): of_nodes[at] for at, x in enumerate(graph.nodes) if x.op == "input"}
    found = [by_number.get(at, zero_like(x)) for at, x in enumerate(arguments)]
    return found[: len(state)], found[len(state) :]


def _state_array(builder: Builder, shape: tuple[int, ...], like: Expression, varies: bool) -> View:
    one_step = *shape[:TIME], 1, shape[ROW] if varies else 1
    return with_columns_innermost(builder.temporary, one_step, like.dtype)
