"""The same reduction or scan, with its carry held in another form."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias, TypeVar

from steelkit._ir.expr.evaluate import evaluate
from steelkit._ir.expr.expressions import (
    Expression,
    call,
    constant,
    leaf,
    parameters,
    parameters_of,
    to_graph,
)
from steelkit._ir.expr.graph import Graph
from steelkit._ir.problems import Fold, ReduceProblem, ScanProblem

Carry: TypeAlias = Sequence[Expression]
Folding = TypeVar("Folding", bound=ReduceProblem | ScanProblem)


def recoded(
    problem: Folding,
    encode: Callable[[Carry], Carry],
    combine: Callable[[Carry, Carry], Carry],
    decode: Callable[[Carry], Carry],
) -> Folding:
    """`combine` works on what `encode` makes of a carry, and `decode` undoes that."""

    def encoding(graph: Graph) -> Graph:
        return to_graph(encode(call(graph, parameters_of(graph))))

    old = problem.fold
    identity = encoding(old.identity)
    dtypes, numbers = identity.output_dtypes, [x.item() for x in evaluate(identity, [])]
    identity = to_graph([*map(constant, numbers, dtypes)])
    earlier, later = parameters(dtypes), parameters(dtypes, len(dtypes))
    operands = parameters_of(old.epilogue)[len(old.carry) :]
    moved = [leaf(operand.dtype, at) for at, operand in enumerate(operands, len(dtypes))]
    epilogue = to_graph(call(old.epilogue, [*decode(earlier), *moved]))
    combined = to_graph(combine(earlier, later))
    fold = Fold(encoding(old.prologue), combined, identity, epilogue, old.commutes)
    if isinstance(problem, ScanProblem):
        seed = encoding(problem.seed) if problem.initial else identity
        return replace(problem, fold=fold, seed=seed)
    return replace(problem, fold=fold)
