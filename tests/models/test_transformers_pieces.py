"""Accelerated norms, rotations, MLPs, experts, recurrences and losses, against stock."""

import contextlib
import copy
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
from support.architectures import builder
from support.backends import has_gpu
from support.models import (
    assert_agree,
    batch,
    counted_pieces,
    generated_logits,
    take_every_call,
    tiny,
)
from torch import nn
from torch.nn.utils import parametrize
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

import steelkit as sk
from steelkit._models.transformers import decoding
from steelkit._models.transformers.loss import LazyLogits
from steelkit.torch import accelerate, quantize, restore

PIECES = {
    "llama": {"Norm", "Rotation", "Gate"},
    "gemma2": {"Norm", "Rotation", "Gate"},
    "gpt_oss": {"Norm", "Rotation", "Experts"},
    "mamba": {"Norm", "Convolution", "SelectiveScan"},
    "mamba2": {"Norm", "Convolution", "ChunkScan"},
    "qwen3_next": {"Norm", "Rotation", "Gate", "Experts", "Convolution", "DeltaRule"},
}


@pytest.fixture(autouse=True)
def _every_call(monkeypatch):
    take_every_call(monkeypatch)


def pair(name):
    """Norms begin with weights of 1 or 0, which would hide a wrong one."""
    stock = builder(name)()
    with torch.no_grad():
        for weight in stock.parameters():
            weight += 0.2 * torch.randn_like(weight) * (weight.ndim == 1)
    return stock, accelerate(copy.deepcopy(stock))


def labelled():
    inputs = batch(padded=False)
    return inputs | {"labels": inputs["input_ids"].masked_fill(inputs["input_ids"] < 20, -100)}


def gradients(model, loss, **options):
    found = torch.autograd.grad(loss, [*model.parameters()], allow_unused=True, **options)
    return torch.cat([x.flatten() for x in found if x is not None])


@pytest.mark.parametrize("name", PIECES)
def test_each_piece_runs_on_our_kernels_and_gives_stock_results(name):
    stock, ours = pair(name)
    with counted_pieces() as pieces:
        got = ours(**labelled(), use_cache=False)
    want = stock(**labelled(), use_cache=False)
    assert pieces >= PIECES[name]
    assert_agree(got.loss, want.loss)
    assert_agree(gradients(ours, got.loss), gradients(stock, want.loss))
    assert_agree(generated_logits(ours, batch()), generated_logits(stock, batch()))


@pytest.mark.skipif(not has_gpu(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_next"])
def test_on_a_gpu(name):
    def results(model):
        inputs = {key: x.repeat(2, 1).cuda() for key, x in labelled().items()}
        loss = model.cuda()(**inputs, use_cache=False).loss
        del inputs["labels"]
        return loss, gradients(model, loss), generated_logits(model, inputs)

    for got, want in zip(*map(results, pair(name)[::-1]), strict=True):
        assert_agree(got, want)


@pytest.mark.parametrize("name", ["llama", "mamba", "qwen3_next"])
def test_second_derivatives(name):
    def second(model):
        model.set_attn_implementation("eager")
        model.set_experts_implementation("eager")
        first = gradients(model, model(**labelled(), use_cache=False).loss, create_graph=True)
        return gradients(model, first.square().sum())

    stock, ours = pair(name)
    assert_agree(second(ours), second(stock))


@pytest.mark.parametrize("is_autocast", [False, True])
def test_results_keep_their_dtypes(is_autocast):
    def dtypes(model):
        seen = []
        for module in model.modules():
            if not module._modules and "Norm" not in type(module).__name__:
                continue
            module.register_forward_hook(lambda _, __, y: seen.append(getattr(y, "dtype", None)))
        with torch.autocast("cpu", enabled=is_autocast):
            (model if is_autocast else model.bfloat16())(**labelled()).loss.backward()
        return seen, [x.grad.dtype for x in model.parameters()]

    stock, ours = pair("qwen3_next")
    assert dtypes(ours) == dtypes(stock)


def test_a_module_is_known_by_more_than_its_name(capsys, monkeypatch):
    from transformers.models.zamba2.modeling_zamba2 import Zamba2RMSNormGated

    monkeypatch.setenv("STEELKIT_DEBUG", "1")
    x, gate = torch.randn(2, 3, 12)
    for groups, is_taken in ((12, True), (4, False)):
        stock = Zamba2RMSNormGated(12, groups)
        with counted_pieces() as pieces:
            assert_agree(accelerate(copy.deepcopy(stock))(x, gate=gate), stock(x, gate))
        assert bool(pieces) is is_taken
    accelerate(nn.Sequential(nn.Linear(2, 2), nn.Tanh()))
    printed = capsys.readouterr().err
    assert "Zamba2RMSNormGated is left alone: no formula gives its results" in printed
    assert "1 AcceleratedLinear: taken" in printed and "1 Tanh: left alone" in printed


@torch.no_grad()
def test_later_changes_to_a_module_are_followed():
    x, seen = torch.randn(1, 2, 64), []
    norm = accelerate(LlamaRMSNorm(64))
    norm(x)
    norm.variance_epsilon = 3.0
    assert_agree(norm(x), LlamaRMSNorm.forward(norm, x))

    mlp = accelerate(LlamaMLP(tiny("llama").config))
    for activation in (nn.SiLU(), nn.GELU("tanh"), nn.Tanh()):
        mlp.act_fn = activation
        assert_agree(mlp(x), LlamaMLP.forward(mlp, x))
    mlp.act_fn = nn.SiLU()
    for child in mlp.children():
        with child.register_forward_hook(lambda module, *_: seen.append(module)):
            mlp(x)
    assert seen == [*mlp.children()]


def test_a_later_patch_of_a_function_is_called(monkeypatch):
    stock, ours = pair("llama")
    greedy_logits(ours)
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, k))
    assert_agree(greedy_logits(ours), greedy_logits(stock))


