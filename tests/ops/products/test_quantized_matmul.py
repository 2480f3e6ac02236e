"""quantized_matmul: formats, shapes, layouts, dtypes and epilogues."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from support import layouts
from support.backends import swept
from support.drawing import SIZES, few_examples
from support.numerics import assert_close, assert_equal, epsilon, sample, wide
from support.other_backends import OTHER_BACKENDS
from support.packed import BITS, GROUP_SIZES, check_product, codes_of, product, sample_weights

import steelkit as sk

large, sweep = pytest.mark.large, pytest.mark.sweep

ROWS = {"vector": 1, "few": 5, "many": 67}  # one for each kind of kernel
each_kind = pytest.mark.parametrize("m", ROWS.values(), ids=ROWS)
each_way = pytest.mark.parametrize("transpose", [True, False], ids=["transposed", "plain"])


def draw(rng, m, transpose=True, dtype=np.float32, free=83, packed=384, **packing):
    """x and weights of shape (free, packed)."""
    x = sample(rng, (m, packed if transpose else free), dtype)
    return x, sample_weights(rng, (free, packed), dtype, **packing)


@each_kind
@each_way
@pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.float16, np.float64])
@sweep(dtype=[np.float16, np.float64])
def test_four_bits(backend, rng, m, transpose, dtype):
    check_product(backend, *draw(rng, m, transpose, dtype), transpose=transpose)


@pytest.mark.parametrize("m", [1, 67])
@pytest.mark.parametrize(("bits", "group_size"), [(2, 128), (3, 32), (5, 64), (6, 128), (8, 32)])
@sweep(bits=[2, 5, 6])
def test_other_formats(backend, rng, m, bits, group_size):
    packing = {"bits": bits, "group_size": group_size}
    check_product(backend, *draw(rng, m, dtype=bfloat16, **packing), **packing)


@sweep
@each_way
@pytest.mark.parametrize("m", [1, 67])
@pytest.mark.parametrize("bits", BITS)
def test_every_format(backend, rng, transpose, m, bits):
    for group_size in GROUP_SIZES:
        packing = {"bits": bits, "group_size": group_size}
        check_product(backend, *draw(rng, m, transpose, **packing), transpose=transpose, **packing)


@pytest.mark.parametrize("bits", [4, swept(3), swept(8)])
def test_each_code_meets_its_own_element(backend, rng, bits):
    """Small integers are exact, so no tolerance can hide a code that is out of place."""
    words, scales, _ = sample_weights(rng, (19, 128), bits=bits)
    x, weights = np.eye(128, dtype=np.float32), (words, scales * 0 + 2, scales * 0 - 3)
    want = 2 * wide(codes_of(words, bits).T) - 3
    for rows in (slice(None), slice(77, 78)):
        got = backend.run(sk.quantized_matmul, x[rows], *weights, bits=bits)
        assert_equal(got, want[rows], np.float32)


@pytest.mark.parametrize(
    ("m", "free", "packed"),
    [
        (1, 1, 64),
        (64, 64, 64),  # whole tiles, and one group
        (17, 130, 192),
        pytest.param(1, 1031, 4160, marks=large),
        pytest.param(16, 515, 2112, marks=large),
        pytest.param(300, 529, 1088, marks=large),  # past the cache blocks
        pytest.param(2, 3, 65600, marks=large),  # deep enough to split
    ],
)
@each_way
@sweep(transpose=[False], free=[1, 3])
def test_shapes(backend, rng, m, free, packed, transpose):
    check_product(backend, *draw(rng, m, transpose, bfloat16, free, packed), transpose=transpose)


@pytest.mark.parametrize(
    ("x_shape", "batch"),
    [
        ((128,), ()),
        ((3, 7, 128), ()),  # one tall product
        ((3, 7, 128), (3,)),
        ((128,), (3,)),
        ((2, 1, 7, 128), (3,)),
        ((2, 3, 1, 128), (2, 1)),
    ],
)
def test_batches(backend, rng, x_shape, batch):
    check_product(backend, sample(rng, x_shape), sample_weights(rng, (*batch, 21, 128)))


def test_words_that_a_batch_shares_may_have_a_scale_for_each_member(backend, rng):
    words, scales, biases = sample_weights(rng, (3, 21, 128))
    weights = np.broadcast_to(words[0], words.shape), scales, biases
    check_product(backend, sample(rng, (3, 7, 128)), weights)


@pytest.mark.every_library
def test_what_quantize_gives(backend, rng):
    x, w = sample(rng, (5, 128)), sample(rng, (21, 128))
    weights = backend.run(sk.quantize, w)
    check_product(backend, x, weights)
    # No weight is further than a step from its code, even where the scale was stretched.
    steps = abs(weights[1]).repeat(64, -1)
    assert (abs(product(x, weights)[0] - x @ w.T) <= abs(x) @ steps.T).all()


@each_way
@pytest.mark.parametrize("bits", [4, swept(2), swept(3), swept(5), swept(6), swept(8)])
def test_weights_pass_to_and_from_mlx(backend, rng, transpose, bits):
    mx, theirs = pytest.importorskip("mlx.core"), OTHER_BACKENDS["mlx"]
    x, w = sample(rng, (5, 384 if transpose else 83)), sample(rng, (83, 384))
    options = {"transpose": transpose, "bits": bits}
    from_mlx = tuple(map(theirs.numpy, mx.quantize(theirs.array(w), bits=bits)))
    check_product(backend, x, from_mlx, **options)

    ours = backend.run(sk.quantize, w, bits=bits)
    in_mlx = mx.quantized_matmul(*map(theirs.array, (x, *ours)), **options)
    assert_close(theirs.numpy(in_mlx), *product(x, from_mlx, **options), np.float32)


@each_kind
@each_way
@pytest.mark.parametrize(
    "layout",
    [layouts.padded, swept(layouts.transposed), swept(layouts.stepped), swept(layouts.flipped)],
)
@sweep(transpose=[False], m=[5])
def test_layouts(backend, rng, m, transpose, layout):
    x, weights = draw(rng, m, transpose)
    check_product(backend, layout(x), tuple(map(layout, weights)), transpose=transpose)


@pytest.mark.parametrize("m", [1, 67])
@each_way
@pytest.mark.parametrize("bits", [4, swept(3), swept(6)])
def test_nothing_is_read_beyond_the_arrays(backend, rng, m, transpose, bits):
    x, weights = draw(rng, m, transpose, bits=bits)
    for guarded in (layouts.before_guard_page, layouts.after_guard_page):
        placed = tuple(map(guarded, weights))
        check_product(backend, guarded(x), placed, transpose=transpose, bits=bits)


@pytest.mark.parametrize("m", [1, 67])
@pytest.mark.parametrize(
    ("of_x", "of_scales", "of_biases"),
    [
        (np.float32, bfloat16, bfloat16),
        swept(bfloat16, np.float32, np.float32),
        swept(np.float16, bfloat16, bfloat16),
        swept(np.float32, np.float16, np.float32),
        swept(np.int8, np.float32, np.float32),
    ],
)
def test_mixed_dtypes(backend, rng, m, of_x, of_scales, of_biases):
    words, scales, biases = sample_weights(rng, (83, 384))
    weights = words, scales.astype(of_scales), biases.astype(of_biases)
    check_product(backend, sample(rng, (m, 384), of_x), weights)


@pytest.mark.parametrize("rows", [(), (2, 35)])
def test_an_epilogue_with_operands(backend, rng, rows):
    x, weights = sample(rng, (*rows, 128)), sample_weights(rng, (83, 128))
    bias, residual = sample(rng, 83), sample(rng, (*rows, 83))

    def epilogue(y, bias, residual, gain):
        return sk.math.relu(y + bias) * gain + residual

    operands = bias, residual, 0.5
    got = backend.run(sk.quantized_matmul, x, *weights, epilogue=epilogue, operands=operands)
    y, error = product(x, weights)
    error += 2 * epsilon(x.dtype) * (abs(y) + abs(bias) + abs(residual))
    assert_close(got, epilogue(y, *operands), error, np.float32)


@each_kind
def test_a_nan_stays_in_its_row_or_column(backend, rng, m):
    x, (words, scales, biases) = draw(rng, m)
    scales[5, 2] = biases[80, 0] = x[1:2, 100] = np.nan
    check_product(backend, x, (words, scales, biases))


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "transpose", "shape"),
    [
        ((0, 64), (5, 64), True, (0, 5)),
        ((3, 64), (0, 64), True, (3, 0)),
        ((3, 0), (5, 0), True, (3, 5)),
        ((3, 0), (0, 64), False, (3, 64)),
    ],
)
def test_empty_sizes_still_run_the_epilogue(backend, rng, x_shape, w_shape, transpose, shape):
    arguments = sample(rng, x_shape), *sample_weights(rng, w_shape), transpose
    got = backend.run(sk.quantized_matmul, *arguments, epilogue=lambda y: y + 2)
    assert_equal(got, np.full(shape, 2, np.float32))


def test_drawn_calls(backend, pytestconfig):
    @few_examples(backend, pytestconfig, 20)
    @given(
        st.tuples(SIZES, SIZES, st.integers(1, 5)),
        st.sampled_from([(), (2,)]),
        st.sampled_from(layouts.PORTABLE),
        st.fixed_dictionaries(
            {"bits": st.sampled_from(BITS), "group_size": st.sampled_from(GROUP_SIZES)}
        ),
        st.booleans(),
    )
    def check(counts, batch, layout, packing, transpose):
        (m, free, groups), rng = counts, np.random.default_rng(0)
        packed = groups * packing["group_size"]
        x = sample(rng, (*batch, m, packed if transpose else free))
        weights = sample_weights(rng, (*batch, free, packed), **packing)
        check_product(backend, layout(x), weights, transpose=transpose, **packing)

    check()
