"""Trials of `recurrence` and `gated_delta_update`."""

import functools
import importlib
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

import steelkit as sk
from steelkit._bench.arenas import Arena
from steelkit._bench.contenders import Contender, cpu_jax, is_installed
from steelkit._bench.trials import Trial, label, training
from steelkit._ir.dtypes import DType

_FILTER = (0.0675, 0.135, 0.0675), (1, -1.143, 0.4128)  # Butterworth's, at a tenth of the rate
_STATES = 8
_RECOMPUTED_STEPS = 32  # of an answer, whose states would not all fit in memory


def _in_loop(torch: Any, step: Any, state: Any, *xs: Any) -> Any:
    """Along the second axis."""

    def some_steps(state: Any, *xs: Any) -> Any:
        outputs = []
        for elements in zip(*(x.unbind(1) for x in xs), strict=True):
            state, output = step(state, *elements)
            outputs.append(output)
        return state, torch.stack(outputs, 1)

    checkpoint, parts = importlib.import_module("torch.utils.checkpoint").checkpoint, []
    for chunk in zip(*(x.split(_RECOMPUTED_STEPS, 1) for x in xs), strict=True):
        state, outputs = checkpoint(some_steps, state, *chunk, use_reentrant=False)
        parts.append(outputs)
    return torch.cat(parts, 1)


def _delta_rule(torch: Any, q: Any, k: Any, v: Any, *gates: Any) -> Any:
    def step(state: Any, q: Any, k: Any, v: Any, log_gamma: Any, beta: Any) -> Any:
        state = state * log_gamma.exp()[..., None, None]
        update = beta[..., None, None] * (v[..., None] - state @ k[..., None])
        state = state + update * k[..., None, :]
        return state, (state @ q[..., None])[..., 0]

    return _in_loop(torch, step, v.new_zeros(*v[:, 0].shape, k.shape[-1]), q, k, v, *gates)


def gated_delta(arena: Arena, dtype: DType, shape: Sequence[int], trains: bool) -> Trial:
    """`shape` is the batch, the tokens, the heads and their size."""
    torch, size = importlib.import_module("torch"), shape[-1]

    def make_inputs() -> list[Any]:
        q, k, v = (arena.normal(DType.float32, *shape) for _ in range(3))
        q, k = (x / (x * x).sum(-1)[..., None] ** 0.5 for x in (q, k))
        decay, rate = (abs(arena.normal(DType.float32, *shape[:-1])) for _ in range(2))
        return [arena.cast(x, dtype) for x in (q, k, v, -decay / 20, rate / (1 + rate))]

    def ours(*arrays: Any) -> Any:
        return sk.gated_delta_update(*arrays[:4], beta=arrays[4], log_gamma=True)[0]  # type: ignore[misc]

    def fallback(_: Any, *arrays: Any) -> Any:
        """It also divides q by the root of its size, which the speed does not notice."""
        module = importlib.import_module("transformers.models.qwen3_next.modeling_qwen3_next")
        return module.torch_chunk_gated_delta_rule(*arrays)[0]

    peers = (
        {"transformers": arena.libraries["PyTorch"](fallback)}
        if is_installed("transformers")
        else {}
    )
    wide = arena.libraries["PyTorch"](lambda _, *xs: _delta_rule(torch, *(x.double() for x in xs)))
    forward = Trial(
        label("gated delta", dtype, *shape),
        make_inputs,
        ours,
        peers,
        lambda *arrays: wide.function(*wide.convert(*arrays)),
        traffic=4 * math.prod(shape) * dtype.itemsize,
        flops=7 * math.prod(shape) * size,
    )
    if not trains:
        return forward
    trial = training.both_passes(arena, forward, 5, _delta_rule, peers)
    return trial._replace(traffic=3 * forward.traffic, flops=3 * forward.flops)


def _mamba_step(exp: Any, total: Any, h: Any, u: Any, dt: Any, b: Any, c: Any, a: Any) -> Any:
    h = exp(dt * a) * h + dt * u * b
    return h, total(h * c)


