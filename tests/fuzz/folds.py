"""Drawn reductions and scans, built in or from drawn functions."""

import functools
import math
import operator
from typing import NamedTuple

import numpy as np
from ml_dtypes import finfo
from numpy.lib.array_utils import normalize_axis_tuple
from support.backends import flatten
from support.numerics import CUMSUM_EPSILONS, HALVES, SUM_EPSILONS, epsilon, is_float
from support.references import EXP_EPSILONS

import steelkit as sk
from fuzz.draws import FINITE_VALUES, Call, few_values, normal, with_extremes
from fuzz.estimates import (
    Estimate,
    cast,
    exact,
    magnitude,
    may_overflow,
    open_where,
    tiny,
)
from fuzz.functions import Cast, Function, Grower, arguments_of
from fuzz.operators import carry_of


class Reduction(NamedTuple):
    axis: object
    keepdims: bool
    epsilons = SUM_EPSILONS

    def __call__(self, ufunc, x, identity):
        return np.asarray(ufunc.reduce(x, self.axis, x.dtype, None, self.keepdims, identity))

    def in_order(self, running, xs, starts):
        """By the last step of a scan through the reduced axes, in row-major order."""
        shape = xs[0].shape
        axes = sorted(
            normalize_axis_tuple(range(len(shape)) if self.axis is None else self.axis, len(shape))
        )
        result = self(np.add, np.zeros(shape), 0).shape
        flat = (math.prod(shape[axis] for axis in axes), *result)
        rows = [np.moveaxis(x, axes, range(len(axes))).reshape(flat) for x in xs]
        steps = map(Scan(0, reverse=False, inclusive=True).steps, rows, starts)
        return [x[-1, ...] for x in running([*steps])]


class Scan(NamedTuple):
    axis: object
    reverse: bool
    inclusive: bool
    epsilons = CUMSUM_EPSILONS

    def __call__(self, ufunc, x, identity):
        return self.from_steps(ufunc.accumulate(self.steps(x, identity), dtype=x.dtype))

    def in_order(self, running, xs, starts):
        return [*map(self.from_steps, running([*map(self.steps, xs, starts)]))]

    def steps(self, x, identity):
        """`x` in the order of the scan, along a first axis, behind the identity."""
        x = x.reshape(-1) if self.axis is None else np.moveaxis(x, self.axis, 0)
        start = np.broadcast_to(np.asarray(identity, x.dtype), (1, *x.shape[1:]))
        return np.concatenate([start, x[::-1] if self.reverse else x])

    def from_steps(self, steps):
        x = steps[1:] if self.inclusive else steps[:-1]
        return np.moveaxis(x[::-1] if self.reverse else x, 0, self.axis or 0)


