"""Random complex64 inputs, and what their results are held to: complex128, element by element."""

import numpy as np
import torch

import steelkit as sk
from support.numerics import assert_close

EPSILON = 2.0**-23
C64 = np.complex64


def normal(rng, *shape):
    return np.asarray(rng.standard_normal(shape) + 1j * rng.standard_normal(shape), C64)


def turns(rng, *shape):
    """Just inside the unit circle, so that a long product neither overflows nor vanishes."""
    return np.exp(rng.uniform(-0.02, 0, shape) + 1j * rng.uniform(-3, 3, shape)).astype(C64)


def exact(x):
    return np.asarray(x, np.complex128)


def assert_near(got, want, error, dtype=C64):
    """Each part of `got` is the rounding of a value within `error` of that of `want`."""
    assert got.dtype == dtype
    for part in (np.real, np.imag):
        assert_close(part(got), part(want), error, part(got).dtype)


def product_error(a, b):
    """As `numerics.dot_error`. Each part is a real sum of twice as many terms."""
    return (np.sqrt(2 * a.shape[-1]) + 4) * EPSILON * (abs(exact(a)) @ abs(exact(b)))


def step(earlier, later):
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


def recurrence(a, b, start=None, **options):
    """h[t] = a[t] * h[t-1] + b[t], along the first axis."""
    initial = None if start is None else (1, start)
    return sk.scan(step, (a, b), (1, 0), 0, initial=initial, epilogue=lambda _, h: h, **options)


def recurrence_in_a_loop(a, b, start=0, reverse=False, inclusive=True):
    """On tensors."""
    a, b = torch.broadcast_tensors(a, b)
    states = [start + 0 * a[0] * b[0]]
    for t in reversed(range(len(b))) if reverse else range(len(b)):
        states.append(a[t] * states[-1] + b[t])
    found = torch.stack(states[1:] if inclusive else states[:-1])
    return found.flip(0) if reverse else found
