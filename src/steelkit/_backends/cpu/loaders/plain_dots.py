"""Dot instructions for factors that have no format: which one, and a GEMV's use of it."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from steelkit._backends.cpu import tiles
from steelkit._backends.cpu.loaders.interface import Room, Span
from steelkit._backends.cpu.panels import padded
from steelkit._backends.simd.control import Lanes, vectors
from steelkit._backends.simd.dots import Dot
from steelkit._backends.simd.memory import Tensor, scratch
from steelkit._backends.simd.target import Target
from steelkit._backends.simd.values import Index, Value, constant
from steelkit._ir.dtypes import DType
from steelkit._ir.problems import ProductProblem

if TYPE_CHECKING:
    from steelkit._backends.cpu.loaders.plain import PlainLoader

OFFSETS = 0x80808080  # a word of the bytes by which `a` may be offset


def choose_dot(problem: ProductProblem, target: Target) -> Dot | None:
    a, b, masks = problem.a.dtype, problem.b.dtype, problem.masks
    is_scaled = masks and any(x and x.dtype is not DType.bool for x in (masks.lhs, masks.rhs))
    fit_bfloat16, choices = a.as_result is b.as_result is DType.bfloat16, []
    if problem.accumulator is DType.int32:
        other = DType.uint8 if a.is_signed else DType.int8
        choices = [Dot(a, b), Dot(other, b), Dot(DType.int16, DType.int16)]
    elif fit_bfloat16 and problem.accumulator is DType.float32:
        choices = [] if is_scaled else [Dot(DType.bfloat16, DType.bfloat16)]
    return next((dot for dot in choices if target.prefers_dot(*dot)), None)


def offsets_a(dot: Dot | None, a: DType) -> bool:
    """Whether its bytes get their top bits flipped, to be the kind that the instruction takes."""
    return dot is not None and dot.left.bits == 8 and dot.left is not a


def offset(values: Value) -> Value:
    return (values.bits_as(DType.uint8) ^ 0x80).bits_as(values.dtype)


class PlainDots(NamedTuple):
    dot: Dot
    is_offset: bool
    streams: int

    @staticmethod
    def choose(problem: ProductProblem, target: Target, rows: int) -> "PlainDots | None":
        dot = choose_dot(problem, target)
        if dot is None or problem.masks:
            return None
        is_offset = offsets_a(dot, problem.a.dtype)
        return PlainDots(dot, is_offset, (target.vector_registers - 3) // (rows + is_offset + 1))

    def chunk_k(self, most: int, rows: int) -> int:
        return min(most * self.dot.depth // rows, most)

    def staged(self, b: "PlainLoader", span: Span, room: Room) -> "_Staged":
        return _Staged(self, b.width * self.dot.depth, span, room)


class _Staged:
    def __init__(self, dots: PlainDots, step: int, span: Span, room: Room) -> None:
        self._dot, self._is_offset, self._step, self._span = dots.dot, dots.is_offset, step, span
        left = dots.dot.left
        self._a = scratch(left, room[0], padded(room[1], left))[:, -span[0] :]

    def stage(self, rows: Iterable[tuple[Value, Tensor]]) -> Value:
        for row, source in rows:
            for k, lanes in vectors(*self._span, self._step):
                [values] = tiles.zeroed([source[k].load(lanes).to(self._dot.left)], lanes)
                self._a[row, k].store(offset(values) if self._is_offset else values)
        return constant(True, DType.bool)

    def add(
        self, tile: tiles.Tile, top: Value, streams: Sequence["PlainLoader"], next_row: Index
    ) -> None:
        """One more row of sums finds what an offset adds."""
        like, whole = tile[0][0].value, Lanes(self._step)
        excess = tiles.zero_tile(self._is_offset, len(streams), like.dtype, like.width)
        ahead = [stream.ahead(next_row, 1 - next_row).matrix for stream in streams]
        for k, lanes in vectors(*self._span, self._step):
            for matrix in ahead:
                matrix[0, k].prefetch(1, self._step)
            loaded = [x.matrix[0, k].load(lanes).to(self._dot.right) for x in streams]
            right = [x.bits_as(like.dtype) for x in tiles.zeroed(loaded, lanes)]
            left = (self._a[top + i, k].load(whole).bits_as(like.dtype) for i in range(len(tile)))
            tiles.add_outer_product(tile, left, right, self._dot)
            offsets = (constant(OFFSETS, DType.uint32).bits_as(like.dtype) for _ in excess)
            tiles.add_outer_product(excess, offsets, right, self._dot)
        for sums in excess:
            for row in tile:
                for cell, added in zip(row, sums, strict=True):
                    cell.value -= added.value
