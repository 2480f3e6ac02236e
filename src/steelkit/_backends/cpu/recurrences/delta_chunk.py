"""One chunk of the gated delta rule, as products of matrices.

With S the state before the chunk, as (key columns, value columns), g[i] the product of the decays
up to token i, and G[i, j] that of those after j:

    U[i] = beta[i] * (V[i] - g[i] * K[i] @ S - sum(G[i, j] * (K[i] . K[j]) * U[j] for j < i))
    O[i] = g[i] * Q[i] @ S + sum(G[i, j] * (Q[i] . K[j]) * U[j] for j <= i)
    S = g[-1] * S + K.T @ (G[-1, :, None] * U)

The sums over j read no later token, so one that is not finite spoils no earlier output.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from steelkit._backends.cpu import tiles
from steelkit._backends.cpu.panels import padded
from steelkit._backends.cpu.transposes import transposed
from steelkit._backends.simd.control import Lanes, either, loop
from steelkit._backends.simd.function import current
from steelkit._backends.simd.memory import Tensor, scratch
from steelkit._backends.simd.target import CACHE_LINE_BYTES
from steelkit._backends.simd.values import (
    Index,
    Value,
    Variable,
    constant,
    fma,
    lane_numbers,
    smaller,
    where,
)
from steelkit._integers import ceil_div
from steelkit._ir.dtypes import DType
from steelkit._ir.problems.recurrences import CHUNK

TOKENS = Lanes(CHUNK)  # a vector along the chunk


class Sizes(NamedTuple):
    dtype: DType
    key: int  # both are multiples of CHUNK
    value: int


class Tokens(NamedTuple):
    """Arrays from a chunk's first token on: (time, column), or (time,). Any may be None."""

    q: Any
    k: Any
    v: Any
    gamma: Any
    beta: Any
    mask: Any = None

    def from_step(self, step: Value) -> "Tokens":
        return Tokens(*(x and x[step:] for x in self))

    def rows(self, sizes: Sizes) -> list[tuple[Tensor, int]]:
        """The arrays that have some, with their lengths."""
        pairs = zip(self, (sizes.key, sizes.key, sizes.value), strict=False)
        return [(array, columns) for array, columns in pairs if array]


def matrix(dtype: DType, rows: int, columns: int) -> Tensor:
    return scratch(dtype, rows, padded(columns, dtype))


