"""Every causal language model of transformers, against its stock self.

With `--junitxml`, each test records how many of its attentions ran on our kernels.
"""

import copy

import pytest
import torch
from support.architectures import CAUSAL_LMS, builder
from support.backends import swept
from support.models import assert_agree, batch, counted_attention, generated_logits, take_every_call

from steelkit.torch import accelerate

# These must really run on our kernels, with each implementation that they have.
MAINSTREAM = (
    *("cohere2", "deepseek_v3", "gemma", "gemma2", "gemma3_text", "glm4_moe", "gpt2", "gpt_neox"),
    *("gpt_oss", "granite", "llama", "llama4_text", "mistral", "mixtral", "olmo2", "opt", "phi"),
    *("phi3", "qwen2", "qwen3", "qwen3_moe", "qwen3_next", "smollm3", "starcoder2"),
)
# The last three compare the implementation's name, in some release.
SAMPLE = ["llama", "gemma2", "gpt_oss", "gpt2", "falcon", "deepseek_v32", "minimax_m3_vl_text"]
ILL_CONDITIONED = ("hrm_text", "lara_mini")  # at these sizes
CASES = [name if name in SAMPLE else swept(name) for name in sorted({*CAUSAL_LMS, *SAMPLE})]


def logits(model):
    """Of the padding too."""
    with torch.no_grad():
        return model(**batch(), use_cache=False).logits


def decoding(model):
    return generated_logits(model, batch())


def gradients(model):
    """The loss counts the last position of the padding, which sees no key."""
    inputs = batch()
    model.zero_grad()
    found = model(**inputs, use_cache=False).logits
    targets = torch.where(inputs["attention_mask"] > 0, inputs["input_ids"], -100)[:, 1:]
    torch.nn.functional.cross_entropy(found[:, :-1].mT, targets).backward()
    return torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])


def results(model, checks):
    """Of the checks that this model, as transformers has it, can do without an error or a NaN."""
    found = {}
    for check in checks:
        torch.manual_seed(0)
        try:
            found[check] = check(model)
        except Exception:
            continue
    return {check: result for check, result in found.items() if result.isfinite().all()}


def sensitivity(model, check, want):
    """How far the result moves when each weight does by one rounding."""
    moved = copy.deepcopy(model)
    for weight in moved.parameters():
        weight.data *= 1 + torch.finfo(torch.float32).eps * torch.randn_like(weight)
    return float((check(moved) - want).abs().max())


@pytest.mark.parametrize("name", CASES)
def test_an_accelerated_model_gives_stock_results(name, monkeypatch, record_property):
    take_every_call(monkeypatch)
    build = builder(name)
    default = build().config._attn_implementation
    for attention in dict.fromkeys([default, "eager"]):
        stock = build(attention)
        ours = accelerate(copy.deepcopy(stock))
        wanted = results(stock, (logits, decoding, gradients))
        assert len(wanted) == 3 or name not in MAINSTREAM
        assert wanted or attention != default
        for check, want in wanted.items():
            torch.manual_seed(0)
            with counted_attention() as calls:
                got = check(ours)
            slack = 4 * sensitivity(stock, check, want) if name in ILL_CONDITIONED else 0
            assert_agree(got, want, f"{check.__name__} with {attention}", slack)
            record_property(f"{attention} {check.__name__}", len(calls))
            assert calls or name not in MAINSTREAM


def real_logits(model):
    return logits(model)[batch()["attention_mask"].bool()]


@pytest.mark.parametrize("name", CASES)
def test_our_attention_by_name_gives_eager_results_or_is_refused(name, record_property):
    build = builder(name)
    checks = real_logits, decoding
    wanted = results(build("eager"), checks) or results(build(), checks)
    assert wanted
    try:
        ours = build("steelkit")
    except (KeyError, ValueError):  # by a model that has a class for each implementation
        assert name not in MAINSTREAM
        return
    for check, want in wanted.items():
        torch.manual_seed(0)
        try:
            with counted_attention() as calls:
                got = check(ours)
        except ValueError as error:
            assert "steelkit" in str(error) and name not in MAINSTREAM
            record_property(check.__name__, "refused")
        else:
            assert_agree(got, want, check.__name__)
            record_property(check.__name__, len(calls))
            assert calls or name not in MAINSTREAM
