"""`recurrence` against a loop in float64."""

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16
from support import layouts
from support.backends import flatten, swept
from support.gradients import check_gradients
from support.numerics import assert_close, assert_equal, epsilon
from support.recurrences import both, check_recurrence, in_loop, inputs_of, on_numpy, roundings

import steelkit as sk

# The shapes of x, y, the decay and the initial state; the axis; and the row axis.
CASES = [
    ([(2, 37, 35, 1), (2, 37, 1, 5), (35, 5), ()], 1, 3),  # Mamba's
    ([(19, 33), (19, 1), (33,), (19,)], 1, None),  # time is contiguous
    ([(17, 1, 3), (17, 20, 3), (17, 20, 1), (20, 1)], 0, 1),  # the row is not last
    ([(18,), (18,), (), ()], 0, None),
    swept([(33, 70), (70,), (33, 1), (70,)], 0, 1),  # no columns
    swept([(1, 4, 6), (1, 4, 6), (1, 1, 6), (4, 6)], 0, 2),  # one step
    swept([(16, 3, 1), (16, 3, 1), (16, 1, 1), (3, 1)], 0, -1),  # a row of one
    swept([(2, 20, 3, 18, 1), (20, 1, 18, 2), (2, 1, 3, 1, 1), (18, 2)], 1, 4),
    pytest.param(
        [(8, 20, 64, 1), (8, 20, 1, 17), (8, 20, 1, 1), ()], 1, 3, marks=pytest.mark.large
    ),
]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("shapes", "axis", "row_axis"), CASES)
def test_values(backend, rng, shapes, axis, row_axis, reverse):
    check_recurrence(backend, inputs_of(rng, shapes), axis, row_axis, reverse)


@pytest.mark.gradients
@pytest.mark.parametrize("reverse", [False, swept(True)])
@pytest.mark.parametrize(("shapes", "axis", "row_axis"), CASES)
def test_gradients(backend, rng, shapes, axis, row_axis, reverse):
    count = 2 * roundings(shapes, row_axis)
    check_gradients(backend, rng, *both(axis, row_axis, reverse), inputs_of(rng, shapes), count)


@pytest.mark.sweep
@pytest.mark.parametrize("layout", [layouts.column_major, layouts.flipped, layouts.stepped])
def test_layouts_change_no_bit(backend, rng, layout):
    (ours, _), inputs = both(1, 2), inputs_of(rng, [(18, 20, 3)] * 3 + [(18, 3)])
    if backend.uses_triton:  # whose order of a sum may follow the layout
        ours = both(1, None)[0]
    for got, want in zip(
        *(backend.run(ours, *x) for x in (map(layout, inputs), inputs)), strict=True
    ):
        assert_equal(got, want)


def running_sum(total, x):
    return total + x, total + x


@pytest.mark.every_library
def test_a_half_has_a_state_in_float32(backend):
    outputs, state = backend.run(
        lambda x: sk.recurrence(running_sum, x, 0, 0), np.ones(2051, np.float16)
    )
    assert_equal(outputs, np.arange(1, 2052), np.float16)
    assert_equal(state, 2051, np.float32)


@pytest.mark.parametrize(
    ("step", "x", "initial", "outputs", "state"),
    [
        (
            lambda h, x: (h / 2 + x, h),
            np.int8([1, 1, 1]),
            0,
            np.float32([0, 1, 1.5]),
            np.float32(1.75),
        ),
        (
            lambda n, x: (n + 1, x & (n > 0)),
            np.ones(2, bool),
            0,
            np.array([False, True]),
            np.int64(2),
        ),
        (running_sum, np.float32([1, 2]), np.array(0.5), np.array([1.5, 3.5]), np.float64(3.5)),
        (
            running_sum,
            np.ones(2, bfloat16),
            np.ones((), bfloat16),
            np.array([2, 3], bfloat16),
            np.float32(3),
        ),
        (
            lambda h, x: (h * 1j + x, h),
            np.float32([1, 2]),
            0,
            np.complex64([0, 1]),
            np.complex64(2 + 1j),
        ),
    ],
)
def test_types(backend, step, x, initial, outputs, state):
    found = backend.run(lambda x, initial: sk.recurrence(step, x, initial, 0), x, initial)
    for got, want in zip(found, (outputs, state), strict=True):
        assert (got.dtype, got.tolist()) == (want.dtype, want.tolist())