def shape_of_fold(draws):
    short = draws.batch()
    shape = draws.sizes(draws.choose([2, 1, 2, 3]), (1 << 19) // max(math.prod(short), 1))
    for size in short:
        shape.insert(draws.choose(range(len(shape) + 1)), size)
    return () if draws.chance(40) else tuple(shape)


def draw_reduction(draws, rank):
    some = tuple(axis - rank * draws.chance() for axis in range(rank) if draws.chance())
    one = draws.choose([*range(-rank, rank)] or [None])
    return Reduction(draws.choose([one, one, some, None]), draws.chance())


def draw_scan(draws, rank, may_flatten=True):
    axes = [*range(-rank, rank)] + [None] * may_flatten
    return Scan(draws.choose(axes), draws.chance(), not draws.chance(3))


# How each operator folds an Estimate, by a Reduction or a Scan


def _errors(x):
    return np.broadcast_to(x.error, x.value.shape)


def exactly(ufunc, identity, fold, x, start=None):
    """For an operator that never rounds: the result is as far off as the worst element."""
    error = fold(np.maximum, _errors(x), 0) if x.error.any() else x.error.sum()
    return Estimate(fold(ufunc, x.value, identity if start is None else start), error, x.dtype)


def added(fold, x, start=None):
    if not is_float(x.dtype):
        return exactly(np.add, 0, fold, x, start)
    start = 0 if start is None else start
    size = fold(np.add, magnitude(x.value.real) + magnitude(x.value.imag), abs(start))
    error = fold(np.add, _errors(x), 0) if x.error.any() else 0
    error = open_where(may_overflow(size + error, x.dtype), error)
    error += fold.epsilons * epsilon(x.dtype) * size
    return Estimate(fold(np.add, x.value, start), error, x.dtype)


def multiplied(fold, x):
    """Nothing overflows on the way, so finite factors give 0 from a 0 on."""
    if not is_float(x.dtype):
        return exactly(np.multiply, 1, fold, x)
    is_ordinary = np.isfinite(x.value) & (x.value != 0)
    signs = fold(np.multiply, np.where(is_ordinary, np.sign(x.value), x.value), 1)
    sizes = np.where(is_ordinary, abs(x.value), 1).astype(np.longdouble)
    exponents = np.rint(np.log2(sizes)).astype(np.int32)
    fraction = fold(np.add, np.log2(np.ldexp(sizes, -exponents)), 0)
    exponent = fold(np.add, exponents, 0) + np.rint(fraction).astype(np.int32)
    size = np.ldexp(np.exp2(fraction - np.rint(fraction)), exponent.clip(-2000, 2000))
    value, count = signs * size, fold(np.add, np.ones(x.value.shape), 0)
    error = 2 * count * epsilon(x.dtype) * magnitude(value) + tiny(x.dtype) * (value != 0)
    return Estimate(value, open_where(fold(np.logical_or, _errors(x) > 0, False), error), x.dtype)


def limits(dtype):
    if is_float(dtype):
        return -np.inf, np.inf
    return (False, True) if dtype == np.bool else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def greatest(fold, x, start=None):
    return exactly(np.maximum, limits(x.dtype)[0], fold, x, start)


def least(fold, x, start=None):
    return exactly(np.minimum, limits(x.dtype)[1], fold, x, start)


def _as_float(x):
    return x if is_float(x.dtype) else cast(x, np.float32)


def log_summed(fold, x):
    x = _as_float(x)
    value = fold(np.logaddexp, x.value, -np.inf)
    error = epsilon(x.dtype) * (fold.epsilons + EXP_EPSILONS + 4 * magnitude(value))
    return Estimate(value, error, x.dtype)


def all_true(fold, x):
    return exactly(np.logical_and, True, fold, cast(x, np.bool))


def any_true(fold, x):
    return exactly(np.logical_or, False, fold, cast(x, np.bool))


REDUCTIONS = {"sum": added, "prod": multiplied, "max": greatest, "min": least}
REDUCTIONS |= {"logsumexp": log_summed, "all": all_true, "any": any_true}
SCANS = {"cumsum": added, "cumprod": multiplied, "cummax": greatest, "cummin": least}
SCANS |= {"logcumsumexp": log_summed}


def _factors(draws, shape, dtype):
    """Whose product neither overflows nor vanishes, nor wraps to 0."""
    x = normal(draws, shape, dtype)
    if not is_float(dtype):
        return np.asarray(x | x.dtype.type(1))
    x = x.astype(float)
    return np.asarray(np.sign(x) * np.exp(x * min(1, 20 / max(x.size, 1)))).astype(dtype)


def _zeros_among_overflows(draws, shape, dtype):
    if not is_float(dtype):
        return few_values(draws, shape, dtype)
    scale = draws.vary([1000, float(finfo(dtype).max) ** 0.4, float(finfo(dtype).max) / 8])
    x = np.asarray(normal(draws, shape, float) * scale, dtype)
    x[draws.rng.random(shape) < draws.vary([0.3, 0.03, 3 / max(x.size, 1)])] = 0
    x.reshape(-1)[draws.vary([slice(0), slice(1), slice(-1, None)])] = 0
    return x


def _built_in(draws, name, reference, draw_fold):
    is_total = reference in (added, multiplied)
    is_complex = reference in (added, all_true, any_true) and draws.chance(8)
    is_complex &= not draws.for_gradients
    dtype = np.complex64 if is_complex else draws.dtype()
    flavours = None
    if reference in (multiplied, all_true) and not is_complex:
        flavours = [_factors, _factors, functools.partial(with_extremes, ordinary=_factors), normal]
        flavours += [_zeros_among_overflows, few_values]
    x = draws.array(shape_of_fold(draws), dtype, flavours)
    fold, values = draw_fold(draws, x.ndim), exact(x)
    options = fold._asdict()
    if is_total and not is_complex and draws.chance(5):
        values = cast(values, options.setdefault("dtype", draws.dtype()))
    elif is_total and not is_float(dtype):
        values = cast(values, draws.backend.total_dtype(name, dtype))
    return Call(name, (x,), options, reference(fold, values), takes_out=True)


def reduction(draws):
    name = draws.choose(["sum", *REDUCTIONS])
    call = _built_in(draws, name, REDUCTIONS[name], draw_reduction)
    [x], axis = call.arguments, call.options["axis"]
    reduced = x.shape if axis is None else np.take(x.shape, np.array(axis, int))
    has_no_answer = name in ("min", "max") and not np.all(reduced)
    return call._replace(expected=ValueError) if has_no_answer else call


def scan(draws):
    name = draws.choose(["cumsum", *SCANS])
    return _built_in(draws, name, SCANS[name], draw_scan)


def softmax(draws):
    x = draws.array(shape_of_fold(draws), draws.dtype())
    fold, values = draw_reduction(draws, x.ndim)._replace(keepdims=True), _as_float(exact(x))
    shifted = values.value - fold(np.maximum, values.value, -np.inf)
    value = np.exp(shifted) / fold(np.add, np.asarray(np.exp(shifted)), 0)
    relative = epsilon(values.dtype) * (fold.epsilons + EXP_EPSILONS + 2 * magnitude(shifted))
    expected = Estimate(value, magnitude(relative * value) + tiny(values.dtype), values.dtype)
    return Call("softmax", (x,), {"axis": fold.axis}, expected, takes_out=True)


class Monoid(NamedTuple):
    """Of one part of a carry, or of two."""

    combine: object
    identity: tuple
    reference: object  # from a fold, the parts' Estimates and their starts, to Estimates

    def __str__(self):
        return self.combine.__name__


def _of_one(function, identity, reference):
    @functools.wraps(function)
    def combine(earlier, later):
        return (function(*earlier, *later),)

    return Monoid(combine, (identity,), lambda fold, xs, starts: [reference(fold, *xs, *starts)])


def last_nonzero(earlier, later):
    return (sk.math.where(later[0] != 0, later[0], earlier[0]),)


def affine(earlier, later):
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


def _by_doubling(combine, steps):
    for distance in (1 << power for power in range((len(steps[0]) - 1).bit_length())):
        joined = combine([x[:-distance] for x in steps], [x[distance:] for x in steps])
        steps = [np.concatenate([x[:distance], y]) for x, y in zip(steps, joined, strict=True)]
    return steps


def _in_order(combine, fold, xs, starts):
    """Of integers, which any grouping leaves exact."""
    values = fold.in_order(functools.partial(_by_doubling, combine), [x.value for x in xs], starts)
    return [Estimate(x, fold(np.maximum, sum(map(_errors, xs)), 0), x.dtype) for x in values]


def _monoid(draws, dtype):
    lowest, highest = limits(dtype)
    monoids = [_of_one(np.maximum, lowest, greatest), _of_one(np.minimum, highest, least)]
    if dtype != np.bool:
        monoids += [_of_one(operator.add, 0, added)] * 2
    if not is_float(dtype):
        monoids.append(_of_one(operator.xor, 0, functools.partial(exactly, np.bitwise_xor, 0)))
    if dtype.kind in "iu":  # neither is commutative
        for combine, identity in [(last_nonzero, (0,)), (affine, (1, 0))]:
            monoids += [Monoid(combine, identity, functools.partial(_in_order, combine))] * 2
    return draws.choose(monoids)


class Combine:
    """Monoids side by side."""

    def __init__(self, monoids):
        self._monoids = monoids
        self.identity = tuple(flatten(monoid.identity for monoid in monoids))

    def __str__(self):
        return f"<{', '.join(map(str, self._monoids))}>"

    def __call__(self, earlier, later):
        parts = zip(self._monoids, *map(self._split, (earlier, later)), strict=True)
        return carry_of(flatten(monoid.combine(x, y) for monoid, x, y in parts))

    def estimate(self, fold, values, starts):
        parts = zip(self._monoids, *map(self._split, (tuple(values), starts)), strict=True)
        return [x for monoid, xs, first in parts for x in monoid.reference(fold, xs, first)]

    def _split(self, carry):
        parts = iter(flatten([carry]))
        return [[next(parts) for _ in monoid.identity] for monoid in self._monoids]


def user_fold(draws):
    shape, is_scan = shape_of_fold(draws) or (1,), draws.chance()
    shapes = [shape, *(draws.broadcastable(shape) for _ in range(draws.choose(range(3))))]
    xs = [draws.array(each, draws.dtype()) for each in shapes]
    fold = (
        draw_scan(draws, len(shape), may_flatten=False)
        if is_scan
        else draw_reduction(draws, len(shape))
    )
    floats = {x.dtype for x in xs if is_float(x.dtype)}
    half = next((half for half in HALVES if floats == {np.dtype(half)}), None)
    approximates = draws.backend.uses_triton and half is not None

    arguments, expressions, monoids = arguments_of(xs), [], []
    grower = Grower(draws, arguments)
    for _ in range(draws.choose([1, 1, 2, 3])):
        expressions.append(grower.expression(draws.choose(arguments), most_steps=3))
        monoids.append(_monoid(draws, dtype := expressions[-1].dtype))
        if len(monoids[-1].identity) == 2:
            expressions.append(Cast(draws.choose(arguments), dtype))
    prologue, combine = Function(expressions), Combine(monoids)
    options = {**fold._asdict(), "prologue": prologue}
    values = prologue.estimate(*xs, approximates=approximates)
    values = [x.map(lambda part: np.broadcast_to(part, shape)) for x in values]

    starts = combine.identity
    if is_scan and draws.chance():
        without_axis = tuple(np.delete(shape, fold.axis).tolist())
        starts = tuple(draws.array(without_axis, x.dtype, FINITE_VALUES) for x in values)
        options["initial"] = carry_of(starts)
    results = combine.estimate(fold, values, starts)

    if draws.chance():
        arguments = arguments_of(results)
        grower, count = Grower(draws, arguments, xs), draws.choose([1, 2])
        epilogue = Function([grower.expression(draws.choose(arguments), 3) for _ in range(count)])
        options["epilogue"], like = epilogue, results[0].value
        results = epilogue.estimate(*results, approximates=approximates)
        results = [x.map(lambda part: np.broadcast_to(part, like.shape)) for x in results]
    stored = [cast(x, half) if half is not None and x.dtype == np.float32 else x for x in results]
    arguments = (combine, tuple(xs), carry_of(combine.identity))
    return Call("scan" if is_scan else "reduce", arguments, options, tuple(stored))
