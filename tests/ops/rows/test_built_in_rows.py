"""The norms, log_softmax, cross_entropy and rope."""

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16
from support.backends import swept
from support.gradients import check_two_orders
from support.layouts import transposed
from support.numerics import assert_close, assert_equal, sample, wide, widened
from support.rows import check_row_gradients, check_rows
from torch.nn import functional

import steelkit as sk

each_dtype = pytest.mark.parametrize("dtype", [np.float32, bfloat16, swept(np.float64)])

LARGE = (3, 150_000), (90, 50_257), (4500, 1000)

NORMS = {
    "rms_norm": (
        lambda x, w, b: sk.rms_norm(x, w, 1e-5),
        lambda x, w, b: functional.rms_norm(x, w.shape, w, 1e-5),
    ),
    "layer_norm": (
        lambda x, w, b: sk.layer_norm(x, w, b, 1e-5),
        lambda x, w, b: functional.layer_norm(x, w.shape, w, b, 1e-5),
    ),
    "bias alone": (
        lambda x, b, _: sk.layer_norm(x, None, b, 0.5),
        lambda x, b, _: functional.layer_norm(x, b.shape, None, b, 0.5),
    ),
    "log_softmax": (lambda x, w, b: sk.log_softmax(x), lambda x, w, b: x.log_softmax(-1)),
}


def _of_first(count, function):
    return lambda *xs: function(*xs, *[None] * (3 - count))


@pytest.mark.gradients
@each_dtype
@pytest.mark.parametrize("name", NORMS)
def test_norms_and_their_gradients(backend, rng, name, dtype):
    count = {"layer_norm": 3, "log_softmax": 1}.get(name, 2)
    inputs = [sample(rng, shape, dtype) for shape in ((3, 50, 264), 264, 264)[:count]]
    pair = [_of_first(count, function) for function in NORMS[name]]
    check_rows(backend, *pair, inputs)
    check_row_gradients(backend, rng, *pair, inputs)


@pytest.mark.every_library
def test_a_norm_has_the_dtype_of_x(backend, rng):
    inputs = [sample(rng, (4, 40), np.float16), sample(rng, 40), sample(rng, 40)]
    check_rows(backend, *NORMS["layer_norm"], inputs)


def test_layer_norm_far_from_zero(backend):
    x = np.tile(np.float32([1e6 - 1, 1e6 + 1]), (2, 4))
    assert_equal(backend.run(sk.layer_norm, x, None, None, 0.0), np.sign(x - np.float32(1e6)))


def test_log_softmax_of_extreme_rows(backend):
    x = np.float32([[-1e9, -1e9], [0, -np.inf], [1000, 0], [np.nan, 0], [-np.inf, -np.inf]])
    want = torch.tensor(wide(x)).log_softmax(-1).numpy()
    assert_close(backend.run(sk.log_softmax, x), want, 2e-7, np.float32)


def losses(targets, **options):
    def ours(logits):
        return sk.cross_entropy(logits, targets.tolist(), **options)

    def formula(logits):
        given = logits.flatten(0, -2), torch.tensor(targets).flatten()
        return functional.cross_entropy(*given, reduction="none", **options).view(targets.shape)

    return ours, formula


@pytest.mark.gradients
@each_dtype
@pytest.mark.parametrize(
    "shape",
    [(2, 9, 301), (50, 3), *(pytest.param(x, marks=pytest.mark.large) for x in LARGE)],
    ids=str,
)
def test_cross_entropy(backend, rng, shape, dtype):
    logits, targets = sample(rng, shape, dtype), rng.integers(0, shape[-1], shape[:-1])
    targets.flat[:3] = -100, 0, shape[-1] - 1
    check_rows(backend, *losses(targets), [logits], [widened(dtype)])
    check_row_gradients(backend, rng, *losses(targets), [logits])


@pytest.mark.parametrize("dtype", [np.uint8, np.int32])
def test_targets_of_any_integer_dtype_and_layout(backend, rng, dtype):
    logits, targets = sample(rng, (4, 6, 300)), transposed(rng.integers(0, 9, (4, 6)).astype(dtype))
    want = losses(targets.astype(int), ignore_index=5)[1](torch.tensor(wide(logits))).numpy()
    assert_close(
        backend.run(sk.cross_entropy, logits, targets, ignore_index=5), want, 4e-6, np.float32
    )


@pytest.mark.gradients
def test_an_ignored_row_may_hold_anything(backend):
    logits = np.float32([[np.nan, np.inf, 1], [0, 0, -np.inf]])
    ours, _ = losses(np.array([-100, 1]))
    assert_close(backend.run(ours, logits), [0, np.log(2)], 2e-7, np.float32)
    [gradient] = backend.gradients(ours, [logits], np.ones(2, np.float32))
    assert_close(gradient, [[0, 0, 0], [0.5, -0.5, 0]], 2e-7, np.float32)


