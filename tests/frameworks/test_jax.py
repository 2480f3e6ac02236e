"""JAX: its transforms, its rules without 64-bit types, and its threads."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from support.calls import CALLS
from support.framework_gradients import NAMES, check_against_pytorch, layer
from support.numerics import assert_equal, assert_same_bits, sample
from support.other_backends import OTHER_BACKENDS

import steelkit as sk
from steelkit._runtime import program
from steelkit._runtime.cache import Cache

ON_CPU = OTHER_BACKENDS["jax"]


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def mesh():
    return jax.make_mesh((2,), ("d",), (AxisType.Auto,), devices=jax.devices("cpu"))


@pytest.fixture
def x(rng):
    return jnp.asarray(sample(rng, (37, 24)))


def loss(x):
    return sk.sum(layer(x))


def assert_near(got, want):
    """Equal but for the order of a few sums."""
    assert abs(got - want).max() <= 1e-5 * abs(want).max()


@pytest.mark.parametrize("name", CALLS)
def test_jit_gives_the_bits_that_numpy_gets(x, name):
    call = CALLS[name]
    got = jax.jit(call)(x)
    assert isinstance(got, jax.Array)
    assert_same_bits(np.asarray(got), np.asarray(call(x)))
    assert_near(np.asarray(got), call(np.asarray(x)))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("transform", [lambda call: call, jax.jit], ids=["eager", "jit"])
def test_gradients_are_those_of_pytorch(rng, name, transform):
    check_against_pytorch(ON_CPU, rng, name, transform)


@pytest.mark.parametrize(
    "gradient",
    [
        jax.jit(jax.grad(loss)),
        jax.grad(jax.checkpoint(loss)),
        jax.grad(lambda x: jax.lax.cond(x[0, 0] < 99, loss, jnp.sum, x)),
        jax.grad(lambda x: jax.lax.scan(lambda y, _: (y + loss(x) / 2, None), 0.0, length=2)[0]),
        lambda x: jax.vmap(jax.grad(loss))(jnp.stack([0 * x, x]))[1],
        lambda x: jax.grad(lambda xs: jax.vmap(loss)(xs)[1])(jnp.stack([0 * x, x]))[1],
        lambda x: jax.jacrev(lambda x: loss(x)[None])(x)[0],
        lambda x: jax.grad(loss)(np.asarray(x)),
        lambda x: jax.vjp(loss, x)[1](1.0)[0],
    ],
    ids=["jit", "checkpoint", "cond", "scan", "vmap", "of vmap", "jacrev", "numpy", "number"],
)
def test_transforms_compose(x, gradient):
    assert_near(gradient(x), jax.grad(loss)(x))


def test_a_second_derivative():
    def cubes(x):
        return sk.reduce(operator.add, x, 0, prologue=lambda v: v * v * v)

    second = jax.grad(lambda x: jax.grad(cubes)(x).sum())
    assert second(jnp.arange(3.0)).tolist() == [0, 6, 12]


def test_integer_inputs_and_results_beside_a_gradient():
    def total(x, counts):
        add = lambda a, b: (a[0] + b[0], a[1] + b[1])  # noqa: E731
        return sk.reduce(add, (x, counts), (0, 0), prologue=lambda v, n: (v * n, n))

    gradient, count = jax.jit(jax.grad(total, has_aux=True))(jnp.ones(3), jnp.arange(3))
    assert (gradient.tolist(), count) == ([0, 1, 2], 3)


def attention_loss(x):
    return CALLS["prefill"](x).sum()


@pytest.mark.parametrize(
    ("transformed", "message"),
    [
        (lambda x: jax.jvp(loss, (x,), (x,)), "forward-mode"),
        (jax.jit(jax.jacfwd(loss)), "forward-mode"),
        (jax.hessian(loss), "forward-mode"),
        (lambda x: jax.linear_transpose(sk.sum, x)(1.0), "(?i)transpose"),
        (jax.grad(lambda x: (jax.grad(attention_loss)(x) ** 2).sum()), "second derivative"),
        (jax.export.export(jax.jit(loss)), "^matmul: jax.export is not supported"),
    ],
    ids=["jvp", "jacfwd", "hessian", "linear_transpose", "attention twice", "export"],
)
def test_what_is_not_supported_says_so(x, transformed, message):
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=message):
        transformed(x)


def test_a_bad_argument_is_refused_while_tracing():
    with pytest.raises(ValueError, match=r"^matmul: cannot multiply shapes \(2,\) and \(3,\)"):
        jax.eval_shape(sk.matmul, jnp.ones(2), jnp.ones(3))
    with pytest.raises(ValueError, match=r"^sum: JAX arrays cannot be out"):
        sk.sum(jnp.ones(2), out=jnp.zeros(()))
    with pytest.raises(ValueError, match="a JAX array and a NumPy array on cpu"):
        sk.matmul(jnp.ones(2), np.ones(2))
    with pytest.raises(TypeError, match="list of JAX arrays"):
        jax.grad(lambda x: sk.sum([x, x]))(1.0)


@pytest.mark.parametrize("times", [operator.mul, lambda v, gain: gain * v])
def test_a_captured_tracer_is_refused(x, times):
    def total(gain):
        return sk.reduce(operator.add, x, 0, prologue=lambda v: times(v, gain))

    with pytest.raises(TypeError, match="operands="):
        jax.grad(total)(1.0)


@pytest.mark.parametrize("function", [sk.sum, jax.jit(sk.sum), jax.grad(sk.sum)])
@pytest.mark.parametrize("spec", [jax.P("d"), jax.P()], ids=["sharded", "replicated"])
def test_an_array_on_several_devices_is_refused(mesh, function, spec):
    function(jnp.ones(4))
    with pytest.raises(ValueError, match=r"^sum: a JAX array of shape \(4,\) is on 2 devices"):
        function(jax.device_put(jnp.ones(4), NamedSharding(mesh, spec)))


def test_shard_map_sums_the_gradient_of_what_is_shared(mesh):
    x, w = jnp.arange(12.0).reshape(4, 3), jnp.arange(3.0)
    product = jax.shard_map(
        sk.matmul, mesh=mesh, in_specs=(jax.P("d"), jax.P()), out_specs=jax.P("d")
    )
    got, want = (
        jax.jit(jax.grad(lambda x, w: (f(x, w) ** 2).sum(), (0, 1)))(x, w)  # noqa: B023
        for f in (product, jnp.matmul)
    )
    assert [part.tolist() for part in got] == [part.tolist() for part in want]


def test_a_program_for_a_mesh_runs_on_a_mesh_of_one_device():
    with jax.set_mesh(jax.make_mesh((1,), ("d",), devices=jax.devices("cpu")[:1])):
        x = jax.device_put(jnp.ones(3), jax.P("d"))
        gradient = jax.grad(lambda x: (sk.cumsum(x) * x).sum())
        assert gradient(x).tolist() == jax.jit(gradient)(x).tolist() == [4, 4, 4]


def test_arrays_on_two_devices_are_refused():
    a, b = (jax.device_put(jnp.ones(3), device) for device in jax.devices("cpu"))
    with pytest.raises(ValueError, match=r"steelkit_matmul.* ids \[0\].* ids \[1\]"):
        sk.matmul(a, b)


def test_the_result_is_on_the_arrays_device():
    other = jax.devices("cpu")[1]
    x = jax.device_put(jnp.ones(3), other)
    assert sk.matmul(x, [1.0, 2.0, 3.0]).device == other


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint8])
def test_dtypes_without_x64(dtype):
    x = jnp.ones(0, dtype)
    for name in ("sum", "prod", "cumsum", "cumprod"):
        assert getattr(sk, name)(x).dtype == jax.eval_shape(getattr(jnp, name), x).dtype


def test_no_result_is_wider_than_jax_allows():
    x = jnp.array([1.0, -1.0, 2.0])
    count = sk.reduce(operator.add, x, 0, prologue=lambda v: sk.math.where(v > 0, 1, 0))
    assert_equal(np.asarray(count), 2, np.int32)
    assert_equal(np.asarray(sk.matmul(x, [1.0, 2.0, 3.0])), 5, np.float32)
    with pytest.raises(ValueError, match=r"^sum: .* float64 without jax_enable_x64"):
        sk.sum(x, dtype=np.float64)
    with pytest.raises(ValueError, match="does not fit int32"):
        sk.matmul(x, [1, 2, 1 << 40])


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_python_numbers_keep_64_bits(monkeypatch, caplog, platform):
    """Beside a GPU they are constants of the XLA program. Elsewhere a new one compiles nothing."""

    def low_bits(product, number):
        return product + sk.math.cast(number, np.int64) % 8

    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    monkeypatch.setattr(program, "_programs", Cache())
    x = jnp.ones(2)
    assert sk.matmul(x, x, epilogue=low_bits, operands=((1 << 40) + 1,)) == 3
    with jax.log_compiles():
        got = sk.matmul(x, x, epilogue=low_bits, operands=((1 << 40) + 5,))
    assert bool(caplog.records) == (platform == "gpu")
    assert got == 7


def test_subnormals_survive_the_threads_of_xla():
    x = np.full((4, 1 << 16), 1e-42, np.float32)
    assert_same_bits(np.asarray(jax.jit(lambda x: sk.sum(x, 0))(x)), 4 * x[0])


def test_a_value_that_is_still_being_computed_is_waited_for():
    ones = jnp.ones((512, 512))
    totals = [sk.max(jnp.matmul(sk.matmul(ones * factor, ones), ones)) for factor in range(8)]
    assert [np.from_dlpack(total) for total in totals] == [factor << 18 for factor in range(8)]
