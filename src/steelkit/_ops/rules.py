"""Which rule differentiates which Problem, and what must first be restated for it."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, assert_never

from steelkit._ir import problems as ir
from steelkit._ir.formats import Packed
from steelkit._ir.view import View, only_views
from steelkit._ops.attention import gradients as attention
from steelkit._ops.attention.attending import with_statistics
from steelkit._ops.folded import gradients as folded
from steelkit._ops.folded import losses
from steelkit._ops.folds.gradients import reductions, scans
from steelkit._ops.gathered import gradients as gathered
from steelkit._ops.products import gradients as products
from steelkit._ops.quantized import gradients as quantized
from steelkit._ops.recurrences import gradients as recurrences
from steelkit._ops.rows import gradients as rows
from steelkit._ops.tape.tape import NotDifferentiable, Tape
from steelkit._runtime.builder import Builder
from steelkit._runtime.liveness import slots_in


class Simplified(NamedTuple):
    """Problems that have rules, and the outputs of one that may not."""

    problems: Sequence[ir.Problem]
    residuals: Sequence[View] = ()  # their arrays that are cheaper to keep than to compute again
    fused: ir.Problem | None = None  # one that stores all that they do, and faster


def simplify(builder: Builder, problem: ir.Problem) -> Simplified:
    match problem:
        case ir.ReduceProblem():
            return Simplified(reductions.simplify_reduction(builder, problem))
        case ir.RowProblem() if rows.may_round_extrema_otherwise(problem):
            return _each_simplified(builder, problem.in_passes(builder.temporary, False))
        case ir.RowProblem() if not rows.is_softmax(problem):
            problem, statistics = rows.with_statistics(builder, problem)
            return Simplified([problem], statistics)
        case ir.ScanProblem():
            return Simplified(scans.simplify_scan(builder, problem))
        case ir.ProductProblem() if products.has_epilogue(problem):
            product = products.stored_product(builder, problem)
            stages = [problem.into(product), problem.from_stored(product)]
            whole = only_views([builder.allocations[product.slot]])
            return Simplified(stages, whole, products.also_storing(problem, product))
        case ir.LossProblem(is_summed=True) if not any(problem.gradients):
            problem, gradients = losses.with_gradients(builder, problem)
            return Simplified([problem], gradients)
        case ir.LossGradientProblem():
            return _each_simplified(builder, problem.in_one_chunk(builder.temporary))
        case ir.AttentionProblem(row_max=None):
            problem = with_statistics(builder, problem)
            return Simplified([problem], problem.statistics)
        case _:
            return Simplified([problem])


def _each_simplified(builder: Builder, problems: Iterable[ir.Problem]) -> Simplified:
    return Simplified([x for each in problems for x in simplify(builder, each).problems])


def active_slots(problems: Sequence[ir.Problem], wanted: Iterable[View]) -> set[int]:
    """Of the arrays that depend on those that are wanted."""
    active = {view.slot for view in wanted}
    for problem in problems:
        if active.intersection(slots_in(problem)):
            active.update(view.slot for view in problem.outputs if view.dtype.is_float)
    return active


def pull_back(tape: Tape, problems: Sequence[ir.Problem]) -> None:
    """Pass gradients back through simplified Problems, from their outputs to their inputs."""
    for problem in problems:
        if isinstance(problem, ir.ProductProblem):  # so that its epilogue's rule stores just that
            tape.gradient_dtypes[problem.out.slot] = problem.gradient_dtype
    groupings = [problem for problem in problems if isinstance(problem, ir.GroupProblem)]
    for problem in reversed(problems):
        if any(map(tape.is_reached, problem.outputs)):
            _apply_rule(tape, problem, groupings)
            tape.sum_targets()


def _differentiate(
    builder: Builder, problems: Sequence[ir.Problem], wanted: Sequence[View]
) -> tuple[Sequence[ir.Problem], set[int], Callable[[Tape], None]]:
    simplified = _each_simplified(builder, problems).problems
    return simplified, active_slots(simplified, wanted), lambda tape: pull_back(tape, simplified)


def _apply_rule(tape: Tape, problem: ir.Problem, groupings: Sequence[ir.GroupProblem]) -> None:
    match problem:
        case ir.MapProblem():
            values, gradients = tape.read(problem.inputs), tape.read_gradients(problem.outputs)
            tape.add(problem.inputs, tape.pull_back(problem.function, values, gradients))
        case ir.ReduceProblem():
            reductions.pull_back_reduction(tape, problem)
        case ir.RowProblem():
            rows.pull_back_rows(tape, problem)
        case ir.ScanProblem():
            scans.pull_back_scan(tape, problem)
        case ir.RecurrenceProblem():
            recurrences.pull_back_recurrence(tape, problem)
        case ir.ProductProblem(totals=ir.Totals()):
            folded.pull_back_in_chunks(tape, problem, _differentiate)
        case ir.LossProblem():
            losses.pull_back_loss(tape, problem)
        case ir.LossGradientProblem():
            raise AssertionError("it has been simplified")
        case ir.ProductProblem(schedule=ir.Segments() as segments):
            gathered.pull_back_segmented(tape, problem, segments)
        case ir.ProductProblem(b_format=Packed() as b_format):
            quantized.pull_back_quantized(tape, problem, b_format)
        case ir.ProductProblem():
            products.pull_back_product(tape, problem)
        case ir.TakeProblem():
            gathered.pull_back_take(tape, problem, groupings)
        case ir.AttentionProblem():
            attention.pull_back_attention(tape, problem)
        case ir.AttentionGradientProblem():
            raise NotDifferentiable(
                "a second derivative through attention is not supported; detach its inputs, or "
                "write it with sk.matmul and sk.softmax"
            )
        case ir.GroupProblem() | ir.TargetProblem():
            pass  # they give no floats
        case _:
            assert_never(problem)  # without a rule, the gradient would silently be 0
