"""The rows of attention's kernels, and the keys that the band shows to them."""

from collections.abc import Sequence

from steelkit._backends.cpu.simd import Value, larger, smaller


class QueryRows:
    """All the queries that read one key head, as rows: by position first, then by head.

    Folding the heads in lets grouped heads share each reading of the keys and values.
    """

    def __init__(
        self, batch: Value, key_head: Value, group: Value, band: Sequence[Value], keys: Value
    ) -> None:
        self.batch, self._key_head, self._group = batch, key_head, group
        self._band, self._keys = band, keys

    def position(self, row: Value) -> Value:
        return row // self._group

    def head(self, row: Value) -> Value:
        return self._key_head * self._group + row % self._group

    def index(self, row: Value) -> tuple[Value, Value, Value]:
        """The row's place in q, the mask and the results."""
        return self.batch, self.head(row), self.position(row)

    def seen_by_any(self, first: Value, last: Value) -> tuple[Value, Value]:
        """The start and stop of the keys that the band shows to some row from `first` to `last`."""
        lowest, highest = self._band
        start, stop = self.position(first) + lowest, self.position(last) + highest + 1
        return larger(start, 0), smaller(stop, self._keys)

    def seen_by_all(self, first: Value, last: Value) -> tuple[Value, Value]:
        return self.seen_by_any(last, first)
