"""Drawn recurrences and their gradients, held to loops in float64."""

import functools

import numpy as np
import pytest
from support import layouts, recurrences
from support.gradients import check_gradients

import steelkit as sk
from fuzz import machines

_FORMS = 4  # in a shard. Each compiles some ten kernels.
_LAYOUTS = [layouts.contiguous, layouts.contiguous, layouts.column_major, layouts.stepped]


@pytest.mark.gradients
@pytest.mark.large
def test_drawn_recurrences(backend, shard, monkeypatch, request):
    if shard % 3 == 2:
        machines.plan_for_another(backend, monkeypatch)
    for number in range(_FORMS):
        rng = np.random.default_rng([request.config.getoption("seed", 0), shard, number])
        (check_a_step if number % 2 else check_a_delta_rule)(backend, rng)


def laid_out(rng, arrays):
    return [_LAYOUTS[rng.integers(len(_LAYOUTS))](x) if x.ndim else x for x in arrays]


def check_a_step(backend, rng):
    """Each input is shared along any of the axes."""
    rank = rng.integers(1, 5)
    shape, (axis, row_axis, *_) = (
        rng.choice([1, 2, 3, 5], rank),
        [*rng.permutation(rank).tolist(), None],
    )
    shape[rng.integers(rank)], shape[axis] = rng.choice([1, 16, 21, 70]), rng.choice([1, 2, 16, 35])
    row_axis, reverse = (row_axis if rng.random() < 0.7 else None), rng.random() < 0.3
    shapes = [tuple(np.where(rng.random(rank) < 0.6, shape, 1).tolist()) for _ in range(3)]
    state = np.delete(np.broadcast_shapes(*shapes), axis)
    shapes.append(tuple(np.where(rng.random(rank - 1) < 0.5, state, 1).tolist()))
    inputs = laid_out(rng, recurrences.inputs_of(rng, shapes, rng.choice([np.float32, np.float64])))
    recurrences.check_recurrence(backend, inputs, axis, row_axis, reverse)
    count = 2 * recurrences.roundings(shapes, row_axis)
    check_gradients(backend, rng, *recurrences.both(axis, row_axis, reverse), inputs, count)


def check_a_delta_rule(backend, rng):
    batch, key_heads, group = rng.integers(1, 4, 3).tolist()
    widths = rng.choice([16, 32, 48] if rng.random() < 0.6 else [1, 7, 16, 20], 2).tolist()
    sizes = batch, int(rng.choice([1, 15, 16, 40, 130])), key_heads, key_heads * group, *widths
    inputs = laid_out(rng, recurrences.delta_inputs(rng, sizes, by_column=rng.random() < 0.25))
    ours, loop = sk.gated_delta_update, recurrences.gated_delta
    if rng.random() < 0.3:
        inputs, (ours, loop) = [*inputs[:4], inputs[5]], map(recurrences.without_beta, (ours, loop))
    count = recurrences.delta_roundings(sizes)
    recurrences.assert_like_the_loop(backend.run(ours, *inputs), loop, inputs, count)
    check_gradients(backend, rng, ours, loop, inputs, 2 * count, functools.partial(loop, sign=1))
