"""`steelkit.mlx.accelerate`: MLX's own functions give what they gave, or stay MLX's."""

import doctest
import math
import sys
import threading

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import steelkit as sk
import steelkit.mlx
from steelkit._mlx import activations
from steelkit._mlx.rules import RULES
from steelkit._runtime.program import Program

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a Mac is left alone")


@pytest.fixture(autouse=True)
def runs(monkeypatch):
    """The results of the Programs that have run."""
    results, run = [], Program.run

    def spy(program, slots):
        results.append(run(program, slots))
        return results[-1]

    monkeypatch.setattr(Program, "run", spy)
    mx.random.seed(0)
    with mx.stream(mx.cpu):
        yield results
    steelkit.mlx.restore()


def normal(*shape, dtype=mx.float32):
    return mx.random.normal(shape).astype(dtype)


def both(function, *arguments):
    """The stock result, and then the accelerated one."""
    steelkit.mlx.restore()
    stock = function(*arguments)
    steelkit.mlx.accelerate()
    return stock, function(*arguments)


def assert_same(want, got, tolerance=2e-5):
    """The tolerance is relative to an element plus the largest, for float32's sums in any order."""
    assert type(got) is type(want)
    for x, y in zip(want, got, strict=True) if isinstance(want, list) else [(want, got)]:
        assert (y.dtype, y.shape) == (x.dtype, x.shape)
        x, y = (np.array(each.astype(mx.float32)) for each in (x, y))
        largest = abs(x[np.isfinite(x)]).max(initial=0)
        np.testing.assert_allclose(y, x, rtol=tolerance, atol=tolerance * largest)


def attention(x, queries=16, **options):
    q, k, v = x[: 4 * queries].reshape(1, 4, queries, -1), *x[256:].reshape(2, 1, 2, 64, -1)
    return mx.fast.scaled_dot_product_attention(
        q[..., :64], k[..., :64], v[..., :32], scale=0.1, **options
    )


def delta(x):
    q, k, v = x[:3, :256].reshape(3, 1, 4, 2, 32) / 4
    gates = mx.sigmoid(x[3, :16].reshape(2, 1, 4, 2))
    return mx.fast.gated_delta_update(q, k, v, *gates, mask=mx.array([[True, False, True, True]]))


def experts(x):
    return x[:192].reshape(3, 64, 512)


PICKS = mx.array([2, 0, 0, 1, 2, 1, 1, 0], mx.uint32)
KEPT = mx.array(np.random.default_rng(0).random((16, 64)) < 0.5)

# Each takes a 512 x 512 array.
CALLS = {
    "matmul": lambda x: mx.matmul(x[:5], x.T),
    "__matmul__": lambda x: x[:64].reshape(2, 32, 512) @ x[0] @ x[:32] @ x,
    "addmm": lambda x: mx.addmm(x[0], x[:5], x.T, 0.5, beta=2),
    "block_masked_mm": lambda x: mx.block_masked_mm(x[:64], x, 64, mask_rhs=KEPT[:8, :8]),
    "gather_mm": lambda x: mx.gather_mm(x[:8, None], experts(x).mT, rhs_indices=PICKS),
    "segmented_mm": lambda x: mx.segmented_mm(x[:16], x, mx.array([[0, 9], [9, 500]], mx.uint32)),
    "quantized_matmul": lambda x: mx.quantized_matmul(x[:2], *mx.quantize(x), bits=4),
    "gather_qmm": lambda x: mx.gather_qmm(x[:8, None], *mx.quantize(experts(x)), None, PICKS),
    "qqmm": lambda x: mx.qqmm(x[:1], *mx.quantize(x, mode="mxfp4"), mode="mxfp4"),
    "dequantize": lambda x: mx.dequantize(*mx.quantize(x[:3], 32, 8), 32, 8),
    "softmax": lambda x: mx.softmax(x, axis=-1, precise=True),
    "logsumexp": lambda x: mx.logsumexp(x, keepdims=True),
    "logcumsumexp": lambda x: x[:16].logcumsumexp(1, reverse=True),
    "var": lambda x: mx.var(x, 1, ddof=1),
    "std": lambda x: x.std(axis=[0]),
    "mean": lambda x: x.mean(-1, True),
    "sum": lambda x: mx.sum(x, (0,)),
    "prod": lambda x: mx.prod(1 + x / 64, 1),
    "min": lambda x: x.min(),
    "max": lambda x: mx.max(x, 0),
    "cumsum": lambda x: x.cumsum(1, inclusive=False),
    "cumprod": lambda x: mx.cumprod(1 + x / 64, 0),
    "cummin": lambda x: mx.cummin(x, 0, inclusive=False),
    "cummax": lambda x: mx.cummax(x, 1, reverse=True),
    "scaled_dot_product_attention": lambda x: attention(x, mask="causal", window_size=9),
    "cross_entropy": lambda x: mx.fast.cross_entropy(x[:8], PICKS),
    "gated_delta_update": delta,
    "rms_norm": lambda x: mx.fast.rms_norm(x[:3], x[3], 1e-5),
    "layer_norm": lambda x: mx.fast.layer_norm(x[:3], None, x[3], eps=1e-5),
    "rope": lambda x: nn.RoPE(32, traditional=True)(x[:6].reshape(2, 3, 8, 64), PICKS[:2]),
    "silu": lambda x: nn.SiLU()(x),
    "sigmoid": lambda x: nn.sigmoid(x),
    "softplus": lambda x: nn.softplus(x),
    "gelu": lambda x: nn.GELU()(x),
    "gelu_approx": lambda x: nn.gelu_approx(x),
}


