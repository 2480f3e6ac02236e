"""Offsets beyond 32 bits, in memory that is nearly all untouched and so costs nothing.

`cuda/test_huge_arrays.py` fills such memory, on a GPU.
"""

import functools
import math
import tempfile

import numpy as np
import pytest
from support import attention_gradients, packed
from support.backends import swept
from support.calls import CALLS
from support.numerics import assert_close, assert_equal, dot_error, sample, wide
from support.references import (
    check_attention,
    check_masked,
    check_matmul,
    check_reduction,
    check_scan,
    check_softmax,
    qkv,
)

import steelkit as sk

pytestmark = pytest.mark.large

FAR = 1 << 32  # elements

each_height = pytest.mark.parametrize("m", [1, 67])


def holes(shape, dtype):
    """Zeros in a sparse file, which may be larger than the machine's memory."""
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))


def spread(values, axis):
    """A copy whose last step along an axis ends beyond 2^32 elements."""
    values = np.moveaxis(values, axis % values.ndim, 0)
    stride, size = FAR // max(len(values) - 1, 1) + 1, math.prod(values.shape[1:])
    copy = holes((len(values), stride), values.dtype)[:, :size].reshape(values.shape)
    copy[...] = values
    return np.moveaxis(copy, 0, axis % values.ndim)


@pytest.fixture
def cpu(backend):
    if backend.uses_triton or backend.library not in ("numpy", "torch"):
        pytest.skip("this back end would copy the gaps")
    return backend


@pytest.fixture(params=[0, -2, swept(-1)], ids=["batch", "rows", "columns"])
def far(request):
    return functools.partial(spread, axis=request.param)


@each_height
@pytest.mark.parametrize("is_transposed", [False, True])
def test_dense_products(cpu, rng, far, m, is_transposed):
    a, b, out = (sample(rng, (3, *shape)) for shape in [(m, 45), (45, 83), (m, 83)])
    check_matmul(cpu, far(a), far(b.mT).mT if is_transposed else far(b), out=far(out))


@each_height
def test_masked_products(cpu, rng, far, m):
    a, b, out = (sample(rng, (3, *shape)) for shape in [(m, 101), (101, 83), (m, 83)])
    rows = math.ceil(m / 32)
    shapes = {"mask_out": (3, rows, 3), "mask_lhs": (3, rows, 4), "mask_rhs": (3, 4, 3)}
    masks = {name: far(rng.random(shape) < 0.8) for name, shape in shapes.items()}
    check_masked(cpu, far(a), far(b), 32, out=far(out), **masks)


@each_height
@pytest.mark.parametrize("transpose", [True, False])
def test_quantized_products(cpu, rng, far, m, transpose):
    weights = tuple(map(far, packed.sample_weights(rng, (3, 128, 128))))
    packed.check_product(cpu, far(sample(rng, (3, m, 128))), weights, transpose=transpose)


def test_quantizing(cpu, rng, far):
    w = sample(rng, (3, 5, 128))
    weights = packed.quantized(w)
    for got, want in zip(cpu.run(sk.quantize, far(w)), weights, strict=True):
        assert_equal(got, want)
    assert_equal(cpu.run(sk.dequantize, *map(far, weights)), packed.dequantized(*weights))


@pytest.mark.parametrize("in_order", [False, True])
def test_gathered_products(cpu, rng, far, in_order):
    indices = np.repeat(np.int32([0, 1, 2]), [3, 1, 70])
    indices = indices if in_order else rng.permutation(indices)
    a, b = sample(rng, (74, 1, 45)), sample(rng, (3, 45, 83))
    got = cpu.run(sk.gather_mm, far(a), far(b), None, far(indices), sorted_indices=in_order)
    assert_close(got, wide(a) @ wide(b[indices]), dot_error(a, b[indices], a.dtype), a.dtype)


