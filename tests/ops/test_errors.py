"""Refused arguments. A message names the function, what it got, and what would have been right."""

import inspect
import math
import operator

import numpy as np
import pytest
import torch
from ml_dtypes import float8_e5m2fnuz
from numpy.exceptions import AxisError
from support.refusals import assert_refused, ones

import steelkit as sk

REDUCTIONS = [sk.sum, sk.prod, sk.min, sk.max, sk.all, sk.any, sk.logsumexp, sk.softmax]
SCANS = [sk.cumsum, sk.cumprod, sk.cummin, sk.cummax, sk.logcumsumexp]


NO_ARRAYS = {
    "None": None,
    "str": "12",
    "bytes": b"12",
    "object": object(),
    "dict": {1: 2},
    "generator": (x for x in [1, 2]),
    "ragged": [[1], [1, 2]],
    "strings": np.array(["1", "2"]),
    "objects": np.array([1, 2], object),
    "dates": np.array([1, 2], "M8[s]"),
    "records": np.zeros(2, "f4,f4"),
    "masked": np.ma.array([1.0, 2.0], mask=[True, False]),
    "sparse": torch.ones(2).to_sparse(),
    "tensors in a list": [[torch.ones(()), 1.0]],
}


@pytest.mark.parametrize("argument", NO_ARRAYS.values(), ids=NO_ARRAYS)
def test_what_is_no_array(argument):
    assert_refused(TypeError, [], sk.sum, argument)
    assert_refused(TypeError, [], sk.cumsum, argument)
    assert_refused(TypeError, [], sk.matmul, [1.0, 2.0], argument)
    assert_refused(TypeError, [], sk.addmm, argument, [1.0], [1.0])
    assert_refused(TypeError, [], sk.reduce, operator.add, argument, 0)
    assert_refused(TypeError, [], sk.scaled_dot_product_attention, argument, argument, argument)


@pytest.mark.parametrize(
    ("array", "name"),
    [(ones(2, dtype=float8_e5m2fnuz), "fnuz"), (torch.ones(2).to(torch.float8_e5m2fnuz), "fnuz")],
)
def test_unsupported_dtypes(array, name):
    assert_refused(ValueError, [name, "float32"], sk.sum, array)
    assert_refused(ValueError, [name, "float32"], sk.sum, ones(2), dtype=array.dtype)


@pytest.mark.parametrize("dtype", ["real", "i4,,", 3.5, object])
def test_what_is_no_dtype(dtype):
    assert_refused(ValueError, ["dtype", "float32"], sk.matmul, ones(2), ones(2), dtype=dtype)


def test_unsupported_devices():
    assert_refused(ValueError, ["meta", "CUDA"], sk.sum, torch.ones(2, device="meta"))


@pytest.mark.parametrize("function", REDUCTIONS + SCANS)
@pytest.mark.parametrize("axis", [2, -3, 1 << 70])
def test_an_axis_out_of_range(function, axis):
    assert_refused(AxisError, ["(2, 3)", str(axis)], function, ones(2, 3), axis)


def test_an_axis_out_of_range_in_other_places():
    assert_refused(AxisError, ["(2, 3)", "5"], sk.sum, ones(2, 3), (0, 5))
    assert_refused(AxisError, ["()"], sk.sum, ones(), 0)
    assert_refused(AxisError, ["(2,)"], sk.reduce, operator.add, ones(2), 0, 1)
    assert_refused(AxisError, ["(2,)"], sk.scan, operator.add, ones(2), 0, 1)


@pytest.mark.parametrize("function", [sk.sum, sk.cumsum])
@pytest.mark.parametrize(
    "axis", [1.0, True, "0", np.array(1.0), np.array([1]), torch.tensor(1.0), (0.0,)], ids=repr
)
def test_an_axis_that_is_no_integer(function, axis):
    function(ones(0, 3), 1)
    assert_refused(ValueError, ["axis must be an integer"], function, ones(0, 3), axis)


@pytest.mark.parametrize("axis", [np.int8(1), np.array(1), torch.tensor(1)], ids=repr)
def test_any_integer_is_an_axis(axis):
    assert sk.sum(ones(0, 3), axis).shape == (0,)


