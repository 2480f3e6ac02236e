"""From a Call to Problems that a back end can run."""

from dataclasses import replace

from steelkit._ir.library import Library
from steelkit._ir.problems import (
    Problem,
    ProductProblem,
    ReduceProblem,
    ScanProblem,
    Totals,
    operands_in,
)
from steelkit._ops.folds.running_products import with_exponents
from steelkit._ops.op import Call
from steelkit._runtime.builder import Builder, has_complex, refuse_complex


def lower_for_backend(call: Call, library: Library) -> Builder:
    """The Call's arguments are Views and Scalars."""
    builder = call.lower(library)
    if has_complex([*call.arguments, *builder.allocations.values()]):
        # An Op that takes complex numbers has emitted Problems on their parts.
        refuse_complex(operands_in(tuple(builder.problems)))
    # This comes last, as the rules for gradients and for shards know products in their plain form.
    builder.problems = [*map(_recoded, builder.problems)]
    return builder


def _recoded(problem: Problem) -> Problem:
    match problem:
        case ReduceProblem() | ScanProblem():
            return with_exponents(problem)
        case ProductProblem(totals=Totals(outputs=outputs)):
            fold = with_exponents(problem.reduction(problem.out)).fold
            return replace(
                problem, epilogue=fold.prologue, totals=Totals(fold.from_carries(), outputs)
            )
    return problem
