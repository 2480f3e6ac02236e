"""The kernels on processors other than this one: narrower vectors, and many more cores."""

import dataclasses

import numpy as np
import pytest
from support.backends import BACKENDS
from support.cpu_plans import plans_of
from support.numerics import assert_equal, assert_same_bits, sample
from support.packed import check_product, sample_weights
from support.references import (
    check_attention,
    check_masked,
    check_matmul,
    check_reduction,
    check_scan,
)

import steelkit as sk
from steelkit._backends.simd import target
from steelkit._runtime import program
from steelkit._runtime.cache import Cache

FUNCTIONS = {
    "mask": lambda b, h, i, j, table: (table[i] == table[j]) | (j < 70),
    "score_mod": lambda s, b, h, i, j, table: s + table[abs(i - j)],
    "operands": (np.arange(301, dtype=np.int32) // 100,),
}

NUMPY = BACKENDS["numpy"]
HOST = target.host()


@pytest.mark.parametrize("name", ["sse2", "avx2"])
def test_each_kernel_on_narrower_vectors(monkeypatch, rng, name):
    """`--backend=sse2` and `--backend=avx2` run all the shared tests."""
    BACKENDS[name].prepare(monkeypatch)
    a, b = sample(rng, (67, 301), np.float16), sample(rng, (301, 131))
    for rows in (1, 67):
        check_matmul(NUMPY, a[:rows], b)
        check_masked(NUMPY, a[:rows], b.T.copy().T, 32, mask_rhs=sample(rng, (10, 5), np.bool))
        check_product(NUMPY, a[:rows, :256], sample_weights(rng, (37, 256), bits=3), bits=3)
    for queries in (1, 45):
        q, k = sample(rng, (1, 2, queries, 21)), sample(rng, (1, 1, 301, 21))
        check_attention(NUMPY, q, k, k, mask="causal")
        check_attention(NUMPY, q, k, k, **FUNCTIONS)
    for axis in (0, 1):
        check_scan(NUMPY, "cumsum", a, axis, reverse=True)
        check_reduction(NUMPY, "logsumexp", b, axis)


def test_float16_without_conversion_instructions(monkeypatch):
    BACKENDS["sse2"].prepare(monkeypatch)
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    assert_equal(sk.reduce(np.maximum, every, -np.inf, (), dtype=np.float32), every, np.float32)

    finite = np.sort(every[np.isfinite(every)]).astype(np.float32)
    ties = (finite[1:] + finite[:-1]) / 2
    beyond = np.float32([65519.996, 65520, 1e30, -np.inf, np.nan])
    x = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), beyond])
    with np.errstate(over="ignore"):
        assert_equal(sk.reduce(np.maximum, x, -np.inf, (), dtype=np.float16), x, np.float16)


def calls_on(x):
    """`x` is a matrix whose sides are multiples of 512."""
    q, tall, keys = x.reshape(-1, 8, 512, 32)[:1], x.reshape(-1, 32), x.reshape(1, 1, -1, 32)
    mask = np.ones((len(x) // 64, 1), bool)
    words, scales = x.view(np.uint32)[:, : x.shape[1] // 8], x[:, : x.shape[1] // 64]
    return {
        "gemm": lambda: sk.matmul(x, x.T),
        "masked gemm": lambda: sk.block_masked_mm(x, x.T, mask_lhs=mask),
        "skinny gemm": lambda: sk.matmul(x[:24], x.T),
        "deep gemm": lambda: sk.matmul(tall.T, tall),
        "gemv": lambda: sk.matmul(x, x[0]),
        "transposed gemv": lambda: sk.matmul(x[:, 0], x),
        "packed gemv": lambda: sk.quantized_matmul(x[0], words, scales, scales),
        "attention": lambda: sk.scaled_dot_product_attention(q, q, q, mask="causal"),
        "decoding": lambda: sk.scaled_dot_product_attention(q[:, :4, :1], keys, keys),
        "sum": lambda: sk.sum(x),
        "sum of columns": lambda: sk.sum(x, 0),
        "sum of few columns": lambda: sk.sum(tall, 0),
        "softmax": lambda: sk.softmax(x, 1),
        "cumsum": lambda: sk.cumsum(x),
        "cumsum of columns": lambda: sk.cumsum(x, 0),
        "cumsum of few columns": lambda: sk.cumsum(tall, 0),
        "cumsum of short rows": lambda: sk.cumsum(x.reshape(-1, 4), 1),
    }


each_call = pytest.mark.parametrize("name", calls_on(np.empty((512, 512))))


@each_call
@pytest.mark.parametrize("cores", [16, 64])
def test_many_cores_get_enough_tasks(name, cores):
    call = calls_on(np.empty((4096, 4096), np.float32))[name]
    [plan] = plans_of(call, dataclasses.replace(HOST, cores=cores))
    heaviest = plan.launches[0]
    assert -(-heaviest.items // heaviest.grain) >= cores


@each_call
def test_the_bits_do_not_depend_on_the_cores(monkeypatch, rng, name):
    call, results = calls_on(sample(rng, (1024, 1536)))[name], []
    for cores in (1, 16, 64):
        monkeypatch.setattr(target, "host", lambda n=cores: dataclasses.replace(HOST, cores=n))
        monkeypatch.setattr(program, "_programs", Cache())
        results.append(call())
    for result in results[1:]:
        assert_same_bits(result, results[0])
