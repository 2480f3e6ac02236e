"""Quantized weights as the left operand of `sm90_gemm`: their blocks, and their loader."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from steelkit._backends.cuda.hardware import WARPGROUP_ROWS, Hardware
from steelkit._backends.cuda.plan import Constant, Descriptor, Launch, Plan
from steelkit._backends.cuda.planners.elementwise import plan_copies
from steelkit._backends.cuda.planners.matrices import (
    can_describe,
    pointer_matrices,
)
from steelkit._backends.cuda.planners.operands import strided
from steelkit._backends.cuda.planners.products.loaders import decoded_dtype
from steelkit._integers import ceil_div, power_of_two_above, tile_side
from steelkit._ir.dtypes import DType
from steelkit._ir.formats import RUN, WORD_BITS, Encoding
from steelkit._ir.problems import ProductProblem
from steelkit._ir.view import View
from steelkit._sizes import at_least

_FETCHED_BYTES = 256  # of a row of words: 3% faster than one step's 128
_SHUFFLED_AT_ONCE = 4096
_LEAST_SHUFFLED_ROWS = 8
_BITS_ACROSS = 512  # of a column in a step: with more, fewer than three stages would fit
# Columns of `b`. Decoding in order takes 6% longer, and a copy of `a` as long as 400 columns.
_MOST_IN_ORDER = 6144
_LEAST_WORDS = 8  # in a row of a block: the narrowest swizzle


class Sm90Weights(NamedTuple):
    """A quantized `b`, transposed. Its arrays have a last batch axis for split-K."""

    blocks: Descriptor  # for one consumer and one step
    factors: Sequence[View]
    k: int  # of a step
    is_in_order: bool  # whether the loader keeps the order of K, so that `a` needs no copy
    factor_words: tuple[int, ...] = ()  # for one consumer, of those that pass through the pipeline


def choose(
    problem: ProductProblem, most_k: int, has_slack: bool, hardware: Hardware
) -> Sm90Weights | None:
    """None if that kernel cannot decode them. A tile `has_slack` if its products outlast that."""
    packed, half = problem.b_format, problem.a.dtype
    assert packed is not None
    (_, bits, group_size, _), is_affine = packed.encoding, packed.encoding.is_affine
    words, *factors = (x.transpose().insert_axis(-3) for x in (problem.b, *packed.arrays))
    words = replace(words, dtype=DType.float32)  # TMA moves their bits as it would a float's
    words = words if packed.along_k else words.transpose()
    can_decode = half.is_half and group_size >= RUN if is_affine else half is DType.bfloat16
    can_load = hardware.has_gluon and can_describe(words, hardware)
    if not (can_load and can_decode and half is decoded_dtype(problem)):
        return None
    can_load_a = can_describe(problem.a.insert_axis(-3), hardware)
    if not packed.along_k:
        k = _BITS_ACROSS // bits
        blocks = Descriptor(words, (k, WARPGROUP_ROWS * bits // WORD_BITS))
        weights = Sm90Weights(blocks, factors, k, True, (k // 2,) * len(factors))
        return weights if can_load_a and _suits_across(problem, packed.encoding) else None
    from steelkit._backends.cuda.sm90.products.packed import QUARTERS

    k = min(most_k, QUARTERS.value * group_size) if is_affine else most_k
    if not is_affine and not (factors := _in_pairs(factors[0], k // QUARTERS.value // group_size)):
        return None
    # With 1, 3, 5 or 6 bits, a block may reach into the next step.
    block = WARPGROUP_ROWS, max(power_of_two_above(k * bits // WORD_BITS), _LEAST_WORDS)
    is_in_order = has_slack and bits == 4 and can_load_a and problem.sizes[1] <= _MOST_IN_ORDER
    return Sm90Weights(Descriptor(words, block, _FETCHED_BYTES), factors, k, is_in_order)


def _suits_across(problem: ProductProblem, encoding: Encoding) -> bool:
    """A consumer's rows must share a group, and have at least _LEAST_WORDS."""
    suits = encoding.is_affine and encoding.bits in (4, 8) and encoding.group_size >= WARPGROUP_ROWS
    has_whole_pairs = problem.sizes[2] % 2 == 0
    return suits and has_whole_pairs


