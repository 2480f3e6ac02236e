"""MLX: its transforms, and its lazy arrays."""

import operator

import mlx.core as mx
import numpy as np
import pytest
from support.calls import CALLS
from support.framework_gradients import NAMES, check_against_pytorch, layer
from support.numerics import sample
from support.other_backends import OTHER_BACKENDS

import steelkit as sk
from steelkit._frameworks.mlx import memory, probe, tracers
from steelkit._frameworks.mlx import transforms as interop
from steelkit._frameworks.mlx.arrays import MLX
from steelkit._ir.dtypes import DType


@pytest.fixture
def x(rng):
    return mx.array(sample(rng, (37, 24)))


def loss(x):
    return sk.sum(layer(x))


@pytest.mark.parametrize("name", NAMES)
def test_gradients_are_those_of_pytorch(rng, name):
    check_against_pytorch(OTHER_BACKENDS["mlx"], rng, name)


def test_a_call_that_was_seen_before_still_gets_a_gradient():
    x = mx.ones(3)
    assert sk.sum(x).item() == 3
    assert mx.grad(sk.sum)(x).tolist() == [1, 1, 1]


def test_an_array_that_was_evaluated_under_grad_still_gets_one():
    def total(x):
        mx.eval(doubled := 2 * x)
        return sk.sum(doubled)

    assert mx.grad(total)(mx.ones(3)).tolist() == [2, 2, 2]


def test_checkpoints_and_second_derivatives(x):
    def cubes(x):
        return sk.reduce(operator.add, x, 0, prologue=lambda v: v * v * v)

    for wrap in (mx.checkpoint, mx.compile):  # MLX does not compile under mx.grad
        assert mx.allclose(mx.grad(wrap(loss))(x), mx.grad(loss)(x), atol=1e-5)
    assert mx.grad(lambda x: mx.grad(cubes)(x).sum())(mx.arange(3.0)).tolist() == [0, 6, 12]


@pytest.mark.parametrize("layout", [lambda x: x[::-1], lambda x: mx.broadcast_to(x[:1], (3,))])
def test_the_gradient_of_a_reversed_or_broadcast_array(layout):
    got, want = (
        mx.grad(lambda x: (cumsum(layout(x)) ** 2).sum())(mx.arange(1.0, 4.0))  # noqa: B023
        for cumsum in (sk.cumsum, mx.cumsum)
    )
    assert got.tolist() == want.tolist()


def test_the_backward_pass_reads_what_the_forward_one_did():
    def product(x):
        weights = mx.array([1.0, 2.0])
        result = sk.matmul(x, weights)
        weights[0] = 9.0
        return result

    assert mx.grad(product)(mx.ones(2)).tolist() == [1, 2]


@pytest.mark.parametrize("tracers_show", [True, False])
def test_only_what_is_traced_costs_a_gradient_if_mlx_tells(monkeypatch, tracers_show):
    assert tracers._tracers_show()
    wanted, pullback_of = [], interop.pullback_of

    def spy(call, places):
        wanted.append(places)
        return pullback_of(call, places)

    monkeypatch.setattr(interop, "pullback_of", spy)
    monkeypatch.setattr(tracers, "_tracers_show", lambda: tracers_show)
    weights = mx.array([1.0, 2.0])
    assert mx.grad(lambda x: sk.matmul(x, weights))(mx.ones(2)).tolist() == [1, 2]
    assert wanted[0] == ((0,) if tracers_show else (0, 1))


def attention_loss(x):
    return CALLS["prefill"](x).sum()


