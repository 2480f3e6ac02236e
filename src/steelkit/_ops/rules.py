"""Which rule differentiates which Problem, and what must first be restated for it."""

from collections.abc import Sequence
from typing import NamedTuple, assert_never

from steelkit._ir.formats import Affine
from steelkit._ir.problems import (
    AttentionGradientProblem,
    AttentionProblem,
    GroupProblem,
    MapProblem,
    NormaliseProblem,
    Problem,
    ProductProblem,
    ReduceProblem,
    ScanProblem,
    Segments,
    TakeProblem,
)
from steelkit._ir.view import View, only_views
from steelkit._ops.attention import gradients as attention
from steelkit._ops.attention.ops import with_statistics
from steelkit._ops.folds.gradients import reductions, scans
from steelkit._ops.gathered import gradients as gathered
from steelkit._ops.products import gradients as products
from steelkit._ops.quantized import gradients as quantized
from steelkit._ops.tape.tape import Tape
from steelkit._runtime.builder import Builder


class NotDifferentiable(ValueError):
    pass


class Simplified(NamedTuple):
    """Problems that have rules, and the outputs of one that may not."""

    problems: Sequence[Problem]
    residuals: Sequence[View] = ()  # their arrays that are cheaper to keep than to compute again


def simplify(builder: Builder, problem: Problem) -> Simplified:
    match problem:
        case ReduceProblem():
            parts = reductions.simplify_reduction(builder, problem)
        case NormaliseProblem():
            parts = [*reductions.simplify_normalise(builder, problem)]
        case ScanProblem():
            parts = scans.simplify_scan(builder, problem)
        case ProductProblem() if products.has_epilogue(problem):
            product, epilogue = products.split_epilogue(builder, problem)
            whole = builder.allocations[product.out.slot]
            return Simplified([product, epilogue], only_views([whole]))
        case AttentionProblem(row_max=None):
            problem = with_statistics(builder, problem)
            return Simplified([problem], problem.statistics)
        case _:
            parts = [problem]
    return Simplified(parts)


def pull_back(tape: Tape, problems: Sequence[Problem]) -> None:
    """Pass gradients back through simplified Problems, from their outputs to their inputs."""
    for problem in problems:
        if isinstance(problem, ProductProblem):  # so that its epilogue's rule stores just that
            tape.gradient_dtypes[problem.out.slot] = products.gradient_dtype(problem)
    groupings = [problem for problem in problems if isinstance(problem, GroupProblem)]
    for problem in reversed(problems):
        if any(map(tape.is_reached, problem.outputs)):
            _apply_rule(tape, problem, groupings)
            tape.sum_targets()


def _apply_rule(tape: Tape, problem: Problem, groupings: Sequence[GroupProblem]) -> None:
    match problem:
        case MapProblem():
            values, gradients = tape.read(problem.inputs), tape.read_gradients(problem.outputs)
            tape.add(problem.inputs, tape.pull_back(problem.function, values, gradients))
        case ReduceProblem():
            reductions.pull_back_reduction(tape, problem)
        case NormaliseProblem():
            reductions.pull_back_softmax(tape, problem)
        case ScanProblem():
            scans.pull_back_scan(tape, problem)
        case ProductProblem(schedule=Segments() as segments):
            gathered.pull_back_segmented(tape, problem, segments)
        case ProductProblem(b_format=Affine() as b_format):
            quantized.pull_back_quantized(tape, problem, b_format)
        case ProductProblem():
            products.pull_back_product(tape, problem)
        case TakeProblem():
            gathered.pull_back_take(tape, problem, groupings)
        case AttentionProblem():
            attention.pull_back_attention(tape, problem)
        case AttentionGradientProblem():
            raise NotDifferentiable(
                "a second derivative through attention is not supported; detach its inputs, or "
                "write it with sk.matmul and sk.softmax"
            )
        case GroupProblem():
            pass  # it gives only integers
        case _:
            assert_never(problem)  # without a rule, the gradient would silently be 0