def prepare(plan: Plan, problem: ProductProblem, weights: Sm90Weights) -> tuple[Any, View]:
    """The loader, and `a` as the right operand that goes with it."""
    from steelkit._backends.cuda.sm90.products.packed import QUARTERS, PackedLoader
    from steelkit._backends.cuda.sm90.products.packed_across import PackedAcrossLoader

    assert problem.b_format
    encoding, rank = problem.b_format.encoding, len(problem.batch_shape) + 1
    constants, (groups, spans) = map(Constant, encoding), weights.factors[0].shape[-2:]
    if not problem.b_format.along_k:
        arrays = tuple(strided(x, rank, 1, 1) for x in _pairs_along_k(plan, weights.factors))
        return PackedAcrossLoader(arrays, groups, problem.sizes[2] // 2, *constants), problem.a
    arrays = tuple(strided(x, rank, 1, 1, hints=False) for x in weights.factors)
    span = Constant(max(weights.k // QUARTERS.value, encoding.group_size))
    loader = PackedLoader(arrays, spans, span, Constant(weights.is_in_order), *constants)
    if weights.is_in_order:
        return loader, problem.a
    return loader, _in_order_of_codes(plan, problem.a, encoding.bits, weights.k)


def _pairs_along_k(plan: Plan, factors: Sequence[View]) -> list[View]:
    """Row-major copies, with two halves in each word."""
    (*whole, k), stored = factors[0].shape, (x.without_repeats().shape[:-1] for x in factors)
    outer = [at_least(*sizes) for sizes in zip(*stored, strict=True)]
    copies = plan_copies(plan, factors, (*outer, k), factors[0].dtype)
    words = (View.contiguous(copy.slot, DType.uint32, (*outer, k // 2)) for copy in copies)
    return [x.broadcast_to((*whole, k // 2)) for x in words]


def _in_pairs(scales: View, count: int) -> list[View]:
    """Each `count` bytes as 16-bit words, with a View for each. Empty if they do not lie so."""
    if count == 1:
        return [scales]
    *outer, (length, stride) = scales.axes()
    is_even = scales.aligned and not any(step % 2 for _, step in outer)
    if stride != 1 or length % count or not is_even:
        return []
    axes = [*((size, step // 2) for size, step in outer), (length // count, count // 2)]
    pairs = replace(scales.with_axes(axes), dtype=DType.uint16, aligned=False)
    return [replace(pairs, offset=scales.offset // 2 + at) for at in range(count // 2)]


def _in_order_of_codes(plan: Plan, a: View, bits: int, step: int) -> View:
    """A copy of `a`, with K in the order in which the loader decodes the weights."""
    from steelkit._backends.cuda.sm90.products.packed import shuffle_k

    m, k = a.shape[-2:]
    stored, steps = a.without_repeats().shape[:-2], ceil_div(k, step)
    out = plan.temporary((*stored, m, steps * step), a.dtype)
    rows = tile_side(m, _LEAST_SHUFFLED_ROWS, _SHUFFLED_AT_ONCE // step)
    arguments = {
        "source": pointer_matrices(a),
        "out": strided(out, len(stored), 1, 1),
        "batch_shape": stored,
        "steps": steps,
        "BITS": bits,
        "ROWS": rows,
        "K": step,
    }
    programs = math.prod(stored) * ceil_div(m, rows) * steps
    launch = Launch(shuffle_k, a.dtype.short_name, programs, arguments, makes=out.slot)
    # This copy is too short to hide the product's start.
    plan.launches.append(replace(launch, triggers_at_start=True))
    return out
