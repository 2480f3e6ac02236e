"""float8 as a storage dtype: every function reads it, and `dtype=` stores it."""

import operator

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo, float8_e4m3fn, float8_e5m2
from support.backends import BACKENDS, flatten
from support.numerics import FLOAT8, assert_close, assert_equal, dot_error, sample, wide
from support.refusals import assert_refused

import steelkit as sk


@pytest.fixture(autouse=True)
def has_float8(request):
    if "backend" in request.fixturenames and request.getfixturevalue("backend").name == "mlx":
        pytest.skip("MLX has no float8")


def same(x):
    return x


def every_value(dtype):
    return np.arange(256, dtype=np.uint8).view(dtype)


def rounded(x, dtype):
    """By a search for the nearest finite value. Those with an even code win ties."""
    values = wide(every_value(dtype)[:128])
    values = values[np.isfinite(values)]
    size = np.minimum(abs(wide(x)), values[-1])
    above = np.searchsorted(values, np.nan_to_num(size)).clip(1)
    lead = (size - values[above - 1]) - (values[above] - size)
    nearest = values[above - ((lead < 0) | ((lead == 0) & (above % 2 == 1)))]
    beyond = np.inf if dtype == float8_e5m2 else np.nan
    return np.copysign(np.select([np.isnan(x), np.isinf(x)], [np.nan, beyond], nearest), wide(x))


def assert_stored(got, want, dtype):
    assert got.dtype == dtype
    assert_equal(wide(got), want)
    assert (np.signbit(wide(got)) == np.signbit(want))[~np.isnan(want)].all()


def check_conversions(backend, dtype, source):
    values = every_value(dtype)
    assert_stored(backend.run(sk.map, same, values, dtype=source), wide(values), source)
    finite = np.unique(wide(values)[np.isfinite(wide(values))])
    ties = ((finite[1:] + finite[:-1]) / 2).astype(source)
    odd = [0.0, -0.0, np.inf, -np.inf, np.nan, finfo(source).max, -1.08 * finite[-1], 1e-30]
    near = (np.nextafter(ties, source(end)) for end in (np.inf, -np.inf))
    x = np.concatenate([finite.astype(source), ties, *near, np.array(odd).astype(source)])
    assert_stored(backend.run(sk.map, same, x, dtype=dtype), rounded(x, dtype), dtype)


@pytest.mark.every_library
@pytest.mark.parametrize("dtype", FLOAT8)
@pytest.mark.parametrize("source", [np.float16, np.float32, np.float64])
def test_every_value_and_every_tie(backend, dtype, source):
    check_conversions(backend, dtype, source)


@pytest.mark.parametrize("dtype", FLOAT8)
def test_without_conversion_instructions(monkeypatch, dtype):
    BACKENDS["sse2"].prepare(monkeypatch)
    check_conversions(BACKENDS["sse2"], dtype, np.float32)


@pytest.mark.parametrize("dtype", FLOAT8)
def test_casts_of_constants_integers_and_the_other_float8(backend, dtype):
    for x in (np.int32([0, -3, 17, 1 << 30]), *map(every_value, FLOAT8)):
        assert_stored(backend.run(sk.map, same, x, dtype=dtype), rounded(wide(x), dtype), dtype)
    x = np.float32([1e9, 0.3, -np.inf])
    got = backend.run(sk.map, lambda x: (sk.math.cast(x, dtype), x * 0 + 1), x)
    assert_equal(got[0], rounded(x, dtype), np.float32)
    assert_equal(sk.math.cast(x, dtype), rounded(x, dtype), np.float32)
    got = backend.run(sk.map, lambda x: 1e9, x, dtype=dtype)
    assert_stored(got, np.full(3, float(finfo(dtype).max)), dtype)


