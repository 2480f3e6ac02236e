"""Combines as users write them, each with the numbers on which it is lawful.

A function takes `m` for `sk.math`, so that it also runs on Python's numbers and on tensors.
"""

import math
import types
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from support.numerics import is_float

import steelkit as sk

ON_SYMBOLS = types.SimpleNamespace(**{x: getattr(sk.math, x) for x in sk.math.__all__})
ON_SYMBOLS.hypot = np.hypot


class Domain(NamedTuple):
    sample: object  # from a generator and a shape, to floats
    enter: object  # from `m` and any number, to a member
    member: float

    def values(self, draws, shape, dtype):
        """A flavour of values, as in `draws`."""
        x = np.asarray(self.sample(draws.rng, shape), float)
        if not is_float(dtype):
            info = types.SimpleNamespace(min=0, max=1) if dtype == np.bool else np.iinfo(dtype)
            x = np.rint(x)
            x = np.where((info.min <= x) & (x <= info.max), x, round(self.member))
        return np.asarray(x).astype(dtype)


def _sparse(rng, shape):
    """Of few enough ones, or zeros, that a long `or` or `and` can go either way."""
    return (rng.random(shape) < rng.choice([0.5, 0.05, 0.002])) ^ rng.choice([False, True])


def _numbers(rng, shape):
    x = rng.standard_normal(shape) * rng.choice([1, 3, 100])
    return np.rint(x) if rng.random() < 0.3 else x


def _fractions(rng, shape):
    x = rng.random(shape) ** rng.choice([1, 0.01, 30])
    return np.where(rng.random(shape) < rng.choice([0, 0.1]), np.rint(rng.random(shape)), x)


def _factors(rng, shape):
    x = rng.choice([-1, 1], shape) * np.exp(rng.standard_normal(shape) / 64)
    return np.where(rng.random(shape) < rng.choice([0, 0, 0.02]), 0, x)


def _constant(number):
    return Domain(lambda rng, shape: np.full(shape, number), lambda m, x: number, number)


NUMBERS = Domain(_numbers, lambda m, x: x, 0.5)
POSITIVE = Domain(lambda *where: abs(_numbers(*where)), lambda m, x: abs(x), 1)
NEGATIVE = Domain(lambda *where: -abs(_numbers(*where)), lambda m, x: -0.5 * abs(x), 0)
FROM_TEN = Domain(lambda *where: 10 + abs(_numbers(*where)), lambda m, x: 10.0 + abs(x), 10)
FRACTIONS = Domain(_fractions, lambda m, x: 1 / (1.0 + abs(x)), 0.99)
FACTORS = Domain(_factors, lambda m, x: m.tanh(x), 1)
FLAGS = Domain(_sparse, lambda m, x: x > 0.5, 1)
SIGNS = Domain(lambda *where: 1 - 2 * _sparse(*where), lambda m, x: m.where(x > 0, 1, -1), 1)
DIGITS = Domain(lambda rng, shape: rng.integers(7, size=shape), lambda m, x: 3 * (x > 0), 1)
ONE, ZERO = _constant(1), _constant(0)


@dataclass(frozen=True)
class Operator:
    combine: object
    identity: tuple
    domains: tuple
    commutes: bool = True

    def __str__(self):
        return self.combine.__name__

    def __call__(self, earlier, later):
        return self.combine(ON_SYMBOLS, earlier, later)

    def on_parts(self, m, earlier, later):
        """With each carry as a sequence, even of one part."""
        if len(self.identity) == 1:
            return [self.combine(m, *earlier, *later)]
        return list(self.combine(m, earlier, later))


def carry_of(parts):
    """As steelkit takes it: one part stands alone."""
    return tuple(parts) if len(parts) > 1 else parts[0]


def _operator(identity, *domains, commutes=True):
    identity = identity if isinstance(identity, tuple) else (identity,)
    return lambda combine: Operator(combine, identity, domains, commutes)


@_operator(0, NUMBERS)
def add(m, x, y):
    return x + y


@_operator(1, FACTORS)
def multiply(m, x, y):
    return x * y


@_operator(-math.inf, NUMBERS)
def maximum(m, x, y):
    return m.maximum(x, y)


