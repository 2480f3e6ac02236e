"""The activations of `mlx.nn` and mlx-lm. Beside our products, they would take half the time.

They are compiled functions, which models import by name. So what is replaced is the way that any
compiled function is called. One is taken if it has a known name, and our values on samples.
"""

import functools
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

from steelkit import _debug
from steelkit._api import rows
from steelkit._api.runtime import op
from steelkit._mlx import replacements
from steelkit._mlx.rules import Rule
from steelkit.math import gelu, gelu_tanh, sigmoid, silu, softplus

COMPILED = type(mx.compile(lambda: None))

_PACKAGES = ("mlx.nn.", "mlx_lm.")
_FORMULAS: dict[str, Callable[..., Any]] = {
    "silu": lambda x: silu(x),
    "sigmoid": lambda x: sigmoid(x),
    "softplus": lambda x: softplus(x),
    "gelu": lambda x: gelu(x),
    "gelu_approx": lambda x: gelu_tanh(x),
    "swiglu": lambda gate, x: silu(gate) * x,
    "geglu": lambda gate, x: gelu_tanh(gate) * x,
}
_LEAST_ELEMENTS = 1 << 10  # few, since the product that follows would wait for MLX's anyway
_SAMPLES = np.float32(np.sinh(np.linspace(-8, 8, 65)))  # out to where a clamp would show


def replacement(own_call: Callable[..., Any]) -> Callable[..., Any]:
    """For the method `__call__` of compiled functions."""
    chosen: dict[Any, Callable[..., Any]] = {}  # by compiled function

    def call(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if function not in chosen:
            if not (_is_activation(function) and replacements.can_compute(None)):
                return own_call(function, *arguments, **keywords)
            chosen[function] = _choose(function, own_call.__get__(function))
        return chosen[function](*arguments, **keywords)

    return call


def _is_activation(function: Any) -> bool:
    """`mx.grad(nn.silu)` has the type and the name of one, but is no module's."""
    name, module = getattr(function, "__name__", None), getattr(function, "__globals__", {})
    is_known = name in _FORMULAS and module.get(name) is function
    return is_known and module["__name__"].startswith(_PACKAGES)


def _choose(function: Any, own: Callable[..., Any]) -> Callable[..., Any]:
    formula = _FORMULAS[function.__name__]
    compute, count = functools.partial(rows.map, op(formula)), formula.__code__.co_argcount
    if function.__code__.co_argcount == count:
        samples = [mx.array(np.roll(_SAMPLES, 20 * at)) for at in range(count)]
        [theirs], _ = mx.jvp(own, samples, samples)  # under which MLX runs no C++ compiler
        if mx.allclose(theirs, compute(*samples), rtol=1e-5, atol=1e-4):
            return replacements.replacement(own, Rule(compute, _LEAST_ELEMENTS))
    _debug.log(_debug.PLANS, f"left to MLX: {function.__name__} is not the function that we know")
    return own
