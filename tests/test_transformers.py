"""Whole models of transformers, accelerated or with attn_implementation="steelkit"."""

import copy
import io
import json

import pytest
import torch
import transformers
from backends import has_gpu, swept
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from models import (
    PADDING,
    SIZES,
    assert_agree,
    batch,
    forbidden,
    generated_logits,
    no_stock_code,
    take_every_call,
    tiny,
    twin,
)

from steelkit._models import speed
from steelkit._models.transformers import variants
from steelkit._ops import program
from steelkit.torch import accelerate, restore


@pytest.fixture(autouse=True)
def every_call_is_ours(monkeypatch):
    take_every_call(monkeypatch)


def logits(model, inputs):
    """Without the rows of padding, for which eager averages all values and we give zeros."""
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
    ours = accelerate(tiny(name))
    with no_stock_code():
        assert_agree(generated_logits(ours, batch(), **options), want)


def test_sequences_packed_by_their_positions_do_not_see_one_another():
    tokens, model = batch()["input_ids"], tiny("llama", "steelkit").requires_grad_(False)
    positions = torch.arange(tokens.shape[1]).repeat(2)[None]
    packed = model(tokens.view(1, -1), position_ids=positions, use_cache=False).logits
    assert_agree(packed.view(*tokens.shape, -1), model(tokens).logits)


@pytest.mark.parametrize("stock", ["sdpa", "eager"])
@pytest.mark.parametrize("padded", [False, True])
def test_calls_that_are_left_alone_match_the_stock_model(monkeypatch, stock, padded):
    monkeypatch.setattr(speed, "RIVAL", None)
    for name in ("llama", "mistral", "t5"):
        want = generated_logits(tiny(name, stock), batch(padded))
        with forbidden((variants, "attend"), (program, "build")):
            assert_agree(generated_logits(accelerate(tiny(name, stock)), batch(padded)), want)


@pytest.mark.parametrize("name", ["gpt_oss", *map(swept, ["gemma2", "gpt2", "bert", "t5"])])
def test_gradients_match_eager(name):
    want = gradients(tiny(name, "eager"), batch())
    ours = accelerate(tiny(name))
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
    assert model.config._attn_implementation == "steelkit"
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
        assert restore(each) is each
        assert state_of(each) == state_of(restore(each)) == before


def test_the_names_in_a_pickled_model_stay_where_they_are():
    torch.save(accelerate(tiny("gpt2")), file := io.BytesIO())
    names = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(file.getvalue()))
    assert {name for name in names if name.startswith("steelkit")} == {
        "steelkit._models.linear.AcceleratedLinear",
        "steelkit._models.transformers.attention.Stock",
        "steelkit._models.transformers.conv1d.AcceleratedConv1D",
    }


def test_each_part_of_a_composite_model_gets_its_own_attention_back():
    config = transformers.CLIPConfig(
        text_config=SIZES | {"bos_token_id": 1, "eos_token_id": 2},
        vision_config=SIZES | {"image_size": 8, "patch_size": 2},
        attn_implementation={"": "sdpa", "text_config": "eager", "vision_config": "sdpa"},
    )
    model = transformers.CLIPModel(config)
    before = state_of(model)
    assert set(state_of(accelerate(model))[1]) == {None, "steelkit"}
    assert state_of(restore(model)) == before


@pytest.mark.parametrize(
    ("name", "attention", "changes"),
    [
        ("bloom", "eager", {}),
        ("llama", "eager", {"output_attentions": True}),
        ("llama", "flex_attention", {}),
        ("llama", "steelkit", {}),
    ],
)
def test_attention_that_is_not_ours_to_replace_stays(name, attention, changes):
    model = tiny(name, attention, **changes)
    assert accelerate(model).config._attn_implementation == attention
    assert restore(model).config._attn_implementation == attention


def test_a_later_choice_of_attention_outlasts_restore_or_is_accelerated_in_turn():
    model = accelerate(tiny("llama", "sdpa"))
    model.set_attn_implementation("eager")
    assert restore(copy.deepcopy(model)).config._attn_implementation == "eager"
    assert accelerate(model).config._attn_implementation == "steelkit"
    assert restore(model).config._attn_implementation == "eager"


@torch.no_grad()
def test_attention_weights_come_from_eager_or_are_refused():
    asked = batch() | {"output_attentions": True}
    want = tiny("llama", "eager")(**asked).attentions
    assert_agree(
        torch.stack(accelerate(tiny("llama", "eager"))(**asked).attentions), torch.stack(want)
    )
    with pytest.raises(ValueError, match="cannot honour `output_attentions`"):
        tiny("llama", "steelkit")(**asked)


@torch.no_grad()
def test_a_keyword_that_we_do_not_know_goes_to_the_attention_that_was_replaced():
    asked, want = batch() | {"novelty": 0.5}, logits(tiny("llama", "sdpa"), batch())
    with forbidden((variants, "attend")):
        assert_agree(logits(accelerate(tiny("llama", "sdpa")), asked), want)


def test_a_softcap_is_never_left_to_sdpa(monkeypatch):
    monkeypatch.setattr(speed, "RIVAL", None)
    model = tiny("gemma2", "eager")
    want = logits(model, batch())
    model.config._attn_implementation = "sdpa"
    assert_agree(logits(accelerate(model), batch()), want)


@pytest.mark.parametrize("part", ["model", swept("layers")])
def test_compiled_models_match_eager(part):
    """A layer that is compiled by itself is given a LazyMask."""
    model = accelerate(tiny("mistral", num_hidden_layers=1))
    for module in [model] if part == "model" else model.model.layers:
        module.compile(fullgraph=True, backend="eager")
    want = logits(tiny("mistral", "eager", num_hidden_layers=1), batch())
    assert_agree(logits(model, batch()), want)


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