@_operator(math.inf, NUMBERS)
def minimum(m, x, y):
    return m.minimum(x, y)


@_operator(-math.inf, NUMBERS)
def logaddexp(m, x, y):
    return m.logaddexp(x, y)


@_operator(0, POSITIVE)
def hypot(m, x, y):
    return m.hypot(x, y)


@_operator(0, FRACTIONS)
def noisy_or(m, x, y):
    return x * (1 - y) + y


@_operator((1, 0), FRACTIONS, NUMBERS, commutes=False)
def decay(m, earlier, later):
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


@_operator((0, 0, 0), ONE, NUMBERS, ZERO)
def merge(m, left, right):
    count = left[0] + right[0]
    share = right[0] / m.maximum(count, 1)
    gap = right[1] - left[1]
    return count, left[1] + gap * share, left[2] + right[2] + gap * gap * left[0] * share


@_operator((0, 0), NUMBERS, FLAGS)
def total_and_count(m, left, right):
    return left[0] + right[0], left[1] + right[1]


@_operator((0, 0), FLAGS, NUMBERS, commutes=False)
def segmented_sum(m, earlier, later):
    total = m.where(later[0] != 0, later[1], earlier[1] + later[1])
    return m.where(later[0] != 0, later[0], earlier[0]), total


@_operator((-math.inf, 0), NUMBERS, NUMBERS, commutes=False)
def first_best(m, earlier, later):
    wins = later[0] > earlier[0]
    return m.where(wins, later[0], earlier[0]), m.where(wins, later[1], earlier[1])


@_operator(0, NUMBERS, commutes=False)
def first_nonzero(m, x, y):
    return m.where(x != 0, x, y)


# Each of these is lawful only on a part of the numbers.
PARTIAL = [
    _operator(0, POSITIVE)(maximum.combine),
    _operator(-1, POSITIVE)(maximum.combine),
    _operator(10, FROM_TEN)(maximum.combine),
    _operator(0, NEGATIVE)(minimum.combine),
    _operator(1, FRACTIONS)(minimum.combine),
    _operator(-1e30, NUMBERS)(logaddexp.combine),
    hypot,
]


def _partial(identity, domain):
    return lambda combine: PARTIAL.append(_operator(identity, domain)(combine))


@_partial(0, FLAGS)
def differ(m, x, y):
    return x != y


@_partial(1, FLAGS)
def agree(m, x, y):
    return x == y


@_partial(0, FLAGS)
def either(m, x, y):
    return (x + y) > 0


@_partial(1, FLAGS)
def both(m, x, y):
    return (x + y) // 2


@_partial(1, SIGNS)
def same_sign(m, x, y):
    return m.where(x == y, 1, -1)


@_partial(0, DIGITS)
def add_modulo_7(m, x, y):
    return (x + y) % 7


@_partial(0, DIGITS)
def add_up_to_50(m, x, y):
    return m.minimum(x + y, 50)


@_partial(1, FRACTIONS)
def bounded_and(m, x, y):
    return m.maximum(x + y - 1.0, 0)


# None of these is lawful on zeros and ones, or on any other numbers that one would fold.
UNLAWFUL = []


def _unlawful(identity, *domains):
    return lambda combine: UNLAWFUL.append(_operator(identity, *domains or [NUMBERS])(combine))


@_unlawful(0)
def recurrence(m, h, x):
    return 0.9 * h + x


@_unlawful(0)
def slow_recurrence(m, h, x):
    return 0.999 * h + x


@_unlawful(0)
def average(m, x, y):
    return (x + y) / 2


@_unlawful(0)
def difference(m, x, y):
    return 1.0 * x - y


@_unlawful(0)
def recurrent_cell(m, h, x):
    return m.tanh(h + x)


@_unlawful(0)
def counted(m, count, x):
    return count + 1


@_unlawful(0)
def horner(m, x, y):
    return 2 * x + y


@_unlawful((1, 0), FRACTIONS, NUMBERS)
def decay_without_gains(m, earlier, later):
    return later[0], earlier[1] * later[0] + later[1]


_unlawful(1)(add.combine)
_unlawful(0)(multiply.combine)
_unlawful(0)(logaddexp.combine)
_unlawful((0, 0), FRACTIONS, NUMBERS)(decay.combine)