def test_a_repeated_axis():
    assert_refused(ValueError, ["(0, -2)", "twice"], sk.sum, ones(2, 3), (0, -2))


@pytest.mark.parametrize(
    ("a", "b", "phrases"),
    [
        (ones(2, 3), ones(4, 5), ["(2, 3)", "(4, 5)", "needs 3 rows"]),
        (ones(3), ones(4), ["(3,)", "(4,)"]),
        (ones(2, 1), ones(4, 5), ["(2, 1)", "(4, 5)"]),
        (ones(), ones(3), ["()", "at least one axis"]),
        (ones(2, 3, 3), ones(4, 3, 3), ["(2, 3, 3)", "(4, 3, 3)", "do not broadcast"]),
        (ones(2, dtype=np.int32), ones(2, dtype=bool), ["int32", "bool", "float32"]),
    ],
)
def test_matrices_that_do_not_multiply(a, b, phrases):
    assert_refused(ValueError, phrases, sk.matmul, a, b)
    assert_refused(ValueError, phrases, sk.addmm, 0, a, b)
    assert_refused(ValueError, phrases, sk.block_masked_mm, a, b)


@pytest.mark.parametrize("function", [sk.matmul, sk.block_masked_mm])
@pytest.mark.parametrize(
    ("options", "phrases"),
    [
        ({"precision": "high"}, ["'high'", "tf32"]),
        ({"precision": ones(2)}, ["tf32"]),
        ({"operands": (1,)}, ["no epilogue"]),
        ({"epilogue": operator.add, "operands": ones(1)}, ["operands=(x,)"]),
        ({"epilogue": operator.add, "operands": (ones(2),)}, ["operands[0]", "(2,)", "(2, 5)"]),
        ({"epilogue": operator.add, "operands": (ones(1, 2, 5),)}, ["(1, 2, 5)", "(2, 5)"]),
        ({"epilogue": operator.add, "operands": (1 << 63,)}, ["does not fit int64"]),
        ({"epilogue": lambda x: (x, x), "out": ones(2, 5)}, ["tuple", "one result"]),
    ],
)
def test_options_of_products(function, options, phrases):
    assert_refused(ValueError, phrases, function, ones(2, 3), ones(3, 5), **options)


@pytest.mark.parametrize("beta", [0, 1])
def test_c_must_broadcast_to_the_product_even_if_it_is_not_read(beta):
    phrases = ["c has shape (3, 2, 5)", "(2, 5)"]
    assert_refused(ValueError, phrases, sk.addmm, ones(3, 2, 5), ones(2, 3), ones(3, 5), beta=beta)


@pytest.mark.parametrize("alpha", ["1", None, ones(2)], ids=repr)
def test_alpha_must_be_a_number(alpha):
    assert_refused(
        ValueError, ["alpha", "real or complex number"], sk.addmm, 0, ones(2), ones(2), alpha
    )


@pytest.mark.parametrize(
    ("options", "phrases"),
    [
        ({"block_size": 16}, ["32, 64 or 128", "16"]),
        ({"block_size": 64.0}, ["block_size", "integer"]),
        ({"mask_out": ones(2, 4)}, ["mask_out", "(2, 4)", "(3, 4)", "partial"]),
        ({"mask_lhs": ones(3, 4)}, ["mask_lhs", "(3, 4)", "(3, 2)"]),
        ({"mask_rhs": ones(4, 2)}, ["mask_rhs", "(4, 2)", "(2, 4)"]),
        ({"mask_lhs": ones(5, 3, 2)}, ["mask_lhs", "(5, 3, 2)", "(3, 2)"]),
    ],
)
def test_block_masks(options, phrases):
    assert_refused(ValueError, phrases, sk.block_masked_mm, ones(130, 70), ones(70, 200), **options)


