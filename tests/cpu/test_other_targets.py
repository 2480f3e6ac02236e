"""The kernels on processors other than this one: narrower vectors, and many more cores."""

import dataclasses

import numpy as np
import pytest
from backends import BACKENDS
from numerics import assert_equal, assert_same_bits, sample
from references import check_attention, check_masked, check_matmul, check_reduction, check_scan

import steelkit as sk
from steelkit import _cpu
from steelkit._cpu.simd import target
from steelkit._ops import program

NUMPY = BACKENDS["numpy"]
HOST = target.host()
OLDER_X86 = {
    "sse2": dataclasses.replace(HOST, cpu="x86-64", features=""),
    "avx2": dataclasses.replace(HOST, cpu="haswell", features="+avx2,+fma,+f16c"),
}


@pytest.fixture
def use(monkeypatch):
    def use(cpu):
        if cpu.cpu != HOST.cpu and (not HOST.is_x86 or cpu.vector_bytes > HOST.vector_bytes):
            pytest.skip(f"this processor cannot run {cpu.cpu} code")
        monkeypatch.setattr(target, "host", lambda: cpu)
        monkeypatch.setattr(program, "_programs", {})

    return use


@pytest.mark.parametrize("name", OLDER_X86)
def test_each_kernel_on_narrower_vectors(use, rng, name):
    use(OLDER_X86[name])
    a, b = sample(rng, (67, 301), np.float16), sample(rng, (301, 131))
    for rows in (1, 67):
        check_matmul(NUMPY, a[:rows], b)
        check_masked(NUMPY, a[:rows], b.T.copy().T, 32, mask_rhs=sample(rng, (10, 5), np.bool))
    for queries in (1, 45):
        q, k = sample(rng, (1, 2, queries, 21)), sample(rng, (1, 1, 301, 21))
        check_attention(NUMPY, q, k, k, mask="causal")
    for axis in (0, 1):
        check_scan(NUMPY, "cumsum", a, axis, reverse=True)
        check_reduction(NUMPY, "logsumexp", b, axis)


def test_float16_without_conversion_instructions(use):
    use(OLDER_X86["sse2"])
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    assert_equal(sk.reduce(np.maximum, every, -np.inf, (), dtype=np.float32), every, np.float32)

    finite = np.sort(every[np.isfinite(every)]).astype(np.float32)
    ties = (finite[1:] + finite[:-1]) / 2
    beyond = np.float32([65519.996, 65520, 1e30, -np.inf, np.nan])
    x = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), beyond])
    with np.errstate(over="ignore"):
        assert_equal(sk.reduce(np.maximum, x, -np.inf, (), dtype=np.float16), x, np.float16)


def large_calls(rng):
    x, q = sample(rng, (1024, 1536)), sample(rng, (1, 4, 512, 32))
    tall, keys = x.reshape(-1, 32), x.reshape(1, 1, -1, 32)
    return {
        "gemm": lambda: sk.matmul(x, x.T),
        "deep gemm": lambda: sk.matmul(tall.T, tall),
        "gemv": lambda: sk.matmul(x, x[0]),
        "transposed gemv": lambda: sk.matmul(x[:, 0], x),
        "attention": lambda: sk.scaled_dot_product_attention(q, q, q, mask="causal"),
        "decoding": lambda: sk.scaled_dot_product_attention(q[:, :, :1], keys, keys),
        "sum": lambda: sk.sum(x),
        "sum of columns": lambda: sk.sum(tall, 0),
        "cumsum": lambda: sk.cumsum(x),
        "cumsum of columns": lambda: sk.cumsum(tall, 0),
    }


@pytest.mark.parametrize("name", large_calls(np.random.default_rng(0)))
def test_more_cores_get_enough_tasks_and_the_same_bits(use, monkeypatch, rng, name):
    call, plans, make_plan = large_calls(rng)[name], [], _cpu.make_plan
    use(dataclasses.replace(HOST, cores=1))
    on_one_core = call()

    def record(*arguments):
        plans.append(make_plan(*arguments))
        return plans[-1]

    monkeypatch.setattr(_cpu, "make_plan", record)
    use(dataclasses.replace(HOST, cores=16))
    assert_same_bits(call(), on_one_core)
    heaviest = plans[0].launches[0]
    assert -(-heaviest.items // heaviest.grain) >= 16
