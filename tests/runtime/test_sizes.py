"""What a class's function gives is what its planner would have given, or else None."""

import array
import itertools
import math
import operator
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steelkit._integers import bucket, ceil_div, power_of_two_above
from steelkit._runtime.evaluator import function_of
from steelkit._sizes import at_least, at_most, deferred, generalise, packed, recorded

STEPS = [
    *[operator.add, operator.sub, operator.mul, min, max, at_most, at_least],
    lambda x, y: x // y if y else 0,
    lambda x, y: x % y if y != 0 else 1,
    lambda x, y: x + 1 if x < y else y - 1,
    lambda x, y: x if x >= y else 2,
    lambda x, y: 7 if x == y else x,
    lambda x, y: x if x > 0 and y > 0 else 3,
    lambda x, y: ceil_div(x, y) if y > 0 else abs(x),
    lambda x, y: power_of_two_above(x),
    lambda x, y: len({x, y}),
    lambda x, y: y if x < math.inf and x > -1.5 else x,
    lambda x, y: recorded(lambda x, y: (max(x, y), x * x))(x, y)[1],
]
SMALL = range(-2, 6)
operands = st.one_of(st.integers(-3, 4).map(lambda x: (x,)), st.integers(0, 50))


def words(sizes):
    return array.array("q", sizes).tobytes()


def function_for(plan, first):
    function = function_of([generalise(plan, first)])
    return lambda sizes: function(words(sizes))


@settings(max_examples=300)
@given(
    st.lists(st.tuples(st.sampled_from(STEPS), operands, operands), min_size=1, max_size=12),
    st.tuples(*[st.sampled_from(SMALL)] * 3),
)
def test_drawn_programs(steps, first):
    def plan(sizes):
        """An operand is a constant, in a tuple, or counts back through the values so far."""
        values = [*sizes]
        for step, *chosen in steps:
            pair = (x[0] if type(x) is tuple else values[-1 - x % len(values)] for x in chosen)
            values.append(step(*pair))
        return deferred(list, tuple(values))

    instance = function_for(plan, first)
    assert instance(first) == plan(first) or max(map(abs, plan(first))) > 1 << 62
    for sizes in itertools.product(SMALL, repeat=3):
        assert instance(sizes) in (None, plan(sizes))


def members(plan, first, sizes=range(40)):
    instance = function_for(lambda sizes: (plan(*sizes),), (first,))
    return [size for size in sizes if instance((size,))]


def test_only_branches_make_a_class_smaller():
    assert members(lambda n: at_most(ceil_div(n, 8), 3) * n, 5) == [*range(40)]
    assert members(lambda n: min(n, 20), 5) == [*range(21)]
    assert members(lambda n: n if n % 16 else 0, 32) == [0, 16, 32]
    assert members(power_of_two_above, 11) == [*range(9, 17)]
    assert members(lambda n: f"{n}" and n, 5) == [*range(40)]


@pytest.mark.parametrize("use", [range, hash, float, lambda n: n / 2, lambda n: "x" * n])
def test_a_use_of_the_number_itself_pins_it(use):
    assert members(use, 5) == [5]


def test_a_size_that_is_kept_cannot_be_used_for_another_shape():
    [kept] = function_for(lambda sizes: [sizes[0]], (5,))((6,))
    with pytest.raises(RuntimeError, match="kept a size"):
        int(kept)


EXTREMES = [x + step for x in (0, 1 << 31, -(1 << 63) + 1, (1 << 63) - 2) for step in (-1, 0, 1)]


@pytest.mark.parametrize("name", ["add", "sub", "mul", "floordiv", "mod"])
def test_arithmetic_is_pythons_or_is_refused(name):
    step = getattr(operator, name)
    instance = function_for(lambda sizes: (step(*sizes),), (7, 3))
    for x, y in itertools.product(EXTREMES, repeat=2):
        has_quotient = y != 0 and x // y < 1 << 63
        fits = has_quotient if name in ("floordiv", "mod") else -(1 << 63) <= step(x, y) < 1 << 63
        assert instance((x, y)) == ((step(x, y),) if fits else None)


def test_a_number_beyond_int64_is_a_bound_that_always_holds_or_a_refusal():
    assert members(lambda n: n if n < 1 << 70 else 0, 5) == [*range(40)]
    assert members(lambda n: n + (1 << 70), 5) == []


def test_packed_words_are_those_of_plain_ints():
    def plan(sizes):
        return packed([3, sizes[0] * 2, -0.0, True, -sizes[1]])

    assert function_for(plan, (5, 6))((7, 8)) == plan((7, 8)) == words([3, 14, -(1 << 63), 1, -8])


def test_any_class_of_a_family_is_found_after_any_other():
    def plan(sizes):
        return power_of_two_above(sizes[0]), sizes[0]

    instance = function_of([generalise(plan, [1 << bit]) for bit in range(1, 7)])
    for size in itertools.chain.from_iterable(itertools.product(range(2, 80), repeat=2)):
        assert instance(words([size])) == (plan([size]) if size <= 64 else None)


def test_an_exception_is_passed_on_and_leaks_nothing():
    kept = object()
    instance = function_for(lambda sizes: (kept, deferred(math.sqrt, sizes[0])), (4,))
    references = sys.getrefcount(kept)
    with pytest.raises(ValueError, match=r"math domain|nonnegative"):
        instance((-1,))
    assert sys.getrefcount(kept) == references
    assert instance((9,)) == (kept, 3)


def test_a_bucket_is_at_most_an_eighth_larger():
    assert all(size <= bucket(size) <= size * 9 / 8 for size in range(1, 5000))
    assert len({*map(bucket, range(1, 8193))}) == 16 + 9 * 8
