"""Training adapters over quantized weights."""

import copy

import peft
import pytest
import torch
from support.architectures import builder
from support.models import assert_agree, batch, forbidden, tiny
from support.quantized_models import formats, logits, on_rounded_weights
from torch import nn

from steelkit._models.quantized.packed import Packed
from steelkit.torch import from_pretrained, quantize

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def with_lora(model, **options):
    """Of a rank that could be quantized, and with no zeros to hide a gradient."""
    torch.manual_seed(1)
    options = {"r": 64, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options))


def gradients(model):
    model(**batch(), labels=batch()["input_ids"], use_cache=False).loss.backward()
    return {name: x.grad for name, x in model.named_parameters() if x.requires_grad}


def assert_same_gradients(model, stock):
    got, want = gradients(model), gradients(stock)
    assert got.keys() == want.keys() and got
    assert_agree(*(torch.cat([each[name].flatten() for name in want]) for each in (got, want)))


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("is_first", [True, False])
def test_lora_trains_before_or_after_quantizing(name, is_first):
    stock = with_lora(on_rounded_weights(tiny(name)))
    model = quantize(with_lora(tiny(name))) if is_first else with_lora(quantize(tiny(name)))
    assert len(formats(model)) == len(formats(quantize(tiny(name))))
    with forbidden((Packed, "dequantized")):
        assert_same_gradients(model, stock)


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["norm"]},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_other_kinds_of_lora_train_with_checkpointing(options):
    stock, model = on_rounded_weights(tiny("llama")), quantize(tiny("llama"))
    model.gradient_checkpointing_enable()
    assert_same_gradients(*(with_lora(x, **options).train() for x in (model, stock)))


def test_adapters_stay_float_even_if_frozen():
    model = quantize(with_lora(tiny("llama")).requires_grad_(False))
    assert formats(model) and not any("lora_" in name for name in formats(model))


def test_an_adapter_on_experts_keeps_them_float():
    options = {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"], "r": 4}
    with pytest.warns(UserWarning, match="an adapter adds to it as floats"):
        model = quantize(with_lora(builder("mixtral")(), **options))
    assert not any("experts" in name for name in formats(model))
    assert all(x.any() for x in gradients(model).values())


def test_what_is_trainable_in_a_frozen_model_stays_float():
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3))).requires_grad_(False)
    model[1].requires_grad_()
    assert [*formats(quantize(model))] == ["0", "2"]


def test_a_model_quantized_in_inference_mode_can_be_trained():
    model = tiny("llama")
    with torch.inference_mode():
        quantize(model)
    assert all(x.any() for x in gradients(with_lora(model)).values())


def test_merging_needs_float_weights():
    model = with_lora(quantize(tiny("llama")))
    with pytest.raises(RuntimeError, match="To merge an adapter"):
        copy.deepcopy(model).merge_and_unload()
    want = logits(model)
    model.dequantize()
    assert_agree(logits(model.merge_and_unload()), want)


def test_an_adapter_is_saved_apart_and_loads_over_the_saved_model(tmp_path):
    model = quantize(tiny("llama"))
    model.save_pretrained(tmp_path / "base")
    adapted = with_lora(model)
    adapted.save_pretrained(tmp_path / "lora", save_embedding_layers=False)
    by_peft = peft.PeftModel.from_pretrained(from_pretrained(tmp_path / "base"), tmp_path / "lora")
    by_transformers = from_pretrained(tmp_path / "base")
    by_transformers.load_adapter(tmp_path / "lora")
    by_transformers.save_pretrained(tmp_path / "again")
    again = from_pretrained(tmp_path / "base")
    again.load_adapter(tmp_path / "again")
    for loaded in (by_peft, by_transformers, again):
        assert torch.equal(logits(loaded), logits(adapted))
