"""Trials of `recurrence` and `gated_delta_update`."""

import functools
import importlib
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import steelkit as sk
from steelkit._bench.arenas import Arena
from steelkit._bench.contenders import Contender, cpu_jax, is_installed
from steelkit._bench.cuda_arena import CudaArena
from steelkit._bench.trials import Trial, label, training
from steelkit._ir.dtypes import DType

_FILTER = (0.0675, 0.135, 0.0675), (1, -1.143, 0.4128)  # Butterworth's, at a tenth of the rate
_STATES = 8
_RECOMPUTED_STEPS = 32  # of an answer, whose states would not all fit in memory


class DeltaVariant(NamedTuple):
    name: str
    has_beta: bool
    has_vector_decays: bool
    peer: str  # in flash-linear-attention


GATED_DELTA = DeltaVariant("gated delta", True, False, "gated_delta_rule.chunk_gated_delta_rule")
WITHOUT_BETA = DeltaVariant("no beta", False, False, "simple_gla.chunk_simple_gla")
KDA = DeltaVariant("vector decays", True, True, "kda.chunk_kda")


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


def _delta_step(state: Any, q: Any, k: Any, v: Any, log_gamma: Any, beta: Any = None) -> Any:
    state, update = state * log_gamma.exp().reshape(*k.shape[:2], 1, -1), v[..., None]
    if beta is not None:
        update = beta[..., None, None] * (update - state @ k[..., None])
    state = state + update * k[..., None, :]
    return state, (state @ q[..., None])[..., 0]


def _delta_rule(torch: Any, q: Any, k: Any, v: Any, *gates: Any) -> Any:
    return _in_loop(torch, _delta_step, v.new_zeros(*v[:, 0].shape, k.shape[-1]), q, k, v, *gates)


def _delta_inputs(
    arena: Arena, dtype: DType, shape: Sequence[int], rule: DeltaVariant
) -> list[Any]:
    """q, k, v, the logarithms of the decays, and perhaps beta."""
    q, k, v = (arena.normal(DType.float32, *shape) for _ in range(3))
    q, k = (x / (x * x).sum(-1)[..., None] ** 0.5 for x in (q, k))
    decay = abs(arena.normal(DType.float32, *shape[: 3 + rule.has_vector_decays]))
    rate = abs(arena.normal(DType.float32, *shape[:-1]))
    arrays = [*(arena.cast(x, dtype) for x in (q, k, v)), -decay / 20]
    return [*arrays, arena.cast(rate / (1 + rate), dtype)] if rule.has_beta else arrays


def _flash_linear_attention(arena: Arena, path: str, **options: Any) -> dict[str, Contender]:
    """It is imported at its first call, so that a failure is reported as a peer's."""
    module, name = path.split(".")

    def call(q: Any, k: Any, v: Any, g: Any, *others: Any) -> Any:
        function = getattr(importlib.import_module(f"fla.ops.{module}"), name)
        named = dict(zip(("beta", "initial_state"), others, strict=False))
        return function(q, k, v, g=g, scale=1.0, **named, **options)[0]

    is_usable = isinstance(arena, CudaArena) and is_installed("fla")
    return {"flash-linear-attention": Contender(call)} if is_usable else {}


def gated_delta(
    arena: Arena, dtype: DType, shape: Sequence[int], trains: bool, rule: DeltaVariant = GATED_DELTA
) -> Trial:
    """`shape` is the batch, the tokens, the heads and their size."""
    torch, size = importlib.import_module("torch"), shape[-1]

    def ours(q: Any, k: Any, v: Any, log_gamma: Any, beta: Any = None) -> Any:
        return sk.gated_delta_update(q, k, v, log_gamma, beta, log_gamma=True)[0]

    def fallback(_: Any, *arrays: Any) -> Any:
        """It also divides q by the root of its size, which the speed does not notice."""
        module = importlib.import_module("transformers.models.qwen3_next.modeling_qwen3_next")
        return module.torch_chunk_gated_delta_rule(*arrays)[0]

    peers = _flash_linear_attention(arena, rule.peer)
    if rule == GATED_DELTA and is_installed("transformers"):
        peers["transformers"] = arena.libraries["PyTorch"](fallback)
    wide = arena.libraries["PyTorch"](lambda _, *xs: _delta_rule(torch, *(x.double() for x in xs)))
    forward = Trial(
        label(rule.name, dtype, *shape),
        lambda: _delta_inputs(arena, dtype, shape, rule),
        ours,
        peers,
        lambda *arrays: wide.function(*wide.convert(*arrays)),
        traffic=4 * math.prod(shape) * (dtype.itemsize + rule.has_vector_decays),
        flops=(5 + 2 * rule.has_beta) * math.prod(shape) * size,
        half_roundings=4,  # of the state, the residuals, the updates and the result
    )
    if not trains:
        return forward
    trial = training.both_passes(arena, forward, 4 + rule.has_beta, _delta_rule, peers)
    return trial._replace(traffic=3 * forward.traffic, flops=3 * forward.flops)


def delta_decoding(arena: Arena, dtype: DType, sequences: int, heads: int, size: int) -> Trial:
    """One step, on a GPU. Its traffic is the states."""
    shape, states = (sequences, 1, heads, size), (sequences, heads, size, size)

    def reference(*arrays: Any) -> Any:
        *tokens, state = (x.double() for x in arrays)
        state, out = _delta_step(state, *(x[:, 0] for x in tokens))
        return out[:, None], state

    peer = "gated_delta_rule.fused_recurrent_gated_delta_rule"
    return Trial(
        label("gated delta, one step", dtype, sequences, heads, size),
        lambda: [
            *_delta_inputs(arena, dtype, shape, GATED_DELTA),
            arena.normal(DType.float32, *states),
        ],
        functools.partial(sk.gated_delta_update, log_gamma=True),
        _flash_linear_attention(arena, peer, output_final_state=True, state_v_first=True),
        reference,
        traffic=2 * math.prod(states) * DType.float32.itemsize,
    )


def _mamba_step(exp: Any, total: Any, h: Any, u: Any, dt: Any, b: Any, c: Any, a: Any) -> Any:
    h = exp(dt * a) * h + dt * u * b
    return h, total(h * c)


def _mamba_by_scan(u: Any, dt: Any, b: Any, c: Any, a: Any) -> Any:
    """It stores every state."""
    states = sk.scan(_compose, (u, dt, b, a), (1, 0), 1, prologue=_discretise, epilogue=_offset)
    return (states * c).sum(-1)


@sk.op
def _discretise(u: Any, dt: Any, b: Any, a: Any) -> Any:
    return sk.math.exp(dt * a), dt * u * b


@sk.op
def _compose(earlier: Any, later: Any) -> Any:
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


@sk.op
def _offset(gain: Any, offset: Any) -> Any:
    return offset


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
    if isinstance(arena, CudaArena):
        peers["sk.scan"] = Contender(_mamba_by_scan)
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
