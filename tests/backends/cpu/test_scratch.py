"""Each of a kernel's scratch arrays against a guard page, on items as large as a planner makes.

They are neighbours in one allocation, where a stray access would meet no guard of the other tests.
"""

import collections
import dataclasses
import itertools

import numpy as np
import pytest
from support.attention_gradients import check_gradients
from support.backends import BACKENDS
from support.guards import POISON, new_room
from support.numerics import sample
from support.packed import check_product, sample_weights
from support.references import (
    check_attention,
    check_masked,
    check_matmul,
    check_scan,
    check_softmax,
    qkv,
)

import steelkit as sk
from steelkit._backends.cpu.runtime import launch
from steelkit._backends.simd import target
from steelkit._backends.simd.function import Function
from steelkit._runtime import program
from steelkit._runtime.cache import Cache

NUMPY, TORCH = BACKENDS["numpy"], BACKENDS["torch"]
ROOMS = collections.defaultdict(new_room)


def guard_scratch(monkeypatch, cache, end):
    """Kernels then hold addresses, and so suit one thread of this process alone."""
    numbers, guarded = collections.defaultdict(itertools.count), []

    def reserve_scratch(function, size):
        room = ROOMS[next(numbers[function])]
        guarded.append(room[:size] if end == "low" else room[len(room) - size :])
        guarded[-1][:] = POISON
        return function.instruction(f"inttoptr i64 {guarded[-1].ctypes.data} to ptr")

    one_core = dataclasses.replace(target.host(), cores=1)
    monkeypatch.setattr(Function, "reserve_scratch", reserve_scratch)
    monkeypatch.setattr(target, "host", lambda: one_core)
    monkeypatch.setattr(launch, "_compiled", {})
    monkeypatch.setattr(program, "_programs", Cache())
    monkeypatch.setenv("STEELKIT_CACHE_DIR", str(cache))
    return guarded


@pytest.fixture
def one_thread():
    threads = sk.get_num_threads()
    sk.set_num_threads(1)
    yield
    sk.set_num_threads(threads)


def gemm(rng):
    for m, n, k in [(4101, 37, 700), (13, 1151, 575), (13, 767, 431), (70, 383, 287)]:
        check_matmul(NUMPY, sample(rng, (m, k)), sample(rng, (k, n)))


def transposed_gemm(rng):
    for m, n, k in [(131, 1151, 287), (131, 575, 143), (4101, 37, 300)]:
        check_matmul(NUMPY, sample(rng, (k, m), np.float16).T, sample(rng, (n, k), np.float16).T)


def masked(rng):
    a, b = sample(rng, (70, 4200)), sample(rng, (4200, 1151))
    every_other = np.indices((132, 36)).sum(0) % 2 == 0
    for rows, matrix in [(70, b), (7, b), (7, b.T.copy().T)]:
        check_masked(NUMPY, a[:rows], matrix, 32, mask_lhs=every_other[:, 0], mask_rhs=every_other)


def gemv(rng):
    for m, n, k in [(1, 128, 4101), (7, 256, 1029)]:
        check_matmul(NUMPY, sample(rng, (m, k)), sample(rng, (n, k)).T)
    check_matmul(NUMPY, sample(rng, (7, 71)), sample(rng, (71, 4096)))
    check_matmul(NUMPY, sample(rng, (64, 7, 1029)), sample(rng, (1029, 9)))


def small_gemm(rng):
    for a in (sample(rng, (131, 64), np.float16), sample(rng, (64, 131), np.float16).T):
        check_matmul(NUMPY, a, sample(rng, (16, 64), np.float16).T)
        check_matmul(NUMPY, a[:16], sample(rng, (128, 64), np.float16).T)


def packed(rng):
    for m, n, k in [(1, 384, 16416), (7, 384, 2336), (9, 767, 576)]:
        weights = sample_weights(rng, (n, k), group_size=32, bits=5)
        check_product(NUMPY, sample(rng, (m, k)), weights, group_size=32, bits=5)
    for m in (7, 9):
        weights = sample_weights(rng, (431, 4096), group_size=32)
        check_product(NUMPY, sample(rng, (m, 431)), weights, transpose=False, group_size=32)


def attention(rng):
    for queries, keys in [(601, 131), (1, 16384)]:
        mask = sample(rng, (queries, keys), np.bool)
        check_attention(NUMPY, *qkv(rng, queries, keys, head_dim=21, width=43), mask=mask)


def mask_function(rng):
    check_attention(
        NUMPY, *qkv(rng, 35, 16411, head_dim=3), mask=lambda b, h, i, j: (i + j) % 7 > 0
    )


def gradients(rng):
    options = {"score_mod": lambda s, b, h, i, j, table: s * table[i - j], "mask": "causal"}
    inputs = qkv(rng, 301, 131, head_dim=21, width=43)
    check_gradients(TORCH, rng, *inputs, **options, operands=(sample(rng, (50,)),))


def folds(rng):
    x = sample(rng, (67, 8191))
    check_softmax(NUMPY, x, 0)
    check_scan(NUMPY, "cumsum", x, 0)
    check_scan(NUMPY, "logcumsumexp", x[:3], 1)
    check_softmax(NUMPY, x[:, :35], 1)
    check_softmax(NUMPY, x[:, :131].T, 1)
    check_scan(NUMPY, "logcumsumexp", x[:, :131], 1)


PRODUCTS = gemm, transposed_gemm, masked, gemv, small_gemm, packed
CHECKS = *PRODUCTS, attention, mask_function, gradients, folds
QUICK = [(check, "numpy", "high") for check in (gemm, gemv, attention, folds)]


@pytest.mark.parametrize(
    ("check", "name", "end"),
    [
        pytest.param(*case, marks=() if case in QUICK else pytest.mark.sweep)
        for case in itertools.product(CHECKS, ("numpy", "sse2"), ("low", "high"))
    ],
)
@pytest.mark.usefixtures("one_thread")
def test_a_kernel_keeps_within_each_scratch_array(monkeypatch, tmp_path, rng, check, name, end):
    BACKENDS[name].prepare(monkeypatch)
    guarded = guard_scratch(monkeypatch, tmp_path, end)
    check(rng)
    assert any((array != POISON).any() for array in guarded)
