"""examples/generate.py, with the real weights, against transformers."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import compare_bits
import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from support.backends import has_gpu
from tokenizers import Tokenizer

import steelkit as sk

SCRIPT = Path(__file__).parents[2] / "examples" / "generate.py"
example = runpy.run_path(SCRIPT)
Model, REPOSITORY = example["Model"], example["REPOSITORY"]


@pytest.fixture(scope="module")
def config():
    try:
        hf_hub_download(REPOSITORY, "model.safetensors")
        return example["load_config"]()
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        pytest.skip(f"{REPOSITORY} cannot be downloaded: {error}")


@pytest.fixture
def reference(config):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32).requires_grad_(
        False
    )


@pytest.fixture
def prompt(config):
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    return tokenizer.encode(example["CHAT"].format(prompt="Why is the sky blue?")).ids


def test_logits_and_greedy_tokens_match_transformers(config, reference, prompt):
    model, tokens, logits = Model(config, len(prompt) + 32), list(prompt), []
    for _ in range(32):
        logits.append(model(tokens[model.length :]))
        tokens.append(int(logits[-1].argmax()))

    want = reference(torch.tensor([tokens[:-1]])).logits[0, len(prompt) - 1 :].numpy()
    assert want.argmax(-1).tolist() == tokens[len(prompt) :]
    np.testing.assert_allclose(np.stack(logits), want, rtol=0, atol=1e-2)


@pytest.mark.sweep
def test_sparsity_is_the_model_with_its_weakest_blocks_zeroed(config, reference, prompt):
    size, sparsity = example["BLOCK_SIZE"], 0.05
    for name, weight in reference.named_parameters():
        if ".mlp." in name:
            blocks = weight.view(len(weight) // size, size, -1, size)
            norms = blocks.double().square().sum((1, 3), keepdim=True)
            blocks *= norms > norms.quantile(sparsity)

    model = Model(config, len(prompt), sparsity=sparsity)
    got = np.stack([model(prompt[:-1]), model(prompt[-1:])])
    want = reference(torch.tensor([prompt])).logits[0, -2:].numpy()
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-2)


@pytest.mark.parametrize("bits", [4, pytest.param(8, marks=pytest.mark.sweep)])
def test_bits_give_the_model_with_its_weights_dequantized(config, prompt, bits):
    few_layers = config | {"num_hidden_layers": 3}
    packed, dense = (Model(few_layers, len(prompt), bits=each) for each in (bits, None))
    assert packed.weight_bytes() == pytest.approx(dense.weight_bytes() * (bits + 0.5) / 16, 0.01)

    for name, weight in packed.weights.items():
        if isinstance(weight, tuple) and re.match(r"embed|layers\.[012]\.", name):
            words, *factors = weight
            dense.weights[name] = sk.dequantize(words, *map(np.float32, factors), bits=bits)
    rounded = packed.embed(prompt).astype(np.float32)  # twice, to bfloat16
    np.testing.assert_allclose(rounded, dense.embed(prompt), rtol=0, atol=abs(rounded).max() / 64)
    dense.embed = packed.embed
    for tokens in (prompt[:-1], prompt[-1:]):
        np.testing.assert_allclose(packed(tokens), dense(tokens), rtol=0, atol=1e-3)


@pytest.mark.sweep
def test_perplexity_matches_transformers_and_barely_changes_at_8_bits(config, reference):
    tokens = compare_bits.read_tokens()[:200]
    want = reference(torch.tensor([tokens]), labels=torch.tensor([tokens])).loss.exp().item()
    for bits, tolerance in [(None, 1e-4), (8, 0.03)]:
        got = compare_bits.perplexity(Model(config, len(tokens), bits=bits), tokens)
        assert got == pytest.approx(want, rel=tolerance)


@pytest.mark.skipif(not has_gpu(), reason="needs a GPU")
@pytest.mark.parametrize("options", [{}, {"sparsity": 0.25}, {"bits": 4}], ids=str)
def test_real_layers_give_the_same_on_the_gpu(config, options):
    few_layers = config | {"num_hidden_layers": 3}
    cpu, gpu = (Model(few_layers, 64, device, **options) for device in ("cpu", "cuda"))
    for tokens in (range(1000, 1041), [260], [1500]):
        np.testing.assert_allclose(gpu(tokens).cpu(), cpu(tokens), rtol=0, atol=1e-3)


def test_sampling_draws_from_the_nucleus_in_proportion():
    chances, draws = np.float32([0.04, 0.5, 0.03, 0.28, 0.15]), 4000
    rng = np.random.default_rng(0)
    tokens = [example["sample"](np, 2 * np.log(chances), 2.0, rng) for _ in range(draws)]
    nucleus = chances * [0, 1, 0, 1, 1] / 0.93
    four_deviations = 4 * np.sqrt(nucleus * (1 - nucleus) / draws)
    assert (abs(np.bincount(tokens, minlength=5) / draws - nucleus) <= four_deviations).all()


@pytest.mark.parametrize("bits", [None, pytest.param(4, marks=pytest.mark.sweep)])
def test_the_command_answers_without_pytorch(config, bits):
    without_torch = "import runpy, sys; sys.modules['torch'] = None; sys.argv.pop(0); "
    without_torch += "runpy.run_path(sys.argv[0], run_name='__main__')"
    arguments = ["--prompt", "What is the capital of France?", "--temperature", "0"]
    arguments += ["--bits", str(bits)] if bits else []
    command = [sys.executable, "-c", without_torch, SCRIPT, *arguments, "--max-tokens", "12"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Paris" in printed
    assert "tokens a second" in printed