@pytest.mark.parametrize("m", [1, 19])
def test_segments_that_lie_beyond_32_bits(cpu, rng, m):
    a, b = holes((m, FAR + 99), np.float32), holes((FAR + 99, 19), np.float32)
    segments = np.array([[0, 9], [FAR // 2 - 20, FAR // 2 + 30], [FAR - 20, FAR + 99]])
    parts = [(a[:, start:stop], b[start:stop]) for start, stop in segments]
    for left, right in parts:
        left[...], right[...] = sample(rng, left.shape), sample(rng, right.shape)
    for got, (left, right) in zip(cpu.run(sk.segmented_mm, a, b, segments), parts, strict=True):
        assert_close(got, wide(left) @ wide(right), dot_error(left, right, a.dtype), a.dtype)


@pytest.mark.parametrize("queries", [1, 35])
def test_attention(cpu, rng, far, queries):
    inputs, mask = qkv(rng, queries, 83, batch=3), rng.random((3, 1, queries, 83)) < 0.7
    check_attention(cpu, *map(far, inputs), mask=far(mask))


def test_an_operand_that_attention_looks_up(cpu, rng, far):
    def biased(score, b, h, i, j, table):
        return score + table[b, i, j]

    options = {"score_mod": biased, "operands": (far(sample(rng, (3, 35, 35))),)}
    check_attention(cpu, *qkv(rng, 35, 35, batch=3), **options)


@pytest.mark.gradients
def test_the_gradients_of_attention(cpu, rng, far):
    inputs, d_out = qkv(rng, 35, 83, batch=3), sample(rng, (3, 2, 35, 32))
    attention_gradients.check_gradients(cpu, rng, *map(far, inputs), d_out=far(d_out))


@pytest.mark.parametrize("axis", [1, 2])
def test_scans_reductions_and_softmax(cpu, rng, far, axis):
    x = far(sample(rng, (3, 37, 83)))
    check_scan(cpu, "cumsum", x, axis, out=far(np.zeros(x.shape, x.dtype)))
    check_reduction(cpu, "sum", x, axis, out=far(np.zeros_like(x.sum(axis))))
    check_softmax(cpu, x, axis, out=far(np.zeros(x.shape, x.dtype)))


def rows_apart(backend, values, stride):
    """Rows that lie `stride` items apart, in memory that is otherwise never touched."""
    rows, columns = values.shape
    if backend.name == "cupy":
        x = backend.module.empty((rows, stride), values.dtype)[:, :columns]
        x[...] = backend.array(values)
        return x
    if backend.name == "cuda":
        small = backend.array(values)
        return small.new_empty_strided(small.shape, (stride, 1)).copy_(small)
    buffer = np.zeros((rows - 1) * stride + columns, values.dtype)
    view = np.lib.stride_tricks.as_strided(
        buffer, values.shape, np.multiply((stride, 1), values.itemsize)
    )
    view[...] = values
    return backend.array(view)


@pytest.mark.every_library
def test_each_librarys_strides_in_scans_and_reductions(backend, rng):
    values = sample(rng, (5, 37), np.int8)
    x = rows_apart(backend, values, 1 << 30)
    for axis in (0, 1):
        assert_equal(backend.numpy(sk.cumsum(x, axis, dtype=np.int64)), values.cumsum(axis))
        assert_equal(backend.numpy(sk.sum(x, axis, dtype=np.int64)), values.sum(axis))
    if backend.takes_out:
        sk.cummax(backend.array(values), 0, out=x)
        assert_equal(backend.numpy(x), np.maximum.accumulate(values))


@pytest.mark.every_library
def test_each_librarys_strides_in_products_and_attention(backend, rng):
    values = sample(rng, (18, 32), np.float16)
    x, dense = rows_apart(backend, values, 1 << 27), backend.array(values)
    for name in (
        "matmul",
        "vector-matrix",
        "matrix-vector",
        "block_masked_mm",
        "prefill",
        "decode",
    ):
        got, want = (backend.numpy(CALLS[name](each)) for each in (x, dense))
        assert_close(got, want.astype(float), 2**-9 * abs(want).max(), np.float16)


@pytest.mark.every_library
def test_more_than_four_billion_elements(backend):
    x = np.broadcast_to(np.ones(65537, np.uint8), (65537, 65537))
    assert backend.run(sk.sum, x, dtype=np.uint64) == 65537**2
