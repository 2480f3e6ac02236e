"""The same call gives the same bits, and a call much like an earlier one compiles nothing."""

import operator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.calls import CALLS
from support.numerics import assert_equal, assert_same_bits, sample
from support.packed import sample_weights

import steelkit as sk
from steelkit._runtime import cache, program
from steelkit._runtime.cache import Cache

each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def assert_the_threads_change_no_bit(backend, function, *arguments):
    before, results = sk.get_num_threads(), []
    try:
        for threads in (1, 2, 3, 8):
            sk.set_num_threads(threads)
            assert sk.get_num_threads() == threads
            program._programs = Cache()  # so that each count has a plan of its own
            results.append(backend.numpy(function(*map(backend.array, arguments))))
    finally:
        sk.set_num_threads(before)
    for result in results[1:]:
        assert_same_bits(result, results[0])


@pytest.fixture
def debug_lines(monkeypatch, capfd):
    """A function that gives the kind of each debug line printed since it was last called."""
    monkeypatch.setenv("STEELKIT_DEBUG", "1")

    def kinds():
        lines = capfd.readouterr().err.splitlines()
        return [line.split()[1] for line in lines if line.startswith("steelkit: ")]

    return kinds


@pytest.mark.large
@each_call
def test_the_same_bits_run_after_run(backend, rng, call):
    x = backend.array(sample(rng, (20000, 32)))
    first = backend.numpy(call(x))
    for _ in range(5):
        assert_same_bits(backend.numpy(call(x)), first)


@pytest.mark.every_library
@pytest.mark.large
@pytest.mark.sweep
@each_call
@pytest.mark.parametrize("shape", [(4099, 300), (70001, 5)], ids=str)
def test_the_same_bits_for_any_number_of_threads(backend, rng, call, shape):
    assert_the_threads_change_no_bit(backend, call, sample(rng, shape))


@pytest.mark.large
@pytest.mark.parametrize("rows", [1, 40])
def test_packed_weights_give_the_same_bits_for_any_number_of_threads(backend, rng, rows):
    x, weights = sample(rng, (rows, 2112)), sample_weights(rng, (515, 2112))
    assert_the_threads_change_no_bit(backend, sk.quantized_matmul, x, *weights)


@pytest.mark.large
def test_experts_give_the_same_bits_for_any_number_of_threads(backend, rng):
    chosen = rng.permutation(np.repeat(np.arange(4, dtype=np.int32), [300, 0, 3, 257]))
    arrays = sample(rng, (len(chosen), 1, 520)), sample(rng, (4, 520, 392)), chosen
    assert_the_threads_change_no_bit(backend, lambda a, b, i: sk.gather_mm(a, b, None, i), *arrays)


@pytest.mark.every_library
@pytest.mark.large
def test_callers_that_share_a_plan_do_not_share_its_scratch_memory(backend, rng):
    def every_call(x):
        return [backend.numpy(call(x)) for call in CALLS.values()]

    inputs = [backend.array(sample(rng, (20000, 32))) for _ in range(8)]
    alone = list(map(every_call, inputs))
    with ThreadPoolExecutor(len(inputs)) as callers:
        together = list(callers.map(every_call, inputs))
    for got, want in zip(together, alone, strict=True):
        for pair in zip(got, want, strict=True):
            assert_same_bits(*pair)


@each_call
def test_a_new_length_compiles_nothing_and_a_repeat_plans_nothing(backend, rng, debug_lines, call):
    program._programs = Cache()
    backend.run(call, sample(rng, (101, 32)))
    debug_lines()
    for length in (103, 107):
        backend.run(call, sample(rng, (length, 32)))
        assert not debug_lines()
        backend.run(call, sample(rng, (length, 32)))
        assert debug_lines() == []


def test_a_new_scalar_compiles_nothing(backend, rng, debug_lines):
    x, q = sample(rng, (19, 19)), sample(rng, (1, 1, 19, 32))

    def calls(number):
        backend.run(sk.matmul, x, x, epilogue=lambda x, s: x * s, operands=(number / 3,))
        backend.run(sk.matmul, x, x, epilogue=lambda x, s: x * s, operands=(number,))
        backend.run(sk.addmm, x, x, x, alpha=number, beta=-number)
        backend.run(sk.scan, operator.add, x, 0, 1, initial=number)
        options = {"scale": number / 3, "query_offset": number, "window_size": number + 2}
        backend.run(sk.scaled_dot_product_attention, q, q, q, mask="causal", **options)
        options = {
            "mask": lambda b, h, i, j, reach, cap: abs(i - j) < reach,
            "score_mod": lambda s, b, h, i, j, reach, cap: sk.math.minimum(s, cap),
            "operands": (number, number / 3),
        }
        backend.run(sk.scaled_dot_product_attention, q, q, q, query_offset=number, **options)

    calls(3)
    debug_lines()
    for number in (1, 5, 7):
        calls(number)
    assert set(debug_lines()) <= {"plan"}


def test_the_cache_of_plans_is_bounded(backend, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CLASSES", 4)
    monkeypatch.setattr(program, "_programs", Cache())
    for rank in range(1, 8):
        assert_equal(backend.run(sk.sum, np.ones([2] * rank, np.float32)), 2**rank, np.float32)
    assert 0 < len(program._programs) <= 4
