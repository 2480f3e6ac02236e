"""Bounds, lengths, offsets and pages that are out of range, and arrays of them that do not fit."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.numerics import assert_same_bits, wide
from support.refusals import assert_refused, ones
from support.sequences import draw, packed, padded, paged

import steelkit as sk

LENGTHS = [(20, 40), (1, 70), (30, 33), (2, 9), (50, 50)]


def check_spoils(backend, layout, wrong, spoiled, phrase, **options):
    """`wrong` has new options. On a GPU, the sequences that are not `spoiled` keep their values."""

    def run(given):
        return backend.run(layout.function, *layout.matrices, **options | given, return_lse=True)

    if not backend.uses_triton:
        with pytest.raises(ValueError, match=f"^{layout.function.__name__}: .*{phrase}"):
            run(layout.options | wrong)
        return
    for got, want in zip(run(layout.options | wrong), run(layout.options), strict=True):
        for number in range(len(layout.query_rows)):
            own, right = (wide(layout.of_queries(x, number)) for x in (got, want))
            if number in spoiled:
                assert np.isnan(own).all()
            else:  # their keys may be split elsewhere
                np.testing.assert_allclose(own, right, rtol=2**-6, atol=2**-6, equal_nan=False)


def changed(layout, name, place, value):
    array = layout.options[name].copy()
    array[place] = value
    return {name: array}


@pytest.mark.parametrize(
    ("name", "place", "value", "spoiled"),
    [
        ("block_table", (1, 4), -1, [1]),
        ("block_table", (1, 0), 17, [1]),
        ("block_table", (4, 3), 2**31 - 1, [4]),
        ("seqused_k", 1, -1, [1]),
        ("seqused_k", 2, 97, [2]),
        ("seqused_k", 0, 2**31 - 1, [0]),
        ("cu_seq_q", 0, -1, [0]),
        ("cu_seq_q", 2, 104, [1, 2]),
        ("cu_seq_q", 2, -(2**31), [1, 2]),
        ("cu_seq_q", 3, 20, [1, 2, 3]),
        ("cu_seq_q", 5, 2**31 - 1, [4]),
        ("cu_seq_q", 5, 52, [3, 4]),
    ],
)
def test_in_pages(backend, rng, name, place, value, spoiled):
    layout = paged(draw(rng, LENGTHS, bfloat16))
    wrong = changed(layout, name, place, value)
    check_spoils(backend, layout, wrong, spoiled, f"{name} has", mask="causal")


@pytest.mark.parametrize(
    ("name", "place", "value", "spoiled"),
    [
        ("cu_seq_k", 2, 10**6, [1, 2]),
        ("cu_seq_k", 3, 50, [1, 2, 3]),
        ("seqused_k", 3, 12, [3]),
    ],
)
def test_in_packed_keys(backend, rng, name, place, value, spoiled):
    layout = packed(draw(rng, LENGTHS, bfloat16), gap=2)
    wrong = changed(layout, name, place, value)
    check_spoils(backend, layout, wrong, spoiled, " has", mask="causal")


@pytest.mark.parametrize(
    ("wrong", "phrase"),
    [
        ({"key_lengths": np.array([5, 13], np.int32)}, "key_lengths has 13 at position 1"),
        ({"key_lengths": np.array([5, 2**32 + 9])}, "key_lengths has 4294967305"),
        ({"query_offset": np.array([3, 2**31 - 2])}, "sequence 1 has 2 queries from"),
        ({"query_offset": np.array([3, 2**64 - 1], np.uint64)}, "sequence 1 has 2 queries from"),
    ],
)
def test_in_a_padded_batch(backend, rng, wrong, phrase):
    if backend.library == "jax":
        pytest.skip("JAX has no 64-bit integers by default")
    layout = padded(draw(rng, [(2, 5), (2, 9)]))
    check_spoils(backend, layout, wrong, [1], phrase, mask="causal")


@pytest.mark.parametrize(
    ("function", "phrase"),
    [(lambda b, h, i, j, x: x[i], "a bare i"), (lambda b, h, i, j, x: x[j], "a bare j")],
)
def test_a_bare_position_past_an_operands_end(backend, rng, function, phrase):
    layout = padded(draw(rng, [(2, 5), (2, 9)]))
    options = {"mask": function, "operands": (np.ones(9, bool),)}
    check_spoils(backend, layout, {"operands": (np.ones(8, bool),)}, [1], phrase, **options)


@pytest.mark.gradients
def test_the_backward_pass_makes_no_stray_access_either(backend, rng):
    if not backend.uses_triton:
        pytest.skip("the forward pass has raised")
    layout = packed(draw(rng, [(70, 70), (80, 80), (90, 90), (75, 75)], bfloat16))

    def gradients(bounds):
        return backend.gradients(
            lambda *x: sk.varlen_attn(*x, bounds), layout.matrices, layout.matrices[0]
        )

    for got, want in zip(
        gradients([0, 70, 999, 240, 315]), gradients([0, 70, 150, 240, 315]), strict=True
    ):
        assert np.isnan(wide(got[70:240])).all()
        for rows in (np.s_[:70], np.s_[240:]):
            assert_same_bits(got[rows], want[rows])


Q, PAGES, TWO = ones(6, 2, 4), ones(3, 2, 2, 4), [0, 2, 6]
TABLE = {"seqused_k": [1, 1], "block_table": [[0], [1]]}


@pytest.mark.parametrize(
    ("arguments", "options", "phrases"),
    [
        ((Q[None], Q, Q, TWO), {}, ["(1, 6, 2, 4)", "3 axes"]),
        ((Q, PAGES, PAGES, TWO), {}, ["with block_table"]),
        ((Q, Q, Q, TWO), TABLE, ["(pages, page size"]),
        ((Q, Q, Q[:5], TWO), {}, ["only in their head size"]),
        ((Q, Q[..., :3], Q, TWO), {}, ["same head size"]),
        ((Q[:, :1], Q, Q, TWO), {}, ["a multiple"]),
        ((Q, Q, Q, []), {}, ["cu_seq_q has shape (0,)"]),
        ((Q, Q, Q, [TWO]), {}, ["cu_seq_q has shape (1, 3)"]),
        ((Q, Q, Q, [0.0, 6.0]), {}, ["cu_seq_q has dtype float64"]),
        ((Q, Q, Q, TWO, [0, 6]), {}, ["cu_seq_k has shape (2,)", "need (3,)"]),
        ((Q, Q[:5], Q[:5], TWO), {}, ["cu_seq_q, which also cuts the keys, has 6"]),
        ((Q, Q, Q, TWO), {"seqused_k": [1]}, ["seqused_k has shape (1,)", "need (2,)"]),
        ((Q, PAGES, PAGES, TWO), {"block_table": [[0], [1]]}, ["seqused_k"]),
        ((Q, PAGES, PAGES, TWO, TWO), TABLE, ["no cu_seq_k"]),
        ((Q, PAGES, PAGES, TWO), TABLE | {"block_table": [0, 1]}, ["block_table has shape (2,)"]),
        ((Q, PAGES[:0], PAGES[:0], TWO), TABLE, ["seqused_k has 1", "0 to 0 keys"]),
        ((Q, Q, Q, TWO, None, "6"), {}, ["max_q must be an integer"]),
        ((Q, Q, Q, TWO), {"mask": ones(6, 6)}, ["operands="]),
        ((Q, Q, Q, TWO), {"window_size": (1, -2)}, ["window_size", "(1, -2)"]),
        ((Q, Q, Q, TWO), {"window_size": 0}, ["window_size must be positive"]),
        ((Q, Q, Q, TWO), {"sinks": ones(3)}, ["sinks has shape (3,)"]),
    ],
)
def test_refusals(arguments, options, phrases):
    assert_refused(ValueError, phrases, sk.varlen_attn, *arguments, **options)


@pytest.mark.parametrize(
    ("options", "phrases"),
    [
        ({"key_lengths": [1, 1]}, ["key_lengths has shape (2,)", "(3,)"]),
        ({"key_lengths": [1.0] * 3}, ["key_lengths has dtype float64"]),
        ({"query_offset": [True] * 3}, ["query_offset has dtype bool"]),
        ({"key_lengths": [1] * 3, "query_offset": 2**31}, ["must fit int32"]),
    ],
)
def test_refusals_of_a_padded_batch(options, phrases):
    assert_refused(ValueError, phrases, sk.scaled_dot_product_attention, *[PAGES] * 3, **options)
