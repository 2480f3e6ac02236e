"""Temporaries share the arena only if no launch needs both."""

import itertools
from typing import NamedTuple

from hypothesis import given
from hypothesis import strategies as st

from steelkit._backends.plan import ALIGNMENT, Plan
from steelkit._ir.dtypes import DType


class Launch(NamedTuple):
    views: list

    def operands(self):
        return self.views


def plan_of(sizes, uses):
    plan = Plan(None)
    views = [plan.temporary((size,), DType.uint8) for size in sizes]
    plan.launches += [Launch([views[number] for number in used]) for used in uses]
    return plan


def test_a_chain_needs_two_buffers():
    assert plan_of([1024] * 9, [(x, x + 1) for x in range(8)]).arena().size == 2048


def test_an_unused_temporary_takes_no_room():
    assert plan_of([5, 1 << 40], [[0]]).arena() == ({-1: 0}, 5)


@given(
    st.lists(st.integers(1, 2000), min_size=8, max_size=8),
    st.lists(st.lists(st.integers(0, 7), max_size=3), max_size=12),
)
def test_live_temporaries_never_overlap(sizes, uses):
    offsets, size = plan_of(sizes, uses).arena()
    for now in range(len(uses)):
        alive = set().union(*uses[: now + 1]) & set().union(*uses[now:])
        places = sorted((offsets[-1 - x], offsets[-1 - x] + sizes[x]) for x in alive)
        assert all(start % ALIGNMENT == 0 and stop <= size for start, stop in places)
        assert all(lower[1] <= upper[0] for lower, upper in itertools.pairwise(places))
