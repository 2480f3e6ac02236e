"""Trials on JAX's and MLX's arrays, beside their own functions. A time includes the wait for it."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

import steelkit as sk
from steelkit._bench.arenas import Arena
from steelkit._bench.contenders import Contender, Formula
from steelkit._bench.trials import Trial, in_float64, label
from steelkit._ir.dtypes import DType

KINDS = {"JAX under jit": "jax", "JAX": "jax", "MLX": "mlx"}  # with their packages


def cumsum(arena: Arena, kind: str, shape: tuple[int, ...]) -> Trial:
    """The library's `negative` shows what it pays to write any new array of this size."""
    trial = _trial(arena, kind, "cumsum", shape, lambda module, x: module.cumsum(x, -1))
    trial.peers["its negative"] = _contender(kind, lambda module, x: module.negative(x))
    return trial._replace(traffic=2 * trial.traffic)


def small_sum(arena: Arena, kind: str, size: int) -> Trial:
    return _trial(arena, kind, "sum", (size,), lambda module, x: module.sum(x))


def _trial(arena: Arena, kind: str, name: str, shape: tuple[int, ...], formula: Formula) -> Trial:
    ours = _contender(kind, lambda _, x: formula(sk, x))
    return Trial(
        f"{label(name, DType.float32, *shape)}, {kind}",
        lambda: [arena.normal(DType.float32, *shape)],
        ours.function,
        {f"its {name}": _contender(kind, formula)},
        in_float64(arena, formula),
        traffic=4 * float(np.prod(shape)),
        convert=ours.convert,
    )


def _contender(kind: str, formula: Formula) -> Contender:
    if kind == "MLX":
        mx = importlib.import_module("mlx.core")

        def evaluated(x: Any) -> Any:
            with mx.stream(mx.cpu):
                mx.eval(result := formula(mx, x))
            return result

        return Contender(evaluated, lambda x: [mx.array(x)])
    jax = importlib.import_module("jax")
    function: Callable[[Any], Any] = functools.partial(formula, jax.numpy)
    function = function if kind == "JAX" else jax.jit(function)
    return Contender(
        lambda x: function(x).block_until_ready(),
        lambda x: [jax.device_put(x, jax.devices("cpu")[0])],
    )
