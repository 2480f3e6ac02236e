"""The error of `sk.math` in ulps. `pytest -s tests/ops/test_math.py -k documented` prints it."""

import math
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

import steelkit as sk

ACTIVATIONS = ("silu", "gelu", "gelu_tanh")  # x times a factor, which may underflow before they do

_PAGE = Path(__file__).parents[2] / "docs" / "user-functions.md"
_ROOT_OF_PI = np.sqrt(np.arccos(np.longdouble(-1)))
_SERIES_END = 1.5


def _erf_by_series(x):
    total = 0
    for odd in range(71, 0, -2):
        total = (1 + 2 * x * x * total) / odd
    return 2 * x * total * np.exp(-x * x) / _ROOT_OF_PI


def _erfc_by_continued_fraction(x):
    fraction = x
    for depth in range(130, 0, -1):
        fraction = x + depth / 2 / fraction
    return np.exp(-x * x) / (fraction * _ROOT_OF_PI)


def long_erfc(x):
    """NumPy has no erfc, and Python's is only as precise as what it would be judging."""
    size = np.clip(abs(x), 1e-30, 200)
    near = 1 - _erf_by_series(np.minimum(size, _SERIES_END))
    tail = np.where(size < _SERIES_END, near, _erfc_by_continued_fraction(size))
    return np.where(x < 0, 2 - tail, tail)


def long_erf(x):
    near = _erf_by_series(np.clip(x, -_SERIES_END, _SERIES_END))
    return np.where(abs(x) < _SERIES_END, near, np.sign(x) * (1 - long_erfc(abs(x))))


_LONG_DOUBLES = SimpleNamespace(**vars(np), erf=long_erf, erfc=long_erfc)


def _library(x):
    return torch if isinstance(x, torch.Tensor) else _LONG_DOUBLES


def _named(name):
    return lambda *xs: getattr(_library(xs[0]), name)(*xs)


def _sigmoid(x):
    return 1 / (1 + _library(x).exp(-x))


def _gated(x, gate):
    """With its limit at -inf."""
    return _library(x).where(x == -math.inf, 0, x * gate)


def _gelu(x):
    xp = _library(x)
    return _gated(x, xp.erfc(-x / xp.sqrt(xp.full_like(x, 2))) / 2)


def _gelu_tanh(x):
    slope = (
        math.sqrt(8 / math.pi) if _library(x) is torch else np.sqrt(np.longdouble(8)) / _ROOT_OF_PI
    )
    return _gated(x, _sigmoid(slope * (x + x * x * x * 44715 / 1_000_000)))


# Of float64 tensors, or of NumPy's long doubles.
UNARY = {
    **{name: _named(name) for name in ("exp", "exp2", "expm1", "log", "log1p", "sqrt")},
    "rsqrt": lambda x: 1 / _library(x).sqrt(x),
    **{name: _named(name) for name in ("tanh", "erf", "sin", "cos", "floor")},
    "sigmoid": _sigmoid,
    "relu": lambda x: _library(x).clip(x, 0, None),
    "silu": lambda x: _gated(x, _sigmoid(x)),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "softplus": lambda x: _library(x).logaddexp(x, _library(x).zeros_like(x)),
}
NAMES = [*UNARY, "logaddexp"]


def special_values(dtype):
    info = np.finfo(dtype)
    magnitudes = np.array([0, info.tiny, info.eps, 0.5, 1, 2, 3, 100, info.max, np.inf], dtype)
    return np.concatenate([magnitudes, -magnitudes, np.array([np.nan], dtype)])


def hard_arguments(rng, dtype, count=400):
    """Every normal binade, and more densely where functions bend, cross 0 or overflow."""
    info = np.finfo(dtype)
    signs = rng.choice([-1, 1], count)
    near = signs * 2 ** rng.uniform(-info.nmant, -1, count)
    groups = [
        special_values(dtype),
        signs * 2 ** rng.uniform(info.minexp, info.maxexp - 0.01, count),
        signs * 2 ** rng.uniform(-30, 30, count),
        *(rng.uniform(-reach, reach, count) for reach in (1, 4, 16, 160, 1100)),
        *(centre + near for centre in (-1, 1, np.log(info.max) * signs, info.maxexp)),
        np.pi / 2 * np.rint(signs * 2 ** rng.uniform(0, 24, count)),
    ]
    return np.concatenate(groups).astype(dtype)


def each_function(x, y):
    """The result for each of NAMES, from one kernel. Adding -0.0 changes no value."""
    return sk.reduce(
        lambda left, right: (left[0] + right[0], left[1] + right[1]),
        (x, y),
        (-0.0, -0.0),
        axis=(),
        epilogue=lambda x, y: (*(getattr(sk.math, f)(x) for f in UNARY), sk.math.logaddexp(x, y)),
    )


def errors(name, got, x, y=None):
    """In ulps, as the docs count them. A misplaced NaN or infinity is infinitely far off."""
    xp = _library(got)
    info, higher = xp.finfo(got.dtype), torch.float64 if xp is torch else np.longdouble

    def converted(values, dtype=higher):
        return xp.asarray(values, dtype=dtype)

    x = converted(x)
    want = xp.logaddexp(x, converted(y)) if name == "logaddexp" else UNARY[name](x)
    size = xp.clip(abs(want), 1 if name == "logaddexp" else float(info.tiny), None)
    error = abs(converted(got) - want) / (xp.exp2(xp.floor(xp.log2(size))) * float(info.eps))
    if name in ("gelu", "gelu_tanh"):
        error = xp.where(x < -0.5, error / xp.log(x / -size), error)

    underflow = float(info.tiny) * (1024 if name in ACTIVATIONS else 1)
    is_flushed = (abs(want) < underflow) & (abs(got) <= underflow)
    is_infinite = xp.isinf(got) & (got == converted(want, got.dtype))
    is_excused = is_flushed | is_infinite | (xp.isnan(got) & xp.isnan(want))
    return xp.where(is_excused, 0, xp.where(xp.isnan(error), math.inf, error))


class Worst:
    """The greatest error that has been seen of each function, and its argument."""

    def __init__(self):
        self.seen = dict.fromkeys(NAMES, (0.0, 0.0))

    def add(self, results, x, y):
        for name, got in zip(NAMES, results, strict=True):
            with np.errstate(all="ignore"):
                found = errors(name, got, x, y)
            at = found.argmax()
            self.seen[name] = max(self.seen[name], (float(found[at]), float(x[at])))

    def __str__(self):
        return "\n".join(f"{f:>10} {error:5.2f} at {x!r}" for f, (error, x) in self.seen.items())


def documented_bounds():
    rows = re.findall(r"^\| ((?:`\w+`(?:, )?)+) \| ([\d.]+) \|", _PAGE.read_text(), re.MULTILINE)
    return {name: float(bound) for names, bound in rows for name in re.findall(r"\w+", names)}
