"""Drawn calls with user functions. What each expects is a `Loop`, or a ValueError."""

import functools
import math
from typing import NamedTuple

import numpy as np
from support.backends import flatten
from support.numerics import DTYPES, FLOATS, HALVES, epsilon, is_float
from support.references import APPROXIMATION_ERROR

from fuzz import operators
from fuzz.draws import Call, normal
from fuzz.folds import draw_reduction, draw_scan
from fuzz.loops import expressions
from fuzz.loops.rounding import ON_NUMBERS, WITH_BOUNDS, Number
from fuzz.operators import carry_of

MOST_ELEMENTS = 1 << 12
INPUT_DTYPES = [np.uint8, np.bool, np.int8, np.int64, np.float64, np.float32, *DTYPES]

LAWFUL = [
    *[operators.add, operators.decay, operators.merge] * 4,
    *[operators.multiply, operators.maximum, operators.minimum, operators.logaddexp],
    *[operators.noisy_or, operators.total_and_count, operators.total_and_count],
    *[operators.segmented_sum, operators.first_best, operators.first_nonzero],
]
UFUNCS = {operators.add: np.add, operators.multiply: np.multiply}


class Loop(NamedTuple):
    values: list  # for each result, an array of Python's numbers
    errors: list


class Plain:
    """How a loop reads its inputs, as Python's numbers."""

    m = ON_NUMBERS

    def read(self, x):
        x = np.asarray(x)
        return (x.astype(float) if is_float(x.dtype) else x).astype(object)

    def widen(self, carry):
        return carry


class WithBounds(Plain):
    m = WITH_BOUNDS

    def __init__(self, backend, inputs, carry_dtypes=()):
        """`carry_dtypes` are those that a carry was told to hold."""
        dtypes = [x.dtype for x in inputs if isinstance(x, np.ndarray)]
        floats, self._has_unsigned = [*filter(is_float, dtypes)], any(x.kind == "u" for x in dtypes)
        self._epsilon, self._dtypes = max(map(epsilon, floats or [np.float32])), carry_dtypes
        if backend.uses_triton and any(dtype in HALVES for dtype in [*floats, *carry_dtypes]):
            self._epsilon = APPROXIMATION_ERROR / 4

    def read(self, x):
        values = super().read(x)
        is_whole = all(value % 1 == 0 for value in values.flat)
        limits = _limits(x.dtype) if isinstance(x, np.ndarray) else None

        def number(value):
            is_rounded = not isinstance(x, np.ndarray) and not is_whole and math.isfinite(value)
            error = self._epsilon * abs(value) if is_rounded else 0
            return Number(value, error, self._epsilon, limits, is_whole)

        return np.asarray(np.frompyfunc(number, 1, 1)(values), object)

    def widen(self, carry):
        carry = [x if isinstance(x, Number) else self.read(x)[()] for x in carry]
        return [*map(self._widened, carry, self._dtypes)] or carry

    def _widened(self, x, dtype):
        if is_float(dtype):
            return x.as_float(min(x.epsilon, epsilon(dtype)) if dtype == np.float64 else x.epsilon)
        lowest, highest = _limits(dtype)
        limits = (0 if self._has_unsigned else lowest, highest)
        return Number(x.value, x.error, x.epsilon, limits, x.is_whole)


def _limits(dtype):
    return (np.iinfo(dtype).min, np.iinfo(dtype).max) if np.dtype(dtype).kind in "iu" else None


def _both_ways(loop, with_bounds):
    errors = np.vectorize(lambda x: float(getattr(x, "error", 0)), otypes=[float])
    return Loop(loop(Plain()), [*map(errors, loop(with_bounds))])


def _applied(function, m, values):
    return list(values) if function is None else function.on(m, values)


def _collected(results, shape):
    """From the results at each place, an array for each result."""
    return [np.array(parts, object).reshape(shape) for parts in zip(*results, strict=True)]


