"""Decoding with the very bits that `attention` gives a query, for batch invariance.

That kernel adds a score's terms, and a row's weights, one after another. Its values are already
added as `decode` adds them.
"""

from steelkit._backends.cpu import tiles
from steelkit._backends.cpu.attention import softmax
from steelkit._backends.cpu.attention.decoding_rows import OnlineSoftmax, Streamed
from steelkit._backends.cpu.transposes import transposed
from steelkit._backends.simd.control import Lanes, loop
from steelkit._backends.simd.values import Index, Value, Variable, constant, smaller


class InOrder(OnlineSoftmax):
    def multiply(self, k: Streamed) -> None:
        """The keys are transposed, so that each lane has one score."""
        dtype, width, head_dim, _, rows, _ = self._traits
        whole = head_dim - head_dim % width
        for first in loop(0, k.length, width):
            tile = tiles.zero_tile(rows, 1, dtype, width)
            for at in loop(0, whole, width):
                self._add_terms(tile, k, first, at, width)
            if whole < head_dim:
                self._add_terms(tile, k, first, whole, head_dim - whole)
            for place, cell in tiles.cells(tile, self._scores[:, first:]):
                place.store(cell.value)

    def find_weights(self, first_key: Value, count: Value) -> None:
        super().find_weights(first_key, count)
        totals = [Variable(constant(0, self._traits.dtype)) for _ in range(self._traits.tile_rows)]
        for key in loop(0, count):
            for i, total in enumerate(totals):
                total.value += self._biases[i, key].load()
        for i, total in enumerate(totals):
            place = self._row_sum[i]
            place.store(place.load() * self._corrections[i].load() + total.value)

    def _add_terms(
        self, tile: tiles.Tile, k: Streamed, first: Value, at: Index, count: int
    ) -> None:
        dtype, width, *_ = self._traits
        lanes, square = Lanes(width, None if count == width else count), []
        for key in range(width):
            k.ahead(first + key)[at].prefetch(level=2)
            square.append(k.row(smaller(first + key, k.length - 1))[at].load(lanes).to(dtype))
        for step, keys in enumerate(transposed(square)[:count]):
            queries = (self._q[i, at + step].load() for i in range(len(tile)))
            tiles.add_outer_product(tile, queries, [keys])

    def _dots(self, i: Value, key: Value) -> Value:
        return self._scores[i, key].load(self._lanes)  # type: ignore[no-any-return]

    def _add_weight(self, sums: Variable, i: Value, key: Value, weight: Value) -> None:
        """It is kept as it is before dropout, where the bias was."""
        self._biases[i, key].store(weight)

    def _correct(self, i: Value, old_max: Value, row_max: Value, sums: Value) -> None:
        self._corrections[i].store(softmax.correction(old_max, row_max))
