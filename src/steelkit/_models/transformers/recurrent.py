"""The functions that transformers' Mamba and gated-delta layers fall back on without CUDA packages.

Each `*_formulas` takes the options of the function that it stands for, by their names there.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

import steelkit as sk
from steelkit._models import speed
from steelkit._models.replacement import Formula, fixed

_FLOAT = "float32"
_same = sk.op(lambda x: x)
_MAX_TAPS = 8


class _Recurrent(Formula):
    def wins(self, *tensors: Any) -> bool:
        return speed.wins_recurrence(*tensors)

    def example(self, name: str, normal: Tensor, shapes: dict[str, Any]) -> Tensor:
        if name in ("A", "g"):  # which decay
            return -normal.abs()
        return normal.sigmoid() if name == "beta" else normal


def _cast(x: Any, dtype: Any) -> Any:
    return x if x.dtype == dtype else sk.map(_same, x, dtype=dtype)


def _or(x: Any, number: float) -> Any:
    return number if x is None else x


@dataclass(frozen=True)
class Convolution(_Recurrent):
    """Depthwise and causal. Its state is the last few inputs."""

    has_silu: bool

    axes = fixed(hidden_states="BcT", weight="cw", bias="c")
    long = fixed(B=2, T=2 * _MAX_TAPS)

    def run(self, dtypes: tuple[Any, ...], /, *tensors: Any) -> Any:
        x, weight, bias = tensors
        if not 1 < (taps := weight.shape[1]) <= _MAX_TAPS:
            return None
        xs = x.mT, *weight.T, *([] if bias is None else [bias])
        step = _convolution_step(taps, self.has_silu)
        return sk.recurrence(step, xs, (0.0,) * (taps - 1), axis=1, dtype=dtypes[0])[0].mT


@functools.cache
def _convolution_step(taps: int, has_silu: bool) -> Any:
    def step(earlier: tuple[Any, ...], x: Any, *weights: Any) -> Any:
        products = [a * b for a, b in zip((*earlier, x), weights[:taps], strict=True)]
        y = sum([*products[1:], *weights[taps:]], products[0])
        return (*earlier[1:], x), sk.math.silu(y) if has_silu else y

    return sk.op(step)


def convolution_formulas(activation: str | None = None, dilation: int = 1) -> list[Formula]:
    return [Convolution(activation is not None)] if dilation == 1 else []


@dataclass(frozen=True)
class DeltaRule(_Recurrent):
    returns_state: bool
    normalises: bool

    axes = fixed(query="BThk", key="BThk", value="BTnv", g="BTn", beta="BTn", initial_state="Bnkv")

    def run(self, dtypes: tuple[Any, ...], /, *tensors: Any) -> Any:
        q, k, v, g, beta, state = tensors
        scale = q.shape[-1] ** -0.5
        if self.normalises:
            q, k = (sk.rowwise(_unit, x, y, dtype=_FLOAT) for x, y in ((q, scale), (k, 1.0)))
        else:
            q = sk.map(_times, q, scale, dtype=_FLOAT)
        state = state if state is None else state.mT
        out, state = sk.gated_delta_update(q, k, v, g, beta, state, log_gamma=True)
        return _cast(out, dtypes[0]), _cast(state, dtypes[1]).mT if self.returns_state else None


_unit = sk.op(lambda x, scale: x * (sk.math.rsqrt(sk.math.sum(x * x) + 1e-6) * scale))
_times = sk.op(lambda x, y: x * y)


class VectorDeltaRule(DeltaRule):
    axes = fixed(**{**DeltaRule.axes, "g": "BTnk"})


def delta_formulas(
    kind: type[DeltaRule],
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    chunk_size: int = 0,
) -> list[Formula]:
    return [kind(output_final_state, use_qk_l2norm_in_kernel)]


@dataclass(frozen=True)
class SelectiveScan(_Recurrent):
    """Mamba."""

    has_softplus: bool
    returns_state: bool

    axes = fixed(
        hidden_states="BcT", dt="BcT", A="cn", B="BnT", C="BnT", D="c", z="BcT", delta_bias="c"
    )

    def run(self, dtypes: tuple[Any, ...], /, *tensors: Any) -> Any:
        u, dt, a, b, c, skip, z, bias = tensors
        steps = _step_sizes(self.has_softplus, -math.inf, math.inf)
        u, dt = u.mT, sk.map(steps, dt.mT, _or(bias, 0.0), dtype=_FLOAT)
        xs = u[..., None], dt[..., None], a, b.mT[:, :, None], c.mT[:, :, None]
        y, state = sk.recurrence(_mamba, xs, 0, axis=1, row_axis=3)
        finish, gates = (_with_skip, []) if z is None else (_gated_with_skip, [z.mT])
        y = sk.map(finish, y, u, _or(skip, 0.0), *gates, dtype=dtypes[0]).mT
        return (y, _cast(state, dtypes[1])) if self.returns_state else y


@sk.op
def _mamba(h: Any, u: Any, dt: Any, a: Any, b: Any, c: Any) -> Any:
    h = sk.math.exp(dt * a) * h + dt * u * b
    return h, sk.math.sum(h * c)


_with_skip = sk.op(lambda y, u, skip: y + u * skip)
_gated_with_skip = sk.op(lambda y, u, skip, z: (y + u * skip) * sk.math.silu(z))


@functools.cache
def _step_sizes(has_softplus: bool, least: float, greatest: float) -> Any:
    def size(dt: Any, bias: Any) -> Any:
        dt = sk.math.softplus(dt + bias) if has_softplus else dt + bias
        return (
            dt if (least, greatest) == (-math.inf, math.inf) else sk.math.clip(dt, least, greatest)
        )

    return sk.op(size)


def scan_formulas(
    delta_softplus: bool = False,
    return_last_state: bool = False,
    use_mambapy: bool = False,
    use_associative_scan: bool = False,
) -> list[Formula]:
    return [SelectiveScan(delta_softplus, return_last_state)]


@dataclass(frozen=True)
class ChunkScan(_Recurrent):
    """Mamba-2."""

    has_softplus: bool
    limits: tuple[float, float]
    returns_state: bool

    axes = fixed(
        hidden_states="BThp",
        dt="BTh",
        A="h",
        B="BTgn",
        C="BTgn",
        D="h",
        dt_bias="h",
        initial_states="Bhpn",
    )

    def run(self, dtypes: tuple[Any, ...], /, *tensors: Any) -> Any:
        x, dt, a, b, c, skip, bias, state = tensors
        steps = _step_sizes(self.has_softplus, *self.limits)
        dt = sk.map(steps, dt, _or(bias, 0.0), dtype=_FLOAT)
        v, decay = sk.map(_times, x, dt[..., None], dtype=_FLOAT), sk.map(_times, dt, a)
        y, state = sk.gated_delta_update(c, b, v, decay, None, state, log_gamma=True)
        y = sk.map(_with_skip, y, x, 0.0 if skip is None else skip[:, None], dtype=dtypes[0])
        return (y, _cast(state, dtypes[1])) if self.returns_state else y


def chunk_scan_formulas(
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    chunk_size: int = 0,
) -> list[Formula]:
    return [ChunkScan(dt_softplus, dt_limit, return_final_states)]
