"""Unpacking codes in registers, into the weights `scale * code + bias`.

Only whole runs are read, so no read passes an array's end. A weight's *factors* are its scale and
any bias.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

from steelkit._backends.simd.control import Lanes
from steelkit._backends.simd.function import current
from steelkit._backends.simd.memory import Tensor
from steelkit._backends.simd.target import Target
from steelkit._backends.simd.values import Value, call, constant, fma, from_numbers, where
from steelkit._integers import ceil_div, power_of_two_above
from steelkit._ir.dtypes import DType
from steelkit._ir.formats import E2M1, RUN, WORD_BITS, Encoding


def widen_factor(stored: Value, encoding: Encoding, dtype: DType) -> Value:
    if stored.dtype.is_float:
        return stored.to(dtype)
    if encoding.scales == "e4m3":
        return stored.bits_as(DType.float8_e4m3fn).to(dtype)
    # The mantissa's top bit makes 2^-127 of the lowest exponent, and NaN of the highest.
    exponent = stored.to(DType.uint32)
    bits = where((exponent + 1) & 0xFE == 0, exponent << 23 | 1 << 22, exponent << 23)
    return bits.bits_as(DType.float32).to(dtype)


def field_across(words: Sequence[Value], code: int, bits: int) -> Value:
    """A code in the low bits, and perhaps others above. Every lane holds a different stream."""
    word, shift = divmod(code * bits, WORD_BITS)
    field = words[word] >> shift
    return field | words[word + 1] << (WORD_BITS - shift) if shift + bits > WORD_BITS else field


def alternates(bits: int) -> bool:
    """Whether `unpack_along` gives the even codes and then the odd, and not two halves."""
    return bits < 8


def fit_a_table(target: Target, bits: int, dtype: DType) -> bool:
    """Whether a register can hold every weight that a group can have, to be picked by a permute."""
    can_permute = target.permute_intrinsic is not None and dtype is DType.float32
    return can_permute and target.lanes(dtype) >= 1 << bits


def unpack_along(
    words: Tensor,
    codes: range,
    encoding: Encoding,
    factors_of: Callable[[tuple[int, ...]], Sequence[Value]],
    width: int,
) -> Iterator[Value]:
    """The weights of some codes, which fill pairs of vectors. `factors_of` takes lanes' groups."""
    bits, factors_of = encoding.bits, functools.cache(factors_of)

    @functools.cache
    def table_of(groups: tuple[int, ...]) -> Value | None:
        scale, *_ = factors = factors_of(groups)
        if scale.width > 1 or not fit_a_table(current().target, bits, scale.dtype):
            return None
        return _scaled(_every_code(encoding, bits, width), *factors)

    for first in codes[:: 2 * width]:
        pair = range(first, first + 2 * width)
        if alternates(bits):
            both = load_fields(words, range(first, codes.stop), bits, 2, width)
            halves = [(pair[::2], both), (pair[1::2], both >> bits)]
        else:
            halves = [
                (half, load_fields(words, range(half.start, codes.stop), bits, 1, width))
                for half in (pair[:width], pair[width:])
            ]
        for half, field in halves:
            groups = tuple(code // encoding.group_size for code in half)
            table = table_of(groups)
            yield (
                weights_of(field, encoding, factors_of(groups))
                if table is None
                else _permute(table, field)
            )


def weights_of(fields: Value, encoding: Encoding, factors: Sequence[Value]) -> Value:
    if encoding.codes == "e2m1":
        codes = _from_e2m1(fields, encoding)
    elif encoding.codes == "e4m3":
        codes = fields.to(DType.uint8).bits_as(DType.float8_e4m3fn)
    else:
        codes = (fields & ((1 << encoding.bits) - 1)).to(DType.int32)
    return _scaled(codes.to(factors[0].dtype), *factors)


def _from_e2m1(fields: Value, encoding: Encoding) -> Value:
    target, width = current().target, fields.width
    if fit_a_table(target, 3, DType.float32) and width == target.lanes(DType.float32):
        if width >= 16:
            return _permute(_every_code(encoding, 4, width), fields)
        size = _permute(_every_code(encoding, 3, width), fields).bits_as(DType.uint32)
    else:
        low, one_half = fields & 7, 0x3F000000
        size = where(low < 2, (0 - low) & one_half, (low << 22) + one_half)
    return (size | fields << 28 & 1 << 31).bits_as(DType.float32)


def _every_code(encoding: Encoding, bits: int, width: int) -> Value:
    """Repeated, as a permute reads more of an index's bits."""
    values = [*E2M1, *(-x for x in E2M1)] if encoding.codes == "e2m1" else range(1 << bits)
    return from_numbers([values[lane % (1 << bits)] for lane in range(width)], DType.float32)


def _permute(table: Value, indices: Value) -> Value:
    symbol = current().target.permute_intrinsic
    assert symbol
    return Value(table.dtype, table.width, call(symbol, table.type, table, indices))


def _scaled(codes: Value, scale: Value, bias: Value | None = None) -> Value:
    """Without FMA the product could overflow where the weight does not, so it is scaled down."""
    if bias is None:
        return codes * scale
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
        return lanes >> from_numbers([at % WORD_BITS for at in starts], DType.uint32)
    # A field that crosses words still lies within four bytes.
    picks = [min(at // 8 + byte, (at + size - 1) // 8) for at in starts for byte in range(4)]
    lanes = words.bits_as(DType.uint8).shuffle(picks).bits_as(DType.uint32)
    return lanes >> from_numbers([at % 8 for at in starts], DType.uint32)
