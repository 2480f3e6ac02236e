"""Launches that check, sort and count at run time, all inside one native call."""

from unittest import mock

import numpy as np
import pytest
from support.backends import BACKENDS
from support.numerics import sample
from support.picked import check_gathered
from support.stated_products import Weights, in_segments, stated_product

import steelkit as sk
from steelkit._backends.cpu.runtime import entry, launch, loaded_plan
from steelkit._backends.simd.python import built_in
from steelkit._runtime import program
from steelkit._runtime.cache import Cache

NUMPY = BACKENDS["numpy"]


@pytest.fixture(autouse=True)
def no_programs(monkeypatch):
    monkeypatch.setattr(program, "_programs", Cache())


def test_a_product_kernel_is_compiled_when_a_segment_first_needs_it(monkeypatch, rng):
    def products():
        names = (variant[0] for variant, _ in launch._compiled)
        return sorted(name for name in names if name.startswith("gem"))

    monkeypatch.setattr(launch, "_compiled", {})
    a, b = sample(rng, (12, 1, 45)), sample(rng, (12, 83, 45)).mT
    check_gathered(NUMPY, a, b, None, np.arange(12))
    assert products() == ["gemv_dot"]
    check_gathered(NUMPY, a, b, None, np.arange(12) // 11)
    assert products() == ["gemm", "gemv_dot"]


def test_a_repeated_call_enters_native_code_once(monkeypatch, rng):
    enter = mock.Mock(wraps=built_in(entry.follow_script))
    monkeypatch.setattr(loaded_plan, "built_in", lambda routine: enter)
    indices = rng.permutation(np.repeat(np.arange(5), [1, 2, 4, 7, 30]))
    arguments = sample(rng, (len(indices), 1, 45)), sample(rng, (5, 45, 83)), None, indices
    check_gathered(NUMPY, *arguments)
    enter.reset_mock()
    check_gathered(NUMPY, *arguments)
    assert enter.call_count == 1


@pytest.mark.parametrize("experts", [255, 256, 257, 70000])
@pytest.mark.parametrize("tokens", [9, 20000])
def test_indices_of_several_digits(rng, experts, tokens):
    indices = np.append(rng.integers(experts, size=tokens - 1), experts - 1)
    check_gathered(NUMPY, sample(rng, (tokens, 1, 2)), sample(rng, (experts, 2, 3)), None, indices)


@pytest.mark.parametrize(
    ("indices", "in_order", "message"),
    [
        (np.int8([0, -3, 9]), False, "has -3 at position 1, but with 5 matrices .* 0 to 4$"),
        (np.uint64([0, 1, 2**64 - 1]), False, f"has {2**64 - 1} at position 2,"),
        (np.int32([3, 1, 5]), True, "has 5 at position 2,"),
        (np.uint8([0, 3, 1]), True, "has 1 after 3 at position 2, so it is not sorted"),
    ],
)
def test_an_error_names_the_first_bad_index(rng, indices, in_order, message):
    a, b = sample(rng, (3, 1, 4)), sample(rng, (5, 4, 6))
    with pytest.raises(ValueError, match=f"^gather_mm: rhs_indices {message}"):
        sk.gather_mm(a, b, None, indices, sorted_indices=in_order)
    check_gathered(NUMPY, a, b, None, np.arange(3, dtype=indices.dtype), sorted_indices=in_order)


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ([[0, 9], [-1, 5]], r"segment 1 is \[-1, 5\], but .* from 0 to 400$"),
        ([[300, 400], [7, 7], [0, 301]], r"segments 2 and 0 are \[0, 301\] and \[300, 400\], but"),
    ],
)
def test_an_error_names_the_bad_segments(rng, bounds, message):
    a, weights = sample(rng, (1, 400, 4)), Weights.sample(rng, ("n",), len(bounds), 4, 6)
    with pytest.raises(ValueError, match=message):
        stated_product(
            NUMPY, a, weights, (1, 400, 6), len(bounds), in_segments("m"), np.array(bounds)
        )


@pytest.mark.parametrize("is_kept", [True, False])
def test_only_a_small_arena_is_kept_between_calls(monkeypatch, rng, is_kept):
    monkeypatch.setattr(loaded_plan, "_memory", loaded_plan._Memory())
    monkeypatch.setattr(loaded_plan, "MAX_KEPT_ARENA", 1 << 20 if is_kept else 1000)
    arguments = sample(rng, (50, 1, 45)), sample(rng, (5, 45, 83)), None, np.arange(50) % 5
    check_gathered(NUMPY, *arguments)
    with mock.patch.object(loaded_plan, "_new_block", wraps=loaded_plan._new_block) as new_block:
        check_gathered(NUMPY, *arguments)
    assert new_block.call_count == (0 if is_kept else 1)
