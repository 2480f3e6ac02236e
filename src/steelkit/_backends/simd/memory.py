"""Strided memory, indexed as in NumPy. No access assumes any alignment."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from steelkit._backends.simd.control import Lanes, loop
from steelkit._backends.simd.function import current
from steelkit._backends.simd.target import CACHE_LINE_BYTES
from steelkit._backends.simd.values import (
    Index,
    Value,
    as_index,
    call,
    constant,
    from_lanes,
    lane_numbers,
    llvm_type,
    smaller,
)
from steelkit._ir.dtypes import DType

SCALAR = Lanes(1)


class Pointer(NamedTuple):
    name: str
    type: str = "ptr"

    @staticmethod
    def from_address(address: Value) -> "Pointer":
        return Pointer(current().instruction(f"inttoptr {address} to ptr"))

    def __str__(self) -> str:
        return f"ptr {self.name}"

    def address(self) -> Value:
        return Value.emit(DType.int64, 1, f"ptrtoint {self} to i64")

    def advanced(self, count: Index, dtype: DType) -> "Pointer":
        element = llvm_type(_stored_as(dtype))
        return Pointer(current().instruction(f"getelementptr {element}, {self}, {as_index(count)}"))


def _stored_as(dtype: DType) -> DType:
    return DType.uint8 if dtype is DType.bool else dtype


def is_known(stride: Index, value: int) -> bool:
    """Whether a stride is `value` in every launch of the kernel being emitted."""
    return isinstance(stride, int) and stride == value


class Place:
    """An element, and the stride at which a vector's further lanes follow it."""

    def __init__(self, pointer: Pointer, dtype: DType, stride: Index) -> None:
        self.pointer = pointer
        self.dtype = dtype
        self._stride = stride

    def load(self, lanes: Lanes = SCALAR) -> Value:
        """Lanes that do not exist are not read, and hold zeros or copies of others."""
        return self._load_stored(lanes).to(self.dtype)

    def store(self, value: Value, lanes: Lanes | None = None) -> None:
        """Store `value`, converted to this place's dtype."""
        lanes = lanes or Lanes(value.width)
        value = value.to(self.dtype).to(_stored_as(self.dtype)).spread(lanes.width)
        if lanes.width == 1 or is_known(self._stride, 1):
            _store_adjacent(self.pointer, value, None if lanes.valid is None else lanes.mask())
        elif is_known(self._stride, -1):
            mask = None if lanes.valid is None else _reversed(lanes.mask())
            _store_adjacent(self._lane(lanes.width - 1), _reversed(value), mask)
        else:
            every = range(lanes.width) if lanes.valid is None else loop(0, lanes.valid)
            for lane in every:
                _store_adjacent(self._lane(lane), value.lane(lane), None)

    def prefetch(self, level: int = 1, width: int = 1) -> None:
        """Start to fetch a vector into a cache level. The address need not be valid."""
        is_write, locality, is_data = (constant(flag, DType.int32) for flag in (0, 4 - level, 1))
        for lane in range(0, width, CACHE_LINE_BYTES // self.dtype.itemsize):
            call("llvm.prefetch.p0", "void", self._lane(lane), is_write, locality, is_data)

    def _lane(self, lane: Index) -> Pointer:
        return self.pointer.advanced(lane * self._stride, self.dtype)

    def _load_stored(self, lanes: Lanes) -> Value:
        dtype, (width, valid) = _stored_as(self.dtype), lanes
        if width == 1 or is_known(self._stride, 0):
            return _load_adjacent(self.pointer, dtype, 1, None).spread(width)
        if is_known(self._stride, 1):
            return _load_adjacent(
                self.pointer, dtype, width, None if valid is None else lanes.mask()
            )
        if is_known(self._stride, -1):
            mask = None if valid is None else _reversed(lanes.mask())
            return _reversed(_load_adjacent(self._lane(width - 1), dtype, width, mask))
        picks = [lane if valid is None else smaller(lane, valid - 1) for lane in range(width)]
        return _load_lanes([self._lane(pick) for pick in picks], dtype)


def _load_lanes(pointers: Sequence[Pointer], dtype: DType) -> Value:
    """One load for each: gather instructions are no faster, and on AMD much slower."""
    return from_lanes([_load_adjacent(at, dtype, 1, None) for at in pointers], len(pointers))


def _reversed(vector: Value) -> Value:
    return vector.shuffle(range(vector.width - 1, -1, -1))


def _load_adjacent(pointer: Pointer, dtype: DType, width: int, mask: Value | None) -> Value:
    if mask is None:
        return Value.emit(dtype, width, f"load {llvm_type(dtype, width)}, {pointer}, align 1")
    zeros, alignment = constant(0, dtype, width), constant(1, DType.int32)
    symbol = f"llvm.masked.load.{zeros.suffix}.p0"
    return Value(dtype, width, call(symbol, zeros.type, pointer, alignment, mask, zeros))


def _store_adjacent(pointer: Pointer, value: Value, mask: Value | None) -> None:
    if mask is None:
        current().statement(f"store {value}, {pointer}, align 1")
    else:
        alignment = constant(1, DType.int32)
        call(f"llvm.masked.store.{value.suffix}.p0", "void", value, pointer, alignment, mask)


class Tensor:
    """A pointer and strides, with no shape: a kernel is given its sizes apart.

    An index drops its axis, and `start:` moves the origin along it. Indexing every axis gives a
    Place, whose vectors run along the last.
    """

    def __init__(self, pointer: Pointer, dtype: DType, strides: Sequence[Index]) -> None:
        self.pointer = pointer
        self.dtype = dtype
        self.strides = tuple(strides)

    def __getitem__(self, indices: Any) -> Any:
        indices = indices if isinstance(indices, tuple) else (indices,)
        pointer, kept = self.pointer, []
        for index, stride in zip(indices, self.strides[: len(indices)], strict=True):
            if isinstance(index, slice):
                kept.append(stride)
                index = 0 if index.start is None else index.start
            if not is_known(index, 0):
                pointer = pointer.advanced(index * stride, self.dtype)
        kept += self.strides[len(indices) :]
        return Tensor(pointer, self.dtype, kept) if kept else Place(pointer, self.dtype, stride)

    @property
    def T(self) -> "Tensor":
        """The last two axes swapped."""
        *leading, rows, columns = self.strides
        return Tensor(self.pointer, self.dtype, (*leading, columns, rows))

    def settled(self) -> "Tensor":
        """With its address computed here, once. LLVM would recompute it before each inner loop."""
        name = current().instruction(f'call ptr asm "", "=r,0"({self.pointer}) memory(none)')
        return Tensor(Pointer(name), self.dtype, self.strides)

    def flipped(self, axis: int, size: Index) -> "Tensor":
        strides = list(self.strides)
        pointer = self.pointer.advanced((size - 1) * strides[axis], self.dtype)
        strides[axis] = -strides[axis]
        return Tensor(pointer, self.dtype, strides)


class Table(NamedTuple):
    """A whole array, in which each lane of a vector may look up another element."""

    tensor: Tensor
    shape: Sequence[Value]

    def gather(self, indices: Sequence[Value]) -> Value:
        pointer, dtype, offsets = self.tensor.pointer, self.tensor.dtype, []
        for index, stride in zip(indices, self.tensor.strides, strict=True):
            offset = index.convert("zext nneg", DType.int64) * stride
            if offset.width == 1:
                pointer = pointer.advanced(offset, dtype)
            else:
                offsets.append(offset)
        if not offsets:
            return Place(pointer, dtype, 0).load()
        total = sum(offsets[1:], offsets[0])
        pointers = (pointer.advanced(total.lane(lane), dtype) for lane in range(total.width))
        return _load_lanes([*pointers], _stored_as(dtype)).to(dtype)


class Uniform:
    """A run-time scalar, which reads like a Tensor that holds it everywhere."""

    def __init__(self, value: Value) -> None:
        self._value = value

    def __getitem__(self, indices: Any) -> Any:
        return self

    def flipped(self, axis: int, size: Index) -> "Uniform":
        return self

    def load(self, lanes: Lanes = SCALAR) -> Value:
        return self._value

    def prefetch(self, level: int = 1, width: int = 1) -> None:
        """There is nothing to fetch."""


class Offsets(Uniform):
    """An Iota. It reads like a Tensor, whose every element is its own offset."""

    def __init__(
        self, first: Value, dtype: DType, strides: Sequence[Index], step: Index = 0
    ) -> None:
        self._first, self._dtype, self._strides, self._step = first, dtype, strides, step

    def __getitem__(self, indices: Any) -> "Offsets":
        indices = indices if isinstance(indices, tuple) else (indices,)
        first, kept = self._first, []
        for index, stride in zip(indices, self._strides, strict=False):
            if isinstance(index, slice):
                kept.append(stride)
                index = 0 if index.start is None else index.start
            first += index * stride
        return Offsets(first, self._dtype, [*kept, *self._strides[len(indices) :]], stride)

    def load(self, lanes: Lanes = SCALAR) -> Value:
        first = self._first.to(self._dtype)
        if lanes.width == 1 or is_known(self._step, 0):
            return first
        step = as_index(self._step).to(self._dtype)
        return first + lane_numbers(lanes.width).to(self._dtype) * step


Source: TypeAlias = Tensor | Uniform


def load_only_after(vectors: Sequence[Value]) -> None:
    """Keep later loads after `vectors` are computed. LLVM would hoist the loads and spill them."""
    constraints = f"{current().target.vector_constraint}," * len(vectors) + "~{memory}"
    operands = ", ".join(map(str, vectors))
    current().statement(f'call void asm sideeffect "", "{constraints}"({operands})')


def scratch(dtype: DType, *shape: int) -> Tensor:
    """Uninitialised row-major memory that belongs to the running thread."""
    return _row_major(current().reserve_scratch(math.prod(shape) * dtype.itemsize), dtype, shape)


def on_stack(dtype: DType, *shape: int) -> Tensor:
    """Like `scratch`, but LLVM keeps it in registers if it is only indexed by constants."""
    kind = llvm_type(_stored_as(dtype), math.prod(shape))
    return _row_major(current().stack_slot(kind), dtype, shape)


def _row_major(name: str, dtype: DType, shape: Sequence[int]) -> Tensor:
    pointer = Pointer(name)
    return Tensor(pointer, dtype, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
