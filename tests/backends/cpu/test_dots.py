"""Products with dot instructions: each that this processor has, and all their plain equivalents."""

import dataclasses
import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn
from support.backends import BACKENDS
from support.cpu_plans import plans_of
from support.numerics import assert_close, assert_equal, assert_same_bits, dot_error, sample, wide
from support.packed import check_product, sample_weights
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
KINDS = {
    "mixed bytes": lambda left, right, is_narrow: (
        left.bits == 8 and left != right and not is_narrow
    ),
    "like bytes": lambda left, right, is_narrow: left.bits == 8 and left == right,
    "narrow": lambda left, right, is_narrow: is_narrow,
    "halves": lambda left, right, is_narrow: left.bits == 16,
    "none": lambda left, right, is_narrow: False,
}


@dataclasses.dataclass(frozen=True)
class WithDots(target.Target):
    kind: str
    is_plain: bool

    def dot_intrinsic(self, *dot):
        return None if self.is_plain else super().dot_intrinsic(*dot)

    def prefers_dot(self, *dot):
        is_wanted = KINDS[self.kind](*dot)
        if is_wanted and not (self.is_plain or self.dot_intrinsic(*dot)):
            pytest.skip(f"this processor has no instruction for {dot}")
        return is_wanted

    @property
    def byte_permute_intrinsic(self):
        return None if self.is_plain else super().byte_permute_intrinsic


def plan_for(monkeypatch, kind, is_plain):
    # The features repeat, so that the cache keeps each kind's kernels apart.
    features = ",".join([HOST.features] * (3 + is_plain))
    cpu = WithDots(HOST.triple, HOST.cpu, features, HOST.cores, kind, is_plain)
    monkeypatch.setattr(target, "host", lambda: cpu)
    monkeypatch.setattr(program, "_programs", Cache())
    return cpu


@pytest.fixture(params=[False, True], ids=["instruction", "plain"])
def cpu(request, monkeypatch):
    return plan_for(monkeypatch, "halves", request.param)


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
        plan_for(monkeypatch, "halves", is_plain)
        results.append(sk.matmul(a, b, dtype=np.float32))
    assert_same_bits(*results)


@pytest.mark.parametrize("kind", ["mixed bytes", "like bytes", "halves", "none"])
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
def test_bytes(monkeypatch, rng, kind, is_plain, left, right, layout):
    plan_for(monkeypatch, kind, is_plain)
    for k in (67, 4501):
        a = rng.integers(256, size=(67, k)).astype(left)
        b = rng.integers(256, size=(k, 131)).astype(right)
        got = sk.matmul(LAYOUTS[layout](a), LAYOUTS[layout](b))
        assert_equal(got, a.astype(np.float64) @ b, np.int32)


@pytest.mark.parametrize("kind", ["mixed bytes", "like bytes", "narrow", "halves"])
@pytest.mark.parametrize("is_plain", [False, True], ids=["instruction", "plain"])
@pytest.mark.parametrize("options", [{}, {"bits": 8}, {"mode": "nvfp4"}], ids=str)
def test_quantized_weights(monkeypatch, rng, kind, is_plain, options):
    plan_for(monkeypatch, kind, is_plain)
    weights = sample_weights(rng, (37, 2112), **options)
    for rows, precision in [(1, "full"), (3, "int8"), (19, "int8")]:
        check_product(NUMPY, sample(rng, (rows, 2112)), weights, precision, **options)


@pytest.mark.parametrize("name", ["numpy", "avx2"])
@pytest.mark.parametrize("bits", [2, 4, 5, 8])
def test_the_largest_codes_and_activations_overflow_no_sum(monkeypatch, name, bits):
    BACKENDS[name].prepare(monkeypatch)
    words, ones = np.full((16, 64 * bits), 2**32 - 1, np.uint32), np.ones((16, 8), np.float32)
    for rows, precision in [(1, "full"), (1, "int8"), (16, "int8")]:
        for value in (-1, 1.98):
            x = np.full((rows, 2048), value, np.float32)
            got = sk.quantized_matmul(
                x, words, ones, 0 * ones, True, 256, bits, precision=precision
            )
            np.testing.assert_allclose(got, np.full((rows, 16), value * 2048 * (2**bits - 1)), 1e-6)


@pytest.mark.parametrize("kind", ["mixed bytes", "like bytes", "halves"])
@pytest.mark.parametrize(
    "dtypes", [("i1", "i1"), ("u1", "i1"), ("u1", "u1"), (bfloat16, bfloat16)], ids=str
)
def test_few_rows(monkeypatch, rng, kind, dtypes):
    plan_for(monkeypatch, kind, is_plain=True)
    a, b = (
        sample(rng, (5, 4501), np.dtype(dtypes[0])),
        sample(rng, (37, 4501), np.dtype(dtypes[1])).T,
    )
    if a.dtype == bfloat16:
        check_matmul(NUMPY, a, b, dtype=np.float32)
    else:
        assert_equal(sk.matmul(a, b), wide(a) @ wide(b), np.int32)


@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_float8_is_multiplied_as_bfloat16(cpu, rng, layout):
    a, b = (LAYOUTS[layout](x.astype(float8_e4m3fn)) for x in factors(rng, 301))
    got, scales = sk.matmul(a, b, dtype=np.float32), np.full((3, 2), 2, np.float32)
    assert_close(got, wide(a) @ wide(b), dot_error(a, b, np.float32), np.float32)
    got = sk.scaled_mm(a, b, 1.0, scales, dtype=np.float32) / 2
    assert_close(got, wide(a) @ wide(b), dot_error(a, b, np.float32), np.float32)