PICKS = np.int32([1, 0, 1, 1])
ALONG_AN_AXIS = ["sum", "prod", "max", "minmax", "argmin", "any", "logsumexp", "softmax", "mean"]
ALONG_AN_AXIS += ["log_softmax", "std", "cumsum", "cummin", "logcumsumexp"]
CALLS = {
    **{name: lambda x, _, name=name: getattr(sk, name)(x, -1) for name in ALONG_AN_AXIS},
    "map": lambda x, _: sk.map(operator.mul, x, x),
    "rowwise": lambda x, _: sk.rowwise(lambda x: x - sk.math.max(x), x),
    "reduce": lambda x, _: sk.reduce(operator.add, x, 0, 0),
    "scan": lambda x, _: sk.scan(operator.add, x, 0, 0),
    "layer_norm": lambda x, _: sk.layer_norm(x, x[0, 0], x[0, 1], 1e-5),
    "rope": lambda x, _: sk.rope(x, 32, base=100.0),
    "cross_entropy": lambda x, picks: sk.cross_entropy(x[0, :4], picks),
    "linear_cross_entropy": lambda x, picks: sk.linear_cross_entropy(x[0, :4], x[1], picks),
    "addmm": lambda x, _: sk.addmm(x[0, 0, :40], x[0], x[1].T),
    "block_masked_mm": lambda x, _: sk.block_masked_mm(x[0], x[1].T, 32, x[2, :2, :2]),
    "masked gemv": lambda x, _: sk.block_masked_mm(x[0], x[1, 0], 32, None, x[2, :2, :2]),
    "matmul_reduce": lambda x, _: sk.matmul_reduce(x[0], x[1].T, np.maximum, -np.inf),
    "gather_mm": lambda x, picks: sk.gather_mm(x[:, :1, :40], x, None, picks),
    "segmented_mm": lambda x, _: sk.segmented_mm(x[0], x[1].T, [[0, 7], [7, 64]]),
    "quantize": lambda x, _: sk.quantize(x),
    "attention": lambda x, _: sk.scaled_dot_product_attention(
        x[None], x[None], x[None], mask=x[0, :, :40], sinks=x[:, 0, 0]
    ),
    "score_mod": lambda x, _: sk.scaled_dot_product_attention(
        *[x[None]] * 3, score_mod=lambda s, b, h, i, j, t: s + t[i, j], operands=(x[0],)
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_every_function_reads_it_as_it_would_bfloat16(backend, rng, name):
    """Sums may be taken in another order, and so be rounded to the next bfloat16."""
    x = sample(rng, (4, 40, 64), FLOAT8[len(name) % 2])
    got, want = (flatten([backend.run(CALLS[name], y, PICKS)]) for y in (x, x.astype(bfloat16)))
    for each, wanted in zip(got, want, strict=True):
        assert each.dtype == wanted.dtype
        np.testing.assert_allclose(wide(each), wide(wanted), rtol=2**-7, atol=2**-9)


@pytest.mark.parametrize("other", [*FLOAT8, np.int8, np.float16, bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("rows", [1, 70])
def test_products_take_the_dtype_of_any_other_float(backend, rng, other, rows):
    a, b = sample(rng, (rows, 300), other), sample(rng, (130, 300), float8_e4m3fn).T
    dtype = bfloat16 if np.dtype(other).itemsize == 1 else other
    error = dot_error(a, b, dtype)
    if backend.uses_triton and other in FLOAT8:
        error = 1e-3 * (abs(wide(a)) @ abs(wide(b)))
    assert_close(backend.run(sk.matmul, a, b), wide(a) @ wide(b), error, dtype)


@pytest.mark.parametrize("dtype", FLOAT8)
def test_a_product_is_stored_in_it(backend, rng, dtype):
    a, b = (rng.integers(-40, 40, shape).astype(bfloat16) for shape in [(130, 64), (64, 256)])
    got = backend.run(sk.matmul, a, b, dtype=dtype)
    assert_equal(wide(got), rounded(wide(a) @ wide(b), dtype))


@pytest.mark.gradients
@pytest.mark.parametrize("name", ["map", "layer_norm", "addmm", "gather_mm", "attention"])
def test_a_gradient_is_rounded_to_it_once(backend, rng, name):
    def function(*xs):
        if name == "layer_norm":
            return sk.layer_norm(*xs, None, 1e-5)
        if name == "attention":
            return sk.scaled_dot_product_attention(*xs)
        if name == "gather_mm":
            return sk.gather_mm(*xs, None, PICKS.tolist())
        return sk.map(operator.mul, *xs) if name == "map" else sk.addmm(*xs)

    shapes = {
        "layer_norm": [(40, 64), (64,)],
        "attention": [(1, 2, 40, 32)] * 3,
        "gather_mm": [(4, 1, 40), (2, 40, 64)],
        "map": [(40, 64), (64,)],
        "addmm": [(40, 40)] * 3,
    }[name]
    inputs = [sample(rng, shape, float8_e4m3fn) for shape in shapes]
    seed = sample(rng, backend.run(function, *inputs).shape, bfloat16)
    wanted = backend.gradients(function, [*map(wide, inputs)], wide(seed))
    for got, want in zip(backend.gradients(function, inputs, seed), wanted, strict=True):
        # Attention's results and weights are rounded to bfloat16 on the way.
        assert_close(got, want, 2**-7 * abs(want).max() * (name == "attention") + 1e-5, got.dtype)
        assert got.dtype == float8_e4m3fn


def test_mlx_cannot_store_it():
    x = pytest.importorskip("mlx.core").ones(3)
    assert_refused(ValueError, ["MLX", "float8_e5m2"], sk.map, same, x, dtype=float8_e5m2)
