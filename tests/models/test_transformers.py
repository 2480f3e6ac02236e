"""Whole models of transformers, accelerated or with attn_implementation="steelkit"."""

import copy
import io
import json
import pickle
import sys
import types
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from support.backends import has_gpu, swept
from support.models import (
    PADDING,
    SIZES,
    assert_agree,
    batch,
    counted_attention,
    forbidden,
    generated_logits,
    no_stock_code,
    take_every_call,
    tiny,
    twin,
)

from steelkit._models import speed
from steelkit._models.transformers import variants
from steelkit._runtime import program
from steelkit.torch import accelerate, restore


@pytest.fixture(autouse=True)
def every_call_is_ours(monkeypatch):
    take_every_call(monkeypatch)


def logits(model, inputs):
    """Without the rows of padding, for which "eager" averages all values and "sdpa" gives zeros."""
    with torch.no_grad():
        return model(**inputs).logits[inputs["attention_mask"].bool()]


def gradients(model, inputs, ignored=PADDING + 1):
    labels = inputs["input_ids"].clone()
    labels[0, :ignored] = -100
    model.zero_grad()
    model(**inputs, labels=labels).loss.backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_models_match_eager_attention(name):
    try:
        hf_hub_download(name, "model.safetensors")
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    load = transformers.AutoModelForCausalLM.from_pretrained
    eager = load(name, dtype=torch.float32, attn_implementation="eager")
    ours, inputs = accelerate(twin(eager)), batch()
    want, want_generated = logits(eager, inputs), generated_logits(eager, inputs)

    with no_stock_code():
        assert_agree(logits(ours, inputs), want)
        for cache in ("dynamic", "static"):
            assert_agree(generated_logits(ours, inputs, cache_implementation=cache), want_generated)
        unpadded = {key: rows[1:] for key, rows in inputs.items()}
        got = generated_logits(ours, unpadded, cache_implementation="static")
    assert_agree(got, want_generated[:, 1:])


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", ["gemma2", "mistral", "bert", "gpt_oss", "bloom"])
def test_the_attention_alone_matches_eager(name, padded):
    inputs = batch(padded)
    assert_agree(logits(tiny(name, "steelkit"), inputs), logits(tiny(name, "eager"), inputs))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mistral", {}),
        ("mistral", {"cache_implementation": "static"}),
        ("mistral", {"num_beams": 2}),
        ("mistral", {"prefill_chunk_size": 10}),
        ("gemma2", {}),
        ("gpt_oss", {}),
        ("t5", {}),  # a bias of positions, and cross attention
        swept("gemma2", {"cache_implementation": "static"}),
        swept("gpt_oss", {"cache_implementation": "static"}),
        swept("t5", {"cache_implementation": "static"}),
    ],
    ids=str,
)
def test_generation_matches_eager(name, options):
    want = generated_logits(tiny(name, "eager"), batch(), **options)
    assert_agree(generated_logits(tiny(name, "steelkit"), batch(), **options), want)
    ours = accelerate(tiny(name, "eager" if name == "gemma2" else None))
    with no_stock_code():
        assert_agree(generated_logits(ours, batch(), **options), want)


def test_sequences_packed_by_their_positions_do_not_see_one_another():
    tokens, model = batch()["input_ids"], tiny("llama", "steelkit").requires_grad_(False)
    positions = torch.arange(tokens.shape[1]).repeat(2)[None]
    packed = model(tokens.view(1, -1), position_ids=positions, use_cache=False).logits
    assert_agree(packed.view(*tokens.shape, -1), model(tokens).logits)


@pytest.mark.parametrize("name", ["llama", swept("mistral"), swept("gpt_oss")])
@pytest.mark.parametrize("use_cache", [False, True])  # with a cache, the mask ignores positions
@torch.no_grad()
def test_a_collators_documents_each_get_their_own_logits(name, use_cache):
    documents = batch()["input_ids"].flatten().split([7, 1, 20, 12])
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    packed = collate([{"input_ids": tokens.tolist()} for tokens in documents])
    eager = tiny(name, "eager")
    want = torch.cat([eager(tokens[None]).logits for tokens in documents], 1)
    assert_agree(tiny(name, "steelkit")(**packed, use_cache=use_cache).logits, want)

    stock = tiny(name)  # which may let the documents see one another
    with no_stock_code():
        got = accelerate(twin(stock))(**packed, use_cache=use_cache).logits
    assert_agree(got, stock(**packed, use_cache=use_cache).logits)


@pytest.mark.parametrize("stock", ["sdpa", "eager"])
@pytest.mark.parametrize("padded", [False, True])
def test_calls_that_are_left_alone_match_the_stock_model(monkeypatch, stock, padded):
    monkeypatch.setattr(speed, "RIVAL", None)
    has_t5 = stock == "eager" or transformers.T5PreTrainedModel._supports_sdpa
    for name in ("llama", "mistral", "t5")[: 2 + has_t5]:
        want = generated_logits(tiny(name, stock), batch(padded))
        with forbidden((variants, "attend"), (program, "build")):
            assert torch.equal(generated_logits(accelerate(tiny(name, stock)), batch(padded)), want)


