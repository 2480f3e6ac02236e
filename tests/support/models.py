"""Models for the tests of `steelkit.torch`, and how their results are compared."""

import contextlib
import copy
import math

import pytest
import torch
import transformers
from transformers.pytorch_utils import Conv1D

from steelkit._models import linear, replacement, speed
from steelkit._models.transformers import conv1d, variants
from steelkit._models.transformers.stand_ins import StandIn
from steelkit._runtime import program
from steelkit._runtime.cache import Cache

SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 96}
# Weights are wide enough for attention to be far from uniform, so that a wrong mask shows.
_COMMON = {**SIZES, "initializer_range": 0.2, "pad_token_id": 0, "eos_token_id": 1}
_DECODER = {**_COMMON, "intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 16}
_WINDOWED = {**_DECODER, "sliding_window": 5}
_T5 = {"d_model": 64, "d_kv": 16, "d_ff": 64, "num_heads": 4, "num_layers": 1, "vocab_size": 96}

TINY = {
    "llama": ("LlamaForCausalLM", _DECODER),
    "mistral": ("MistralForCausalLM", _WINDOWED),
    "gemma2": (
        "Gemma2ForCausalLM",
        {**_WINDOWED, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    ),
    "gpt_oss": ("GptOssForCausalLM", {**_WINDOWED, "num_local_experts": 4}),
    "bert": ("BertForMaskedLM", {**_COMMON, "intermediate_size": 64}),
    "gpt2": ("GPT2LMHeadModel", {**_COMMON, "bos_token_id": 1}),
    "t5": ("T5ForConditionalGeneration", {**_T5, "decoder_start_token_id": 0}),
    "bloom": ("BloomForCausalLM", _COMMON),  # which attends by itself
}

LENGTH, PADDING = 20, 6


def tiny(name, attention=None, **changes):
    """The same random weights each time."""
    class_name, settings = TINY[name]
    kind = getattr(transformers, class_name)
    torch.manual_seed(0)
    config = kind.config_class(**settings | changes, attn_implementation=attention)
    return kind(config).eval()


def twin(model):
    """Another model on the same weights."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def batch(padded=True):
    """Two rows of tokens, of which the first may be padded on the left."""
    tokens = torch.randint(2, 96, (2, LENGTH), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(tokens)
    mask[0, : PADDING if padded else 0] = 0
    return {"input_ids": tokens, "attention_mask": mask}


def generated_logits(model, inputs, **options):
    """Of a prompt's last token, and of two steps of decoding."""
    options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    output = model.generate(**inputs, min_new_tokens=3, max_new_tokens=3, pad_token_id=0, **options)
    return torch.stack(output.logits)


def assert_agree(got, want, what="", slack=0):
    """A model has a few hundred steps, and each may round by an epsilon of its largest value."""
    bound = 300 * torch.finfo(torch.float32).eps * float(want.detach().abs().max()) + slack
    torch.testing.assert_close(got, want, rtol=0, atol=bound, msg=lambda text: f"{what} {text}")


def take_every_call(monkeypatch):
    """Have an accelerated model run on steelkit whatever the size, and the processor."""
    monkeypatch.setattr(program, "_programs", Cache())
    monkeypatch.setattr(speed, "RIVAL", speed.Rival(max_float32_rows=math.inf))
    monkeypatch.setattr(replacement, "_judged", {})
    for name in vars(speed):
        if name.startswith("_MIN_"):
            monkeypatch.setattr(speed, name, 0)


@contextlib.contextmanager
def forbidden(*functions):
    """Each is an owner and a name."""
    with pytest.MonkeyPatch.context() as patch:
        for owner, name in functions:
            patch.setattr(owner, name, lambda *_, name=name: pytest.fail(f"`{name}` ran"))
        yield


@contextlib.contextmanager
def no_stock_code():
    stock = (torch.nn.Linear, "forward"), (Conv1D, "forward"), (StandIn, "run_stock")
    with forbidden(*stock), pytest.MonkeyPatch.context() as patch:
        # Or the layers would take these for a user's patches, and run them.
        patch.setattr(linear, "_FORWARD", torch.nn.Linear.forward)
        patch.setattr(conv1d, "_FORWARD", Conv1D.forward)
        yield


@contextlib.contextmanager
def counted_pieces():
    """A set that gets the name of each Formula that runs with a gradient."""
    names, judged = set(), replacement._run_watched

    def run(formula, *others):
        names.add(type(formula).__name__.lstrip("_"))
        return judged(formula, *others)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replacement, "_judged", {})
        patch.setattr(replacement, "_run_watched", run)
        yield names


@contextlib.contextmanager
def counted_attention():
    """A list that grows with each attention that runs on our kernels."""
    calls, attend = [], variants.attend
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(variants, "attend", lambda *args: calls.append(None) or attend(*args))
        yield calls
