"""Steps of the formulas: roundings that the docs allow, and what PyTorch gets wrong at extremes."""

import math

import numpy as np
import torch
from ml_dtypes import finfo
from support.numerics import HALVES, is_float, wide

from fuzz import estimates
from fuzz.gradients.bounded import ROUNDING_EPSILONS, Bounded, Precision, spread

# A score may be rounded otherwise in the backward pass, but no weight may change by more than this.
MOST_DRIFT = 2.0**-7


class Tape:
    """`tape[x]` is the leaf for the array `x`, so that its gradient can be asked for."""

    def __init__(self, backend, dtype, approximation):
        info = finfo(dtype)
        self.backend, self.dtype, self._leaves = backend, dtype, {}
        self.precision = Precision(*map(float, (info.eps, info.tiny, info.max)), approximation)

    def __getitem__(self, x):
        if id(x) not in self._leaves:
            self._leaves[id(x)] = x, self.constant(x).requires_grad_(is_float(x.dtype))
        return self._leaves[id(x)][1]

    def constant(self, x):
        """From an Estimate, an array or a number."""
        value, error = (x.value, x.error) if isinstance(x, estimates.Estimate) else (x, 0)
        value, error = (
            torch.tensor(wide(each).copy()) for each in np.broadcast_arrays(value, error)
        )
        return Bounded(value, error, self.precision)

    def cotangent(self, x):
        """A kernel may have to round it."""
        epsilons = int(x.itemsize > self.dtype.itemsize)
        return self.constant(estimates.through(wide, [estimates.exact(x)], self.dtype, epsilons))

    def condition(self, x):
        return self.constant(x) != 0


def estimate_of(x, dtype):
    value = estimates.precise(x.value.numpy(), dtype)
    return estimates.Estimate(value, x.error.numpy(), np.dtype(dtype))


class _Restated(torch.autograd.Function):
    """Changes a value or its gradient, by functions that autograd does not look into."""

    @staticmethod
    def forward(context, x, forward, backward):
        context.restate, context.precision = backward, x.precision
        return Bounded(*forward(x), x.precision)

    @staticmethod
    def backward(context, gradient):
        if not isinstance(gradient, Bounded):  # autograd's own zeros, where nothing was used
            gradient = Bounded(gradient, 0, context.precision)
        return Bounded(*context.restate(gradient), gradient.precision), None, None


def _unchanged(x):
    return x.value, x.error


def loosened(x, forward=None, backward=None):
    """With more error in the value and in the gradient, each a function of it."""

    def with_more(error):
        return (lambda x: (x.value, x.error + error(x))) if error else _unchanged

    return _Restated.apply(x, with_more(forward), with_more(backward))


def rounding_to(dtype, scale=1):
    """The error of storing a value in `dtype`, after dividing it by `scale`."""

    def error(x):
        if dtype not in HALVES:
            return 0
        info, size = finfo(dtype), x.magnitude + x.error
        spacing = (size * float(info.eps)).clamp(min=scale * float(info.smallest_subnormal))
        spacing = torch.where(size > scale * float(info.max), math.inf, spacing)
        return torch.where(size > 0, spacing / 2, 0)

    return error


def open_unless_finite(x):
    """An error for `loosened`."""
    return torch.where(x.value.isfinite(), 0, math.inf)


def in_rows(x):
    """Where a row's gradient is not finite, that may spread to the elements that have no weight."""

    def error(gradient):
        is_spoiled = ~(gradient.value + gradient.error).isfinite().all(-1, keepdim=True)
        return torch.where(is_spoiled & (gradient.value == 0), math.inf, 0)

    return loosened(x, backward=error)


def cast(x, dtype):
    """The gradient passes unchanged."""

    def forward(x):
        rounded = estimates.cast(estimate_of(x, np.float64), dtype)
        return (torch.tensor(wide(part)) for part in np.broadcast_arrays(*rounded[:2]))

    return _Restated.apply(x, forward, _unchanged)


def zeroed(condition, x):
    """With zeros for those values, and still with their gradient."""

    def forward(x):
        return (torch.where(torch.tensor(condition), 0, part) for part in (x.value, x.error))

    return _Restated.apply(x, forward, _unchanged)


