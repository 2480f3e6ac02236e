"""Drawn maps, row functions, statistics and losses, and products that reduce."""

import operator

import numpy as np
from support.numerics import HALVES, epsilon, is_float, widened
from support.references import APPROXIMATION_ERROR, EXP_EPSILONS

import steelkit as sk
from fuzz import folds, products
from fuzz.draws import COMMON_FLOATS, Call, far_out, few_values, normal
from fuzz.estimates import Estimate, cast, dot, exact, magnitude, through, tiny, traced
from fuzz.folds import Reduction, added, greatest, least
from fuzz.functions import Argument, Cast, Function, Grower, arguments_of

ALONG_ROWS = {"sum": added, "max": greatest, "min": least}
MODERATE = [normal, normal, few_values]
LAST = Reduction(-1, keepdims=True)


def _shape(draws):
    return tuple(size or 1 for size in folds.shape_of_fold(draws)) or (1,)


def _inputs(draws, shape):
    others = (draws.broadcastable(shape, 1) for _ in range(draws.choose(range(3))))
    return [draws.array(each, draws.dtype()) for each in (shape, *others)]


def _half_of(xs):
    floats = {x.dtype for x in xs if is_float(x.dtype)}
    return next((half for half in HALVES if floats == {np.dtype(half)}), None)


def _stored(results, half):
    return tuple(cast(x, half) if half and x.dtype == np.float32 else x for x in results)


def _spread(estimates, shape):
    return [x.map(lambda part: np.broadcast_to(part, shape)) for x in estimates]


def map_(draws):
    xs = _inputs(draws, shape := folds.shape_of_fold(draws) or (1,))
    arguments, half = arguments_of(xs), _half_of(xs)
    grower, count = Grower(draws, arguments), draws.choose([1, 2, 3])
    function = Function([grower.expression(draws.choose(arguments)) for _ in range(count)])
    found = function.estimate(*xs, approximates=draws.backend.uses_triton and bool(half))
    return Call("map", (function, *xs), {}, _stored(_spread(found, shape), half))


class RowFunction:
    """Each stage reduces an expression of the inputs and of the totals before it."""

    def __init__(self, stages, elements):
        self.stages, self.elements = stages, elements
        self.float_dtypes = elements.float_dtypes.union(*(x.float_dtypes for _, x in stages))

    def __str__(self):
        return f"<{', '.join(f'{name}{x}' for name, x in self.stages)}; {self.elements}>"

    def __call__(self, *values):
        for name, function in self.stages:
            values += (getattr(sk.math, name)(function(*values)),)
        return self.elements(*values), values[-1]


def rowwise(draws):
    xs = _inputs(draws, shape := _shape(draws))
    fold = folds.draw_reduction(draws, len(shape))
    values, arguments, stages, half = [*xs], arguments_of(xs), [], _half_of(xs)
    dtype = np.dtype(np.float64 if any(x.dtype == np.float64 for x in xs) else np.float32)

    def grown():
        return Function([Cast(Grower(draws, arguments).expression(arguments[0], 3), dtype)])

    for _ in range(draws.choose([1, 2, 3])):
        stages.append((draws.choose(["sum", *ALONG_ROWS]), grown()))
        [terms] = _spread(stages[-1][1].estimate(*values), shape)
        values.append(ALONG_ROWS[stages[-1][0]](fold._replace(keepdims=True), terms))
        arguments.append(Argument(len(arguments), dtype))
    function = RowFunction(stages, grown())
    found = function.elements.estimate(
        *values, approximates=draws.backend.uses_triton and bool(half)
    )
    of_total = fold(np.add, np.zeros(shape), 0).shape
    results = *_spread(found, shape), values[-1].map(lambda x: x.reshape(of_total))
    return Call("rowwise", (function, *xs), fold._asdict(), _stored(results, half))


def extremum(draws):
    x, name = (
        draws.array(_shape(draws), draws.dtype()),
        draws.choose(["argmax", "argmin", "minmax"]),
    )
    fold = Reduction(draws.choose([None, *range(-x.ndim, x.ndim)]), draws.chance())
    if name == "minmax":
        return Call(name, (x,), fold._asdict(), (least(fold, exact(x)), greatest(fold, exact(x))))
    places = getattr(np, name)(exact(x).value, fold.axis, keepdims=fold.keepdims)
    dtype = np.uint32 if draws.backend.name == "mlx" else np.int64
    return Call(name, (x,), fold._asdict(), exact(np.asarray(places, dtype)))


def _mean(fold, x):
    total, count = added(fold, x), fold(np.add, np.ones(x.value.shape), 0)
    return through(lambda value: value / count, [total], x.dtype, 2)


def _floats(draws, shape, flavours=MODERATE):
    return draws.array(shape, draws.choose(COMMON_FLOATS), flavours)


def moment(draws):
    x, name = (
        _floats(draws, _shape(draws), [*MODERATE, far_out]),
        draws.choose(["mean", "var", "std"]),
    )
    fold, values = folds.draw_reduction(draws, x.ndim), traced(exact(x))
    found = _mean(fold, values)
    if name != "mean":  # the mean's own error enters only squared
        centre = _mean(fold._replace(keepdims=True), values)
        squares = Estimate((values.value - centre.value) ** 2, np.zeros(()), values.dtype)
        found = _mean(fold, squares)
        shift = centre.error.reshape(found.value.shape) ** 2
        found = found._replace(error=3 * found.error + shift)
    if name == "std":
        found = through(lambda value: np.sqrt(np.maximum(value, 0)), [found], found.dtype, 1)
    return Call(name, (x,), fold._asdict(), cast(found, x.dtype))


