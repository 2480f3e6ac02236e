"""Layouts, the kinds of array that are taken, and the kind and dtype that come back."""

import array
import contextlib
import operator
import tracemalloc

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16
from support.calls import CALLS
from support.layouts import (
    NUMPY_ONLY,
    contiguous,
    odd_address,
    padded,
    read_only,
    shifted,
    transposed,
)
from support.numerics import DTYPES, FLOATS, assert_close, assert_equal, sample
from support.references import check_matmul, check_reduction, check_scan

import steelkit as sk

pytestmark = pytest.mark.every_library
large, sweep = pytest.mark.large, pytest.mark.sweep
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def assert_same_but_for_order(got, want):
    """Another layout may sum in another order; a wrong element is off by about 1."""
    assert_close(got, want.astype(float), 1e-5 * (1 + abs(want).max()), want.dtype)


@each_call
@pytest.mark.parametrize("layout", [*NUMPY_ONLY, read_only])
def test_layouts_that_only_numpy_has(rng, call, layout):
    x = sample(rng, (37, 24))
    assert_same_but_for_order(call(layout(x)), call(x))


@pytest.mark.parametrize("dtype", [np.int16, np.uint64, np.float16, np.float64])
@pytest.mark.parametrize("layout", NUMPY_ONLY)
def test_those_layouts_in_other_widths(rng, layout, dtype):
    x = sample(rng, (37, 24), dtype)
    assert_equal(sk.cummax(layout(x), 1), np.maximum.accumulate(x, 1))


def test_a_broadcast_byte_swapped_array_is_not_expanded():
    x = np.broadcast_to(np.array([1, 2], ">i4"), (1 << 50, 2))
    assert sk.matmul(x, np.ones((2, 0))).shape == (1 << 50, 0)
    assert sk.sum(x[:5], 0).tolist() == [5, 10]


@each_call
@sweep(call=[CALLS[name] for name in ("addmm", "logsumexp-rows", "cummax-rows", "reduce", "scan")])
def test_the_same_layout_at_another_alignment(backend, rng, call):
    """A plan or a binary that was made for aligned data must not be given any other."""
    x = sample(rng, (64, 32))
    assert_same_but_for_order(*(backend.run(call, each) for each in (x, shifted(x))))


def test_overlapping_windows(backend, rng):
    windows = np.lib.stride_tricks.sliding_window_view(sample(rng, 60), 19)
    check_reduction(backend, "sum", windows, 1)
    check_matmul(backend, windows, windows.T)


def test_more_than_32_axes(backend):
    x = np.arange(6.0).reshape((1,) * 20 + (2,) + (1,) * 20 + (3,))
    assert backend.run(sk.sum, x, -1).ravel().tolist() == [3, 12]
    assert backend.run(sk.matmul, x, np.ones(3)).ravel().tolist() == [3, 12]


@pytest.mark.parametrize("layout", [contiguous, transposed, padded, odd_address])
def test_a_large_operand_is_neither_copied_nor_converted(rng, layout):
    weights, x = layout(sample(rng, (1500, 1500), bfloat16)), sample(rng, 1500)
    for function, arguments in [(sk.matmul, (x, weights)), (sk.sum, (weights, 0))]:
        function(*arguments)
        tracemalloc.start()
        function(*arguments)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < weights.nbytes / 4


def test_attention_stores_no_score_matrix(rng):
    q = sample(rng, (1, 1, 4096, 8))
    sk.scaled_dot_product_attention(q, q, q)
    tracemalloc.start()
    sk.scaled_dot_product_attention(q, q, q)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4096 * 4096 / 4


@pytest.mark.parametrize("dtype", DTYPES)
def test_result_dtypes_are_those_of_the_library(backend, dtype):
    """Empty, so that nothing is compiled."""
    x = np.ones((0, 2), dtype)
    floating = dtype if dtype in FLOATS else np.float32
    totals = ("sum", "prod", "cumsum", "cumprod")
    groups = [
        *((backend.total_dtype(name, dtype), [getattr(sk, name)]) for name in totals),
        (dtype, [sk.min, sk.max, sk.cummin, sk.cummax]),
        (np.bool, [sk.all, sk.any]),
        (floating, [sk.logsumexp, sk.softmax, sk.logcumsumexp]),
    ]
    for want, functions in groups:
        assert [backend.run(function, x, 1).dtype for function in functions] == [want] * len(
            functions
        )


