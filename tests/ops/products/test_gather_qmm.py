"""gather_qmm, against float64 and against MLX."""

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16
from support.backends import swept
from support.gradients import check_gradients, check_two_orders
from support.layouts import stepped
from support.numerics import assert_close, roundings, sample, wide
from support.packed import BITS, codes_of, product, rounds_weights, sample_weights
from support.picked import picked
from support.problems import recorded_problems
from support.refusals import assert_refused, ones

import steelkit as sk
from steelkit._ir.problems import operands_in

each_layout = pytest.mark.parametrize("transpose", [True, False], ids=["nt", "nn"])


def expected(backend, x, weights, lhs=None, rhs=None, **options):
    factors = picked(x, lhs), [picked(part, rhs) for part in weights]
    return product(*factors, rounds_to_half=rounds_weights(backend, x, weights), **options)


def check(backend, x, weights, lhs=None, rhs=None, sorted_indices=False, **options):
    arguments = sk.gather_qmm, x, *weights, lhs, rhs
    got = backend.run(*arguments, sorted_indices=sorted_indices, **options)
    want, error = expected(backend, x, weights, lhs, rhs, **options)
    assert_close(got, want, error, backend.promote(x.dtype, weights[1].dtype))


def sample_layer(rng, tokens, experts, transpose, dtype=np.float32, **options):
    """The shapes are those of x but for its last axis, and of the batch of weights."""
    x = sample(rng, (*tokens, 128 if transpose else 45), dtype)
    return x, sample_weights(rng, (*experts, 45, 128), dtype, **options)


@pytest.mark.every_library
@each_layout
@pytest.mark.parametrize("in_order", [True, False], ids=["sorted", "shuffled"])
def test_tokens_meet_their_experts(backend, rng, transpose, in_order):
    indices = rng.choice(np.int32([0, 1, 1, 1, 1, 1, 3, 4]), 70)
    indices = np.sort(indices) if in_order else indices
    layer = sample_layer(rng, (70, 1), (5,), transpose)
    check(backend, *layer, None, indices, in_order, transpose=transpose)


# The shapes of x but for its last axis, of the batch of weights, and of the two arrays of indices.
PICKS = {
    "two experts each": ((9, 1, 1), (4,), None, (9, 2)),
    "both": ((3, 5), (2, 2), (7, 1), (2,)),
    "tokens alone": ((3, 5), (2,), (7, 1), None),
    "neither": ((3, 5), (3,), None, None),
    "one expert": ((6, 2), (), None, (6,)),
    "a vector": ((), (4,), None, (3,)),
    "more rows than columns": ((3, 150), (4,), None, (3,)),
    "mostly unused": ((3, 1), (50,), None, (3,)),
    "no tokens": ((0, 1), (4,), None, (0,)),
}


def sample_picks(rng, name, transpose, dtype=np.float32):
    tokens, experts, *shapes = PICKS[name]
    counts = np.prod(tokens[:-1], dtype=int), np.prod(experts, dtype=int)
    pairs = zip(counts, shapes, strict=True)
    indices = [shape and rng.integers(max(count, 1), size=shape) for count, shape in pairs]
    return *sample_layer(rng, tokens, experts, transpose, dtype), *indices


@pytest.mark.parametrize("transpose", [True, swept(False)], ids=["nt", "nn"])
@pytest.mark.parametrize("name", PICKS)
def test_indices_and_shapes(backend, rng, name, transpose):
    check(backend, *sample_picks(rng, name, transpose), transpose=transpose)


@pytest.mark.sweep
@each_layout
@pytest.mark.parametrize(("bits", "group_size"), [*zip(BITS, [32, 64, 128] * 2, strict=True)])
def test_formats(backend, rng, bits, group_size, transpose):
    options = {"bits": bits, "group_size": group_size}
    layer = sample_layer(rng, (40, 1), (3,), transpose, **options)
    check(backend, *layer, None, rng.integers(3, size=40), transpose=transpose, **options)


@pytest.mark.parametrize("dtype", [bfloat16, swept(np.float16), swept(np.float64)])
def test_dtypes(backend, rng, dtype):
    check(backend, *sample_layer(rng, (40, 1), (3,), True, dtype), None, rng.integers(3, size=40))


def test_tokens_may_be_integers(backend, rng):
    weights = sample_weights(rng, (3, 45, 128))
    check(backend, sample(rng, (4, 1, 128), np.int8), weights, None, [2, 0, 2, 1])


def test_experts_whose_batch_axes_do_not_merge(backend, rng):
    x, weights = sample_layer(rng, (5, 1), (2, 3), True)
    weights = [np.swapaxes(part, 0, 1) for part in weights]
    check(backend, stepped(x), weights, None, [5, 0, 3, 3, 2])


