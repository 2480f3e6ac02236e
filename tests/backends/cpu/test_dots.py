"""GEMM with dot instructions: each that this processor has, and all their plain equivalents."""

import dataclasses
import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.backends import BACKENDS
from support.cpu_plans import plans_of
from support.numerics import assert_close, assert_equal, assert_same_bits, dot_error, sample, wide
from support.references import check_masked, check_matmul

import steelkit as sk
from steelkit._backends.simd import target
from steelkit._runtime import program
from steelkit._runtime.cache import Cache

NUMPY, HOST = BACKENDS["numpy"], target.host()
LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.T.copy().T,
    "strided": lambda x: x.repeat(2, 1)[:, ::2],
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
}


@dataclasses.dataclass(frozen=True)
class WithDots(target.Target):
    bits: int  # of the factors that it multiplies by dots
    is_plain: bool

    def dot_intrinsic(self, left, right):
        return None if self.is_plain else super().dot_intrinsic(left, right)

    def prefers_dot(self, left, right):
        if left.bits == self.bits and not (self.is_plain or self.dot_intrinsic(left, right)):
            pytest.skip(f"this processor has no dot instruction for {left}")
        return left.bits == self.bits


def plan_for(monkeypatch, bits, is_plain):
    # The features repeat, so that the cache keeps each kind's kernels apart.
    features = ",".join([HOST.features] * (3 + is_plain))
    cpu = WithDots(HOST.triple, HOST.cpu, features, HOST.cores, bits, is_plain)
    monkeypatch.setattr(target, "host", lambda: cpu)
    monkeypatch.setattr(program, "_programs", Cache())
    return cpu


@pytest.fixture(params=[False, True], ids=["instruction", "plain"])
def cpu(request, monkeypatch):
    return plan_for(monkeypatch, 16, request.param)


def factors(rng, k):
    return sample(rng, (67, k), bfloat16), sample(rng, (k, 131), bfloat16)


def test_only_two_bfloat16_factors_are_paired(cpu, rng):
    def depth(call):
        [plan] = plans_of(call, cpu)
        return plan.launches[0].constants["tiling"].depth

    (a, b), mask = factors(rng, 128), np.ones((2, 2), bool)
    assert depth(lambda: sk.matmul(a, b)) == 2
    assert depth(lambda: sk.block_masked_mm(a, b, mask_lhs=mask)) == 2
    assert depth(lambda: sk.matmul(a, b.astype(np.float32))) == 1
    assert depth(lambda: sk.block_masked_mm(a, b, mask_lhs=mask.astype(bfloat16))) == 1


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_and_an_odd_k(cpu, rng, layout):
    for k in (65, 96, 2501):
        a, b = factors(rng, k)
        check_matmul(NUMPY, LAYOUTS[layout](a), LAYOUTS[layout](b), dtype=np.float32)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_what_lies_past_an_odd_k_is_not_multiplied(cpu, layout):
    a, b = np.ones((67, 66), bfloat16), np.ones((66, 131), bfloat16)
    a[:, 65] = b[65] = np.nan
    a[0, 64] = b[64, 0] = np.inf
    a, b = LAYOUTS[layout](a)[:, :65], LAYOUTS[layout](b)[:65]
    want = np.full((67, 131), 65.0)
    want[0] = want[:, 0] = np.inf
    assert_equal(sk.matmul(a, b, dtype=np.float32), want, np.float32)


@pytest.mark.parametrize("dtype", [np.bool, np.float32])
def test_masks(cpu, rng, dtype):
    a, b = factors(rng, 1301)
    masks = {"mask_lhs": sample(rng, (3, 41), dtype), "mask_rhs": sample(rng, (41, 5), dtype)}
    check_masked(NUMPY, a, b, 32, **masks)
    check_masked(NUMPY, a.T.copy().T, b.T.copy().T, 32, mask_lhs=masks["mask_lhs"])


def test_segments_that_start_and_end_inside_a_pair(cpu, rng):
    (a, b), edges = factors(rng, 301), [0, 1, 1, 34, 100, 301]
    segments = np.array([*itertools.pairwise(edges)], np.uint32)
    for got, (start, stop) in zip(sk.segmented_mm(a, b, segments), segments, strict=True):
        x, y = a[:, start:stop], b[start:stop]
        assert_close(got, wide(x) @ wide(y), dot_error(x, y, bfloat16), bfloat16)


def test_the_plain_equivalent_gives_the_instructions_bits(monkeypatch, rng):
    (a, b), results = factors(rng, 301), []
    for is_plain in (False, True):
        plan_for(monkeypatch, 16, is_plain)
        results.append(sk.matmul(a, b, dtype=np.float32))
    assert_same_bits(*results)


@pytest.mark.parametrize("bits", [8, 16, 0], ids=["bytes", "widened", "no dots"])
@pytest.mark.parametrize("is_plain", [False, True], ids=["instruction", "plain"])
@pytest.mark.parametrize(
    ("left", "right", "layout"),
    [
        ("i1", "i1", "rows"),
        ("i1", "u1", "columns"),
        ("u1", "i1", "strided"),
        ("u1", "u1", "columns"),
    ],
)
def test_bytes(monkeypatch, rng, bits, is_plain, left, right, layout):
    plan_for(monkeypatch, bits, is_plain)
    for k in (67, 4501):
        a = rng.integers(256, size=(67, k)).astype(left)
        b = rng.integers(256, size=(k, 131)).astype(right)
        got = sk.matmul(LAYOUTS[layout](a), LAYOUTS[layout](b))
        assert_equal(got, a.astype(np.float64) @ b, np.int32)
