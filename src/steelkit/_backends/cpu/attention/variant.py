"""The attention variant: the mask, the score_mod and dropout, as kernels call them.

A function gets its inputs in stages, so that each part is computed outside the loops that do not
affect it. After `begin`, `rows`, `keys` and `scores` make the inputs of the later stages.
"""

from collections.abc import Sequence
from typing import Any

from steelkit._backends.cpu.attention.kv_layout import KVLayout
from steelkit._backends.cpu.attention.traits import Functions
from steelkit._backends.simd.graphs import Partial
from steelkit._backends.simd.memory import Table
from steelkit._backends.simd.values import Value, lane_numbers, smaller
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.bounds import BATCH, FIRST_OPERAND, HEAD, KEY, QUERY
from steelkit._ir.expr.graph import Graph
from steelkit._ir.problems import AttentionProblem
from steelkit._ir.view import View


class AttentionVariant:
    @staticmethod
    def arguments(problem: AttentionProblem) -> tuple[Any, ...]:
        operands = ((x, x.shape) if isinstance(x, View) else x for x in problem.operands)
        dropout = problem.dropout and (problem.dropout.threshold, problem.dropout.gain)
        return problem.mask, dropout, *operands

    def __init__(self, arguments: Sequence[Any], functions: Functions, layout: KVLayout) -> None:
        mask, self._dropout, *operands = arguments
        self.mask_array = None if mask is None else layout.of_queries(mask)
        self.mask_function, self.score_mod, self.draw = functions
        self.operands = [Table(*x) if isinstance(x, tuple) else x.load() for x in operands]
        self._batch = layout.batch.to(DType.int32)
        self._query_offset = layout.query_offset.to(DType.int32)
        self._score_input = FIRST_OPERAND + len(operands)

    def begin(self, function: Graph) -> Partial:
        """The function, given the batch and the operands."""
        inputs = {BATCH: self._batch, **dict(enumerate(self.operands, FIRST_OPERAND))}
        return Partial(function).given(inputs)

    def rows(self, head: Value, position: Value) -> dict[int, Value]:
        """The last input, the position without the query offset, is only for a Scatter's reads."""
        head, row = head.to(DType.int32), position.to(DType.int32)
        return {HEAD: head, QUERY: row + self._query_offset, self._score_input + 1: row}

    def keys(self, first: Value, width: int = 1, last: Value | None = None) -> dict[int, Value]:
        """`width` consecutive keys. If `last` is given, the lanes past it repeat it."""
        keys = first.to(DType.int32)
        if width > 1:
            keys += lane_numbers(width)
        return {KEY: keys if last is None else smaller(keys, last.to(DType.int32))}

    def is_spared(self, draws: Value) -> Value:
        return draws >= self._dropout[0].to(DType.int32)  # type: ignore[no-any-return]

    def with_gain(self, values: Value) -> Value:
        """What dropout makes of those that it spares."""
        return values * self._dropout[1].to(values.dtype)  # type: ignore[no-any-return]

    def scores(self, scores: Value) -> dict[int, Value]:
        return {self._score_input: scores}
