"""Under batch invariance, the fixed places at which all kernels split a sequence's keys.

The first eight splits have 256 keys. From then on each doubling has four, so they are always few.
"""

from steelkit._backends.simd.control import loop_while
from steelkit._backends.simd.values import Value, Variable, larger, where
from steelkit._integers import ceil_div, power_of_two_above

_UNIT = 256


def start_of(split: Value) -> Value:
    units = where(split < 8, split, (split & 3 | 4) << larger((split >> 2) - 1, 0))
    return units * _UNIT


def count_for(keys: Value) -> Value:
    """The splits that start before so many keys, and at least one."""
    count = Variable(1)
    for _ in loop_while(lambda: start_of(count.value) < keys):
        count.value += 1
    return count.value


def most_for(keys: int) -> int:
    """A bound on `count_for`."""
    units = ceil_div(keys, _UNIT)
    return max(int(units), 1) if units <= 8 else 4 * power_of_two_above(units).bit_length() - 8
