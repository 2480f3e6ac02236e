"""Which rule differentiates which Problem, and what must first be restated for it."""

from collections.abc import Sequence
from typing import NamedTuple, assert_never

from steelkit._ir import problems as ir
from steelkit._ir.formats import Affine
from steelkit._ir.view import View, only_views
from steelkit._ops.attention import gradients as attention
from steelkit._ops.attention.ops import with_statistics
from steelkit._ops.folds.gradients import reductions, scans
from steelkit._ops.gathered import gradients as gathered
from steelkit._ops.products import gradients as products
from steelkit._ops.quantized import gradients as quantized
from steelkit._ops.rows import gradients as rows
from steelkit._ops.tape.tape import Tape
from steelkit._runtime.builder import Builder


class NotDifferentiable(ValueError):
    pass


class Simplified(NamedTuple):
    """Problems that have rules, and the outputs of one that may not."""

    problems: Sequence[ir.Problem]
    residuals: Sequence[View] = ()  # their arrays that are cheaper to keep than to compute again


def simplify(builder: Builder, problem: ir.Problem) -> Simplified:
    match problem:
        case ir.ReduceProblem():
            return Simplified(reductions.simplify_reduction(builder, problem))
        case ir.RowProblem() if rows.may_round_extrema_otherwise(problem):
            passes = problem.in_passes(builder.temporary, fuses_totals=False)
            return Simplified([x for each in passes for x in simplify(builder, each).problems])
        case ir.RowProblem() if not rows.is_softmax(problem):
            problem, statistics = rows.with_statistics(builder, problem)
            return Simplified([problem], statistics)
        case ir.ScanProblem():
            return Simplified(scans.simplify_scan(builder, problem))
        case ir.ProductProblem() if products.has_epilogue(problem):
            product, epilogue = products.split_epilogue(builder, problem)
            whole = builder.allocations[product.out.slot]
            return Simplified([product, epilogue], only_views([whole]))
        case ir.AttentionProblem(row_max=None):
            problem = with_statistics(builder, problem)
            return Simplified([problem], problem.statistics)
        case _:
            return Simplified([problem])


def pull_back(tape: Tape, problems: Sequence[ir.Problem]) -> None:
    """Pass gradients back through simplified Problems, from their outputs to their inputs."""
    for problem in problems:
        if isinstance(problem, ir.ProductProblem):  # so that its epilogue's rule stores just that
            tape.gradient_dtypes[problem.out.slot] = products.gradient_dtype(problem)
    groupings = [problem for problem in problems if isinstance(problem, ir.GroupProblem)]
    for problem in reversed(problems):
        if any(map(tape.is_reached, problem.outputs)):
            _apply_rule(tape, problem, groupings)
            tape.sum_targets()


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
        case ir.ProductProblem(schedule=ir.Segments() as segments):
            gathered.pull_back_segmented(tape, problem, segments)
        case ir.ProductProblem(b_format=Affine() as b_format):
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
