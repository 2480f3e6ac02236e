"""A stable radix sort, inside a kernel. Indices are few beside the products that they steer."""

from collections.abc import Callable

from steelkit._backends.simd.control import loop, loop_while
from steelkit._backends.simd.memory import Tensor, scratch
from steelkit._backends.simd.values import Value, Variable, as_index, smaller
from steelkit._ir.dtypes import DType

_DIGIT_BITS = 8
_MAX_DIGIT = (1 << _DIGIT_BITS) - 1


def sorted_positions(
    count: Value, key: Callable[[Value], Value], max_key: Value, spare: Tensor
) -> Tensor:
    """`range(count)` in the order of keys from 0 to `max_key`, in one half of `spare`."""
    starts = scratch(DType.int64, _MAX_DIGIT + 2)
    half, shift, unsorted = Variable(0), Variable(0), Variable(max_key)
    for position in loop(0, count):
        spare[position].store(position)
    for _ in loop_while(lambda: unsorted.value > 0):
        source, target = spare[half.value :], spare[count - half.value :]
        digits = smaller(unsorted.value, _MAX_DIGIT) + 1
        for digit in loop(0, digits + 1):
            starts[digit].store(as_index(0))
        for position in loop(0, count):
            tally = starts[(key(position) >> shift.value & _MAX_DIGIT) + 1]
            tally.store(tally.load() + 1)
        for digit in loop(1, digits):
            starts[digit].store(starts[digit].load() + starts[digit - 1].load())
        for rank in loop(0, count):
            position = source[rank].load()
            start = starts[key(position) >> shift.value & _MAX_DIGIT]
            target[start.load()].store(position)
            start.store(start.load() + 1)
        half.value, shift.value = count - half.value, shift.value + _DIGIT_BITS
        unsorted.value >>= _DIGIT_BITS
    return spare[half.value :]  # type: ignore[no-any-return]