@pytest.fixture(autouse=True)
def without_a_cpp_compiler(request):
    """MLX would run one for a second on each compiled function."""
    if "compile" not in request.node.name:
        mx.disable_compile()
    yield
    mx.enable_compile()


def first_of(results):
    return id(results if isinstance(results, mx.array) else results[0])


@pytest.mark.parametrize("function", [steelkit.mlx.accelerate, steelkit.mlx.restore])
def test_the_examples_run(function):
    [example] = doctest.DocTestFinder().find(function, globs={})
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted > failed == 0


def test_each_rule_has_a_call():
    assert {name for _, name in RULES} <= CALLS.keys()


@pytest.mark.parametrize("name", CALLS)
def test_a_function_is_ours_and_gives_what_mlx_does(runs, name):
    xs = [normal(512, 512), normal(512, 512)]  # the second takes the shortcut
    for want, got in zip(*both(lambda: [*map(CALLS[name], xs)]), strict=True):
        assert_same(want, got)
        assert first_of(got) in [*map(first_of, runs)]


@pytest.mark.parametrize("name", ["addmm", "quantized_matmul", "rope", "cross_entropy", "gelu"])
def test_halves_keep_their_dtype(runs, name):
    """MLX rounds each step to the half, and some sums too."""
    want, got = both(CALLS[name], normal(512, 512, dtype=mx.float16))
    assert_same(want, got, tolerance=2**-7)
    assert got is runs[-1]


@pytest.mark.parametrize(
    "name", ["sum", "min", "max", "cummin", "cummax", "softmax", "logsumexp", "logcumsumexp", "var"]
)
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_values_that_are_not_finite(name, value):
    x = normal(512, 512)
    x[3], x[5, 7] = value, value
    assert_same(*both(lambda: getattr(mx, name)(x, axis=1)))


@pytest.mark.parametrize(
    "options",
    [
        {"mask": KEPT},
        {"mask": KEPT & (mx.arange(16) != 3)[:, None]},
        {"mask": mx.where(KEPT & (mx.arange(16) != 3)[:, None], 0.0, -math.inf)},
        {"mask": KEPT & (mx.arange(16) != 3)[:, None], "sinks": mx.arange(4.0)},
        {"mask": KEPT, "window_size": 1},
    ],
    ids=["bools", "no key", "no key, added", "no key, sinks", "window"],
)
def test_masks_mean_what_they_do_in_mlx(options):
    assert_same(*both(lambda x: attention(x, **options), normal(512, 512)))


def test_causal_attention_with_more_queries_than_keys():
    q, k = normal(1, 1, 64, 32), normal(1, 1, 32, 32)
    assert_same(
        *both(lambda: mx.fast.scaled_dot_product_attention(q, k, k, scale=1, mask="causal"))
    )


@settings(max_examples=15, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(*[st.integers(0, 2)] * 2, st.sampled_from([0.5, 2.0])), max_size=6))
def test_one_signature_with_other_layouts_numbers_and_repeats(steps):
    x, c = normal(64, 128), normal(64)
    square = [x[:, :64], x[:, 64:], x[:, :64].T]
    steelkit.mlx.accelerate()
    for first, second, alpha in steps:
        a, b = square[first], square[second]
        want = alpha * np.array(a, np.float64) @ np.array(b, np.float64) + np.array(c)
        assert_same(mx.array(want), mx.addmm(c, a, b, alpha))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x[:2, :8] @ x[:8, :8],
        lambda x: (x * 9).astype(mx.int32).sum(),
        lambda x: x[:4].astype(mx.complex64) @ x,
        lambda x: mx.var(x, correction=1),
        lambda x: mx.sum(x, np.int64(1)),
        lambda x: mx.quantize(x)[1],
        lambda x: mx.fast.rms_norm(x.astype(mx.bfloat16), x[0], 1e-5),
        lambda x: mx.fast.cross_entropy(x[:8], mx.full(8, -100)),
        lambda x: mx.gather_mm(x[:8, None], experts(x).mT, None, PICKS, sorted_indices=True),
    ],
    ids=["small", "int", "complex", "keyword", "numpy", "quantize", "mixed", "target", "unsorted"],
)
def test_what_we_do_not_take_is_left_to_mlx(call):
    x = normal(512, 512)
    want, got = both(call, x)
    assert_same(want, got, tolerance=0)
    assert_same(want, call(x), tolerance=0)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x @ x[:5],
        lambda x: x @ None,
        lambda x: mx.matmul(x, x, epilogue=None),
        lambda x: mx.sum(x, stream="cpu"),
        lambda x: mx.fast.rope(x[None], 64, base=1e4),
        lambda x: attention(x.astype(mx.float16), mask=mx.zeros((16, 64))),
    ],
    ids=["shapes", "None", "our keyword", "stream", "missing keywords", "wide mask"],
)
def test_what_mlx_refuses_gets_its_error(call):
    def error(x):
        with pytest.raises((TypeError, ValueError)) as caught:
            call(x)
        return caught.type, str(caught.value)

    stock, accelerated = both(error, normal(512, 512))
    assert accelerated == stock