def _applied(function, *arguments):
    return through(function, arguments, arguments[0].dtype, 2)


def _loosened(backend, x, dtype):
    """On a GPU, the last steps towards a half are approximate."""
    more = APPROXIMATION_ERROR * magnitude(x.value) * (backend.uses_triton and dtype in HALVES)
    return x._replace(error=x.error + more)


def norm(draws):
    x, is_centred = _floats(draws, _shape(draws)), draws.chance()
    weight, bias = (draws.array(x.shape[-1:], x.dtype, MODERATE) for _ in range(2))
    eps, found = draws.vary([1e-5, 1.0]), traced(exact(x))
    if is_centred:
        found = _applied(operator.sub, found, _mean(LAST, found))
    squares = Estimate(
        found.value**2, (2 * abs(found.value) + found.error) * found.error, found.dtype
    )
    scale = _applied(lambda mean: 1 / np.sqrt(np.maximum(mean, 0) + eps), _mean(LAST, squares))
    found = _applied(operator.mul, _applied(operator.mul, found, scale), exact(weight))
    found = _loosened(draws.backend, found, x.dtype)
    if not is_centred:
        return Call("rms_norm", (x, weight, eps), {}, cast(found, x.dtype))
    found = _applied(operator.add, found, exact(bias))
    return Call("layer_norm", (x, weight, bias, eps), {}, cast(found, x.dtype))


def _log_probabilities(x):
    """An error in the logits moves one by at most twice the greatest in its row."""
    gaps = x.value - x.value.max(-1, keepdims=True)
    value = gaps - np.log(np.exp(gaps).sum(-1, keepdims=True))
    epsilons = LAST.epsilons + EXP_EPSILONS + 2 * np.log(gaps.shape[-1]) + 4 * abs(value)
    given = np.broadcast_to(x.error, gaps.shape).max(-1, keepdims=True)
    return Estimate(value, epsilons * epsilon(x.dtype) + 2 * given + tiny(x.dtype), x.dtype)


def _losses(draws, logits):
    """Drawn targets, and their losses."""
    *shape, classes = logits.value.shape
    targets = np.asarray(draws.rng.integers(-(classes // 8), classes, shape).clip(-1))
    found = _log_probabilities(logits).map(
        lambda x: np.take_along_axis(x, targets[..., None], -1)[..., 0] * (targets >= 0)
    )
    return targets.astype(draws.choose([np.int64, np.int32])), found._replace(value=-found.value)


def cross_entropy(draws):
    x = _floats(draws, _shape(draws), [*MODERATE, far_out])
    if draws.chance(3):
        return Call("log_softmax", (x,), {}, cast(_log_probabilities(traced(exact(x))), x.dtype))
    targets, losses = _losses(draws, traced(exact(x)))
    return Call("cross_entropy", (x, targets), {"ignore_index": -1}, losses)


def linear_cross_entropy(draws):
    m, n, k = (size or 1 for size in draws.sizes(3, 1 << 24, longest=4099))
    x = _floats(draws, (*draws.choose([(), (2,)]), m, k))
    weight, reduction = draws.array((n, k), x.dtype, MODERATE), draws.choose(["none", "sum"])
    targets, losses = _losses(draws, dot(draws.backend, x, weight.T, x.dtype))
    losses = losses if reduction == "none" else added(Reduction(None, False), losses)
    options = {"ignore_index": -1, "reduction": reduction}
    return Call("linear_cross_entropy", (x, weight, targets), options, losses)


def rope(draws):
    batch, (length, pairs) = draws.batch(), (size or 1 for size in draws.sizes(2, 1 << 14, 263))
    a = _floats(draws, (*batch, length, 2 * pairs + draws.choose([0, 0, 3])))
    options = {"traditional": draws.chance(), "base": 1e4, "offset": draws.vary([0, 7, 5000])}
    positions = np.arange(length)[:, None] + options["offset"]
    angles, values = positions * 1e4 ** (-np.arange(pairs) / np.longdouble(pairs)), exact(a).value
    ends = (
        [(0, 2 * pairs, 2), (1, 2 * pairs, 2)]
        if options["traditional"]
        else [(pairs,), (pairs, 2 * pairs)]
    )
    first, second = (np.s_[..., slice(*each)] for each in ends)
    x, y, found, error = values[first], values[second], values.copy(), np.zeros(values.shape)
    found[first] = x * np.cos(angles) - y * np.sin(angles)
    found[second] = x * np.sin(angles) + y * np.cos(angles)
    relative = 4 * epsilon(a.dtype) + 32 * epsilon(np.float64) * (angles + 1)
    error[first] = error[second] = (abs(x) + abs(y)) * relative
    return Call(
        "rope", (a, 2 * pairs), options, cast(Estimate(found, error, widened(a.dtype)), a.dtype)
    )


def matmul_reduce(draws):
    dtype = draws.choose(COMMON_FLOATS)
    a, b = products.draw_factors(draws, (dtype, dtype))
    product = dot(draws.backend, a, b, dtype)
    shape = product.value.shape
    operands = tuple(
        draws.array(draws.broadcastable(shape), dtype) for _ in range(draws.choose(range(3)))
    )
    arguments = arguments_of([product, *operands])
    prologue = Function([Cast(Grower(draws, arguments).expression(arguments[0], 3), product.dtype)])
    combine, identity, total = draws.choose(
        [(operator.add, 0, added), (np.maximum, -np.inf, greatest)]
    )
    [terms] = _spread(prologue.estimate(product, *operands), shape)
    expected = cast(total(Reduction(-1, False), terms), dtype)
    options = {"prologue": prologue, "operands": operands}
    return Call("matmul_reduce", (a, b, combine, identity), options, expected)
