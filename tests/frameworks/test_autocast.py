"""Under torch.autocast, each function has the dtypes of PyTorch's matching op."""

import functools
import operator

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import steelkit as sk
from steelkit._frameworks.pytorch import autocast
from steelkit._ops.op import PUBLIC_OPS

pytestmark = [pytest.mark.gradients, pytest.mark.tensors, pytest.mark.large]

HALF = torch.bfloat16

# Ours and PyTorch's, on one square matrix.
LOWERED = {
    "matmul": (lambda x: sk.matmul(x, x), lambda x: x @ x),
    "addmm": (lambda x: sk.addmm(x, x, x), lambda x: torch.addmm(x, x, x)),
    "block_masked_mm": (lambda x: sk.block_masked_mm(x, x, mask_out=[[True]]), lambda x: x @ x),
    "attention": (
        lambda x: sk.scaled_dot_product_attention(*[x[None, None]] * 3),
        lambda x: scaled_dot_product_attention(*[x[None, None]] * 3),
    ),
}
FOLDS = ["sum", "prod", "cumsum", "cumprod", "softmax", "log_softmax", "logsumexp", "logcumsumexp"]
NORMS = ["rms_norm", "layer_norm"]


@pytest.fixture
def x(backend, rng):
    return backend.array(rng.uniform(0.5, 1.5, (16, 16)).astype("float32"))


def region(x, dtype=HALF):
    return torch.autocast(x.device.type, dtype)


@pytest.mark.parametrize("name", LOWERED)
def test_products_and_attention_have_the_dtype_of_pytorch(x, name):
    ours, theirs = LOWERED[name]
    before = ours(x)
    with region(x):
        assert ours(x).dtype == theirs(x).dtype == HALF
        assert ours(x.half()).dtype == theirs(x.half()).dtype == HALF
        assert ours(x.double()).dtype == theirs(x.double()).dtype == torch.float64
        with torch.autocast(x.device.type, enabled=False):
            assert torch.equal(ours(x), before)
    assert before.dtype == torch.float32
    assert torch.equal(ours(x), before)


def test_a_real_factor_is_not_rounded_beside_a_complex_one(x):
    z = x * 1j
    with region(x):
        got = sk.matmul(z, x)
    assert torch.equal(got, sk.matmul(z, x))


def test_the_dtype_is_that_of_the_region(x):
    for dtype in (HALF, torch.float16):
        with region(x, dtype):
            got = sk.matmul(x, x)
        torch.testing.assert_close(got, sk.matmul(x.to(dtype), x.to(dtype)), rtol=0, atol=0)


@pytest.mark.parametrize("name", FOLDS)
def test_folds_have_the_dtype_of_pytorch(x, name):
    with region(x):
        assert getattr(sk, name)(x.to(HALF), 1).dtype == getattr(torch, name)(x.to(HALF), 1).dtype


def in_float32(device):
    return [name for name, op in PUBLIC_OPS.items() if op.autocast in autocast.IN_FLOAT32[device]]


def test_a_norm_in_float32(x, monkeypatch):
    monkeypatch.setitem(autocast.IN_FLOAT32, "cpu", autocast.IN_FLOAT32["cuda"])
    half = x.to(HALF)
    with region(x):
        got = sk.layer_norm(half, x[0], None, 0.1)
    torch.testing.assert_close(got, sk.layer_norm(half.float(), x[0], None, 0.1))


@pytest.mark.parametrize("name", [name for name in in_float32("cuda") if name not in NORMS])
def test_a_fold_in_float32_is_not_rounded_to_a_half(x, name, monkeypatch):
    monkeypatch.setitem(autocast.IN_FLOAT32, "cpu", autocast.IN_FLOAT32["cuda"])
    half, exact = x.to(HALF).requires_grad_(), x.to(HALF).double().requires_grad_()
    with region(x):
        got = getattr(sk, name)(half, 1)
    want = getattr(torch, name)(exact, 1)
    torch.testing.assert_close(got, want.float(), rtol=16 * 2**-23, atol=0)  # 16 roundings

    weights = torch.rand_like(got)
    got.backward(weights)
    want.backward(weights.double())
    assert half.grad.dtype == HALF
    torch.testing.assert_close(half.grad.double(), exact.grad, rtol=2**-8, atol=1e-7)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_lists_are_those_of_pytorch(backend, device):
    def is_listed(name):
        op = f"aten::{name}.int" if name.endswith("softmax") else f"aten::{name}"
        return torch._C._dispatch_has_kernel_for_dispatch_key(op, f"Autocast{device.upper()}")

    names = [*FOLDS, *NORMS, "mean", "var", "min", "max", "cummin", "cummax"]
    listed = set(filter(is_listed, names))
    if device == "cuda" and torch.__version__ < "2.13":
        listed.add("rms_norm")  # 2.11 has yet to list it
    assert set(in_float32(device)) == listed


def test_what_is_left_alone(x):
    half = x.to(HALF)
    calls = [
        lambda: sk.matmul(x, x, out=torch.empty_like(x)),
        lambda: sk.matmul(x, x, dtype=torch.float32),
        lambda: sk.matmul(x, x.double()),
        lambda: sk.prod(half, 1, out=torch.empty_like(half[0])),
        lambda: sk.prod(half, 1, dtype=HALF),
        lambda: sk.prod(x.double(), 1),
        lambda: sk.prod(x.int(), 1),
        lambda: sk.reduce(operator.mul, half, 1, 1),
        lambda: sk.scan(operator.mul, half, 1, 1),
    ]
    for call in calls:
        with region(x):
            got = call()
        torch.testing.assert_close(got, call(), rtol=0, atol=0)


def test_operands_masks_and_sinks_keep_their_precision(x):
    """1000 + x is lost in bfloat16."""
    far, heads = 1000 + x, x[None, None]

    def product(x):
        return sk.matmul(x, x, epilogue=lambda p, far: p * (far - 1000), operands=(far,))

    def attention(x):
        return sk.scaled_dot_product_attention(x, x, x, mask=far, sinks=far[0, :1] + 4)

    for function, argument in ((product, x), (attention, heads)):
        with region(x):
            got = function(argument)
        torch.testing.assert_close(got, function(argument.to(HALF)), rtol=0, atol=0)


def test_gradients_have_their_inputs_dtypes_wherever_backward_runs(x):
    inputs = a, b, bias = [each.clone().requires_grad_() for each in (x, x.T, x[0])]
    layer = functools.partial(sk.matmul, epilogue=operator.add, operands=(bias,))
    want = torch.autograd.grad(layer(a.to(HALF), b.to(HALF)), inputs, x.to(HALF))
    with region(x):
        result = layer(a, b)
        inside = torch.autograd.grad(result, inputs, x.to(HALF), retain_graph=True)
    outside = torch.autograd.grad(result, inputs, x.to(HALF))
    assert [each.dtype for each in want] == [torch.float32] * 3
    torch.testing.assert_close((inside, outside), (want, want), rtol=0, atol=0)


def test_the_backward_of_a_call_made_outside_is_not_cast(x):
    result = sk.matmul(x.requires_grad_(), x)
    want = torch.autograd.grad(result, x, x, retain_graph=True)
    with region(x):
        torch.testing.assert_close(torch.autograd.grad(result, x, x), want, rtol=0, atol=0)


def test_another_devices_region_changes_nothing(x):
    other = "cpu" if x.is_cuda else "cuda"
    torch.set_autocast_enabled(other, True)
    try:
        assert sk.matmul(x, x).dtype == torch.float32
    finally:
        torch.set_autocast_enabled(other, False)
