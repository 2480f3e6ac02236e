"""Recurrences as plain loops on PyTorch's tensors.

`step_with` makes polynomials with positive terms. So an error is at most a count of roundings times
the same formula on magnitudes. Decays below a half keep a step's errors from adding up.
"""

import functools

import numpy as np
import torch

import steelkit as sk
from support.backends import flatten
from support.numerics import assert_close, epsilon, sample, wide


def in_loop(step, xs, initial, axis, reverse=False):
    """`step` gets tensors that keep the axis, and gives tuples. Returns the outputs and state."""
    xs = torch.broadcast_tensors(*xs)
    state = tuple(x.expand(xs[0].sum(axis).shape).unsqueeze(axis) for x in initial)
    times, outputs = range(xs[0].shape[axis]), []
    for time in reversed(times) if reverse else times:
        state, output = step(state, *(x.narrow(axis, time, 1) for x in xs))
        outputs.insert(0 if reverse else len(outputs), output)
    joined = (torch.cat(parts, axis) for parts in zip(*outputs, strict=True))
    return *joined, *(x.squeeze(axis) for x in state)


def gated_delta(q, k, v, gamma, beta, state, mask=None, sign=-1):
    """With a `sign` of 1 and magnitudes as inputs, it gives the sum of the terms' magnitudes."""
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    gamma, outputs = gamma if gamma.ndim == 4 else gamma[..., None], [v[:, :0]]
    for t in range(v.shape[1]):
        new, update = state * gamma[:, t, :, None], v[:, t]
        if beta is not None:
            update = beta[:, t, :, None] * (update + sign * (new @ k[:, t, ..., None])[..., 0])
        new = new + update[..., None] * k[:, t, :, None]
        is_kept = torch.tensor(True) if mask is None else mask[:, t, None, None, None]
        state = torch.where(is_kept, new, state)
        outputs.append(torch.where(is_kept, new @ q[:, t, ..., None], 0)[:, None, ..., 0])
    return torch.cat(outputs, 1), state


def on_numpy(formula, *arrays):
    """In float64."""
    return [x.numpy() for x in formula(*(torch.tensor(wide(np.asarray(x))) for x in arrays))]


def step_with(total):
    """Two parts of a state, a reduction of the old one, and two that follow the new one."""

    def step(state, x, y, decay):
        h = decay * state[0] + x * y + 0.01 * total(state[1] * y)
        g = decay * state[1] + x
        return (h, g), (total(h * y), h + total(total(h) * g))

    return step


def both(axis, row_axis, reverse=False):
    """Ours and the loop, on x, y, the decay and an initial state."""
    ours = step_with(sk.math.sum if row_axis is not None else lambda x: x)
    theirs = step_with(lambda x: x if row_axis is None else x.sum(row_axis, keepdim=True))

    def recurrence(*xs):
        options = {"row_axis": row_axis, "reverse": reverse}
        return tuple(flatten(sk.recurrence(ours, xs[:3], (xs[3], 1), axis, **options)))

    def loop(*xs):
        first, *others = in_loop(theirs, xs[:3], (xs[3], torch.ones(())), axis, reverse)
        return first if row_axis is None else first.squeeze(row_axis), *others

    return recurrence, loop


def inputs_of(rng, shapes, dtype=np.float32):
    x, y, decay, initial = (sample(rng, shape, dtype) for shape in shapes)
    return x, y, np.asarray(np.tanh(wide(decay)) / 2).astype(dtype), initial


def roundings(shapes, row_axis):
    return 16 + 3 * (1 if row_axis is None else np.broadcast_shapes(*shapes[:3])[row_axis])


def check_recurrence(backend, inputs, axis, row_axis, reverse):
    (ours, loop), shapes = both(axis, row_axis, reverse), [x.shape for x in inputs]
    unit, dtype = roundings(shapes, row_axis) * epsilon(inputs[0].dtype), inputs[0].dtype
    expected = on_numpy(loop, *inputs), on_numpy(loop, *map(abs, inputs))
    for got, want, size in zip(backend.run(ours, *inputs), *expected, strict=True):
        assert_close(got, want, unit * size, dtype)


def delta_inputs(rng, sizes, by_column=False, dtype=np.float32, states=None):
    """q, k, v, gamma, beta and the initial state. Some decays are 0, 1 or tiny."""
    batch, steps, key_heads, heads, size, value_size = sizes
    q, k = (sample(rng, (batch, steps, key_heads, size)) / (2 * size**0.5) for _ in range(2))
    tokens = batch, steps, heads
    gamma = rng.choice([0, 1e-30, 0.3, 0.7, 0.9, 1], (*tokens, size) if by_column else tokens)
    arrays = q, k, sample(rng, (*tokens, value_size)), gamma, rng.random(tokens)
    return *(x.astype(dtype) for x in arrays), sample(
        rng, (states or batch, heads, value_size, size)
    )


def delta_roundings(sizes):
    return 4 * (sizes[4] ** 0.5 + 8)


def assert_like_the_loop(found, formula, inputs, count):
    expected = on_numpy(formula, *inputs)
    sizes = on_numpy(functools.partial(formula, sign=1), *map(abs, inputs))
    for got, want, size, dtype in zip(found, expected, sizes, (inputs[2].dtype, "f"), strict=True):
        assert_close(got, want, count * epsilon(np.float32) * size, dtype)


def without_beta(function):
    return lambda q, k, v, gamma, state, **options: function(q, k, v, gamma, None, state, **options)