@pytest.mark.parametrize(
    ("q", "k", "v", "reason"),
    [
        ((5, 8), (6, 8), (6, 8), "3 axes"),
        ((2, 4, 5, 8), (3, 4, 6, 8), (1, 4, 6, 8), "batch sizes must be equal or 1"),
        ((2, 4, 5, 8), (2, 4, 6, 8), (2, 4, 7, 8), "heads and length"),
        ((2, 4, 5, 8), (2, 2, 6, 8), (2, 4, 6, 8), "heads and length"),
        ((2, 4, 5, 8), (2, 4, 6, 9), (2, 4, 6, 8), "same head size"),
        ((2, 4, 5, 8), (2, 3, 6, 8), (2, 3, 6, 8), "multiple"),
        ((2, 4, 5, 8), (2, 0, 6, 8), (2, 0, 6, 8), "multiple"),
        ((1, 1, 1, 577), (1, 1, 1, 577), (1, 1, 1, 8), "1 to 576"),
        ((1, 1, 1, 8), (1, 1, 1, 8), (1, 1, 1, 577), "1 to 576"),
        ((1, 1, 1, 0), (1, 1, 1, 0), (1, 1, 1, 8), "1 to 576"),
        ((1, 1, 1, 1), (1, 1, 1 << 31, 1), (1, 1, 1 << 31, 1), "lengths must be below"),
    ],
)
def test_shapes_of_attention(q, k, v, reason):
    arrays = [np.broadcast_to(np.float32(1), shape) for shape in (q, k, v)]
    phrases = [str(q), str(k), str(v), reason]
    assert_refused(ValueError, phrases, sk.scaled_dot_product_attention, *arrays)


@pytest.mark.parametrize(
    ("options", "phrases"),
    [
        ({"mask": "casual"}, ["'casual'", '"causal"']),
        ({"mask": ones(6, 5)}, ["(6, 5)", "(2, 4, 5, 6)"]),
        ({"mask": ones(2, 5, 6)}, ["(2, 5, 6)", "(2, 4, 5, 6)"]),
        ({"window_size": 0}, ["positive", "-1"]),
        ({"window_size": -2}, ["positive", "-1"]),
        ({"window_size": 2.5}, ["window_size", "integer"]),
        ({"query_offset": 1.0}, ["query_offset", "integer"]),
        ({"scale": "1"}, ["scale", "real number"]),
        ({"sinks": ones(2)}, ["(2,)", "(4,)"]),
    ],
)
def test_options_of_attention(options, phrases):
    q, k = ones(2, 4, 5, 8), ones(2, 2, 6, 8)
    assert_refused(ValueError, phrases, sk.scaled_dot_product_attention, q, k, k, **options)


CAPTURED_ARRAY, CAPTURED_TENSOR = ones(4), torch.ones(4)

UNTRACEABLE_MASKS = [
    (lambda b, h, i, j, x: 1 if j <= i else 0, TypeError, "sk.math.where"),
    (lambda b, h, i, j, x: j <= i and j > 2, TypeError, "&"),
    (lambda b, h, i, j, x: 0 < i - j < 3, TypeError, "&"),
    (lambda b, h, i, j, x: max(i, j) < 3, TypeError, "maximum"),
    (lambda b, h, i, j, x: math.exp(j) < 3, TypeError, "sk.math"),
    (lambda b, h, i, j, x: torch.abs(j) < 3, TypeError, "sk.math"),
    (lambda b, h, i, j, x: (i - j).abs() < 3, AttributeError, "abs(x)"),
    (lambda b, h, i, j, x: CAPTURED_ARRAY[h] < j, TypeError, "operands="),
    (lambda b, h, i, j, x: CAPTURED_TENSOR[h] < j, TypeError, "operands="),
    (lambda b, h, i, j, x: x < j, TypeError, "give each axis an index"),
    (lambda b, h, i, j, x: x[h] < j, TypeError, "give each axis an index"),
    (lambda b, h, i, j, x: x[b, h, i] < j, TypeError, "2 axes got 3 indices"),
    (lambda b, h, i, j, x: x[:, h] < j, TypeError, "cannot be sliced"),
    (lambda b, h, i, j, x: x[b, j / 2] > 0, TypeError, "divide with //"),
    (lambda b, h, i, j, x: x[b, h] & (j < 3), TypeError, "parentheses"),
    (lambda b, h, i, j, x: len(x) < j, TypeError, "pass a size as a number"),
    (lambda b, h, i, j, x: x.shape[0] < j, AttributeError, "pass a size as a number"),
]


