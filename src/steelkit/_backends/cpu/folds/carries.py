"""What reductions and scans share: a Fold on vectors, and places to keep its carries."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, TypeAlias

from steelkit._backends.cpu.elements import load_each, store_each
from steelkit._backends.simd.control import Lanes, loop
from steelkit._backends.simd.graphs import Partial, apply
from steelkit._backends.simd.memory import Source, Tensor, scratch
from steelkit._backends.simd.values import Index, Value, Variable, intrinsic, where
from steelkit._ir.problems import Fold

Carry: TypeAlias = list[Value]

_CASCADE_DEPTH = 48  # room for 2^48 carries


class VectorFold:
    """A Fold, applied to each lane of vectors of one width.

    If vectors run along the folded axis, `group` independent folds may interleave in memory. One
    *step* along that axis is then `group` adjacent lanes, one for each fold.
    """

    def __init__(self, fold: Fold, width: int, group: int = 1) -> None:
        self.fold = fold
        self.width = width
        self.group, self.steps = group, width // group
        self.identity = apply(fold.identity, [], width)
        self._prologue = Partial(fold.prologue)

    def given(self, inputs: Mapping[int, Value]) -> Self:
        """With these inputs of the prologue, by number. What needs only those is computed here."""
        known = copy.copy(self)
        known._prologue = self._prologue.given(inputs)
        return known

    def read(self, inputs: Sequence[Source], position: Any, lanes: Lanes) -> Carry:
        """The prologue of the inputs. Lanes past the end get the identity."""
        carry = self._prologue.results(
            dict(enumerate(load_each(inputs, position, lanes))), self.width
        )
        if lanes.valid is None:
            return carry
        return [where(lanes.mask(), *pair) for pair in zip(carry, self.identity, strict=True)]

    def combine(self, earlier: Carry, later: Carry) -> Carry:
        return apply(self.fold.combine, [*earlier, *later], self.width)

    def pick(self, carry: Carry, steps: Iterable[int | None], fill: Carry | None = None) -> Carry:
        """A shuffle of the steps. None takes that step of `fill`, by default the identity."""
        lanes = [
            (self.steps + at if step is None else step) * self.group + member
            for at, step in enumerate(steps)
            for member in range(self.group)
        ]
        pairs = zip(carry, fill or self.identity, strict=True)
        return [part.shuffle(lanes, other) for part, other in pairs]

    def write(
        self,
        outputs: Sequence[Tensor],
        position: Any,
        carry: Carry,
        lanes: Lanes,
        operands: Sequence[Source] = (),
    ) -> None:
        arguments = [*carry, *load_each(operands, position, lanes)]
        store_each(outputs, position, apply(self.fold.epilogue, arguments, lanes.width), lanes)


class OrderedFold(VectorFold):
    """For a reduction that does not commute, whose vectors run along the folded axis.

    A vector's steps are consecutive carries. `combine` puts two vectors end to end, and combines
    each pair of neighbouring steps, so the result is again one vector of consecutive carries.
    """

    def combine(self, earlier: Carry, later: Carry) -> Carry:
        evens, odds = (self.pick(earlier, range(at, 2 * self.steps, 2), later) for at in (0, 1))
        return super().combine(evens, odds)


class Running:
    """A carry in registers."""

    def __init__(self, initial: Carry) -> None:
        self._parts = [Variable(part) for part in initial]

    @property
    def carry(self) -> Carry:
        return [part.value for part in self._parts]

    @carry.setter
    def carry(self, new: Carry) -> None:
        for part, value in zip(self._parts, new, strict=True):
            part.value = value


class Carries:
    """An array of carries in scratch memory, read and written a vector at a time."""

    def __init__(self, folding: VectorFold, *shape: int) -> None:
        self._parts = [scratch(dtype, *shape) for dtype in folding.fold.carry]
        self._lanes = Lanes(folding.width)

    def __getitem__(self, position: Any) -> Carry:
        return load_each(self._parts, position, self._lanes)

    def __setitem__(self, position: Any, carry: Carry) -> None:
        store_each(self._parts, position, carry, self._lanes)


class Cascade:
    """Pairwise (cascade) summation for any operator, in order, for each of several columns.

    Like a binary counter, it keeps one carry for each set bit of the count so far, and merges two
    whenever they cover equally many. Rounding errors then grow with the logarithm of the count.
    With one running carry they would grow with the count itself.
    """

    def __init__(self, folding: VectorFold, columns: int) -> None:
        self._folding = folding
        self._stack = Carries(folding, _CASCADE_DEPTH, columns + folding.width)

    def push(self, count: Value, column: Index, carry: Carry) -> None:
        """Append `carry` to a column that has had `count` carries so far."""
        height, new_height = intrinsic("ctpop", count), intrinsic("ctpop", count + 1)
        merged = Running(carry)
        for step in loop(0, height + 1 - new_height):
            earlier = self._stack[height - 1 - step, column]
            merged.carry = self._folding.combine(earlier, merged.carry)
        self._stack[new_height - 1, column] = merged.carry

    def total(self, count: Value, column: Index) -> Carry:
        """The combination of the `count` carries pushed so far. There must be at least one."""
        total = Running(self._stack[0, column])
        for level in loop(1, intrinsic("ctpop", count)):
            total.carry = self._folding.combine(total.carry, self._stack[level, column])
        return total.carry
