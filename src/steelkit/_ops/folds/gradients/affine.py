"""Affine maps v -> matrix @ v + offset, composed as a Fold.

Entries that stay 0 or 1 under every composition are not carried. So the backward pass of a sum
carries one number, and that of a linear recurrence two.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from steelkit._ir.expr.derivatives import zero_like
from steelkit._ir.expr.expressions import Expression, constant, parameters, to_graph

Vector: TypeAlias = Sequence[Expression]
Matrix: TypeAlias = Sequence[Vector]
Multiply: TypeAlias = Callable[[Expression, Expression], Expression]

MAX_CARRY = 160  # composing takes the cube of the number of rows, and compiling far longer


def transform(
    matrix: Matrix, vector: Vector, offset: Vector, multiply: Multiply
) -> list[Expression]:
    def entry(row: Vector, start: Expression) -> Expression:
        products = (multiply(x, y.to(x.dtype)) for x, y in zip(row, vector, strict=True))
        return sum(products, start)

    return [entry(row, start) for row, start in zip(matrix, offset, strict=True)]


class AffineMaps:
    """The compositions of maps like one given. Each row has a dtype of its own."""

    def __init__(self, matrix: Matrix, offset: Vector, multiply: Multiply) -> None:
        self._multiply = multiply
        self._dtypes = [entry.dtype for entry in offset]
        indices = range(len(offset))
        # An edge leads from each row to those that it feeds.
        feeds = {(j, i) for i in indices for j in indices if not matrix[i][j].is_constant(0)}
        for via in indices:
            feeds |= {(j, i) for j, k in feeds if k == via for i in indices if (via, i) in feeds}
        sources = [j for j in indices if not offset[j].is_constant(0)]
        self.live = [i for i in indices if i in sources or any((j, i) in feeds for j in sources)]

        def varies(i: int, j: int) -> bool:
            if i != j:
                return (j, i) in feeds
            in_cycle = any(k != i and {(i, k), (k, i)} <= feeds for k in indices)
            return in_cycle or not matrix[i][i].is_constant(1)

        self._entries = [(i, j) for i in self.live for j in self.live if varies(i, j)]
        rows = [*self.live, *(i for i, _ in self._entries)]
        if len(rows) > MAX_CARRY:
            raise ValueError(
                f"the gradient of combine would carry {len(rows):,} values, but may carry at most "
                f"{MAX_CARRY}; n parts that all depend on each other take n * (n + 1)"
            )
        self.carry = [self._dtypes[row] for row in rows]
        earlier, later = parameters(self.carry), parameters(self.carry, len(rows))
        self.combine = to_graph(self._compose(earlier, later))
        self.identity = to_graph(self.starting_at([constant(0, x) for x in self._dtypes]))

    def pack(self, matrix: Matrix, offset: Vector) -> list[Expression]:
        """A map as a carry."""
        return [*(offset[i] for i in self.live), *(matrix[i][j] for i, j in self._entries)]

    def starting_at(self, offset: Vector) -> list[Expression]:
        return self.pack(self._unit(), offset)

    def offset(self, carry: Vector) -> list[Expression]:
        found = dict(zip(self.live, carry, strict=False))
        return [found.get(row, constant(0, dtype)) for row, dtype in enumerate(self._dtypes)]

    def _unit(self) -> list[list[Expression]]:
        columns = range(len(self._dtypes))
        return [[constant(i == j, dtype) for j in columns] for i, dtype in enumerate(self._dtypes)]

    def _matrix(self, carry: Vector) -> Matrix:
        matrix = self._unit()
        for (i, j), entry in zip(self._entries, carry[len(self.live) :], strict=True):
            matrix[i][j] = entry
        return matrix

    def _compose(self, earlier: Vector, later: Vector) -> list[Expression]:
        outer, offset = self._matrix(later), self.offset(later)
        zeros = [*map(zero_like, offset)]
        columns = [
            transform(outer, x, zeros, self._multiply)
            for x in zip(*self._matrix(earlier), strict=True)
        ]
        product = [*zip(*columns, strict=True)]
        return self.pack(product, transform(outer, self.offset(earlier), offset, self._multiply))
