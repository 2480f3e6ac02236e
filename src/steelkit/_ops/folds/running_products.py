"""Products of many floats, in which no group of factors may overflow or underflow.

Kernels regroup the factors. Of 2, 0.5, 2, 0.5, ... one lane would get an infinity and the next a
zero, and their product is NaN. So a product is carried as a significand and an integer exponent.
Where nothing leaves the range, that rounds just as the plain product does.
"""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.expressions import (
    Expression,
    apply,
    call,
    constant,
    parameters,
    times,
    to_graph,
    where,
)
from steelkit._ir.problems import Fold
from steelkit._ops.folds.recoding import Carry, Folding, recoded


class _Format(NamedTuple):
    integer: DType  # of the same width
    fraction_bits: int
    bias: int


_FORMATS = {
    DType.float32: _Format(DType.int32, 23, 127),
    DType.float64: _Format(DType.int64, 52, 1023),
}

_SHORT = 1 << 20  # factors, whose exponents of up to 1,074 each add up to an int32


def _multiply(
    x: Carry, y: Carry, product: Callable[[Expression, Expression], Expression] = operator.mul
) -> list[Expression]:
    """Real numbers, or complex ones."""
    if len(x) == 1:
        return [product(x[0], y[0])]
    return [product(x[0], y[0]) - product(x[1], y[1]), product(x[0], y[1]) + product(x[1], y[0])]


@functools.lru_cache(maxsize=256)
def _products_in(fold: Fold) -> list[slice]:
    """The parts of the carry that are a real or complex product, and that no other part reads."""
    count, combine = len(fold.carry), fold.combine
    x, y = parameters(fold.carry), parameters(fold.carry, count)
    reads = [{number % count for number in combine.sources[at]} for at in combine.outputs]
    combined, found = call(combine, [*x, *y]), []
    for first in range(count):
        parts = slice(first, first + len(reads[first]))
        own = set(range(count)[parts])
        readers = {part for part in range(count) if reads[part] & own}
        if not (len(own) in (1, 2) and own == reads[first] == readers):
            continue
        if set(fold.carry[parts]) in ({DType.float32}, {DType.float64}):
            orders = _multiply(x[parts], y[parts]), _multiply(y[parts], x[parts])
            found += [parts] if to_graph(combined[parts]) in map(to_graph, orders) else []
    return found


def with_exponents(problem: Folding) -> Folding:
    """With an exponent for each product, after the other parts of the carry."""
    fold, products = problem.fold, _products_in(problem.fold)
    count = len(fold.carry)
    counter = DType.int32 if problem.length <= _SHORT else DType.int64  # which halves the lanes

    def encode(carry: Carry) -> Carry:
        found = list(carry)
        for parts in products:
            found[parts], exponent = _split(carry[parts])
            found.append(exponent.to(counter))
        return found

    def combine(x: Carry, y: Carry) -> Carry:
        found = encode(call(fold.combine, [*x[:count], *y[:count]]))
        return [*found[:count], *(x[at] + y[at] + found[at] for at in range(count, len(found)))]

    def decode(carry: Carry) -> Carry:
        found = list(carry[:count])
        for parts, exponent in zip(products, carry[count:], strict=True):
            found[parts] = [_scaled(part, exponent) for part in carry[parts]]
        return found

    return recoded(problem, encode, combine, decode) if products else problem


def _split(parts: Carry) -> tuple[list[Expression], Expression]:
    """As a number below 4, and a power of two. Zeros, infinities and NaNs stay what they are."""
    dtype = parts[0].dtype
    integer, fraction_bits, bias = _FORMATS[dtype]
    fields = [part.bits_as(integer) & ((2 * bias + 1) << fraction_bits) for part in parts]
    field = functools.reduce(functools.partial(apply, "maximum"), fields)
    # The inverse of the greatest power would not be a normal number.
    field = apply("minimum", field, (2 * bias - 1) << fraction_bits)
    inverse = (((2 * bias) << fraction_bits) - field).bits_as(dtype)
    exponent = apply("shift_right", field, fraction_bits) - bias
    return [part * inverse for part in parts], exponent


def _scaled(x: Expression, exponent: Expression) -> Expression:
    """x * 2**exponent, in two steps, each by a normal number."""
    integer, fraction_bits, bias = _FORMATS[x.dtype]
    whole = apply("minimum", apply("maximum", exponent, 2 - 2 * bias), 2 * bias).to(integer)
    half = apply("shift_right", whole, 1)
    for step in (half, whole - half):
        x = x * apply("shift_left", step + bias, fraction_bits).bits_as(x.dtype)
    return x


def for_gradients(problem: Folding) -> Folding:
    """A form that can be differentiated at a factor of 0, which has no exponent.

    It is in float64, multiplies only neighbours, and lets a 0 beat a group that has overflowed.
    """
    fold, products = problem.fold, _products_in(problem.fold)
    own = {part for parts in products for part in range(parts.start, parts.stop)}

    def encode(carry: Carry) -> Carry:
        return [x.to(DType.float64) if part in own else x for part, x in enumerate(carry)]

    def decode(carry: Carry) -> Carry:
        return [x.to(dtype) for x, dtype in zip(carry, fold.carry, strict=True)]

    def combine(x: Carry, y: Carry) -> Carry:
        found = call(fold.combine, [*decode(x), *decode(y)])
        for parts in products:
            found[parts] = _multiply(x[parts], y[parts], _times_keeping_nan)
        return found

    if not products:
        return problem
    problem = recoded(problem, encode, combine, decode)
    return replace(problem, fold=replace(problem.fold, commutes=False))


def _times_keeping_nan(x: Expression, y: Expression) -> Expression:
    nan = where(x.equals(x) & y.equals(y), constant(0, x.dtype), math.nan)
    return times(x, y) + nan