def _scan_loop(numbers, operator, xs, axis, reverse, inclusive, initial=None, **functions):
    m, xs = numbers.m, np.broadcast_arrays(*map(numbers.read, xs))
    *others, _ = shape = np.moveaxis(xs[0], axis, -1).shape
    rows = [np.moveaxis(x, axis, -1)[..., :: -1 if reverse else 1] for x in xs]
    starts = operator.identity if initial is None else flatten([initial])
    starts, results = [np.broadcast_to(numbers.read(x), others) for x in starts], []
    for place in np.ndindex(*others):
        carry = numbers.widen([x[place] for x in starts])
        for elements in zip(*(x[place] for x in rows), strict=True):
            before, element = carry, _applied(functions.get("prologue"), m, elements)
            carry = operator.on_parts(m, carry, numbers.widen(element))
            results.append(_applied(functions.get("epilogue"), m, carry if inclusive else before))
    found = _collected(results, shape)
    return [np.moveaxis(x[..., :: -1 if reverse else 1], -1, axis) for x in found]


def _reduce_loop(numbers, operator, xs, axis, keepdims, **functions):
    """In row-major order."""
    m, xs = numbers.m, np.broadcast_arrays(*map(numbers.read, xs))
    whole = np.empty(xs[0].shape).sum(axis, keepdims=True).shape
    results = []
    for place in np.ndindex(whole):
        inside = tuple(
            at if size > 1 else slice(None) for at, size in zip(place, whole, strict=True)
        )
        carry = numbers.widen(operator.identity)
        for elements in zip(*(x[(*inside, ...)].flat for x in xs), strict=True):
            element = _applied(functions.get("prologue"), m, elements)
            carry = operator.on_parts(m, carry, numbers.widen(element))
        results.append(_applied(functions.get("epilogue"), m, carry))
    return _collected(results, np.empty(xs[0].shape).sum(axis, keepdims=keepdims).shape)


def _sizes(draws, count):
    """Few enough elements for Python, and at least one."""
    sizes = [max(size, 1) for size in draws.sizes(count, MOST_ELEMENTS)]
    while math.prod(sizes) > MOST_ELEMENTS:
        sizes[sizes.index(max(sizes))] //= 2
    return tuple(sizes)


def _shape(draws):
    return _sizes(draws, draws.choose([1, 2, 2, 3]))


def _array(draws, shape, domain, dtype):
    has_any_range = domain is operators.NUMBERS and not is_float(dtype)
    return draws.array(shape, dtype, [domain.values] * 3 + [normal] * has_any_range)


def _dtype_for(draws, domain, usual):
    dtype = draws.choose([usual, usual, draws.choose(INPUT_DTYPES)])
    if domain is operators.SIGNS and np.dtype(dtype).kind in "bu":
        return np.int8
    return np.uint8 if dtype == np.bool and domain.member > 1 else dtype


def _elements(draws, shape, domains, usual):
    """An array or a number from each domain."""
    xs = []
    for at, domain in enumerate(domains):
        is_last = at == len(domains) - 1
        own_shape = shape if is_last or not draws.chance(4) else draws.broadcastable(shape)
        x = _array(draws, own_shape, domain, _dtype_for(draws, domain, usual))
        xs.append(domain.member if not is_last and draws.chance(3) else x)
    return tuple(xs)


def _arguments(values):
    is_bool = [isinstance(x, np.ndarray) and x.dtype == np.bool for x in values]
    return [*map(expressions.argument, range(len(values)), is_bool)]


def _fold(draws, shape):
    if draws.chance():
        return "scan", draw_scan(draws, len(shape), may_flatten=False)._asdict()
    return "reduce", draw_reduction(draws, len(shape))._asdict()


