"""examples/generate.py, with the real weights, against transformers."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from backends import has_gpu
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from tokenizers import Tokenizer

SCRIPT = Path(__file__).parents[1] / "examples" / "generate.py"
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


@pytest.mark.skipif(not has_gpu(), reason="needs a GPU")
@pytest.mark.parametrize("sparsity", [0, 0.25])
def test_real_layers_give_the_same_on_the_gpu(config, sparsity):
    few_layers = config | {"num_hidden_layers": 3}
    cpu, gpu = (Model(few_layers, 64, device, sparsity) for device in ("cpu", "cuda"))
    for tokens in (range(1000, 1041), [260], [1500]):
        np.testing.assert_allclose(gpu(tokens).cpu(), cpu(tokens), rtol=0, atol=1e-3)


def test_sampling_draws_from_the_nucleus_in_proportion():
    chances, draws = np.float32([0.04, 0.5, 0.03, 0.28, 0.15]), 4000
    rng = np.random.default_rng(0)
    tokens = [example["sample"](np, 2 * np.log(chances), 2.0, rng) for _ in range(draws)]
    nucleus = chances * [0, 1, 0, 1, 1] / 0.93
    four_deviations = 4 * np.sqrt(nucleus * (1 - nucleus) / draws)
    assert (abs(np.bincount(tokens, minlength=5) / draws - nucleus) <= four_deviations).all()


def test_the_command_answers_without_pytorch(config):
    without_torch = "import runpy, sys; sys.modules['torch'] = None; sys.argv.pop(0); "
    without_torch += "runpy.run_path(sys.argv[0], run_name='__main__')"
    arguments = ["--prompt", "What is the capital of France?", "--temperature", "0"]
    command = [sys.executable, "-c", without_torch, SCRIPT, *arguments, "--max-tokens", "12"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Paris" in printed
    assert "tokens a second" in printed