def mamba(arena: Arena, dtype: DType, shape: Sequence[int]) -> Trial:
    """Both passes. `shape` is the batch, the tokens, the channels and the size of a state."""
    batch, steps, channels, size = shape
    step = sk.op(functools.partial(_mamba_step, sk.math.exp, sk.math.sum))

    def make_inputs() -> list[Any]:
        u, dt = (arena.normal(dtype, batch, steps, channels, 1) for _ in range(2))
        b, c = (arena.normal(dtype, batch, steps, 1, size) for _ in range(2))
        return [u, abs(dt) / 10, b, c, -abs(arena.normal(dtype, channels, size))]

    def step_of(module: Any, a: Any) -> Any:
        return functools.partial(_mamba_step, module.exp, lambda x: x.sum(-1), a=a)

    def in_loop(torch: Any, *xs: Any) -> Any:
        return _in_loop(torch, step_of(torch, xs[-1]), 0 * xs[-1], *xs[:-1])

    def by_lax_scan(module: Any, *xs: Any) -> Any:
        one, scan = step_of(module, xs[-1]), importlib.import_module("jax").lax.scan
        state, by_time = module.zeros((batch, channels, size)), [x.swapaxes(0, 1) for x in xs[:-1]]
        return scan(lambda h, elements: one(h, *elements), state, by_time)[1].swapaxes(0, 1)

    forward = Trial(
        label("Mamba", dtype, *shape),
        make_inputs,
        lambda *xs: sk.recurrence(step, xs, 0, axis=1, row_axis=3)[0],
        {},
        None,
        traffic=8 * batch * steps * channels * dtype.itemsize,
    )
    peers = {"PyTorch loop": arena.libraries["PyTorch"](in_loop)}
    trial = training.both_passes(arena, forward, 5, in_loop, peers)
    if "JAX" in arena.libraries or is_installed("jax"):
        trial.peers["jax.lax.scan"] = arena.libraries.get("JAX", cpu_jax)(
            training.with_jax(by_lax_scan)
        )
    return trial


def _filter_step(z: Any, x: Any) -> Any:
    (b0, b1, b2), (_, a1, a2) = _FILTER
    y = z[0] + b0 * x
    return (z[1] + b1 * x - a1 * y, b2 * x - a2 * y), y


def biquad(arena: Arena, dtype: DType, channels: int, samples: int) -> Trial:
    step, peers = sk.op(_filter_step), {}
    if is_installed("scipy"):
        lfilter = importlib.import_module("scipy.signal").lfilter
        peers["scipy.signal.lfilter"] = Contender(
            functools.partial(lfilter, *np.array(_FILTER, dtype.numpy))
        )

    def reference(x: Any) -> Any:
        state, outputs = (0.0, 0.0), np.empty(x.shape)
        for at, column in enumerate(arena.cast(x, DType.float64).T):
            state, outputs[:, at] = _filter_step(state, column)
        return outputs

    return Trial(
        label("biquad", dtype, channels, samples),
        lambda: [arena.normal(dtype, channels, samples)],
        lambda x: sk.recurrence(step, x, (0, 0), axis=1)[0],
        peers,
        reference,
        traffic=2 * channels * samples * dtype.itemsize,
    )


def _forward_algorithm(likelihoods: Any, transitions: Any) -> Any:
    """Each step's log-likelihood, in loops for Numba."""
    out = np.empty(likelihoods.shape[:2], likelihoods.dtype)
    belief, joint = np.empty((2, _STATES), likelihoods.dtype)
    for sequence in range(len(out)):
        belief[:] = 1 / _STATES
        for time in range(out.shape[1]):
            joint[:] = 0
            for i in range(_STATES):
                for j in range(_STATES):
                    joint[j] += belief[i] * transitions[i, j]
            for j in range(_STATES):
                joint[j] *= likelihoods[sequence, time, j]
            total = joint.sum()
            for j in range(_STATES):
                belief[j] = joint[j] / total
            out[sequence, time] = np.log(total)
    return out


def hidden_markov(arena: Arena, dtype: DType, sequences: int, steps: int) -> Trial:
    transitions = np.random.default_rng(0).dirichlet(np.ones(_STATES), _STATES).astype(dtype.numpy)

    @sk.op
    def step(belief: Any, *likelihoods: Any) -> Any:
        predicted = (sum(map(operator.mul, belief, column)) for column in transitions.T.tolist())
        joint = [*map(operator.mul, predicted, likelihoods)]
        total = sum(joint)
        return tuple(x * (1 / total) for x in joint), sk.math.log(total)

    def ours(likelihoods: Any) -> Any:
        xs = tuple(likelihoods[..., j] for j in range(_STATES))
        return sk.recurrence(step, xs, (1 / _STATES,) * _STATES, axis=1)[0]

    def reference(likelihoods: Any) -> Any:
        belief, out = np.full(_STATES, 1 / _STATES), np.empty((sequences, steps))
        for time in range(steps):
            joint = belief @ transitions * likelihoods[:, time]
            belief, out[:, time] = joint / joint.sum(1, keepdims=True), np.log(joint.sum(1))
        return out

    peers = {}
    if is_installed("numba"):
        compiled = importlib.import_module("numba").njit(_forward_algorithm, fastmath=True)
        peers["Numba"] = Contender(lambda likelihoods: compiled(likelihoods, transitions))
    return Trial(
        label("HMM", dtype, sequences, steps, _STATES),
        lambda: [abs(arena.normal(dtype, sequences, steps, _STATES))],
        ours,
        peers,
        reference,
        traffic=sequences * steps * (_STATES + 1) * dtype.itemsize,
    )
