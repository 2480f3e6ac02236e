"""At each documented limit a call works, and past it a ValueError comes quickly and cheaply."""

import functools
import json
import operator
import sys

import numpy as np
import pytest
import torch
from support.numerics import assert_close, assert_equal, epsilon, sample, wide

import steelkit as sk

large, sweep = pytest.mark.large, pytest.mark.sweep

REFUSALS = """
    import functools, itertools, json, operator, resource, time

    x = np.ones((2, 2), np.float32)
    q, whole = x[None, None], np.ones(2, np.int64)

    def product(epilogue, operands=()):
        sk.matmul(x, x, epilogue=epilogue, operands=operands)

    def total(prologue, xs=x):
        sk.reduce(operator.add, xs, 0, prologue=prologue)

    def repeated(step, times):
        return lambda y: functools.reduce(lambda t, _: step(t, y), times, y)

    def tree(y, depth):
        return tree(y, depth - 1) + tree(y + 1, depth - 1) if depth else y

    def tower(depth):
        below = tower(depth - 1) if depth else abs
        return sk.op(lambda y: below(below(y)))

    def endless(y):
        return endless(y) + 1

    def attend(**options):
        sk.scaled_dot_product_attention(q, q, q, **options)

    calls = {
        "one operation too many": lambda: product(repeated(operator.add, range(10_000))),
        "an endless loop": lambda: product(repeated(operator.add, itertools.count())),
        "an exponential tree": lambda: product(lambda y: tree(y, 60)),
        "an exponential tower of ops": lambda: product(tower(60)),
        "endless recursion": lambda: product(endless),
        "recursion in a mask": lambda: attend(mask=lambda b, h, i, j: endless(i)),
        "many integer powers": lambda: total(repeated(operator.pow, range(9000)), whole),
        "one power many times": lambda: total(repeated(lambda t, y: y**y, range(9000)), whole),
        "a huge exponent": lambda: product(lambda y: y ** 10**5000),
        "a huge identity": lambda: sk.reduce(operator.add, x, 10**400),
        "65 operands": lambda: product(max, (x,) * 65),
        "a million operands": lambda: attend(score_mod=max, operands=(x,) * 10**6),
        "65 xs": lambda: total(None, (x,) * 65),
        "a million xs": lambda: sk.scan(max, (x,) * 10**6, 0, 0),
        "65 parts in a carry": lambda: total(lambda y: (y,) * 65),
        "65 results": lambda: sk.reduce(operator.add, x, 0, epilogue=lambda y: (y,) * 65),
    }

    with open("/proc/self/statm") as pages:
        cap = int(pages.read().split()[0]) * resource.getpagesize() + (200 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    for name, call in calls.items():
        started, message = time.thread_time(), "accepted"
        try:
            call()
        except ValueError as error:
            message = str(error)
        print(json.dumps([name, message, time.thread_time() - started]))
"""

REASONS = {
    "at most 10,000 operations": [
        "one operation too many",
        "an endless loop",
        "an exponential tree",
        "an exponential tower of ops",
    ],
    "recurses deeper": ["endless recursion", "recursion in a mask"],
    "at most 30,000 primitives": ["many integer powers", "one power many times"],
    "fits no dtype": ["a huge exponent", "a huge identity"],
    "at most 64": [
        "65 operands",
        "a million operands",
        "65 xs",
        "a million xs",
        "65 parts in a carry",
        "65 results",
    ],
}


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space as Linux does")
def test_past_a_limit_the_error_comes_quickly_and_in_little_memory(warm_python):
    output, _ = warm_python.run(REFUSALS)
    reasons = {name: reason for reason, names in REASONS.items() for name in names}
    for name, message, seconds in map(json.loads, output.splitlines()):
        assert reasons.pop(name) in message, name
        assert seconds < 3, name  # of this thread's own time, with room for a slow machine
    assert not reasons


def add_parts(left, right):
    return tuple(map(operator.add, left, right))


def repeated(step, times):
    return lambda x: functools.reduce(lambda value, _: step(value, x), range(times), x)