def _lawful_fold(draws, operator):
    shape, usual, domains = _shape(draws), draws.choose(INPUT_DTYPES), operator.domains
    name, options = _fold(draws, shape)
    if operator is operators.merge or draws.chance():
        xs = _elements(draws, shape, [operators.NUMBERS] * draws.choose([1, 1, 2]), usual)
        arguments = _arguments(xs)
        parts = [expressions.grown(draws, arguments[-1], arguments).into(x) for x in domains]
        options["prologue"] = expressions.Function(parts)
    else:
        xs = _elements(draws, shape, domains, usual)

    if name == "scan" and draws.chance(3):
        without_axis = tuple(np.delete(shape, options["axis"]).tolist())
        initial = _elements(draws, without_axis, [*domains, operators.NUMBERS], usual)[:-1]
        options["initial"] = carry_of(initial)
    elif name == "scan" and not set(operator.identity) <= {0, 1}:
        options["inclusive"] = True  # since not every type holds the identity

    combine, carry_dtypes, stored = operator, (), {}
    if operator in UFUNCS and draws.chance():
        # These widen as `sum` does, which is to 32 bits or more in every library.
        combine, carry_dtypes = UFUNCS[operator], [np.int32]
    if draws.chance(3):
        arguments = [expressions.argument(at, may_be_bool=True) for at in range(len(domains))]
        starts = [draws.choose(arguments) for _ in range(draws.choose([1, 2]))]
        parts = [expressions.grown(draws, start, arguments) for start in starts]
        options["epilogue"] = expressions.Function(parts)
    elif draws.chance():
        dtypes = [np.float64, np.int64, np.int64, np.float32, np.int32]
        carry_dtypes = [draws.choose(dtypes)] * len(domains)
        stored["dtype"] = draws.choose([carry_dtypes[0], carry_of(carry_dtypes)])

    loop = _scan_loop if name == "scan" else _reduce_loop
    inputs = [*xs, *flatten([options.get("initial", ())])]
    expected = _both_ways(
        functools.partial(loop, operator=operator, xs=xs, **options),
        WithBounds(draws.backend, inputs, carry_dtypes),
    )
    arguments = (combine, carry_of(xs), carry_of(operator.identity))
    return Call(name, arguments, options | stored, expected)


def lawful_fold(draws):
    return _lawful_fold(draws, draws.choose(LAWFUL))


def partly_lawful_fold(draws):
    return _lawful_fold(draws, draws.choose(operators.PARTIAL))


def unlawful_fold(draws):
    operator, shape = draws.choose(operators.UNLAWFUL), _shape(draws)
    xs = _elements(draws, shape, operator.domains, draws.choose(INPUT_DTYPES))
    name, options = _fold(draws, shape)
    return Call(name, (operator, carry_of(xs), carry_of(operator.identity)), options, ValueError)


def _product_loop(numbers, a, b, epilogue, operands):
    shape, (a, b) = (a.shape[0], b.shape[1]), map(numbers.read, (a, b))
    operands, results = [np.broadcast_to(numbers.read(x), shape) for x in operands], []
    for row, column in np.ndindex(shape):
        product = sum(x * y for x, y in zip(a[row], b[:, column], strict=True))
        results.append(epilogue.on(numbers.m, [product, *(x[row, column] for x in operands)]))
    return _collected(results, shape)


def product(draws):
    m, n, k = _sizes(draws, 3)
    dtype, usual = draws.choose(FLOATS), draws.choose(INPUT_DTYPES)
    a, b = (_array(draws, shape, operators.NUMBERS, dtype) for shape in [(m, k), (k, n)])
    operands = _elements(draws, (m, n), [operators.NUMBERS] * draws.choose([1, 2, 3]), usual)
    first, *others = arguments = _arguments([a, *operands])
    # The operands also meet one another, before they meet the product.
    of_operands = expressions.grown(draws, others[-1], others)
    joined = first.then(draws.choose(expressions.STEPS[:7]), of_operands)
    epilogue = expressions.Function([expressions.grown(draws, joined, arguments)])
    options = {"epilogue": epilogue, "operands": operands}
    loop = functools.partial(_product_loop, a=a, b=b, **options)
    expected = _both_ways(loop, WithBounds(draws.backend, [a, *operands]))
    return Call("matmul", (a, b), options, expected)
