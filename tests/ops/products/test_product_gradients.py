"""The gradients of matmul, addmm and block_masked_mm."""

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16
from support import layouts
from support.gradients import check_gradients, check_two_orders
from support.numerics import assert_equal, roundings, sample

import steelkit as sk

pytestmark = pytest.mark.gradients

BLOCK = 32


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((37, 21), (21, 45)),
        ((21,), (21,)),
        ((21,), (3, 21, 45)),
        ((3, 37, 21), (21,)),
        ((3, 37, 21), (21, 45)),  # one tall product
        ((2, 1, 37, 21), (3, 21, 45)),
        ((37, 0), (0, 45)),
        ((0, 21), (21, 45)),
    ],
)
def test_shapes(backend, rng, left, right):
    inputs = sample(rng, left), sample(rng, right)
    check_gradients(backend, rng, sk.matmul, torch.matmul, inputs, roundings(135))


@pytest.mark.parametrize("layout", layouts.PORTABLE[1:], ids=lambda x: x.__name__)
def test_layouts_of_inputs_and_of_the_gradient(backend, rng, layout):
    a, b, g = (layout(sample(rng, x)) for x in ((3, 37, 21), (21, 45), (3, 37, 45)))
    check_gradients(backend, rng, sk.matmul, torch.matmul, (a, b), roundings(111), cotangents=(g,))


def test_a_broadcast_input_has_a_gradient_for_each_element(backend, rng):
    a, b = (np.broadcast_to(sample(rng, (1, 21)), (x, 21)) for x in (37, 21))
    check_gradients(backend, rng, sk.matmul, torch.matmul, (a, b), roundings(37))


@pytest.mark.parametrize(
    ("left", "right"), [(bfloat16, bfloat16), (np.float32, np.float16), (np.float64, np.float64)]
)
def test_dtypes_through_an_epilogue(backend, rng, left, right):
    shapes = (72, 40), (40, 56), (56,), (72, 56), ()
    inputs = tuple(map(sample, [rng] * 5, shapes, (left, right, np.float32, left, left)))
    inputs = inputs if left != np.float64 else tuple(x.astype(left) for x in inputs)

    def epilogue(product, bias, gate, scale, number=0.5):
        return (product * scale + bias) * gate * number

    def ours(a, b, *operands):
        return sk.matmul(a, b, epilogue=epilogue, operands=(*operands, 0.5))

    def formula(a, b, *operands):
        return epilogue(a @ b, *operands)

    check_gradients(backend, rng, ours, formula, inputs, roundings(72 * 56, left))


@pytest.mark.parametrize("beta", [0.5, 0])
def test_addmm(backend, rng, beta):
    def ours(c, a, b):
        return sk.addmm(c, a, b, alpha=3, beta=beta)

    inputs = tuple(sample(rng, shape) for shape in ((37, 1), (37, 21), (21, 45)))
    check_gradients(backend, rng, ours, lambda c, a, b: 3 * a @ b + beta * c, inputs, roundings(45))


def masked_formula(a, b, out, lhs, rhs):
    def masked(matrix, mask):
        rows, columns = (torch.arange(size) // BLOCK for size in matrix.shape[-2:])
        blocks = mask.expand(*mask.shape[:-2], int(rows[-1]) + 1, int(columns[-1]) + 1)
        return matrix * blocks[..., rows[:, None], columns]

    return masked(masked(a, lhs) @ masked(b, rhs), out)


def masked_product(a, b, *masks):
    return sk.block_masked_mm(a, b, BLOCK, *masks)


@pytest.mark.parametrize(
    "shapes",
    [
        [(70, 40), (40, 64), (3, 2), (3, 2), (2, 2)],
        [(2, 70, 40), (40, 64), (2, 1, 2), (3, 1), (2, 2)],  # the batch shares b and its mask
        [(2, 1, 40), (40, 70), (1, 3), (2, 1, 2), (2, 2, 3)],  # it shares b alone
    ],
)
def test_masks_that_multiply_have_gradients_even_at_zero(backend, rng, shapes):
    a, b, *masks = (sample(rng, shape) for shape in shapes)
    for mask in masks:
        mask.flat[1] = 0
    inputs = a, b, *masks
    check_gradients(backend, rng, masked_product, masked_formula, inputs, roundings(64 * 64))


def test_the_backward_pass_skips_what_the_product_skipped(backend):
    """No live pair has a's second block of columns, b's of rows, or the result's of columns."""
    a, b, g = np.ones((32, 64), "f4"), np.ones((64, 64), "f4"), np.ones((32, 64), "f4")
    a[:, 32:] = b[32:] = b[:, 32:] = g[:, 32:] = np.nan
    flags = [[True, False]]

    def ours(a, b):
        return sk.block_masked_mm(a, b, BLOCK, mask_out=flags, mask_lhs=flags)

    for got, x in zip(backend.gradients(ours, (a, b), g), (a, b), strict=True):
        assert_equal(got, np.nan_to_num(x) * 32)


@pytest.mark.large
def test_second_derivatives(backend, rng):
    def layer(x, w, bias):
        return sk.matmul(x, w.T, epilogue=lambda y, c: sk.math.gelu(y + c), operands=(bias,))

    check_two_orders(backend, layer, *(sample(rng, x) for x in ((2, 3, 4), (5, 4), (5,))))
    shapes = (33, 3), (3, 5), (2, 1), (2, 1), (1, 1)
    check_two_orders(backend, masked_product, *(sample(rng, shape) for shape in shapes))
