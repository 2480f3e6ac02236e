"""Trials of scans and reductions."""

import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import steelkit as sk
from steelkit._bench.arenas import Arena
from steelkit._bench.contenders import Contender, Formula, cpu_jax, is_installed, is_torch
from steelkit._bench.trials import Trial, in_float64, label
from steelkit._ir.dtypes import DType


def _is_jax(module: Any) -> bool:
    return bool(module.__name__ == "jax.numpy")


def _lax() -> Any:
    return importlib.import_module("jax.lax")


def _softmax(module: Any, x: Any, axis: int) -> Any:
    if is_torch(module):
        return x.softmax(axis)
    weights = module.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def _logsumexp(module: Any, x: Any, axis: int) -> Any:
    if is_torch(module):
        return x.logsumexp(axis)
    peak = x.max(axis, keepdims=True)
    return module.log(module.exp(x - peak).sum(axis)) + peak.squeeze(axis)


def _cummax(module: Any, x: Any, axis: int) -> Any:
    if is_torch(module):
        return x.cummax(axis).values
    return _lax().cummax(x, axis) if _is_jax(module) else module.maximum.accumulate(x, axis)


def _logcumsumexp(module: Any, x: Any, axis: int) -> Any:
    if is_torch(module):
        return x.logcumsumexp(axis)
    return _lax().cumlogsumexp(x, axis) if _is_jax(module) else module.logaddexp.accumulate(x, axis)


_REDUCTIONS: dict[str, Callable[[Any, Any, int], Any]] = {
    "sum": lambda module, x, axis: x.sum(axis),
    "max": lambda module, x, axis: module.amax(x, axis),
    "prod": lambda module, x, axis: x.prod(axis),
    "logsumexp": _logsumexp,
    "argmax": lambda module, x, axis: x.argmax(axis),
    "var": lambda module, x, axis: x.var(axis, correction=0) if is_torch(module) else x.var(axis),
}
FORMULAS = _REDUCTIONS | {
    "softmax": _softmax,
    "cumsum": lambda module, x, axis: x.cumsum(axis),
    "cumprod": lambda module, x, axis: x.cumprod(axis),
    "cummax": _cummax,
    "logcumsumexp": _logcumsumexp,
}
_NOT_IN_CUPY = ("cummax", "logcumsumexp")


def along_axis(arena: Arena, dtype: DType, shape: Sequence[int], name: str, axis: int) -> Trial:
    """A built-in scan or reduction."""
    function, size = getattr(sk, name), math.prod(shape)

    def formula(module: Any, x: Any) -> Any:
        return FORMULAS[name](module, x, axis)

    def make_inputs() -> list[Any]:
        x = arena.normal(dtype, *shape)
        return [1 + x / 1024 if name.endswith("prod") else x]  # which then stays in range

    peers = arena.peers(formula, dtype)
    if name in _NOT_IN_CUPY:
        peers.pop("CuPy", None)
    stored = size // shape[axis] if name in _REDUCTIONS else size
    return Trial(
        label(f"{name} axis {axis}", dtype, *shape),
        make_inputs,
        lambda x: function(x, axis),
        peers,
        in_float64(arena, formula),
        traffic=(size + stored) * dtype.itemsize,
    )


def small_sum(arena: Arena, dtype: DType, shape: Sequence[int], axis: int) -> Trial:
    """Against the eager peers alone."""
    peers = arena.vendors(lambda module, x: module.sum(x, axis), "PyTorch")
    return along_axis(arena, dtype, shape, "sum", axis)._replace(peers=peers)


def tiny_call(arena: Arena, dtype: DType, size: int, name: str) -> Trial:
    """Against NumPy's quickest spelling: the method, with nothing around it."""
    trial = along_axis(arena, dtype, (size,), name, 0)
    peer = Contender(getattr(np.ndarray, name))
    return trial._replace(
        label=label(name, dtype, size), ours=getattr(sk, name), peers={"NumPy": peer}
    )


def _step(earlier: Any, later: Any) -> Any:
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


def _by_loop(module: Any, a: Any, b: Any) -> Any:
    h = module.empty_like(b)
    h[:, 0] = b[:, 0]
    for t in range(1, h.shape[1]):
        h[:, t] = a[:, t] * h[:, t - 1] + b[:, t]
    return h


def by_scan(module: Any, a: Any, b: Any) -> Any:
    if _is_jax(module):
        return _lax().associative_scan(_step, (a, b), axis=1)[1]
    return module._higher_order_ops.associative_scan(_step, (a, b), 1)[1]


def by_lax_scan(module: Any, a: Any, b: Any) -> Any:
    def step(h: Any, inputs: Any) -> Any:
        return (inputs[0] * h + inputs[1],) * 2

    by_time = a.swapaxes(0, 1), b.swapaxes(0, 1)
    return _lax().scan(step, module.zeros_like(b[:, 0]), by_time)[1].swapaxes(0, 1)


def recurrence(arena: Arena, dtype: DType, shape: Sequence[int]) -> Trial:
    """h[t] = a[t] * h[t-1] + b[t], along the middle axis."""
    step, state = sk.op(_step), sk.op(lambda gain, h: h)

    def race(name: str, formula: Formula) -> Contender:
        return arena.libraries[name](formula)

    loops = [name for name in arena.libraries if name in ("NumPy", "PyTorch")]
    scans = [name for name in arena.libraries if name in ("torch.compile", "JAX")]
    peers = {f"{name} loop": race(name, _by_loop) for name in loops}
    peers |= {name: race(name, by_scan) for name in scans}
    if arena.module is np and is_installed("jax"):
        peers["jax.lax.scan"] = cpu_jax(by_lax_scan)
    return Trial(
        label("linear recurrence", dtype, *shape),
        lambda: [arena.module.tanh(arena.normal(dtype, *shape)), arena.normal(dtype, *shape)],
        lambda a, b: sk.scan(step, (a, b), (1, 0), axis=1, epilogue=state),
        peers,
        in_float64(arena, _by_loop),
        traffic=3 * math.prod(shape) * dtype.itemsize,
    )
