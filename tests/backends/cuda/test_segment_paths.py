"""Each way in which a GPU sorts indices and multiplies over segments."""

from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.cuda_plans import force_tiling, on, tiling_name
from support.experts import check_experts, rounded, small_integers
from support.layouts import contiguous, transposed
from support.numerics import assert_close, assert_equal, dot_error, sample, wide
from support.picked import check_segmented

import steelkit as sk
from steelkit._backends.cuda.planners import indexing
from steelkit._backends.cuda.planners.products import segmented, sm90_tiles
from steelkit._backends.cuda.planners.products.sm90_tiles import Sm90Tiling

COUNTS = [0, 1, 63, 64, 65, 0, 128, 700, 129, 3, 0]


TILINGS = [
    Sm90Tiling(64, 64, turns=2),
    sm90_tiles._PING_PONG,
    *(replace(sm90_tiles._LARGE, width=width) for width in (176, 256)),
]


@pytest.fixture(params=TILINGS, ids=tiling_name)
def tile(request, monkeypatch):
    force_tiling(monkeypatch, request.param)


def check_sorted_experts(backend, rng, layout):
    indices = np.repeat(np.arange(len(COUNTS)), COUNTS)
    a, b = sample(rng, (len(indices), 1, 136), bfloat16), sample(rng, (11, 136, 520), bfloat16)
    got = backend.run(sk.gather_mm, a, layout(b), None, indices, sorted_indices=True)
    for number, expert in enumerate(b):
        tokens, results = a[indices == number, 0], got[indices == number, 0]
        error = dot_error(tokens, expert, bfloat16)
        assert_close(results, wide(tokens) @ wide(expert), error, bfloat16)


@on("sm90")
@pytest.mark.parametrize("layout", [contiguous, transposed])
def test_a_piece_of_rows_stops_at_its_segments_end(backend, rng, launched, tile, layout):
    check_sorted_experts(backend, rng, layout)
    assert launched[1:] == ["find_bounds", "list_segments", "sm90_gemm", "poison"]


@pytest.mark.large
@on("sm90-wide", "tma", "portable-wide")
def test_pieces_on_other_paths(backend, rng, launched):
    check_sorted_experts(backend, rng, contiguous)
    assert launched[:3] == ["clear_bounds", "find_bounds", "list_segments"]


@on("sm90")
def test_a_range_of_k_stops_at_its_segments_end(backend, rng, launched, tile):
    segments = np.array([[0, 1], [1, 1], [1, 65], [70, 500], [3, 131], [499, 501], [501, 0]])
    a, b = sample(rng, (501, 200), bfloat16).T, sample(rng, (501, 264), bfloat16)
    check_segmented(backend, a, b, segments)
    assert launched == ["list_segments", "sm90_gemm", "poison"]


@pytest.mark.gradients
@on("sm90", "tma")
def test_a_piece_may_start_inside_a_vector_of_a_column_major_operand(backend, rng, launched):
    """The gradient of `b` is a.T @ g over segments of m, and TMA could not load those of a.T."""
    a, b, g = (small_integers(rng, x, bfloat16) for x in ((64, 520), (520, 128), (2, 64, 128)))
    segments = [[0, 251], [251, 520]]
    _, got = backend.gradients(lambda a, b: sk.segmented_mm(a, b, segments), (a, b), g)
    want = [wide(a[:, slice(*ends)]).T @ wide(each) for ends, each in zip(segments, g, strict=True)]
    assert_equal(got, rounded(np.concatenate(want), bfloat16), bfloat16)
    assert launched[-4:-2] == ["elementwise", "list_segments"]


@on("tma", "portable")
def test_a_long_range_is_split(backend, rng, launched):
    a, b = sample(rng, (9, 2500)), sample(rng, (2500, 12))
    check_segmented(backend, a, b, np.array([17, 2491]))
    assert launched == ["list_segments", "gemm", "reduce", "poison"]


@on("tma")
def test_indices_are_sorted_in_several_passes_and_blocks(backend, rng, launched, monkeypatch):
    monkeypatch.setattr(indexing, "_DIGIT_BITS", 2)
    monkeypatch.setattr(indexing, "_KEYS_AT_ONCE", 16)
    monkeypatch.setattr(indexing, "_COMPARED_AT_ONCE", 16)
    monkeypatch.setattr(segmented, "_SEGMENTS_AT_ONCE", 8)
    indices, b = rng.integers(19, size=50), np.arange(19.0).reshape(-1, 1, 1)
    a = np.arange(50.0).reshape(-1, 1, 1)
    assert_equal(backend.run(sk.gather_mm, a, b, None, indices), a * b[indices])
    assert launched.count("sort_by_digit") == 3


@pytest.mark.gradients
@on("tma", "portable-wide")
@pytest.mark.parametrize("count", [4, 300], ids=["dense", "sparse"])
def test_void_keys_across_blocks(backend, rng, launched, monkeypatch, count):
    monkeypatch.setattr(indexing, "_KEYS_AT_ONCE", 16)
    monkeypatch.setattr(indexing, "_COMPARED_AT_ONCE", 16)
    indices = [0] * 15 + [-1] * 20 + [0] + [1] * 12 + [-1] + [3] * 16 + [-1] * 3
    check_experts(backend, rng, indices, count, in_order=True)
    assert "mend_holes" in launched
    assert ("clear_bounds" in launched) == (count == 4)


@on("tma")
@pytest.mark.parametrize("voids", [0, 40])
def test_a_fall_between_two_blocks_is_found(backend, rng, launched, monkeypatch, voids):
    monkeypatch.setattr(indexing, "_COMPARED_AT_ONCE", 16)
    indices = np.repeat([2, -1, 1], [16, voids, 5])
    a, b = sample(rng, (len(indices), 1, 3)), sample(rng, (3, 3, 4))
    assert np.isnan(backend.run(sk.gather_mm, a, b, None, indices, sorted_indices=True)).all()
