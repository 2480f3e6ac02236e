"""Unpacking affine codes in registers, into the weights `scale * code + bias`.

A *run* is 32 codes. It fills whole words and has one scale. Only whole runs are read, so no read
passes an array's end.
"""

from collections.abc import Iterator, Sequence

from steelkit._backends.simd.control import Lanes
from steelkit._backends.simd.function import current
from steelkit._backends.simd.memory import Tensor
from steelkit._backends.simd.target import Target
from steelkit._backends.simd.values import Value, call, constant, fma, from_lanes, where
from steelkit._integers import ceil_div, power_of_two_above
from steelkit._ir.dtypes import DType
from steelkit._ir.formats import WORD_BITS

RUN = 32


def unpack_across(words: Sequence[Value], scales: Value, biases: Value) -> Iterator[Value]:
    """The 32 weights of a run, one vector for each. Every lane holds a different run."""
    bits = len(words)
    for code in range(RUN):
        word, shift = divmod(code * bits, WORD_BITS)
        field = words[word] >> shift
        if shift + bits > WORD_BITS:
            field |= words[word + 1] << (WORD_BITS - shift)
        yield _weights_of(field, bits, scales, biases)


def alternates(bits: int) -> bool:
    """Whether `unpack_along` gives the even codes and then the odd, and not two halves."""
    return bits < 8


def fit_a_table(target: Target, bits: int, dtype: DType) -> bool:
    """Whether a register can hold every weight that a group can have, to be picked by a permute."""
    can_permute = target.permute_intrinsic is not None and dtype is DType.float32
    return can_permute and target.lanes(dtype) >= 1 << bits


def unpack_along(
    words: Tensor, codes: range, bits: int, scale: Value, bias: Value, width: int
) -> Iterator[Value]:
    """The weights of some codes in one group, which fill pairs of vectors."""
    permute, table = current().target.permute_intrinsic, None
    if fit_a_table(current().target, bits, scale.dtype):  # and a permute ignores higher bits
        every_code = _vector([lane % (1 << bits) for lane in range(width)], scale.dtype)
        table = _scaled(every_code, scale, bias)

    for first in codes[:: 2 * width]:
        if alternates(bits):
            both = load_fields(words, range(first, codes.stop), bits, 2, width)
            fields = [both, both >> bits]
        else:
            starts = first, first + width
            fields = [load_fields(words, range(at, codes.stop), bits, 1, width) for at in starts]
        for field in fields:
            if permute and table is not None:
                yield Value(table.dtype, width, call(permute, table.type, table, field))
            else:
                yield _weights_of(field, bits, scale, bias)


def _weights_of(fields: Value, bits: int, scale: Value, bias: Value) -> Value:
    codes = (fields & ((1 << bits) - 1)).to(DType.int32)
    return _scaled(codes.to(scale.dtype), scale, bias)


def _scaled(codes: Value, scale: Value, bias: Value) -> Value:
    """Without FMA the product could overflow where the weight does not, so it is scaled down."""
    if current().target.has_fma:
        return fma(codes, scale, bias)
    shrink, grow = (where(abs(scale) > 1, constant(x, scale.dtype), 1) for x in (0.25, 4))
    return fma(codes, scale * shrink, bias * shrink) * grow


def load_fields(source: Tensor, codes: range, bits: int, codes_in_lane: int, width: int) -> Value:
    """Each lane gets the next `codes_in_lane` codes in its low bits, and perhaps others above.

    Nothing is read past the run that holds the last of `codes`.
    """
    start, size, limit = codes.start * bits, codes_in_lane * bits, ceil_div(codes.stop, RUN) * bits
    first = start // WORD_BITS
    count = ceil_div(start + size * width, WORD_BITS) - first
    if power_of_two_above(count) <= limit:  # one load, where an odd count takes two and a shuffle
        count = power_of_two_above(count)
        first = min(first, limit - count)
    words: Value = source[first].load(Lanes(count))
    starts = [start - first * WORD_BITS + size * lane for lane in range(width)]
    if size in (8, 16):
        parts = words.bits_as(DType.uint8 if size == 8 else DType.uint16)
        return parts.shuffle([at // size for at in starts]).to(DType.uint32)
    if all(at % WORD_BITS + size <= WORD_BITS for at in starts):
        picks = [at // WORD_BITS for at in starts]
        lanes = words.spread(width) if words.width == 1 else words.shuffle(picks)
        return lanes >> _vector([at % WORD_BITS for at in starts], DType.uint32)
    # A field that crosses words still lies within four bytes.
    picks = [min(at // 8 + byte, (at + size - 1) // 8) for at in starts for byte in range(4)]
    lanes = words.bits_as(DType.uint8).shuffle(picks).bits_as(DType.uint32)
    return lanes >> _vector([at % 8 for at in starts], DType.uint32)


def _vector(numbers: Sequence[int], dtype: DType) -> Value:
    return from_lanes([constant(number, dtype) for number in numbers], len(numbers))
