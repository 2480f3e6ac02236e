"""The formulas of reductions and scans, and drawn user folds that have gradients."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch
from ml_dtypes import bfloat16
from support.backends import flatten
from support.numerics import CUMSUM_EPSILONS, widened

from fuzz import operators
from fuzz.draws import ANY_VALUES, COMMON_FLOATS, Call, few_values, with_extremes
from fuzz.folds import draw_reduction, draw_scan, shape_of_fold
from fuzz.functions import MATH, Argument, Cast, Function, Grower, arguments_of
from fuzz.gradients import functions, steps
from fuzz.gradients.bounded import Bounded


class OnTensors:
    """What `operators` needs of `sk.math`."""

    where = staticmethod(torch.where)
    tanh = staticmethod(torch.tanh)
    logaddexp = staticmethod(steps.logaddexp)
    hypot = staticmethod(steps.hypot)

    @staticmethod
    def maximum(x, y):
        return torch.maximum(x, torch.as_tensor(y, dtype=torch.float64))

    @staticmethod
    def minimum(x, y):
        return torch.minimum(x, torch.as_tensor(y, dtype=torch.float64))


# Along the last axis. A carry is a list of tensors.


def _joined(*carries):
    return [torch.cat(parts, -1) for parts in zip(*carries, strict=True)]


def _cut(carry, *bounds):
    return [part[..., slice(*bounds)] for part in carry]


def _by_doubling(combine, carry):
    for distance in (1 << power for power in range((carry[0].shape[-1] - 1).bit_length())):
        later = combine(_cut(carry, -distance), _cut(carry, distance, None))
        carry = _joined(_cut(carry, distance), later)
    return carry


def _by_halving(combine, carry):
    while (length := carry[0].shape[-1]) > 1:
        even = length - length % 2
        pairs = combine(_cut(carry, 0, even, 2), _cut(carry, 1, even, 2))
        carry = _joined(pairs, _cut(carry, even, None))
    return [part[..., 0] for part in carry]


def _chained(x, length, more=0):
    """A kernel may pass a gradient through every step in turn, with a rounding at each."""
    relative = (CUMSUM_EPSILONS + length) * x.precision.epsilon + more
    return steps.loosened(x, backward=lambda gradient: relative * gradient.magnitude)


def _reduced(total, xs, axis, keepdims):
    """`total` takes the parts with all reduced axes as one, the last."""
    shape = xs[0].shape
    axes = range(len(shape)) if axis is None else np.atleast_1d(axis).astype(int).tolist()
    axes = sorted(axis % len(shape) for axis in axes)
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    rows = [x.permute([*kept, *axes]).reshape(*(shape[axis] for axis in kept), -1) for x in xs]
    whole = [1 if axis in axes else size for axis, size in enumerate(shape)]
    return [x.reshape(whole) if keepdims else x for x in total(rows)]


def _scanned(running, xs, start, axis, reverse, inclusive, initial=None):
    """`start` is only the first result of an exclusive scan, and `initial` goes into the others.

    So an identity is left out of the arithmetic: an operator need not be differentiable there.
    """
    rows = [x.reshape(-1) if axis is None else x.movedim(axis, -1) for x in xs]
    rows = [x.flip(-1) if reverse else x for x in rows]

    def before(first, others):
        return _joined([x[..., None].expand(*rows[0].shape[:-1], 1) for x in first], others)

    found = rows if inclusive else _cut(rows, -1)
    if found[0].numel():
        found = _cut(running(before(initial, found)), 1, None) if initial else running(found)
    found = found if inclusive else before(start, found)
    return [(x.flip(-1) if reverse else x).movedim(-1, axis or 0) for x in found]


def _later_if(is_better):
    def combine(earlier, later):
        return [torch.where(is_better(*later, *earlier) | later[0].isnan(), *later, *earlier)]

    return combine


def _multiplied(fold, x):
    """Open if some of the factors, grouped alone, could overflow or underflow.

    But finite factors give 0 from the first 0 on, which is then the only one that matters.
    """

    def product(x):
        exponents = x.value.abs().log2().abs().nan_to_num(0, 0, 0).sum(-1, keepdim=True)
        is_open = exponents > -math.log2(x.precision.underflow) - 32
        x = steps.loosened(x, backward=lambda _: torch.where(is_open, math.inf, 0))
        return fold(lambda earlier, later: [earlier[0] * later[0]], [x])[0]

    is_finite = (x.value + x.error).isfinite().all(-1, keepdim=True)
    is_zero = (x.value == 0) & (x.error == 0) & is_finite
    zeros = is_zero.sum(-1, keepdim=True) if fold is _by_halving else is_zero.cumsum(-1)
    without_zero = product(torch.where(zeros == 0, x, 1))
    with_one = product(torch.where(zeros <= 1, steps.only_where(is_zero, x), 1))
    zeros = zeros.reshape(with_one.shape)
    return torch.where(zeros == 0, without_zero, torch.where(zeros == 1, with_one, 0))


def _log_sum(x):
    """Elements of +inf share the gradient evenly."""
    is_infinite = x.value.amax(-1, keepdim=True) == math.inf
    weights, peak = steps.exponentials(steps.only_where(~is_infinite, x))
    greatest = steps.greatest(steps.only_where(is_infinite, x))
    return torch.where(is_infinite[..., 0], greatest, peak[..., 0] + weights.sum(-1).log())


def _running_log_sums(x):
    """The sums of exp(x - the peak so far). Those peaks are exact, and get no gradient.

    They pass over a NaN, so that an element far below the others before it still has no weight.
    """
    numbers = torch.where(x.value.isnan(), -x.precision.largest, x.value)
    peaks = Bounded(numbers.cummax(-1).values, x.error.cummax(-1).values, x.precision)

    def combine(earlier, later):
        gap = (earlier[0].value - later[0].value).nan_to_num(0, neginf=-1000).clamp(min=-1000)
        error = earlier[0].error + later[0].error + x.precision.epsilon * gap.abs()
        return [later[0], earlier[1] * Bounded(gap, error, x.precision).exp() + later[1]]

    _, totals = _by_doubling(combine, [peaks, steps.below(x, peaks, torch.tensor(False))])
    return peaks + torch.where(peaks == -math.inf, 1, totals).log()


TOTALS = {
    "sum": lambda x: x.sum(-1),
    "prod": functools.partial(_multiplied, _by_halving),
    "max": steps.greatest,
    "min": lambda x: -steps.greatest(-x),
    "logsumexp": _log_sum,
}
RUNNING = {
    "cumsum": lambda x: _by_doubling(lambda earlier, later: [earlier[0] + later[0]], [x])[0],
    "cumprod": functools.partial(_multiplied, _by_doubling),
    "cummax": lambda x: _by_doubling(_later_if(torch.ge), [x])[0],
    "cummin": lambda x: _by_doubling(_later_if(torch.le), [x])[0],
    "logcumsumexp": _running_log_sums,
}


def _reduction(total, tape, x, axis, keepdims, dtype=None):
    x = tape[x] if dtype is None else steps.cast(tape[x], dtype)
    return _reduced(lambda rows: [total(*rows)], [x], axis, keepdims)[0]


def _scan(running, tape, x, dtype=None, **options):
    def along_rows(rows):
        return [_chained(running(*rows), rows[0].shape[-1])]

    x = tape[x] if dtype is None else steps.cast(tape[x], dtype)
    return _scanned(along_rows, [x], [tape.constant(0)], **options)[0]


def softmax(tape, x, axis):
    """The backward pass reads the stored result."""
    [places] = _reduced(lambda rows: rows, [torch.arange(x.size).reshape(x.shape)], axis, False)
    stored = functools.partial(steps.rounding_to, x.dtype)
    scores = steps.in_rows(tape[x].reshape(-1)[places])
    is_empty = (scores.value == -math.inf).all(-1, keepdim=True)  # and so its result is 0 / 0
    scores = steps.loosened(scores, backward=lambda _: torch.where(is_empty, math.inf, 0))
    weights, _ = steps.exponentials(scores, stored)
    rows = weights / weights.sum(-1, keepdim=True)
    return rows.reshape(-1)[places.reshape(-1).argsort()].reshape(x.shape)


@dataclass(eq=False)
class Prologue:
    """Drawn expressions, of which some are then brought into the domains of their parts."""

    function: Function
    domains: list  # None for a value that is already in its own

    def __str__(self):
        return str(self.function)

    def __call__(self, *values):
        parts = self.entered(operators.ON_SYMBOLS, flatten([self.function(*values)]))
        return operators.carry_of(parts)

    def entered(self, m, values):
        pairs = zip(self.domains, values, strict=True)
        return [x if domain is None else domain.enter(m, x) for domain, x in pairs]

    float_dtypes = property(lambda self: self.function.float_dtypes)


OPERATORS = [
    *[operators.decay, operators.add, operators.merge, operators.hypot, operators.logaddexp] * 2,
    *[operators.multiply, operators.maximum, operators.minimum, operators.noisy_or],
    *[operators.segmented_sum, operators.first_best],
]


def user_fold(draws):
    shape, is_scan = shape_of_fold(draws) or (1,), draws.chance()
    operator, dtype = draws.choose(OPERATORS), draws.choose(COMMON_FLOATS)
    fold = draw_scan(draws, len(shape), False) if is_scan else draw_reduction(draws, len(shape))

    def values(shape, domain, dtype):
        return draws.array(shape, dtype, None if domain is operators.NUMBERS else [domain.values])

    xs, expressions, domains = [], [], []
    for domain in operator.domains:
        is_drawn = domain in (operators.ONE, operators.ZERO) or draws.chance()
        is_drawn &= domain is not operators.FLAGS
        own_shape = draws.broadcastable(shape) if xs and draws.chance(3) else shape
        xs.append(values(own_shape, operators.NUMBERS if is_drawn else domain, dtype))
        *_, element = arguments = arguments_of(xs)
        if is_drawn:
            element = Cast(Grower(draws, arguments).expression(element, 2), element.dtype)
        expressions.append(element)
        domains.append(domain if is_drawn else None)
    options = {**fold._asdict(), "prologue": Prologue(Function(expressions), domains)}

    if is_scan and draws.chance():
        without_axis = tuple(np.delete(shape, fold.axis).tolist())
        initial = tuple(values(without_axis, domain, dtype) for domain in operator.domains)
        options["initial"] = operators.carry_of(initial)
    if draws.chance():
        carry = [Argument(position, widened(dtype)) for position in range(len(domains))]
        start = draws.choose(carry[1:] if operator is operators.merge else carry)
        grower = Grower(draws, carry[1:] if operator is operators.merge else carry)
        options["epilogue"] = Function([Cast(grower.expression(start, 2), widened(dtype))])
    arguments = (operator, tuple(xs), operators.carry_of(operator.identity))
    return Call("scan" if is_scan else "reduce", arguments, options, expected=None)


def summed_function(draws):
    """Each operation of a user function, often at its kinks and poles."""
    shape, dtype = tuple(draws.sizes(2, 1 << 14)), draws.choose(COMMON_FLOATS)
    flavours = [few_values, few_values, functools.partial(with_extremes, ordinary=few_values)]
    xs = tuple(draws.array(shape, dtype, flavours + ANY_VALUES) for _ in range(2))
    first, _ = arguments = arguments_of(xs)
    grower = Grower(draws, arguments)
    parts = [grower.expression(grower.applied(draws.choose(MATH), first), 2) for _ in range(2)]
    prologue = Prologue(Function([Cast(x, first.dtype) for x in parts]), [None, None])
    options = {"axis": -1, "keepdims": False, "prologue": prologue}
    return Call("reduce", (operators.total_and_count, xs, (0, 0)), options, expected=None)


def _elements(tape, xs, prologue):
    parts = prologue.entered(
        OnTensors, functions.apply(tape, prologue.function, [tape[x] for x in xs])
    )
    shape = np.broadcast_shapes(*(x.shape for x in xs))
    parts = [(x if torch.is_tensor(x) else tape.constant(x)).expand(shape) for x in parts]
    # Factors that underflow to 0 in one grouping may then meet an infinity.
    return [steps.loosened(x, backward=steps.open_unless_finite) for x in parts]


def _results(tape, carry, epilogue):
    if epilogue is None:
        return tuple(carry)
    return tuple(x.expand(carry[0].shape) for x in functions.apply(tape, epilogue, carry))


def _open_if_unlawful(tape, combine, rows):
    """A row may have any gradient if the identity changes an element, as it may a NaN or 1e38."""
    parts = [x.value.numpy(force=True).astype(tape.dtype) for x in rows]
    found = combine.on_parts(np, [*np.array(combine.identity, tape.dtype)], parts)
    is_kept = np.isclose(np.broadcast_arrays(*found), parts, equal_nan=True)
    error = torch.tensor(np.where(is_kept.all((0, -1))[..., None], 0, math.inf))
    return [steps.loosened(x, backward=lambda _: error) for x in rows]


def reduce(tape, combine, xs, identity, axis, keepdims, prologue, epilogue=None):
    def total(rows):
        if combine in BUILT_IN:
            return [TOTALS[BUILT_IN[combine][0]](*rows)]
        rows = _open_if_unlawful(tape, combine, rows)
        totals = _by_halving(functools.partial(combine.on_parts, OnTensors), rows)
        return [_chained(x, rows[0].shape[-1]) for x in totals]

    return _results(tape, _reduced(total, _elements(tape, xs, prologue), axis, keepdims), epilogue)


def scan(tape, combine, xs, identity, prologue, initial=None, epilogue=None, **options):
    def running(rows):
        if combine in BUILT_IN:
            found = [RUNNING[BUILT_IN[combine][1]](*rows)]
        else:
            rows = _open_if_unlawful(tape, combine, rows)
            found = _by_doubling(functools.partial(combine.on_parts, OnTensors), rows)
        # The backward pass of a polynomial may read its carries from a bfloat16 result.
        is_rounded = xs[0].dtype == bfloat16 and combine in (operators.decay, operators.noisy_or)
        return [_chained(x, x.shape[-1], more=2**-8 * is_rounded) for x in found]

    def use_of_initial():
        """Each use of a half rounds its share of the gradient."""
        parts = flatten([() if initial is None else initial])
        return [steps.loosened(tape[x], backward=steps.rounding_to(x.dtype)) for x in parts]

    start = use_of_initial() or [*map(tape.constant, flatten([identity]))]
    elements = _elements(tape, xs, prologue)
    carry = _scanned(running, elements, start, initial=use_of_initial(), **options)
    return _results(tape, carry, epilogue)


BUILT_IN = {
    operators.maximum: ("max", "cummax"),
    operators.minimum: ("min", "cummin"),
    operators.logaddexp: ("logsumexp", "logcumsumexp"),
}
FORMULAS = {"softmax": softmax, "reduce": reduce, "scan": scan}
FORMULAS |= {name: functools.partial(_reduction, total) for name, total in TOTALS.items()}
FORMULAS |= {name: functools.partial(_scan, running) for name, running in RUNNING.items()}
