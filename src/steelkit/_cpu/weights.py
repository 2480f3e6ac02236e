"""Quantized weights, `scale * code + bias`, and the two ways of unpacking them in registers.

Both give the weights themselves, each from one fused multiply-add. Applying a scale or a bias to a
group's sum instead would cancel, and make NaN of an infinite activation, to save a fifth at most.

The unit is a *run* of 32 codes, which fills whole words and has one scale. No word outside the run
is read.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from steelkit._cpu.simd import Index, Lanes, Tensor, Value, fma
from steelkit._cpu.simd.function import current
from steelkit._cpu.simd.values import as_index, call, constant, from_lanes, llvm_type
from steelkit._dtypes import DType
from steelkit._integers import ceil_div

RUN = 32
_WORD_BITS = 32


class Encoding(NamedTuple):
    """What a kernel is compiled for. The size of a group comes at run time."""

    bits: int
    along_columns: bool  # the codes run down the columns of a matrix, and not along its rows


class Weights:
    """Matrices of packed weights. Along the codes, an origin is the start of a group."""

    def __init__(self, arrays: Sequence[Tensor], group_shift: Value, encoding: Encoding) -> None:
        self.words, self.scales, self.biases = self._arrays = arrays
        self.group_shift, self.encoding = group_shift, encoding

    def __getitem__(self, indices: tuple[Any, ...]) -> "Weights":
        """As for a Tensor, but both axes of the matrices take a slice."""
        axis = len(indices) - 1 - self.encoding.along_columns
        start = 0 if indices[axis].start is None else indices[axis].start
        starts = self.word_of(start), *[self.group_of(start)] * 2
        arrays = [
            array[*indices[:axis], first:, *indices[axis + 1 :]]
            for array, first in zip(self._arrays, starts, strict=True)
        ]
        return Weights(arrays, self.group_shift, self.encoding)

    @property
    def T(self) -> "Weights":
        encoding = Encoding(self.encoding.bits, not self.encoding.along_columns)
        return Weights([array.T for array in self._arrays], self.group_shift, encoding)

    def word_of(self, position: Index) -> Index:
        """For the first code of a run."""
        return (position >> 5) * self.encoding.bits

    def group_of(self, position: Index) -> Value:
        return as_index(position) >> self.group_shift


def unpack_across(words: Sequence[Value], scales: Value, biases: Value) -> Iterator[Value]:
    """The 32 weights of a run, in turn, where each lane has the words of another run."""
    bits = len(words)
    for code in range(RUN):
        word, shift = divmod(code * bits, _WORD_BITS)
        field = words[word] >> shift
        if shift + bits > _WORD_BITS:
            field |= words[word + 1] << (_WORD_BITS - shift)
        yield _weights_of(field, bits, scales, biases)


def alternates(bits: int) -> bool:
    """Whether `unpack_along` gives the even codes and then the odd, and not two halves."""
    return bits < 8


def unpack_along(
    run: Tensor, first: int, bits: int, scale: Value, bias: Value, width: int
) -> list[Value]:
    """Two vectors of neighbouring weights, from code number `first` of a run's words on."""
    if alternates(bits):
        both = _fields(run, first * bits, 2 * bits, width)
        fields = [both, both >> bits]
    else:
        fields = [_fields(run, (first + half) * bits, bits, width) for half in (0, width)]

    permute = current().target.permute_intrinsic
    if permute is None or scale.dtype is not DType.float32 or width < 1 << bits:
        return [_weights_of(field, bits, scale, bias) for field in fields]
    # A register holds every weight that the group can have, and a permute ignores higher bits.
    table = fma(_vector([lane % (1 << bits) for lane in range(width)], scale.dtype), scale, bias)
    return [Value(table.dtype, width, call(permute, table.type, table, field)) for field in fields]


def _weights_of(fields: Value, bits: int, scale: Value, bias: Value) -> Value:
    codes = (fields & ((1 << bits) - 1)).to(DType.int32)
    return fma(codes.to(scale.dtype), scale, bias)


def _fields(run: Tensor, start: int, size: int, width: int) -> Value:
    """Consecutive fields of `size` bits, from bit `start` on, each at the bottom of a lane."""
    first, start = divmod(start, _WORD_BITS)
    words: Value = run[first].load(Lanes(ceil_div(start + size * width, _WORD_BITS)))
    starts = [start + size * lane for lane in range(width)]
    if size == 8:
        return _bitcast(words, DType.uint8).shuffle([at // 8 for at in starts]).to(DType.uint32)
    if all(at % _WORD_BITS + size <= _WORD_BITS for at in starts):
        picks = [at // _WORD_BITS for at in starts]
        lanes = words.spread(width) if words.width == 1 else words.shuffle(picks)
        return lanes >> _vector([at % _WORD_BITS for at in starts], DType.uint32)
    # A field that crosses words still lies within two bytes.
    picks = [byte for at in starts for byte in (at // 8, (at + size - 1) // 8) * 2]
    lanes = _bitcast(_bitcast(words, DType.uint8).shuffle(picks), DType.uint32)
    return lanes >> _vector([at % 8 for at in starts], DType.uint32)


def _bitcast(vector: Value, dtype: DType) -> Value:
    width = vector.width * vector.dtype.itemsize // dtype.itemsize
    return Value.emit(dtype, width, f"bitcast {vector} to {llvm_type(dtype, width)}")


def _vector(numbers: Sequence[int], dtype: DType) -> Value:
    return from_lanes([constant(number, dtype) for number in numbers], len(numbers))