@pytest.mark.parametrize(
    ("transformed", "message"),
    [
        (lambda x: mx.jvp(sk.sum, [x], [x]), "^sum: mx.jvp is not supported"),
        (lambda x: mx.jvp(mx.grad(loss), [x], [x]), "mx.jvp is not supported"),
        (mx.vmap(sk.sum), "^sum: mx.compile, mx.vmap and mx.export_function are not supported"),
        (mx.compile(lambda x: sk.sum(x)), "^sum: mx.compile"),
        (mx.compile(lambda x: sk.any(x > 0)), "^any: mx.compile"),
        (mx.compile(mx.grad(loss)), "mx.compile"),
        (mx.grad(lambda x: (mx.grad(attention_loss)(x) ** 2).sum()), "second derivative"),
    ],
    ids=["jvp", "hessian", "vmap", "compile", "bools", "compile grad", "attention"],
)
def test_what_is_not_supported_says_so(x, transformed, message):
    sk.sum(x)
    with pytest.raises(ValueError, match=message):
        transformed(x)


def test_what_would_lose_a_gradient_is_refused(x):
    with pytest.raises(TypeError, match=r"^sum: got a list of MLX arrays"):
        sk.sum([[x[0, 0], 1.0]])
    with pytest.raises(ValueError, match="alpha must be a real or complex number"):
        sk.addmm(0.0, x.T, x, alpha=x[0, 0])
    for prologue in (lambda v: v * x[0, 0], lambda v: x[0, 0] * v):
        with pytest.raises((TypeError, ValueError), match=r"^reduce: in prologue"):
            sk.reduce(operator.add, x, 0, prologue=prologue)


def test_out_and_other_kinds_are_refused(x):
    with pytest.raises(ValueError, match=r"^cumsum: MLX arrays cannot be out"):
        sk.cumsum(x, 0, out=mx.zeros_like(x))
    with pytest.raises(ValueError, match="an MLX array and a NumPy array"):
        sk.matmul(x, np.ones(24))


def test_a_dtype_may_be_spelled_as_mlx_does():
    assert sk.sum(mx.ones(0), dtype=mx.bfloat16).dtype == mx.bfloat16
    assert sk.sum(np.ones(0), dtype=mx.bool_).dtype == bool


def test_a_value_that_is_still_being_computed_is_waited_for():
    ones = mx.ones((256, 256))
    for factor in range(8):
        mx.async_eval(product := (ones * factor) @ ones @ ones)
        assert sk.max(product).item() == factor << 16


@pytest.mark.parametrize("dtype", [x for x in DType if not x.is_float8 and x.name != "complex128"])
def test_a_large_result_is_new_dense_memory_of_its_dtype(dtype):
    wanted = MLX.dtype(dtype)
    allocate = memory.allocator((3, 1 << 21), dtype, wanted)
    first, second = allocate(), allocate()
    assert (first.dtype, first.shape) == (wanted, (3, 1 << 21))
    assert memoryview(first).strides == (dtype.itemsize << 21, dtype.itemsize)
    assert abs(MLX.address(first) - MLX.address(second)) >= first.nbytes


def test_a_large_result_is_written_whole_also_under_grad():
    def total(x):
        return sk.cumsum(x, 1).sum()

    x, counts = mx.ones((1024, 1024)), mx.arange(1.0, 1025.0)
    assert (sk.cumsum(x, 1) == counts).all()
    assert (mx.grad(total)(x) == counts[::-1]).all()


@pytest.mark.parametrize("switch", [mx.enable_compile, mx.disable_compile])
def test_the_probe_sees_every_transform(switch):
    seen = []

    def look(x):
        seen.append(probe.is_transforming())
        return x

    x = mx.ones(1)
    try:
        switch()
        for function in (look, mx.grad(lambda x: look(x)[0]), look, mx.vmap(look), look):
            function(x)
        mx.jvp(look, [x], [x])
    finally:
        mx.enable_compile()
    mx.compile(look)(x)
    assert seen == [False, True, False, True, False, True, True]


def test_a_result_that_memory_cannot_hold_is_a_memory_error():
    with pytest.raises(MemoryError):
        sk.cumsum(mx.broadcast_to(mx.ones(1), (1 << 24, 1 << 24)), 1)


def test_the_probe_spares_a_plain_call_the_slow_question(monkeypatch):
    probe.is_transforming()
    monkeypatch.setattr(tracers, "may_be_transforming", pytest.fail)
    assert not probe.is_transforming()