def test_dtype_names_the_outputs(backend):
    found = backend.run(
        lambda x: sk.recurrence(running_sum, x, 0, 0, dtype="int16"), np.full(3, 1.5)
    )
    assert_equal(found[0], [1, 3, 4], np.int16)
    assert_equal(found[1], 4.5, np.float64)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty(backend, shape):
    outputs, state = backend.run(lambda x: sk.recurrence(running_sum, x, 7, 0), np.zeros(shape))
    assert outputs.shape == shape
    assert_equal(state, np.full(shape[1], 7.0))


def test_every_reduction_of_a_row(backend, rng):
    def step(h, x):
        h = x + h - sk.math.logsumexp(h)
        return h, (sk.math.max(h) - sk.math.min(h), sk.math.mean(h))

    def in_torch(state, x):
        h = x + state[0] - state[0].logsumexp(2, keepdim=True)
        return (h,), (h.amax(2) - h.amin(2), h.mean(2))

    x = rng.standard_normal((9, 3, 5))
    found = backend.run(lambda x: tuple(flatten(sk.recurrence(step, x, 0, 0, row_axis=2))), x)
    wanted = on_numpy(lambda x: in_loop(in_torch, [x], [0 * x[0]], 0), x)
    for got, want in zip(found, wanted, strict=True):
        assert_close(got, want, 9 * 8 * epsilon(np.float64) * abs(x).sum(0).max(), np.float64)


@pytest.mark.gradients
def test_a_reset_passes_no_gradient_to_an_infinite_state(backend):
    def ours(x, gain):
        step = lambda h, x, gain: (sk.math.where(x == 0, 1, h * gain + x),) * 2  # noqa: E731
        return sk.recurrence(step, (x, gain), 1, 0)[1]

    found = backend.gradients(ours, [np.array([np.inf, 1, 0, 2]), np.full(4, 3.0)], np.array(1.0))
    assert [x.tolist() for x in found] == [[0, 0, 0, 1], [0, 0, 0, 1]]


@pytest.mark.gradients
def test_gradients_beside_a_state_of_integers(backend):
    def ours(x):
        return sk.recurrence(lambda n, x: (n + 1, n * x), x, 0, 0)[0]

    [found] = backend.gradients(ours, [np.ones(20)], np.ones(20))
    assert found.tolist() == [*range(20)]


def test_vmap_autocast_and_compile(rng):
    (ours, loop), shapes = both(0, 2), [(4, 18, 3, 1), (18, 1, 2), (4, 3, 2), (2,)]
    inputs = [torch.tensor(x).requires_grad_() for x in inputs_of(rng, shapes, np.float64)]

    def results(function):
        loss = lambda *xs: sum((y * y).sum() for y in function(*xs))  # noqa: E731
        return torch.vmap(torch.func.grad_and_value(loss, (0, 1, 2, 3)), (0, None, 0, None))(
            *inputs
        )

    torch.testing.assert_close(results(ours), results(loop))
    member = [inputs[0][0], inputs[1], inputs[2][0], inputs[3]]
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    found, wanted = (torch.autograd.grad(f(*member)[1].sum(), inputs) for f in (compiled, loop))
    torch.testing.assert_close(found, wanted)


def test_a_second_derivative_is_refused():
    x = torch.ones(3, requires_grad=True)
    y = sk.recurrence(lambda h, x: (h * x, h), x, 1, 0)[1]
    with pytest.raises(ValueError, match="second derivative through a recurrence"):
        torch.autograd.grad(torch.autograd.grad(y, x, create_graph=True)[0].sum(), x)


@pytest.mark.parametrize(
    ("step", "initial", "options", "message"),
    [
        (lambda h, x: h + x, 0, {}, "must return two things, the new state and the output"),
        (lambda h, x: ((h, h), x), 0, {}, "returns a tuple of 2 as the state, but initial is one"),
        (lambda h, x: (h, sk.math.sum(x)), 0, {}, "a recurrence's step with row_axis="),
        (running_sum, np.ones(2), {}, r"initial has shape \(2,\), which does not broadcast to"),
        (running_sum, (), {}, "initial is an empty tuple"),
        (running_sum, 0, {"row_axis": -2}, "axis and row_axis are both 0"),
        (running_sum, 0, {"row_axis": 1}, "a row may have at most 4,096 values"),
    ],
)
def test_refusals(step, initial, options, message):
    with pytest.raises((TypeError, ValueError), match=f"recurrence: (.|\n)*{message}"):
        sk.recurrence(step, np.ones((2, 5000)), initial, 0, **options)