def rounded_sum(x, y, dtype):
    """`x + y` rounded to `dtype`, in which a huge `y` leaves nothing of a small `x`."""

    def add(value):
        return (value + y.value).to(getattr(torch, np.dtype(dtype).name)).double()

    return _Restated.apply(x + y, lambda _: spread(add, x.value, x.error), _unchanged)


def only_where(condition, x):
    """`x`, which gets no gradient elsewhere. PyTorch's `where` alone would pass it 0 * NaN."""
    is_taken = torch.where(condition, x, x.detach())
    return _Restated.apply(is_taken, lambda y: _unchanged(x.expand(y.shape)), _unchanged)


def exponentials(x, stored=None):
    """exp(x - peak) along the last axis, and the peak, which gets no gradient.

    Their quotients are right at any size of `x`, where exp(x - logsumexp(x)) is not. From the sum
    of a row, `stored` gives the error with which both passes may read them.
    """
    place = x.value.argmax(-1, keepdim=True)
    peak = Bounded(x.value.gather(-1, place), x.error.gather(-1, place), x.precision)
    is_peak = torch.arange(x.shape[-1]) == place
    return below(x, peak, is_peak, stored), peak


class _Exp(torch.autograd.Function):
    @staticmethod
    def forward(context, x, stored):
        y = x.exp()
        total = y.magnitude.sum(-1, keepdim=True)
        context.slope = loosened(y, stored and stored(total))
        return context.slope.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.slope, None


def below(x, peak, is_peak, stored=None):
    """exp(x - peak). An element that is the peak shares its error."""

    def shifted(x):
        gap, unit = x.value - peak.value, ROUNDING_EPSILONS * x.precision.epsilon
        drift = (x.error + unit * x.magnitude).clamp(max=MOST_DRIFT)
        error = torch.where(is_peak, 0, x.error + peak.error) + drift + unit * gap.abs()
        # All that counts of an element far below is that it has no weight.
        is_far = gap / 2 + x.error + peak.error < -1000
        is_open = x.is_open | peak.is_open | (peak.value == math.inf)
        error = torch.where(is_open, math.inf, torch.where(is_far | gap.isnan(), 0, error))
        return torch.where(is_far, -1000, gap), error

    is_there = x != -math.inf
    gap = _Restated.apply(only_where(is_there, x), shifted, _unchanged)
    return torch.where(is_there, _Exp.apply(gap, stored), 0)


class _LogAddExp(torch.autograd.Function):
    """PyTorch's own gradient overflows on the way to 0, and is NaN between two -inf."""

    @staticmethod
    def forward(context, x, y):
        context.save_for_backward(x, y)
        return torch.logaddexp(x, y)

    @staticmethod
    def backward(context, gradient):
        x, y = context.saved_tensors
        return gradient * (x - y).sigmoid(), gradient * (y - x).sigmoid()


def logaddexp(x, y):
    return _LogAddExp.apply(*torch.broadcast_tensors(x, y))


def hypot(x, y):
    """With a gradient of 0 at the origin, as `abs` has."""
    is_away = (x != 0) | (y != 0)
    length = torch.hypot(only_where(is_away, x), only_where(is_away, y))
    return torch.where(is_away, length, 0 * only_where(~is_away, x + y))


def greatest(x):
    """Along the last axis. Equals share the gradient evenly, and it is NaN if the result is."""
    peak = x.value.amax(-1, keepdim=True)
    wins = (x.value == peak).double()
    may_win = ~(x.value + x.error < (x.value - x.error).amax(-1, keepdim=True))
    error = torch.where(may_win, x.error, 0).amax(-1, keepdim=True)
    is_doubtful = may_win & (may_win.sum(-1, keepdim=True) > 1) & (error > 0)
    doubt = torch.where(x.is_open.any(-1, keepdim=True), math.inf, is_doubtful.double())
    shares = Bounded(wins / wins.sum(-1, keepdim=True), doubt, x.precision)
    spent = _Restated.apply(x, _unchanged, lambda gradient: _unchanged(gradient * shares))
    return _Restated.apply(spent.sum(-1), lambda _: (peak[..., 0], error[..., 0]), _unchanged)
