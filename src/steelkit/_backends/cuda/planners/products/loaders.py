"""The loader that a kernel gets for each operand. Only this planner looks inside a format."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from steelkit._backends.cuda.hardware import WARPGROUP_ROWS, Hardware
from steelkit._backends.cuda.plan import Constant, Descriptor, Launch, Plan
from steelkit._backends.cuda.planners.arithmetic import choose_arithmetic
from steelkit._backends.cuda.planners.matrices import (
    can_describe,
    is_transposed,
    matrices_argument,
    pointer_matrices,
)
from steelkit._backends.cuda.planners.operands import strided
from steelkit._backends.cuda.portable.matrices import Arithmetic
from steelkit._backends.cuda.portable.products.affine import AffineLoader, unit_words
from steelkit._backends.cuda.portable.products.plain import PlainLoader
from steelkit._integers import ceil_div, power_of_two_above, tile_side
from steelkit._ir.dtypes import DType
from steelkit._ir.formats import WORD_BITS, Format
from steelkit._ir.problems import ProductProblem
from steelkit._ir.view import View

LEAST_DECODED = 32  # of a block's sides: a whole number of words, for codes of any size

_FETCHED_BYTES = 256  # of a row of words: 3% faster than one step's 128
_SHUFFLED_AT_ONCE = 4096
_LEAST_SHUFFLED_ROWS = 8


def arithmetic_of(problem: ProductProblem, hardware: Hardware) -> Arithmetic:
    views = [problem.a] if _decodes_like_a(problem) else [problem.a, problem.b]
    k = problem.sizes[2]
    if _suits_float8_tensor_cores(problem, hardware):
        return Arithmetic(problem.a.dtype, problem.accumulator, "ieee")
    return choose_arithmetic(views, problem.accumulator, k, hardware, problem.allow_tf32)


def _suits_float8_tensor_cores(problem: ProductProblem, hardware: Hardware) -> bool:
    """Triton cannot select between float8 blocks, as a segment's ragged end would need."""
    are_float8 = problem.a.dtype.is_float8 and problem.b.dtype.is_float8
    return are_float8 and hardware.has_float8 and problem.schedule is None


def _decodes_like_a(problem: ProductProblem) -> bool:
    """Whether weights are rounded to the dtype of `a`. Otherwise they are as wide as the sums."""
    affine = problem.b_format
    return affine is not None and problem.a.dtype is affine.scales.dtype is affine.biases.dtype


def portable_loader(
    view: View, affine: Format | None, block: tuple[int, int], hardware: Hardware, use_tma: bool
) -> PlainLoader | AffineLoader:
    if affine is None:
        matrices = matrices_argument(view, block, hardware, use_tma=use_tma)
        float8 = Constant(view.dtype) if view.dtype.is_float8 else None
        return PlainLoader(matrices, Constant(is_transposed(view)), float8)
    constants = map(Constant, (affine.bits, affine.group_size, affine.along_k))
    if affine.along_k:
        view, affine = view.transpose(), affine.transpose()
    (*rows, (length, stride)), unit = view.axes(), unit_words(affine.bits)
    units = [*rows, (length // unit, stride * unit)]
    words = tuple(pointer_matrices(view.narrow(-1, x, 1).with_axes(units)) for x in range(unit))
    return AffineLoader(words, *map(pointer_matrices, affine.arrays), *constants)


class Sm90Weights(NamedTuple):
    """A quantized `b`, transposed, as the left operand of `sm90_gemm`."""

    blocks: Descriptor  # for one consumer and one step, with a last batch axis for split-K
    loader: Any
    k: int  # of a step
    name: str


def sm90_weights(problem: ProductProblem, most_k: int, hardware: Hardware) -> Sm90Weights | None:
    """None if that kernel cannot decode them."""
    affine = problem.b_format
    assert affine is not None
    words, scales, biases = (x.transpose().insert_axis(-3) for x in (problem.b, *affine.arrays))
    words = replace(words, dtype=DType.float32)  # TMA moves their bits as it would a float's
    is_half = problem.a.dtype.is_half and _decodes_like_a(problem)
    if not (hardware.has_gluon and affine.along_k and is_half and can_describe(words, hardware)):
        return None
    from steelkit._backends.cuda.sm90.products import affine as sm90

    k = min(most_k, sm90.QUARTERS.value * affine.group_size)
    # With 3, 5 or 6 bits, a block reaches into the next step.
    block = WARPGROUP_ROWS, power_of_two_above(k * affine.bits // WORD_BITS)
    scale, bias = (strided(x, words.rank - 2, 1, 1, hints=False) for x in (scales, biases))
    constants = Constant(affine.bits), Constant(affine.group_size)
    loader = sm90.AffineLoader(scale, bias, scales.shape[-1], *constants)
    return Sm90Weights(Descriptor(words, block, _FETCHED_BYTES), loader, k, f"q{affine.bits}")


def in_sm90_order(plan: Plan, a: View, weights: Sm90Weights) -> View:
    """A copy of `a`, with K in the order in which the loader decodes the weights."""
    from steelkit._backends.cuda.sm90.products.affine import shuffle_k

    m, k = a.shape[-2:]
    stored, steps = a.without_repeats().shape[:-2], ceil_div(k, weights.k)
    out = plan.temporary((*stored, m, steps * weights.k), a.dtype)
    rows = tile_side(m, _LEAST_SHUFFLED_ROWS, _SHUFFLED_AT_ONCE // weights.k)
    arguments = {
        "source": pointer_matrices(a),
        "out": strided(out, len(stored), 1, 1),
        "batch_shape": stored,
        "steps": steps,
        "BITS": weights.loader.bits.value,
        "ROWS": rows,
        "K": weights.k,
    }
    programs = math.prod(stored) * ceil_div(m, rows) * steps
    plan.launches.append(Launch(shuffle_k, a.dtype.short_name, programs, arguments))
    return out