@pytest.mark.gradients
@pytest.mark.parametrize("bad", [-1, 4, 1 << 32])
def test_a_target_out_of_range(backend, bad):
    logits, (ours, _) = np.zeros((2, 4), np.float32), losses(np.array([1, bad]))
    if not backend.uses_triton:
        for run in (backend.run, lambda f, x: backend.gradients(f, [x], np.ones(2, np.float32))):
            with pytest.raises(ValueError, match=f"cross_entropy: targets has {bad} at position 1"):
                run(ours, logits)
        return
    assert np.isnan(backend.run(ours, logits)).tolist() == [False, True]
    [gradient] = backend.gradients(ours, [logits], np.ones(2, np.float32))
    assert np.isnan(gradient).all(1).tolist() == [False, True]


def rotated(a, dims, traditional=False, base=None, scale=1.0, offset=0, freqs=None):
    freqs = base ** (torch.arange(0, dims, 2).double() / dims) if freqs is None else freqs
    offset = torch.as_tensor(offset).reshape(-1, *[1] * (a.ndim - 1))
    angles = (torch.arange(a.shape[-2]).double()[:, None] + offset) * scale / freqs
    first, second = (slice(0, dims, 2), slice(1, dims, 2))
    if not traditional:
        first, second = slice(dims // 2), slice(dims // 2, dims)
    out, x, y = a.clone(), a[..., first], a[..., second]
    out[..., first] = x * angles.cos() - y * angles.sin()
    out[..., second] = x * angles.sin() + y * angles.cos()
    return out


@pytest.mark.gradients
@each_dtype
@pytest.mark.parametrize(
    ("dims", "options"),
    [
        (64, {"base": 1e4}),
        (24, {"base": 5e5, "traditional": True, "offset": 1_000_000}),
        (32, {"base": 100.0, "scale": 0.25, "offset": [7, -2]}),
    ],
    ids=["whole", "traditional", "offsets"],
)
def test_rope(backend, rng, dims, options, dtype):
    if dtype is np.float64 and "traditional" in options:  # the reference would round such angles
        options = options | {"offset": 1}
    pair = [lambda a, f=f: f(a, dims, **options) for f in (sk.rope, rotated)]
    inputs = [sample(rng, (2, 19, 3, 64), dtype).swapaxes(1, 2)]
    check_rows(backend, *pair, inputs)
    check_row_gradients(backend, rng, *pair, inputs)


@pytest.mark.gradients
def test_rope_with_freqs(backend, rng):
    pair = [lambda a, freqs, f=f: f(a, 6, freqs=freqs, offset=2) for f in (sk.rope, rotated)]
    inputs = [sample(rng, (5, 8)), np.float32([1, 3, 20])]
    check_rows(backend, *pair, inputs)
    check_two_orders(backend, pair[0], *inputs)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: sk.rms_norm(x, x[0, :, :1], 0.1), r"weight has shape \(3, 1\), .* needs \(4,\)"),
        (lambda x: sk.layer_norm(x, None, x[0, 0, :3], 0.1), r"layer_norm: bias has shape \(3,\)"),
        (lambda x: sk.rms_norm(x.astype(int), None, 0.1), "needs floats"),
        (lambda x: sk.rms_norm(x, None, None), "eps must be a real number"),
        (lambda x: sk.log_softmax(x * 1j), "needs real numbers"),
        (lambda x: sk.cross_entropy(x, x[..., 0]), r"float64 .* need integers of shape \(2, 3\)"),
        (lambda x: sk.cross_entropy(x, [0, 1]), r"shape \(2,\), but logits of shape \(2, 3, 4\)"),
        (lambda x: sk.cross_entropy(x[0, :, :0], [0] * 3), "some classes"),
        (lambda x: sk.rope(x, 4), "exactly one of base and freqs"),
        (lambda x: sk.rope(x, 3, base=9), "dims must be even, and from 2 to 4, got 3"),
        (lambda x: sk.rope(x, 4, base=0), "base must be positive"),
        (lambda x: sk.rope(x, 4, freqs=[1.0]), r"freqs has shape \(1,\), but needs \(2,\)"),
        (lambda x: sk.rope(x, 4, base=9, offset=[1, 2, 3]), "one for each member of the batch"),
        (lambda x: sk.rope(x, 4, base=9, offset=0.5), "must be an integer"),
        (lambda x: sk.rope(x[0, 0], 4, base=9), "an axis of positions"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((2, 3, 4)))
