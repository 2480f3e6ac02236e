"""The `out` argument."""

import contextlib
import operator

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided
from support.calls import WITH_OUT
from support.layouts import NUMPY_ONLY, poisoned, read_only, stepped
from support.numerics import assert_close, assert_equal, assert_same_bits, sample

import steelkit as sk
from steelkit._frameworks.outs import check_out

pytestmark = [pytest.mark.every_library, pytest.mark.out]
each_call = pytest.mark.parametrize("call", WITH_OUT.values(), ids=WITH_OUT)


@each_call
def test_out_is_filled_and_returned(backend, rng, call):
    x = sample(rng, (64, 32))
    want = backend.run(call, x)
    assert_same_bits(backend.run(call, x, out=poisoned(want.shape, want.dtype)), want)


@each_call
@pytest.mark.parametrize("layout", NUMPY_ONLY)
def test_layouts_that_only_numpy_has(rng, call, layout):
    x = sample(rng, (37, 24))
    want = call(x)
    out = layout(poisoned(want.shape, want.dtype))
    assert call(x, out=out) is out
    assert_close(out.astype(want.dtype), want, 1e-5 * (1 + abs(want).max()), want.dtype)


@each_call
@pytest.mark.parametrize("start", [0, 4])
def test_out_may_overlap_an_input(backend, rng, call, start):
    """The plan is first made for arrays that lie apart."""
    buffer = sample(rng, 64 * 32 + 4)
    x = buffer[: 64 * 32].reshape(64, 32)
    want = backend.run(call, x)
    backend.run(call, x, out=poisoned(want.shape, want.dtype))
    out = buffer[start : start + want.size].reshape(want.shape)
    assert_same_bits(backend.run(call, x, out=out), want)


@pytest.mark.parametrize("view", [np.transpose, np.flip])
def test_out_may_be_another_view_of_the_input(backend, rng, view):
    x = sample(rng, (37, 37), np.int64)
    want = x.cumsum(1)
    assert_equal(backend.run(sk.cumsum, x, 1, out=view(x)), want)


def test_out_may_overlap_an_operand_or_an_input_of_another_dtype(backend):
    a, out = np.ones((35, 21), np.float32), np.arange(35 * 35, dtype=np.float32).reshape(35, 35)
    want = np.broadcast_to(21 + out[0], out.shape)
    got = backend.run(sk.matmul, a, a.T, epilogue=operator.add, operands=(out[0],), out=out)
    assert_equal(got, want)

    sums = np.full(83, 0x0101010101010101)
    assert_equal(backend.run(sk.cumsum, sums.view(np.int8)[-83:], out=sums), np.arange(1, 84))


@each_call
def test_out_of_another_shape_or_dtype_is_refused_and_untouched(backend, rng, call):
    x = sample(rng, (64, 32))
    shape = backend.run(call, x).shape
    for out in (poisoned((1, *shape), np.float32), poisoned(shape, np.float64)):
        with pytest.raises(ValueError, match=r"out has shape .* needs shape .* and dtype float32"):
            backend.run(call, x, out=out)


def test_out_is_untouched_when_another_argument_is_refused(backend):
    x, out = np.ones((2, 2), np.float32), poisoned((2, 2), np.float32)
    with pytest.raises(np.exceptions.AxisError):
        backend.run(sk.cumsum, x, 2, out=out)
    with pytest.raises(TypeError, match="bitwise"):
        backend.run(sk.matmul, x, x, epilogue=operator.invert, out=out)


@pytest.mark.parametrize("strides", [(0, 1), (1, 0), (1, 1), (3, 1), (2, 4)], ids=str)
def test_out_that_overlaps_itself_is_refused(backend, strides):
    out = as_strided(poisoned(99, np.float32), (3, 4), np.multiply(strides, 4))
    with pytest.raises(
        ValueError, match=r"^cumsum: out, of shape \(3, 4\), has elements that share"
    ):
        backend.run(sk.cumsum, np.ones((3, 4), np.float32), 1, out=out)


def test_out_whose_elements_overlap_in_part_is_refused():
    with pytest.raises(ValueError, match="share memory"):
        sk.cumsum(np.ones(3), out=as_strided(np.zeros(3), (3,), (4,)))