@each_layout
@pytest.mark.parametrize("name", ["two experts each", "both", "tokens alone", "neither"])
def test_against_mlx(backend, rng, name, transpose):
    mx = pytest.importorskip("mlx.core")
    x, weights, *indices = sample_picks(rng, name, transpose)
    got = backend.run(sk.gather_qmm, x, *weights, *indices, transpose)
    arguments = (y if y is None else mx.array(y) for y in (x, *weights, *indices))
    theirs = np.array(mx.gather_qmm(*arguments, transpose, stream=mx.cpu))
    _, error = expected(backend, x, weights, *indices, transpose=transpose)
    assert_close(got, wide(theirs), 2 * error, np.float32)


def functions_of(backend, words, lhs, rhs, transpose):
    """Ours, and a formula on tensors. Both take x, the scales and the biases."""

    def ours(x, scales, biases):
        indices = (y if y is None else backend.array(y) for y in (lhs, rhs))
        return sk.gather_qmm(x, backend.array(words), scales, biases, *indices, transpose)

    def pick(matrices, indices):
        return matrices if indices is None else matrices[None].flatten(0, -3)[torch.tensor(indices)]

    def formula(x, scales, biases):
        codes = torch.tensor(wide(codes_of(words, 4)))
        weights = codes * scales.repeat_interleave(64, -1) + biases.repeat_interleave(64, -1)
        return pick(x, lhs) @ pick(weights.mT if transpose else weights, rhs)

    return ours, formula


@pytest.mark.gradients
@pytest.mark.parametrize(
    ("name", "transpose", "dtype"),
    [
        ("two experts each", True, np.float32),
        ("both", False, np.float32),
        ("mostly unused", True, np.float32),
        swept("two experts each", True, bfloat16),
        *(swept(x, True, np.float32) for x in ("tokens alone", "one expert", "a vector")),
        swept("no tokens", True, np.float32),
    ],
)
def test_gradients(backend, rng, name, transpose, dtype):
    x, (words, *factors), lhs, rhs = sample_picks(rng, name, transpose, dtype)
    functions = functions_of(backend, words, lhs, rhs, transpose)
    check_gradients(backend, rng, *functions, (x, *factors), roundings(64 * 70, dtype))


@pytest.mark.gradients
@pytest.mark.sweep
def test_second_derivatives(backend, rng):
    words, *factors = sample_weights(rng, (3, 2, 64))
    ours, _ = functions_of(backend, words, None, np.array([2, 0, 2]), True)
    check_two_orders(backend, ours, sample(rng, (3, 1, 64)), *factors)


def test_no_pass_holds_weights_for_each_token():
    tokens, experts, n, k = 1000, 4, 256, 128
    words, *factors = sk.quantize(torch.ones(experts, n, k))
    x, *factors = (y.requires_grad_() for y in (torch.ones(tokens, 1, k), *factors))
    with recorded_problems() as problems:
        y = sk.gather_qmm(x, words, *factors, None, torch.zeros(tokens, dtype=torch.int32))
        y.backward(torch.empty_like(y))
    largest = max(view.without_repeats().size for view in operands_in(tuple(problems)))
    assert largest == tokens * n > experts * n * k


@pytest.mark.parametrize("in_order", [True, False], ids=["sorted", "shuffled"])
@pytest.mark.parametrize("bad", [-1, 3])
def test_a_bad_index_is_refused_or_spoils_its_own_product(backend, rng, bad, in_order):
    x, weights = sample_layer(rng, (4, 1), (3,), True)
    arguments = sk.gather_qmm, x, *weights, None, np.array([0, bad, 2, 2])
    if not backend.uses_triton:
        with pytest.raises(Exception, match=f"gather_qmm: rhs_indices has {bad} at position 1"):
            backend.run(*arguments, sorted_indices=in_order)
        return
    want, error = expected(backend, x, weights, None, [0, 0, 2, 2])
    want[1] = np.nan
    assert_close(backend.run(*arguments, sorted_indices=in_order), want, error, np.float32)


WORDS, GROUPS = ones(3, 5, 16, dtype=np.uint32), ones(3, 5, 2)


@pytest.mark.parametrize(
    ("changes", "phrases"),
    [
        ({"mode": "mxfp4"}, ["no biases", "mxfp4"]),
        ({"global_scale": ones(3)}, ["no global_scale"]),
        ({"biases": None}, ["needs biases"]),
        ({"bits": 8}, ["scales has shape (3, 5, 2)", "bits=8"]),
        ({"transpose": False}, ["the last axis of x must be 5"]),
        ({"rhs_indices": [0.0, 1.0]}, ["rhs_indices is float64"]),
        ({"rhs_indices": [0, 1, 2]}, ["(2,) and (3,) do not broadcast"]),
    ],
)
def test_bad_arguments(changes, phrases):
    keywords = {"biases": GROUPS, "rhs_indices": [0, 1]} | changes
    assert_refused(ValueError, phrases, sk.gather_qmm, ones(2, 1, 128), WORDS, GROUPS, **keywords)