@pytest.mark.parametrize(("mask", "kind", "remedy"), UNTRACEABLE_MASKS)
def test_an_untraceable_function_is_shown_with_a_remedy(mask, kind, remedy):
    q, line = ones(2, 4, 5, 8), inspect.getsource(mask).strip()
    phrases = ["in mask", __file__, line]
    options = {"mask": mask, "operands": (ones(2, 4),)}
    assert_refused(kind, phrases, sk.scaled_dot_product_attention, q, q, q, **options)
    with pytest.raises(kind) as caught:
        sk.scaled_dot_product_attention(q, q, q, **options)
    assert remedy in str(caught.value).replace(line, "")


def keep_by_table(b, h, i, j, table):
    return table[j] > 0


@pytest.mark.parametrize(
    ("options", "kind", "phrases"),
    [
        ({"operands": (1,)}, ValueError, ["no score_mod or mask function"]),
        ({"score_mod": ones(5, 5)}, TypeError, ["must be a function", "mask="]),
        ({"mask": keep_by_table}, TypeError, ["(b, h, i, j, table)", "called with (b, h, i, j)"]),
        ({"score_mod": lambda s, b, h, i, j: s, "operands": (1,)}, TypeError, ["*_"]),
        ({"mask": lambda b, h, i, j: (i - j) * 0.5}, ValueError, ["float", "score_mod"]),
        ({"score_mod": lambda s, b, h, i, j: j < i}, ValueError, ["bool", "mask="]),
        ({"mask": lambda b, h, i, j: (i, j)}, ValueError, ["tuple"]),
        ({"mask": keep_by_table, "operands": (ones(0),)}, ValueError, ["operands[0]", "(0,)"]),
        ({"mask": max}, TypeError, ["in mask"]),
        ({"mask": lambda b, h, i, j: j < i, "query_offset": 1 << 31}, ValueError, ["int32"]),
    ],
)
def test_functions_of_attention(options, kind, phrases):
    q = ones(2, 4, 5, 8)
    assert_refused(kind, phrases, sk.scaled_dot_product_attention, q, q, q, **options)


def test_attention_of_integers():
    q = ones(1, 1, 2, 2, dtype=np.int8)
    assert_refused(ValueError, ["int8", "float32"], sk.scaled_dot_product_attention, q, q, q)


def first(x, y):
    return x


@pytest.mark.parametrize("function", [sk.reduce, sk.scan])
@pytest.mark.parametrize(
    ("arguments", "options", "phrases"),
    [
        ((first, (), ()), {}, ["empty tuple"]),
        ((first, (ones(2), ones(3)), (0, 0)), {}, ["(2,)", "(3,)", "do not broadcast"]),
        ((first, (ones(2), ones(2)), 0), {}, ["identity is one value", "a tuple of 2"]),
        ((first, ones(2), (0,)), {}, ["identity is a tuple of 1", "one value"]),
        ((first, ones(2), 0), {"prologue": lambda x: (x, x)}, ["identity", "a tuple of 2"]),
        ((first, ones(2), ones(2)), {}, ["identity must be made of numbers"]),
        ((first, ones(2), np.str_("0")), {}, ["identity must be made of numbers"]),
        ((lambda x, y: (x, y), ones(2), 0), {}, ["combine returns a tuple of 2", "one value"]),
        ((first, ones(2), 0), {"epilogue": lambda x: ()}, ["epilogue", "at least one value"]),
        ((first, ones(2), 0), {"dtype": (float, float)}, ["2 types for 1 results"]),
    ],
)
def test_structures_of_user_operators(function, arguments, options, phrases):
    assert_refused(ValueError, phrases, function, *arguments, 0, **options)


@pytest.mark.parametrize(
    ("initial", "phrases"),
    [(ones(3), ["initial has shape (3,)", "(2,)"]), ((0, 0), ["a tuple of 2", "one value"])],
)
def test_initial(initial, phrases):
    assert_refused(ValueError, phrases, sk.scan, operator.add, ones(2, 3), 0, 1, initial=initial)


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", None])
def test_thread_counts(threads):
    before = sk.get_num_threads()
    assert_refused(ValueError, [repr(threads), "integer from 1"], sk.set_num_threads, threads)
    assert sk.get_num_threads() == before


def test_op_needs_a_function():
    assert_refused(TypeError, ["function", "int"], sk.op, 3)