def test_out_whose_axes_interleave_without_meeting(backend):
    out = as_strided(poisoned(99, np.float32), (3, 4), (2 * 4, 3 * 4))
    got = backend.run(sk.cumsum, np.ones((3, 4), np.float32), 1, out=out)
    assert_equal(got, [[1, 2, 3, 4]] * 3, np.float32)


def test_read_only_out_is_refused_even_after_a_writable_one():
    x = np.ones(3)
    sk.cumsum(x, out=np.zeros(3))
    out = read_only(np.zeros(3))
    with pytest.raises(ValueError, match=r"^cumsum: out is read-only"):
        sk.cumsum(x, out=out)
    assert not out.any()


@pytest.mark.parametrize("out", [[0.0], 0.0, np.float64(0), (np.zeros(()),)], ids=repr)
def test_out_must_be_an_array(out):
    with pytest.raises(TypeError, match=r"^sum: out must be a NumPy, PyTorch or CuPy array"):
        sk.sum(np.ones(3), out=out)


def test_out_of_calls_that_have_nothing_to_read(backend):
    empty, out = np.ones((3, 0), np.float32), stepped(poisoned((3, 3), np.float32))
    assert_equal(backend.run(sk.matmul, empty, empty.T, out=out), np.zeros((3, 3), np.float32))
    assert_equal(backend.run(sk.prod, empty, 1, out=out[0]), np.ones(3, np.float32))
    assert_equal(backend.run(sk.cumsum, empty, 1, out=empty.copy()), empty)


def test_out_decides_the_kind_when_the_inputs_are_lists(backend):
    assert_equal(backend.run(sk.cumsum, [1, 2], out=poisoned(2, np.int64)), [1, 3])


def test_autograd_notices_that_out_was_written():
    weight, saved = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (weight * saved).sum()
    sk.cumsum(torch.ones(3), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("shape", "strides"),
    [
        ((9000, 9000), (1, 1)),
        ((10**6, 10**6), (10**6 - 1, 1)),
        ((10**4, 10**4, 10**4), (10**8 - 10**4, 10**4, 1)),
        ((2,) * 40, range(1, 41)),
    ],
)
def test_a_huge_out_that_overlaps_itself_is_refused_without_listing_it(shape, strides):
    out = as_strided(np.zeros(1, np.float32), shape, np.multiply(strides, 4))
    with pytest.raises(ValueError, match="share memory"):
        check_out(out)


def test_a_huge_out_whose_axes_interleave_is_taken_without_listing_it():
    out = as_strided(np.zeros(1, np.int8), (10**6, 10**6), (10**6, 10**6 + 1))
    assert check_out(out) is None


@given(
    st.lists(st.tuples(st.integers(0, 5), st.integers(-40, 40)), max_size=4),
    st.sampled_from(["i1", "i2", "i4"]),
)
def test_just_the_layouts_that_overlap_are_refused(axes, dtype):
    shape, strides = [size for size, _ in axes], [step for _, step in axes]
    out = as_strided(np.zeros(1, dtype), shape, strides)
    offsets = sorted(np.dot(index, strides) for index in np.ndindex(*shape))
    overlaps = (np.diff(offsets) < out.itemsize).any()
    with pytest.raises(ValueError, match="share memory") if overlaps else contextlib.nullcontext():
        check_out(out)


def test_the_compiler_refuses_an_out_that_overlaps_itself():
    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def fill(out):
        return sk.cumsum(torch.ones(3, 4), 1, out=out)

    assert fill(torch.zeros(99).as_strided((3, 4), (2, 3))).tolist() == [[1, 2, 3, 4]] * 3
    with pytest.raises(Exception, match="share memory"):
        fill(torch.zeros(99).as_strided((3, 4), (3, 1)))


def test_an_out_that_is_too_intricate_to_judge_is_refused(rng):
    out = as_strided(np.zeros(1, np.int8), (2,) * 30, rng.integers(1 << 55, 1 << 56, 30))
    with pytest.raises(ValueError, match="interleave too intricately"):
        check_out(out)
