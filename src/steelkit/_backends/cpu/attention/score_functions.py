"""Attention's mask function and score_mod, as its kernels take and call them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from steelkit._backends.cpu.simd import Partial, Table, Tensor, Value, smaller
from steelkit._backends.cpu.simd.values import lane_numbers
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.bounds import BATCH, FIRST_OPERAND, HEAD, KEY, QUERY
from steelkit._ir.expr.graph import Graph
from steelkit._ir.problems import AttentionProblem
from steelkit._ir.view import View


class Functions(NamedTuple):
    mask: Graph | None
    score_mod: Graph | None


def functions_of(problem: AttentionProblem) -> Functions:
    return Functions(problem.mask_function, problem.score_mod)


def context_of(problem: AttentionProblem) -> tuple[Any, ...]:
    """The argument of a kernel from which it makes a Context."""
    operands = ((x, x.shape) if isinstance(x, View) else x for x in problem.operands)
    return problem.query_offset, *operands


class Context:
    """What the functions are called with. Positions are int32 scalars or vectors."""

    def __init__(self, arguments: Sequence[Any], batch: Value) -> None:
        query_offset, *operands = arguments
        self._query_offset, self._batch = query_offset.to(DType.int32), batch.to(DType.int32)
        self.operands = [Table(*x) if isinstance(x, tuple) else x.load() for x in operands]
        self._score_input = FIRST_OPERAND + len(operands)

    def begin(self, function: Graph) -> Partial:
        inputs = {BATCH: self._batch, **dict(enumerate(self.operands, FIRST_OPERAND))}
        return Partial(function).given(inputs)

    def rows(self, head: Value, position: Value) -> dict[int, Value]:
        """Only a Scatter's reads take the last of these, which follows the score."""
        head, row = head.to(DType.int32), position.to(DType.int32)
        return {HEAD: head, QUERY: row + self._query_offset, self._score_input + 1: row}

    def keys(self, first: Value, width: int = 1, last: Value | None = None) -> dict[int, Value]:
        """Consecutive keys. Lanes past the `last`, if that is given, repeat it."""
        keys = first.to(DType.int32)
        if width > 1:
            keys += lane_numbers(width)
        return {KEY: keys if last is None else smaller(keys, last.to(DType.int32))}

    def scores(self, scores: Value) -> dict[int, Value]:
        return {self._score_input: scores}


class Rules(NamedTuple):
    """What becomes of a score."""

    band: Sequence[Value]
    mask: Tensor | None
    functions: Functions
    context: Context