def test_a_token_for_no_expert():
    stock, ours = (model.model.layers[0].mlp.experts for model in pair("qwen3_moe"))
    stock.config._experts_implementation = ours.config._experts_implementation = "eager"
    given = torch.randn(2, 64), torch.tensor([[0, 4], [3, 1]]), torch.rand(2, 2)
    assert_agree(ours(*given), stock(*given))


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, dy: 2 * dy)


@pytest.mark.parametrize("use", [torch.sin, Doubled.apply, lambda x: x.float()[:, 3]])
def test_logits_beside_a_loss_are_made_when_they_are_read(use):
    def both(model):
        output = model(**labelled(), num_items_in_batch=7)
        return gradients(model, output.loss + use(output.logits).mean())

    stock, ours = pair("llama")
    assert_agree(both(ours), both(stock))


def test_logits_outlast_a_step_of_the_optimizer():
    stock, ours = pair("llama")
    ours.lm_head.weight.data = stock.lm_head.weight.data.clone()
    inputs = {name: x.repeat(2, 1) for name, x in labelled().items()}
    output = ours(**inputs)
    output.loss.backward()
    torch.optim.SGD(ours.parameters(), 1.0).step()
    assert type(output.logits) is LazyLogits and output.logits.array is None
    assert_agree(output.logits, stock(**inputs).logits)
    assert type(ours(inputs["input_ids"]).logits) is torch.Tensor


@contextlib.contextmanager
def counted_tapes():
    """A list that gets, for each tape that is recorded, whether it can be replayed."""
    found, record = [], decoding._Recording.__init__

    def counted(self, *arguments):
        record(self, *arguments)
        found.append(self.replay is not None)

    with mock.patch.object(decoding._Recording, "__init__", counted):
        yield found


def greedy_logits(model):
    return generated_logits(model, batch(padded=False))


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3", "granite"])
def test_a_layer_decodes_from_one_tape(name):
    stock, ours = pair(name)
    with counted_tapes() as tapes:
        for _ in range(2):
            assert_agree(greedy_logits(ours), greedy_logits(stock))
    assert tapes == [True, True]


def test_so_does_a_quantized_one():
    stock = quantize(pair("llama")[0])
    with counted_tapes() as tapes:
        assert_agree(greedy_logits(accelerate(copy.deepcopy(stock))), greedy_logits(stock))
    assert tapes == [True, True]


def _halve(module, _, y):
    return y / 2


CHANGES = {
    "values": lambda x: x.mlp.up_proj.weight.data.mul_(2),
    "parameter": lambda x: setattr(x.mlp.up_proj, "weight", nn.Parameter(torch.eye(64))),
    "bias": lambda x: setattr(x.self_attn.o_proj, "bias", nn.Parameter(torch.ones(64))),
    "attribute": lambda x: setattr(x.self_attn, "scaling", 3.0),
    "child": lambda x: setattr(x, "input_layernorm", nn.Tanh()),
    "hook in the MLP": lambda x: x.mlp.up_proj.register_forward_hook(_halve),
    "hook": lambda x: x.self_attn.v_proj.register_forward_hook(_halve),
    "forward": lambda x: setattr(x.mlp, "forward", torch.sin),
    "parametrization": lambda x: parametrize.register_parametrization(
        x.self_attn.k_proj, "weight", nn.Tanh()
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_tape_follows_changes_to_its_layer(change):
    stock, ours = pair("llama")
    greedy_logits(ours)
    for model in (stock, ours):
        CHANGES[change](model.model.layers[1])
    assert_agree(greedy_logits(ours), greedy_logits(stock))


def test_a_tape_keeps_nothing_alive():
    ours = pair("llama")[1]
    greedy_logits(ours)
    layer = ours.model.layers[0]
    weight, whole = weakref.ref(layer.mlp.up_proj.weight), weakref.ref(layer)
    layer.mlp.up_proj.weight = None
    gc.collect()
    assert weight() is None
    del ours, layer
    gc.collect()
    assert whole() is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3_text"])
@torch.no_grad()
def test_batch_invariance(name, dtype, monkeypatch):
    monkeypatch.undo()  # the setting itself must have every call taken
    model, tokens = pair(name)[1].to(dtype), batch(padded=False)["input_ids"][:, :5].repeat(4, 1)
    with sk.batch_invariant():
        among, alone = model(tokens).logits[:1], model(tokens[:1]).logits
        options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
        decoded = model.generate(tokens[:1, :3], min_new_tokens=2, pad_token_id=0, **options)
        assert torch.equal(among, alone)
        assert torch.equal(model(decoded.sequences).logits[:, 3].float(), decoded.logits[1])


def test_copies_and_restoring():
    stock, ours = pair("qwen3_next")
    again = pickle.loads(pickle.dumps(ours))
    with counted_pieces() as pieces:
        assert_agree(again(**labelled()).loss, stock(**labelled()).loss)
    assert pieces >= PIECES["qwen3_next"]
    restore(again)
    assert [*map(type, again.modules())] == [*map(type, stock.modules())]
    assert again.loss_function is stock.loss_function and not again._forward_pre_hooks
