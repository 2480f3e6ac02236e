"""`accelerate` on plain modules, and which calls it leaves alone."""

import doctest
import importlib.metadata
import subprocess
import sys

import pytest
import torch
from support.models import assert_agree, no_stock_code, take_every_call, twin
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.utils import parametrizations, prune
from transformers.pytorch_utils import Conv1D

import steelkit.torch
from steelkit import _models
from steelkit._models import speed
from steelkit._models.speed import AMX, PLAIN_X86, ZEN
from steelkit._runtime import program
from steelkit._runtime.cache import Cache
from steelkit.torch import accelerate, restore


@pytest.fixture
def every_call_is_ours(monkeypatch):
    take_every_call(monkeypatch)


@pytest.mark.usefixtures("every_call_is_ours")
class TestLayers:
    @pytest.mark.parametrize(
        "shape", [(3, 7, 32), (0, 32), pytest.param((32,), marks=pytest.mark.sweep)]
    )
    @torch.no_grad()
    def test_a_layer_follows_its_weights_however_they_change(self, shape):
        layer, x = accelerate(nn.Linear(32, 32)), torch.randn(shape)
        changes = [
            lambda: layer.weight.mul_(2),
            lambda: setattr(layer, "weight", nn.Parameter(torch.randn(32, 32))),
            lambda: setattr(layer.weight, "data", torch.randn(32, 32).T),
            lambda: setattr(layer, "bias", None),
        ]
        for change in changes:
            change()
            want = nn.functional.linear(x, layer.weight, layer.bias)
            with no_stock_code():
                torch.testing.assert_close(layer(x), want, rtol=0, atol=32 * 2**-23 * 32)

    def test_gradients_pass_hooks_and_operations_in_place(self):
        stock = nn.Sequential(nn.Linear(32, 1024), nn.ReLU(inplace=True))
        stock[0].register_forward_hook(lambda layer, inputs, out: out.add_(0.5))
        ours, x = accelerate(twin(stock)), torch.randn(1024, 32)  # a result in huge pages
        want = torch.autograd.grad(stock(x).square().sum(), [*stock.parameters()])
        with no_stock_code():
            got = torch.autograd.grad(ours(x).square().sum(), [*ours.parameters()])
        for pair in zip(got, want, strict=True):
            assert_agree(*pair)

    @torch.no_grad()
    def test_layers_that_compute_something_else_keep_doing_so(self):
        class Doubled(nn.Linear):
            def forward(self, x):
                return 2 * super().forward(x)

        class Quantized(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                out = super().__torch_function__(function, types, args, kwargs)
                return out.round() if function is nn.functional.linear else out

        patched, quantized, pruned, normed = (nn.Linear(32, 32) for _ in range(4))
        patched.forward = torch.sin
        layers = accelerate(nn.ModuleList([Doubled(32, 32), patched, quantized, pruned, normed]))
        assert (type(layers[0]), type(patched)) == (Doubled, nn.Linear)

        x = torch.randn(20, 32)
        quantized(x)  # so that a verdict is kept for a plain weight of this shape
        quantized.weight = nn.Parameter(quantized.weight.as_subclass(Quantized))
        prune.l1_unstructured(pruned, "weight", 0.5)
        parametrizations.weight_norm(normed)
        for layer in (quantized, pruned, normed):
            assert torch.equal(layer(x), nn.functional.linear(x, layer.weight, layer.bias))

    def test_what_we_cannot_do_is_left_to_pytorch(self):
        stock, x = nn.Linear(32, 32), torch.randn(20, 32)
        ours = accelerate(twin(stock))
        runs = [
            lambda layer: layer(x.to_sparse()),
            lambda layer: torch.vmap(layer)(x),
            lambda layer: torch.func.jvp(layer, (x,), (x,))[1],
            lambda layer: torch.fx.symbolic_trace(layer)(x),
            lambda layer: torch.jit.script(layer)(x),
            lambda layer: torch.jit.trace(layer, x)(x),
            lambda layer: layer.double()(x.double()),
        ]
        for run in runs:
            assert torch.equal(run(ours), run(stock))
        with pytest.raises(RuntimeError, match="same dtype"):
            ours(x)
        assert ours.to("meta")(x.double().to("meta")).is_meta

    @pytest.mark.parametrize("has_grad", [False, True])
    def test_a_bad_call_gets_pytorchs_error_and_an_odd_bias_its_result(self, has_grad):
        class Ignored(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                args = args[:2] if function is nn.functional.linear else args
                return super().__torch_function__(function, types, args, kwargs)

        layer, x = accelerate(nn.Linear(32, 32)).requires_grad_(has_grad), torch.randn(20, 32)
        layer(x)
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            layer(x[:, :31])
        layer.bias = nn.Parameter(layer.bias.as_subclass(Ignored), has_grad)
        assert torch.equal(layer(x), nn.functional.linear(x, layer.weight))

    @pytest.mark.parametrize("shape", [(3, 7, 32), (32,), (0, 32)])
    @pytest.mark.parametrize("kind", [nn.Linear, Conv1D])
    def test_gradients_reach_whichever_inputs_need_them(self, kind, shape):
        stock, x = kind(32, 32), torch.randn(shape)
        ours, inputs = accelerate(twin(stock)), [x, stock.weight, stock.bias]
        slope = torch.randn(shape)
        for needs in [(1, 1, 1), (1, 0, 0), (0, 1, 0), (0, 0, 1)]:
            wanted = [
                x
                for x, need in zip(inputs, needs, strict=True)
                if x.requires_grad_(need > 0).requires_grad
            ]
            with no_stock_code():
                got = torch.autograd.grad(ours(x), wanted, slope)
            torch.testing.assert_close(got, torch.autograd.grad(stock(x), wanted, slope))

    @pytest.mark.filterwarnings("ignore::DeprecationWarning")
    def test_models_can_be_scripted_before_and_after(self):
        stock = nn.Sequential(Conv1D(32, 32), torch.jit.script(nn.Linear(32, 32)))
        ours, x = accelerate(nn.Sequential(twin(stock[0]), stock[1])), torch.randn(20, 32)
        assert_agree(torch.jit.script(ours)(x), stock(x))
        assert type(restore(ours)[0]) is Conv1D

    @torch.no_grad()
    def test_multihead_attention_is_not_disturbed(self):
        stock, x = nn.MultiheadAttention(32, 2), torch.randn(5, 32)
        assert torch.equal(accelerate(twin(stock))(x, x, x)[0], stock(x, x, x)[0])


F32, BF16 = torch.float32, torch.bfloat16


@pytest.mark.parametrize(
    ("rival", "dtype", "side", "rows", "mode", "is_ours"),
    [
        (PLAIN_X86, F32, 576, 1, "inference", True),
        (PLAIN_X86, F32, 64, 512, "inference", False),
        (PLAIN_X86, torch.float64, 576, 512, "inference", False),
        (PLAIN_X86, F32, 576, 4096, "inference", True),
        (PLAIN_X86, F32, 1024, 4096, "training", False),
        (PLAIN_X86, BF16, 576, 4096, "inference", True),
        (PLAIN_X86, F32, 576, 64, "training", False),
        (PLAIN_X86, F32, 1024, 64, "training", True),
        (PLAIN_X86, BF16, 576, 8, "training", True),
        (PLAIN_X86, F32, 576, 1, "autocast", False),
        (PLAIN_X86, F32, 576, 512, "autocast", True),
        (ZEN, BF16, 576, 1, "inference", True),
        (ZEN, BF16, 1024, 1, "training", False),
        (ZEN, BF16, 576, 512, "inference", False),
        (ZEN, F32, 576, 4096, "inference", True),
        (AMX, torch.float16, 576, 512, "inference", False),
        (None, F32, 576, 1, "inference", False),
    ],
)
def test_the_rule_for_products(monkeypatch, rival, dtype, side, rows, mode, is_ours):
    monkeypatch.setattr(speed, "RIVAL", rival)
    weight = torch.empty(side, side, dtype=dtype, requires_grad=mode == "training")
    with torch.autocast("cpu", enabled=mode == "autocast"):
        tensors = torch.empty(rows, side, dtype=dtype), weight
        wins = speed.can_win_product(*tensors) and speed.wins_product(*tensors, rows, side**2)
    assert wins == is_ours


@pytest.mark.parametrize(
    ("rival", "dtype", "queries", "keys", "mode", "is_ours"),
    [
        (PLAIN_X86, F32, 1, 128, "inference", False),
        (PLAIN_X86, F32, 1, 512, "inference", True),
        (PLAIN_X86, BF16, 1, 512, "inference", True),
        (PLAIN_X86, BF16, 8, 8, "inference", False),
        (PLAIN_X86, F32, 32, 32, "inference", True),
        (PLAIN_X86, F32, 32, 32, "training", False),
        (PLAIN_X86, F32, 128, 128, "training", True),
        (ZEN, BF16, 512, 512, "inference", True),
        (AMX, BF16, 1, 512, "inference", True),
        (AMX, BF16, 512, 512, "inference", False),
        (None, F32, 512, 512, "inference", False),
    ],
)
def test_the_rule_for_attention(monkeypatch, rival, dtype, queries, keys, mode, is_ours):
    monkeypatch.setattr(speed, "RIVAL", rival)
    q = torch.empty(1, 9, queries, 64, dtype=dtype, requires_grad=mode == "training")
    k = torch.empty(1, 3, keys, 64, dtype=dtype)
    assert speed.wins_attention(q, k, k, "sdpa", queries > 1, False, False) == is_ours


@pytest.mark.parametrize(("hip", "is_ours"), [(None, True), ("7.0", False)])
def test_an_amd_gpu_with_hoppers_capability_is_left_alone(monkeypatch, hip, is_ours):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    with FakeTensorMode():
        q = torch.empty(1, 8, 4096, 128, dtype=BF16, device="cuda")
    for stock in ("sdpa", "eager"):
        assert speed.wins_attention(q, q, q, stock, True, False, False) == is_ours


@torch.no_grad()
def test_a_small_layer_runs_its_own_code(monkeypatch):
    monkeypatch.setattr(program, "_programs", Cache())
    with pytest.raises(pytest.fail.Exception, match="`forward` ran"), no_stock_code():
        accelerate(nn.Linear(8, 8))(torch.ones(8))


@pytest.mark.parametrize("function", [accelerate, restore])
def test_docstring_examples_and_bad_arguments(function):
    [example] = doctest.DocTestFinder().find(function, globs={})
    failed, attempted = doctest.DocTestRunner().run(example)
    assert (failed, attempted > 0) == (0, True)
    with pytest.raises(
        TypeError, match=f"{function.__name__}: expected a torch.nn.Module, got str"
    ):
        function("gpt2")


def test_nothing_else_is_public():
    assert steelkit.torch.__all__ == ["accelerate", "from_pretrained", "quantize", "restore"]


def test_an_old_transformers_is_left_alone_with_a_warning(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "4.57.1")
    with pytest.warns(UserWarning, match=r"transformers 4\.57\.1.* only nn\.Linear.* needs 5\.4"):
        assert not _models._has_transformers()


WITHOUT_FRAMEWORKS = """
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
try:
    import steelkit.torch
except ModuleNotFoundError as error:
    print(error)
del sys.modules["torch"]
import steelkit.torch, torch
print(steelkit.torch.accelerate(torch.nn.Linear(2, 2)))
"""


def test_it_names_the_extra_that_brings_torch_and_needs_no_transformers():
    command = [sys.executable, "-c", WITHOUT_FRAMEWORKS]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert 'pip install "steelkit[torch]"' in printed
    assert "AcceleratedLinear" in printed


@pytest.mark.parametrize("kind", [nn.Linear, Conv1D])
def test_a_patch_of_the_layers_class_holds(monkeypatch, kind):
    layer, x = accelerate(kind(32, 32)), torch.randn(2, 32)
    monkeypatch.setattr(kind, "forward", lambda self, x: 2 * x)
    assert torch.equal(layer(x), 2 * x)