def small_integers(rng, *shape):
    return rng.integers(-3, 4, shape).astype(np.float32)


def test_an_array_may_have_64_axes_and_no_more():
    x = torch.ones([1] * 62 + [2, 3], requires_grad=True)
    sk.cumsum(x, -1).sum().backward()
    assert x.grad.flatten().tolist() == [3, 2, 1] * 2
    with pytest.raises(ValueError, match=r"^cumsum: got an array of 65 axes"):
        sk.cumsum(x.detach()[None], -1)


@sweep
@large
def test_64_arrays_of_many_axes(backend, rng):
    """No two axes merge, so their strides take a GPU's kernel past 4 kB of parameters."""
    x = small_integers(rng, 64, *[2] * 11, 3).transpose(0, *range(11, 0, -1), 12)
    got = backend.run(sk.reduce, add_parts, tuple(x), (0,) * 64, -1)
    assert_equal(np.stack(got), x.sum(-1))


@sweep
@large
def test_a_scan_of_64_parts(backend, rng):
    x = small_integers(rng, 64, 3, 40)
    assert_equal(np.stack(backend.run(sk.scan, add_parts, tuple(x), (0,) * 64, 1)), x.cumsum(2))


def test_64_operands(backend, rng):
    a, b, *operands = small_integers(rng, 66, 19, 19)
    got = backend.run(sk.matmul, a, b, epilogue=lambda *xs: sum(xs), operands=tuple(operands))
    assert_equal(got, a @ b + sum(operands))


@pytest.mark.parametrize("mask", [None, [[True], [False]]], ids=["dense", "masked"])
def test_a_long_epilogue_rounds_once(backend, rng, mask):
    a, b = small_integers(rng, 2, 35, 19), small_integers(rng, 19, 37) + 1 / 512
    a, b, out = a.astype(np.float16), b.astype(np.float16), np.zeros((2, 37, 35), np.float16).mT
    options = {"mask_out": mask, "epilogue": repeated(operator.sub, 300), "out": out}
    got = backend.run(sk.block_masked_mm, a / 8, b, 32, **options)
    want = -299 * (wide(a) / 8 @ wide(b)) * (1 if mask is None else np.arange(35)[:, None] < 32)
    assert_close(got, want, 300 * epsilon(np.float32) * abs(want), np.float16)


@large
@pytest.mark.parametrize("length", [1100, 9999])  # each deeper than Python's stack
@sweep(length=[9999])
def test_the_longest_function(backend, rng, length):
    x = small_integers(rng, 3, 40)
    got = backend.run(sk.reduce, operator.add, x, 0, 1, prologue=repeated(operator.add, length))
    assert_equal(got, (length + 1) * x.sum(1))


@large
def test_very_many_elementary_functions(backend, rng):
    """Each step shrinks an earlier error by half or more, and adds a few ulps of 1."""
    if backend.uses_triton:
        pytest.skip("only the CPU shares one copy of each function")

    def step(value, x):
        return (sk.math.tanh(value) + sk.math.sin(x * 1e7) + np.arctan2(value, 2.0)) / 4

    x, function = sample(rng, (3, 37)), repeated(step, 900)
    got = backend.run(sk.reduce, operator.add, x, 0, (), prologue=function)
    assert_close(got, repeated(step, 40)(x).astype(float), 2e-6, np.float32)


def coupled(earlier, later):
    """(1 + a)(1 + b) - 1, of polynomials whose powers wrap around."""
    parts = range(len(earlier))
    products = (sum(earlier[at] * later[part - at] for at in parts) for part in parts)
    return tuple(map(sum, zip(earlier, later, products, strict=True)))


def test_the_gradient_of_too_many_coupled_parts_is_refused():
    xs = tuple(torch.ones(5, requires_grad=True) for _ in range(13))
    with pytest.raises(ValueError, match=r"^scan: the gradient of combine would carry 182 values"):
        sk.scan(coupled, xs, (0,) * 13, 0)