def layer(x):
    return nn.silu(mx.fast.rms_norm(x @ x.T, None, 1e-5)).sum()


@pytest.mark.parametrize(
    "transformed",
    [
        lambda x: mx.grad(layer)(x),
        lambda x: mx.grad(mx.checkpoint(layer))(x),
        lambda x: mx.grad(lambda gain: gain * layer(x))(mx.array(1.0)),
        lambda x: mx.jvp(layer, [x], [x])[1],
        lambda x: mx.vjp(nn.silu, [x], [x])[1],
        lambda x: mx.vmap(layer)(x[None]),
        lambda x: mx.vmap(nn.silu)(x),
        lambda x: mx.compile(lambda y: y @ y.T)(x),
    ],
    ids=["grad", "checkpoint", "constant", "jvp", "vjp", "vmap", "named vmap", "compile"],
)
def test_transforms_get_mlx_after_a_call_of_ours(runs, transformed):
    x = normal(64, 64)
    want = transformed(x)
    steelkit.mlx.accelerate()
    layer(x)
    assert runs
    runs.clear()
    assert_same(want, transformed(x), tolerance=0)
    assert not runs


def test_a_transform_is_seen_when_mlx_may_compile(runs):
    steelkit.mlx.accelerate()
    x = normal(64, 64)
    assert (x @ x) is runs[-1]
    assert_same(mx.ones((64, 64)) @ x.T, mx.grad(lambda y: (y @ x).sum())(x))


def test_a_compiled_function_of_steelkit_gets_real_arrays_from_mlx():
    steelkit.mlx.accelerate()
    w = normal(64, 64)
    step = sk.compile(lambda x: sk.matmul(x, mx.tanh(w @ w)))
    assert_same(w @ mx.tanh(w @ w), step(w))


def test_only_the_cpus_streams_are_ours(runs, monkeypatch):
    steelkit.mlx.accelerate()
    x = normal(64, 64)
    for stream in (None, mx.cpu, mx.Device(mx.cpu), mx.new_stream(mx.cpu)):
        assert mx.matmul(x, x, stream=stream) is runs[-1]
    monkeypatch.setattr(mx, "default_device", lambda: mx.Device(mx.gpu))
    assert (x @ x) is not runs[-1]


def test_other_threads_are_accelerated(runs):
    steelkit.mlx.accelerate()
    results = []
    thread = threading.Thread(target=lambda: results.append(mx.ones((64, 64)) @ mx.ones((64, 64))))
    thread.start()
    thread.join()
    assert results[0] is runs[-1]
    assert (results[0] == 64).all()


def test_restore_puts_everything_back(runs):
    places = [*RULES, (activations.COMPILED, "__call__")]
    before = [vars(owner)[name] for owner, name in places]
    for _ in range(2):
        steelkit.mlx.accelerate()
    imported = mx.matmul
    for _ in range(2):
        steelkit.mlx.restore()
    assert all(vars(owner)[name] is x for (owner, name), x in zip(places, before, strict=True))
    assert (imported(mx.ones((64, 64)), mx.ones((64, 64))) == 64).all()
    assert not runs


def test_an_activation_is_known_by_more_than_its_name():
    module = {"__name__": "mlx_lm.models.clamped", "mx": mx, "nn": nn}
    exec("@mx.compile\ndef swiglu(gate, x): return nn.silu(mx.minimum(gate, 30)) * x", module)
    assert_same(*both(module["swiglu"], 50 * normal(64, 64), normal(64, 64)))


def test_a_quantized_model_of_mlx_lm_has_its_logits(runs):
    llama = pytest.importorskip("mlx_lm.models.llama")
    model = llama.Model(llama.ModelArgs("llama", 256, 2, 512, 4, 1e-5, 300, num_key_value_heads=2))
    nn.quantize(model)

    def logits():
        cache = model.make_cache()
        steps = [mx.arange(40)[None], mx.array([[7]]), mx.array([[9]])]
        return [model(tokens, cache) for tokens in steps]

    want, got = both(logits)
    assert_same(want, got, tolerance=1e-4)
    assert got[-1] is runs[-1]
    assert sum(x.shape == (1, 40, 512) for x in runs) >= 2 * 3  # the gate, up and swiglu