@pytest.mark.parametrize("name", ["gpt_oss", *map(swept, ["gemma2", "gpt2", "bert", "t5"])])
def test_gradients_match_eager(name):
    want = gradients(tiny(name, "eager"), batch())
    assert_agree(gradients(tiny(name, "steelkit"), batch()), want)
    ours = accelerate(tiny(name, "eager" if name == "gemma2" else None))
    with no_stock_code():
        assert_agree(gradients(ours, batch()), want)


@pytest.mark.sweep
def test_a_loss_on_rows_of_padding_has_the_gradients_of_sdpa():
    """Such rows see no key. The mask here is the user's, of finfo.min."""
    inputs = batch()
    keep = inputs["attention_mask"].bool()[:, None, None].expand(2, 1, 20, 20).tril()
    want = gradients(tiny("llama", "sdpa"), inputs | {"attention_mask": keep}, ignored=0)
    inputs["attention_mask"] = torch.where(keep, 0, torch.finfo(torch.float32).min)
    assert_agree(gradients(tiny("llama", "steelkit"), inputs, ignored=0), want)


def test_a_model_with_dropout_trains_and_checkpointing_finds_the_same_draws(monkeypatch):
    monkeypatch.setattr(speed, "RIVAL", speed.Rival(max_float32_rows=0))  # which spares compiling
    model, inputs = accelerate(tiny("gpt2", resid_pdrop=0.0, embd_pdrop=0.0)).train(), batch(False)

    def seeded(seed):
        torch.manual_seed(seed)
        return gradients(model, inputs | {"use_cache": False})

    first = seeded(0)
    assert not torch.allclose(seeded(1), first, atol=1e-3)
    model.gradient_checkpointing_enable()
    assert torch.equal(seeded(0), first)

    optimizer, losses = torch.optim.SGD(model.parameters(), 0.3), []
    for seed in range(10):
        losses.append(model(**inputs, labels=inputs["input_ids"]).loss.item())
        seeded(seed)
        optimizer.step()
    assert losses[-1] < losses[0] / 2


def test_weights_stay_shared_and_tied_and_are_saved_as_before(tmp_path):
    model = tiny("gpt2")
    model.save_pretrained(tmp_path / "stock")
    before = {name: weight.data_ptr() for name, weight in model.state_dict().items()}

    assert accelerate(model) is model
    assert {name: weight.data_ptr() for name, weight in model.state_dict().items()} == before
    assert model.lm_head.weight is model.transformer.wte.weight
    model.save_pretrained(tmp_path / "ours")
    stock, ours = (
        {file.name: file.read_bytes() for file in (tmp_path / each).iterdir()}
        for each in ("stock", "ours")
    )
    assert ours == stock
    assert "n_embd" in json.loads(ours["config.json"])


def state_of(model):
    """All that `accelerate` could change."""
    configs = (getattr(module, "config", None) for module in model.modules())
    names = [config and config._attn_implementation for config in configs]
    return [(type(module), set(vars(module))) for module in model.modules()], names


@pytest.mark.parametrize("stock", ["sdpa", "eager"])
def test_restore_undoes_it_all_in_copies_and_pickles_too(stock):
    model = tiny("gpt2", stock)
    before = state_of(model)
    after = state_of(accelerate(model))
    assert state_of(accelerate(model)) == after != before

    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for each in (loaded, copy.deepcopy(model), model):
        assert state_of(each) == after
        with no_stock_code():
            assert_agree(logits(each, batch()), logits(model, batch()))
        assert restore(each) is each
        assert state_of(each) == state_of(restore(each)) == before


def test_the_names_in_a_pickled_model_stay_where_they_are():
    torch.save(accelerate(tiny("gpt2")), file := io.BytesIO())
    names = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(file.getvalue()))
    assert {name for name in names if name.startswith("steelkit")} == {
        "steelkit._models.linear.AcceleratedLinear",
        "steelkit._models.transformers.conv1d.AcceleratedConv1D",
        "steelkit._models.transformers.layers.blank_layer",
        "steelkit._models.transformers.loss.causal_lm_loss",
        "steelkit._models.transformers.loss.note_labels",
    }


@pytest.mark.parametrize("stock", ["sdpa", "eager"])
def test_a_model_that_version_0_1_0_pickled_works_and_is_restored(stock):
    """The file has all that 0.1.0 changed in these models: classes, attributes and the config's.

    A whole pickle would also hold transformers' insides, which change with each release.
    """
    stored = pickle.loads(Path(__file__).with_name("accelerated-0.1.0.pickle").read_bytes())
    name, changes = stored[stock]
    model = tiny("gpt2", stock)
    before, want = state_of(model), generated_logits(model, batch())
    model.config._attn_implementation_internal = name
    for path, (kind, attributes) in changes.items():
        module = model.get_submodule(path)
        module.__class__ = kind or type(module)
        vars(module).update(attributes)

    with no_stock_code():
        assert_agree(generated_logits(model, batch()), want)
    assert state_of(restore(copy.deepcopy(model))) == before
    assert state_of(accelerate(model)) == state_of(accelerate(tiny("gpt2", stock)))