def product(
    a: Tensor,
    b: Tensor,
    sizes: tuple[int, int, int],
    finish: Callable[[Any, Value], None],
    wanted: Sequence[tuple[Tensor, int]] = (),
) -> None:
    """Calls `finish` with the place and the value of each vector of a @ b, which is m, n, k.

    Meanwhile it prefetches a chunk of each `wanted` array, whose rows have so many columns. They
    lie pages apart, and to ask for them all at once would stall.
    """
    (m, n, k), target = sizes, current().target
    width, is_wide = target.lanes(b.dtype), target.vector_registers >= 32
    count = next(x for x in (4, 2, 1)[not is_wide :] if n // width % x == 0)
    height = min((16 if is_wide else 8) // count, tiles.MAX_ROWS)
    rounds = m // height * (n // (count * width))
    for left in loop(0, n, count * width):
        for top in loop(0, m, height):
            number = left // (count * width) * (m // height) + top // height
            for array, columns in wanted:
                line = CACHE_LINE_BYTES // array.dtype.itemsize
                lines = ceil_div(columns, line)
                share = ceil_div(CHUNK * lines, rounds)
                for at in loop(number * share, smaller((number + 1) * share, CHUNK * lines)):
                    array[at // lines, at % lines * line].prefetch(level=2)
            tile = tiles.product(a[top:], b[:, left:], 0, k, height, count, width)
            for i, row in enumerate(tile):
                for j, cell in enumerate(row):
                    finish((top + i, left + j * width), cell.value)


def multiply(a: Tensor, b: Tensor, *sizes: Any) -> Tensor:
    out = matrix(b.dtype, *sizes[:2])
    product(a, b, sizes, lambda place, value: out[place].store(value))
    return out


def transpose(source: Tensor, rows: int, columns: int, target: Tensor | None = None) -> Tensor:
    side = current().target.lanes(source.dtype)
    target = target or matrix(source.dtype, columns, rows)
    for top in loop(0, rows, side):
        for left in loop(0, columns, side):
            square = [source[top + at, left].load(Lanes(side)) for at in range(side)]
            for at, vector in enumerate(transposed(square)):
                target[left + at, top].store(vector)
    return target


def blocks_of(columns: int, dtype: DType) -> Iterator[tuple[Value, Lanes]]:
    """A loop over a row in vectors of several registers, which hide one another's latency."""
    target = current().target
    width = min(columns & -columns, target.vector_registers // 4 * target.lanes(dtype))
    for left in loop(0, columns, width):
        yield left, Lanes(width)


def add_rows(total: Value, weights: Tensor, rows: Tensor, start: Index, stop: Index) -> Value:
    running = Variable(total)
    for j in loop(start, stop):
        running.value = fma(weights[j].load(), rows[j, 0].load(Lanes(total.width)), running.value)
    return running.value


class Chunk:
    """Its tokens, staged. Those that are masked, or past the end, change nothing."""

    def __init__(self, sizes: Sizes, given: Tokens, count: Value) -> None:
        self.sizes, self._mask, self._count = sizes, given.mask, count
        dtype, key, value = sizes
        self.k_and_q = matrix(dtype, 2 * CHUNK, key)  # so that they share products
        self.k, self.q = self.k_and_q, self.k_and_q[CHUNK:]
        self.stage(given.k, self.k, key)
        if given.q:
            self.stage(given.q, self.q, key)
        self.v = self.stage(given.v, matrix(dtype, CHUNK, value), value)
        self.gamma, self.beta = self._gate(given.gamma, 1), given.beta and self._gate(given.beta, 0)
        self.k_t = transpose(self.k, CHUNK, key)
        self._find_decays()

        # The rows that are wanted of K @ K.T and Q @ K.T, and then those times their decays.
        self._first, self._stop = 0 if given.beta else CHUNK, 2 * CHUNK if given.q else CHUNK
        self.dots, self.weights = (matrix(dtype, 2 * CHUNK, CHUNK) for _ in range(2))
        self._multiply(self.k_t, CHUNK, self.dots)
        for row in loop(self._first, self._stop):
            weights = self.dots[row, 0].load(TOKENS) * self.decays[row % CHUNK, 0].load(TOKENS)
            self.weights[row, 0].store(where(row < CHUNK, -weights, weights))

    def is_live(self, token: Value) -> Value:
        is_inside = token < self._count
        if self._mask is None:
            return is_inside
        return is_inside & self._mask[smaller(token, self._count - 1)].load().to(DType.bool)  # type: ignore[no-any-return]

    def stage(self, source: Tensor, target: Tensor, columns: int) -> Tensor:
        width = current().target.lanes(target.dtype)
        for token in loop(0, CHUNK):
            for is_live in either(self.is_live(token)):
                for left in loop(0, columns, width):
                    zeros = constant(0, target.dtype, width)
                    place = source[token, left]
                    target[token, left].store(place.load(Lanes(width)) if is_live else zeros)
        return target

    def solve(self, state: Tensor, reads_out: bool) -> None:
        """Finds `u`, the `residuals` before beta, and K @ S and perhaps Q @ S as `read`."""
        dtype, _, value = self.sizes
        self.read = matrix(dtype, 2 * CHUNK, value)
        self._multiply(state, value, self.read, self._stop if reads_out else CHUNK)
        self.u = self.residuals = self.v
        if self.beta is None:
            return
        self.u = matrix(dtype, CHUNK, value)
        for i in loop(0, CHUNK):
            for left, lanes in blocks_of(value, dtype):
                known, given = (x[i, left].load(lanes) for x in (self.read, self.v))
                residual = fma(-self.prefixes[i].load(), known, given)
                residual = add_rows(residual, self.weights[i], self.u[:, left:], 0, i)
                self.residuals[i, left].store(residual)
                self.u[i, left].store(residual * self.beta[i].load())

    def store_outputs(self, out: Tensor) -> None:
        for i in loop(0, self._count):
            for left, lanes in blocks_of(self.sizes.value, self.sizes.dtype):
                total = self.read[CHUNK + i, left].load(lanes) * self.prefixes[i].load()
                total = add_rows(total, self.weights[CHUNK + i], self.u[:, left:], 0, i + 1)
                out[i, left].store(where(self.is_live(i), total, 0))

    def update(self, state: Tensor, target: Tensor, wanted: Sequence[Any]) -> None:
        dtype, key, value = self.sizes
        faded, whole = matrix(dtype, key, CHUNK), self.prefixes[CHUNK - 1].load()
        for row in loop(0, key):
            faded[row, 0].store(self.k_t[row, 0].load(TOKENS) * self.remaining())

        def add(place: Any, update: Value) -> None:
            target[place].store(fma(state[place].load(Lanes(update.width)), whole, update))

        product(faded, self.u, (key, value, CHUNK), add, wanted)

    def remaining(self) -> Value:
        """For each token, the decay from it to the chunk's end."""
        return self.decays[CHUNK - 1, 0].load(TOKENS)  # type: ignore[no-any-return]

    def _multiply(self, b: Tensor, columns: int, out: Tensor, stop: int | None = None) -> None:
        first, stop = self._first, stop or self._stop
        if first < stop:
            sizes, target = (stop - first, columns, self.sizes.key), out[first:]
            product(self.k_and_q[first:], b, sizes, lambda at, value: target[at].store(value))

    def _gate(self, source: Tensor, neutral: float) -> Tensor:
        staged = scratch(self.sizes.dtype, CHUNK)
        for token in loop(0, CHUNK):
            given = source[smaller(token, self._count - 1)].load().to(staged.dtype)
            staged[token].store(where(self.is_live(token), given, neutral))
            source[token + CHUNK].prefetch(level=2)
        return staged

    def _find_decays(self) -> None:
        """By running products, so none is divided by."""
        dtype = self.sizes.dtype
        self.prefixes, self.decays = scratch(dtype, CHUNK), matrix(dtype, CHUNK, CHUNK)
        prefix, row = Variable(constant(1, dtype)), Variable(constant(0, dtype, CHUNK))

        for i in loop(0, CHUNK):
            gamma, tokens = self.gamma[i].load(), lane_numbers(CHUNK) - i.to(DType.int32)
            prefix.value *= gamma
            row.value = where(tokens < 0, row.value * gamma, (tokens == 0).to(dtype))
            self.prefixes[i].store(prefix.value)
            self.decays[i, 0].store(row.value)


def copy_rows(source: Tensor, target: Tensor, rows: Index, columns: int) -> None:
    width = current().target.lanes(source.dtype)
    for row in loop(0, rows):
        for left in loop(0, columns, width):
            target[row, left].store(source[row, left].load(Lanes(width)))