@pytest.mark.parametrize("first", FLOATS)
def test_products_and_attention_promote_as_the_library_adds(backend, first):
    for second in [np.bool, np.uint8, np.int16, np.int64, *FLOATS]:
        want = backend.promote(first, second)
        for one, other in [(first, second), (second, first)]:
            q, k = np.ones((1, 1, 0, 2), one), np.ones((1, 1, 2, 2), other)
            assert backend.run(sk.matmul, q, k).dtype == want
            assert backend.run(sk.scaled_dot_product_attention, q, k, k).dtype == want


@pytest.mark.parametrize("spelling", [np.float64, np.dtype("f8"), "float64", float, torch.float64])
def test_a_dtype_may_be_spelled_as_either_library_does(backend, spelling):
    got = sk.sum(backend.array(np.ones((0, 2), np.float32)), 1, dtype=spelling)
    assert backend.numpy(got).dtype == np.float64


def test_results_are_new_row_major_and_writable(backend, rng):
    values = sample(rng, (3, 5))
    x = backend.array(values)
    first, second = (backend.numpy(sk.sum(x, ())) for _ in range(2))
    assert first.flags.c_contiguous
    assert first.flags.writeable or not backend.takes_out
    assert not np.shares_memory(first, second)
    assert not np.shares_memory(first, values)


@large
def test_a_large_result_outlives_the_call_and_works_in_its_library(backend):
    got = sk.cumsum(backend.array(np.ones((3, 1 << 19), np.float32)), 0)
    got += 1
    assert_equal(backend.numpy(got[:, -1]), [2, 3, 4], np.float32)


def test_lists_and_numbers_go_with_any_kind(backend):
    x = np.float32([1, 2, 3])
    assert_equal(backend.run(sk.matmul, [[1, 0, 1.0]], x), [4.0])
    for operand in (2, 2.0, np.float32(2), np.int8(2), [2]):
        got = backend.run(sk.matmul, x[None], x, epilogue=operator.sub, operands=(operand,))
        assert_equal(got, [12], np.float32)


class HasArray:
    def __array__(self, dtype=None, copy=None):
        return np.array([1, 2])


@pytest.mark.parametrize(
    "argument",
    [[1, 2], (1, 2), range(3), 3, 0.1, True, np.float32(3), array.array("i", [1, 2]), HasArray()],
    ids=lambda argument: type(argument).__name__,
)
def test_whatever_numpy_reads_gives_a_numpy_array(argument):
    got = sk.sum(argument)
    assert type(got) is np.ndarray
    assert_equal(got, np.asarray(argument).sum())


def test_a_number_alone_in_xs_keeps_its_precision():
    assert_equal(sk.reduce(operator.add, 0.1, 0), 0.1)


def test_subclasses_are_read_as_plain_arrays(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(4.0))
    assert_equal(sk.cumsum(np.load(tmp_path / "x.npy", mmap_mode="r")), [0.0, 1, 3, 6])
    parameter = torch.nn.Parameter(torch.ones(3), requires_grad=False)
    assert type(sk.sum(parameter)) is torch.Tensor


def test_any_nonzero_byte_of_a_bool_is_true(backend):
    x = np.uint8([2, 0, 255, 1]).view(bool)
    assert backend.run(sk.sum, x) == 3
    assert_equal(backend.run(sk.cummin, x[2:]), [True, True])


def test_arrays_of_two_kinds_are_refused_by_name():
    with pytest.raises(ValueError, match=r"^matmul: got a NumPy array on cpu and a PyTorch array"):
        sk.matmul(np.ones(2), torch.ones(2))
    with pytest.raises(ValueError, match=r"^sum: got a PyTorch array on cpu and a NumPy array"):
        sk.sum(torch.ones(2), out=np.zeros((), np.float32))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_tensors_on_two_devices_are_refused_by_name():
    with pytest.raises(ValueError, match=r"^matmul: .* on cpu and .* on cuda:0"):
        sk.matmul(torch.ones(2), torch.ones(2, device="cuda"))


@large
def test_work_stays_in_order_on_the_callers_stream(backend):
    ones = sk.sum(backend.array(np.ones((1024, 1024), np.float16)), ())
    on_side_stream = contextlib.nullcontext()
    if backend.name == "cuda":
        torch.cuda.synchronize()
        on_side_stream = torch.cuda.stream(torch.cuda.Stream())
    with on_side_stream:
        for factor in (1, 2, 4):
            total = sk.sum(sk.matmul(ones * factor, ones), dtype=np.float32)
            assert backend.numpy(total) == factor * 2**30


def test_layouts_with_one_shape_do_not_share_a_plan(backend, rng):
    x = sample(rng, (19, 19))
    for view in (x, x.T, np.broadcast_to(x[0], x.shape), x.view(np.int32)):
        check_scan(backend, "cummax", view, 1)