@torch.no_grad()
def test_each_part_of_a_composite_model_keeps_its_own_attention():
    config = transformers.CLIPConfig(
        text_config=SIZES | {"bos_token_id": 1, "eos_token_id": 2},
        vision_config=SIZES | {"image_size": 8, "patch_size": 2},
        attn_implementation={"": "sdpa", "text_config": "eager", "vision_config": "sdpa"},
    )
    model = transformers.CLIPModel(config).eval()
    inputs = batch(False) | {"pixel_values": torch.randn(2, 3, 8, 8)}
    before, want = state_of(model), model(**inputs).logits_per_text
    assert state_of(accelerate(model))[1] == before[1]
    with counted_attention() as calls:
        assert_agree(model(**inputs).logits_per_text, want)
    assert len(calls) == 4
    assert state_of(restore(model)) == before


@torch.no_grad()
def test_our_attention_by_name_refuses_to_return_weights():
    with pytest.raises(ValueError, match="cannot honour `output_attentions`"):
        tiny("llama", "steelkit")(**batch(), output_attentions=True)


def test_our_attention_by_name_refuses_a_model_that_takes_it_for_another_kernel():
    class Sparse(torch.nn.Module):
        def needs_mask(self):
            return self.config._attn_implementation in ("eager", "sdpa")

    Sparse.__module__ = "modeling_sparse"
    attend, heads = transformers.AttentionInterface()["steelkit"], torch.ones(3, 1, 1, 2, 16)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, Sparse.__module__, types.SimpleNamespace(Sparse=Sparse))
        with pytest.raises(ValueError, match=r"cannot serve Sparse.*accelerate\(model\)"):
            attend(Sparse(), *heads, None)


@pytest.mark.parametrize("attention", ["sdpa", swept("eager"), "steelkit"])
@pytest.mark.parametrize("part", ["model", swept("layers")])
def test_compiled_models_match_eager(part, attention):
    """Under our name, a layer that is compiled by itself is given a LazyMask."""
    torch.compiler.reset()
    model, targets = accelerate(tiny("mistral", attention, num_hidden_layers=1)), []

    def backend(graph, _):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    for module in [model] if part == "model" else model.model.layers:
        module.compile(fullgraph=True, backend=backend)
    want = logits(tiny("mistral", "eager", num_hidden_layers=1), batch())
    assert_agree(logits(model, batch()), want)
    # Seven linear layers, attention, and perhaps the head.
    assert sum("steelkit" in target for target in targets) == 8 + (part == "model")


@pytest.mark.sweep
@pytest.mark.parametrize("by_autocast", [False, True])
def test_bfloat16_is_as_close_to_float32_as_the_stock_model(by_autocast):
    want = logits(tiny("llama", "eager"), batch())

    def error(model):
        with torch.autocast("cpu", enabled=by_autocast):
            got = logits(model if by_autocast else model.bfloat16(), batch())
        assert got.dtype == torch.bfloat16
        return (got - want).square().mean().sqrt()

    stock, ours = error(tiny("llama", "sdpa")), accelerate(tiny("llama", "sdpa"))
    with no_stock_code():
        assert error(ours) < 1.2 * stock


@pytest.mark.skipif(not has_gpu(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["gemma2", "gpt_oss", "t5"])
def test_the_attention_matches_eager_on_the_gpu(name):
    inputs = {key: rows.cuda() for key, rows in batch().items()}
    got, want = (
        generated_logits(tiny(name, each).cuda(), inputs) for each in ("steelkit", "eager")
    )
    assert_agree(got, want)


@pytest.mark.skipif(not has_gpu(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("attention", "padded"), [("sdpa", False), ("sdpa", True), ("eager", True)]
)
def test_an_accelerated_model_is_as_close_to_float32_as_stock_on_the_gpu(attention, padded):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("attention is accelerated only on Hopper")
    inputs = {key: rows.cuda() for key, rows in batch(padded).items()}
    stock = tiny("llama", attention, head_dim=128, initializer_range=0.05).cuda()
    want = logits(stock, inputs)

    def error(model):
        return (logits(model, inputs) - want).square().mean().sqrt()

    ours = accelerate(twin(stock.bfloat16()))
    with counted_attention() as calls:
        assert error(ours) < 1.3 * error(stock)
    assert len(calls) == 2


@pytest.mark.skipif(not has_gpu(), reason="needs a GPU")
@torch.no_grad()
def test_a_collators_documents_are_kept_apart_on_the_gpu():
    tokens, model = batch()["input_ids"].cuda(), tiny("llama", "steelkit").cuda()
    packed = {"position_ids": torch.arange(20).repeat(2)[None].cuda()}
    packed["cu_seq_lens_q"] = torch.tensor([0, 20, 40], dtype=torch.int32).cuda()
    got = model(tokens.view(1, -1), **packed).logits
    assert_agree(got.view(2, 20, -1), model(tokens).logits)
