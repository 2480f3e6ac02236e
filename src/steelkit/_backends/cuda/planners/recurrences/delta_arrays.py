"""A DeltaRule's arrays as arguments of its kernels.

The *heads* are all a Problem's outer axes, but for that of packed sequences.
"""

import math
from collections.abc import Sequence
from typing import Any

from steelkit._backends.cuda.plan import Descriptor, Plan
from steelkit._backends.cuda.planners.matrices import (
    can_store_by_tma,
    has_wide_rows,
    is_transposed,
    padded_copy,
    pointer_matrices,
)
from steelkit._backends.cuda.planners.operands import extent, strided
from steelkit._backends.cuda.portable.operands import Strided
from steelkit._backends.cuda.portable.recurrences import chunks, decays
from steelkit._backends.cuda.portable.recurrences.chunks import Sizes, Stash, Tokens
from steelkit._integers import ceil_div, round_up
from steelkit._ir.dtypes import DType
from steelkit._ir.problems import DeltaRule, RecurrenceProblem
from steelkit._ir.problems.recurrences import COLUMNS, ROW, TIME, varies_along_row
from steelkit._ir.view import Layout, Operand, View

CHUNK: int = chunks.CHUNK.value
_VECTOR = 8  # halves


def has_vector_decays(rule: DeltaRule) -> bool:
    gamma = Tokens(*rule.inputs).gamma
    return varies_along_row(gamma)


class DeltaArrays:
    def __init__(
        self, plan: Plan, problem: RecurrenceProblem, rule: DeltaRule, use_tma: bool
    ) -> None:
        self._plan, self._problem, self._use_tma = plan, problem, use_tma
        *outer, columns, steps, keys = problem.shape
        self._heads = [at for at in range(len(outer)) if at not in problem.sequence_axes]
        self._sides = ROW, ROW, COLUMNS, ROW if has_vector_decays(rule) else None, None, None
        self.inputs = Tokens(*map(self.readable, self.by_token(rule.inputs)))

        heads = tuple(outer[at] for at in self._heads) or (1,)
        count = math.prod(outer[at] for at in problem.sequence_axes)
        # Each packed sequence may end in a short chunk.
        numbers = steps // CHUNK + count if problem.sequences else ceil_div(steps, CHUNK)
        self.places = numbers * math.prod(heads)
        sides = extent(keys, _VECTOR), extent(columns, _VECTOR)
        bounds = (_select(x, problem.sequence_axes) for x in problem.sequences[:2])
        self.shared = {
            "sequences": tuple(strided(x, 1) for x in bounds),
            "sizes": Sizes(heads, math.prod(heads), count, steps, *sides),
        }

    def by_token(self, views: Sequence[View | None]) -> Tokens:
        """With the heads, time, and perhaps one more axis."""
        pairs = zip(views, self._sides, strict=False)
        return Tokens(*(x and self.along(x, side) for x, side in pairs))

    def along(self, view: View, side: int | None) -> View:
        return _select(view, self._heads, [TIME], *([[side]] if side else []))  # type: ignore[no-any-return]

    def readable(self, view: Any) -> Any:
        """Narrow loads are not pipelined, and every matrix is read several times."""
        is_slow = (
            view and self._is_matrix(view) and (is_transposed(view) or not has_wide_rows(view))
        )
        return padded_copy(self._plan, view, use_tma=False) if is_slow else view

    def new_stash(self, dtype: DType) -> Stash:
        (*_, columns, _, keys), has_beta = self._problem.shape, bool(self.inputs.beta)
        is_backward, is_scaled = bool(self._problem.forward), self._is_matrix(self.inputs.gamma)

        def new(is_needed: bool, rows: int, length: int) -> View | None:
            shape = self.places, rows, round_up(length, _VECTOR)
            return self._plan.temporary(shape, dtype) if is_needed else None

        return Stash(
            gates=self._plan.temporary((self.places, decays.GATES.value, CHUNK), DType.float32),
            weights=new(True, CHUNK, CHUNK),
            inverses=new(has_beta, CHUNK, CHUNK),
            overlaps=new(is_scaled and has_beta and is_backward, CHUNK, CHUNK),
            queries=new(is_scaled, CHUNK, keys),
            keys=new(is_scaled and has_beta, CHUNK, keys),
            remaining_keys=new(is_scaled, CHUNK, keys),
            updates=new(is_backward and has_beta, CHUNK, columns),
            d_updates=new(is_backward and has_beta, CHUNK, columns),
            states=new(is_backward, columns, keys),
            d_states=new(is_backward, columns, keys),
        )

    def stash(self, stash: Stash, keys: int, columns: int) -> Stash:
        """For a kernel that takes so many key columns and value columns at once."""
        blocks = [(CHUNK, CHUNK)] * 3 + [(CHUNK, keys)] * 3
        blocks += [(CHUNK, columns)] * 2 + [(columns, keys)] * 2
        pairs = zip(stash[1:-1], blocks, strict=True)
        return Stash(stash.gates, *(x and self._in_blocks(x, block) for x, block in pairs))

    def tokens(self, views: Tokens, keys: int | None, columns: int | None) -> Tokens:
        def argument(view: View, side: int | None) -> Any:
            if side is None:
                return strided(view, view.rank - 1, 1, hints=False)
            return self.matrices(view, keys if side == ROW else columns)

        return Tokens(
            *(x and argument(x, side) for x, side in zip(views, self._sides, strict=False))
        )

    def matrices(self, view: View, columns: int | None) -> Any:
        """TMA could not leave out masked tokens, or those of the next sequence."""
        if columns is None or self._problem.sequences or self.inputs.mask:
            return pointer_matrices(view)
        return self._in_blocks(view, (CHUNK, columns))

    def of_state(self, operand: Operand, sides: Sequence[int] = (COLUMNS, ROW)) -> Strided:
        groups = self._problem.sequence_axes, self._heads, *([side] for side in sides)
        return strided(_select(operand, *groups), *(len(axes) or 1 for axes in groups))

    def _is_matrix(self, view: View) -> bool:
        return view.rank == (len(self._heads) or 1) + 2

    def _in_blocks(self, view: View, block: tuple[int, int]) -> Any:
        use_tma = self._use_tma and can_store_by_tma(view, self._plan.hardware)
        return Descriptor(view, block) if use_tma else pointer_matrices(view)


def _select(operand: Any, *groups: Sequence[int]) -> Any:
    """With only these axes. An empty group gets one of size 1."""
    if not isinstance(operand, Layout):
        return operand
    axes = ([operand.axes()[at] for at in group] or [(1, 0)] for group in groups)
    return operand.with_axes([axis for group in axes for axis in group])
