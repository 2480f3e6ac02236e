"""examples/generate.py against transformers: with the real weights, and on small random models."""

import json
import subprocess
import sys

import compare_bits
import generate
import numpy as np
import pytest
import torch
import transformers
from generate import REPOSITORY, Checkpoint, Model
from support.backends import has_gpu
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace

import steelkit as sk

QUESTION = "Why is the sky blue?"
SMALL = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "vocab_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
}
LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.fixture(scope="module")
def checkpoint():
    try:
        checkpoint = Checkpoint()
        checkpoint.path("model.safetensors")
    except ValueError as error:
        pytest.skip(str(error))
    return checkpoint


@pytest.fixture
def reference(checkpoint):
    model = transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32)
    return model.requires_grad_(False)


@pytest.fixture
def prompt(checkpoint):
    return checkpoint.encode(Tokenizer.from_file(str(checkpoint.path("tokenizer.json"))), QUESTION)


def saved(folder, kind, **options):
    """A small model, whose biases and gains are random too."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | options)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for weight in model.parameters():
        weight += 0.2 * torch.randn_like(weight) * (weight.ndim == 1)
    model.save_pretrained(folder, max_shard_size="100KB")
    return model


def logits_of(model, *steps):
    """Each step has a list of tokens for each sequence."""
    model.start([sum(map(len, own)) for own in zip(*steps, strict=True)])
    found = [
        model(model.array([token for own in step for token in own]), [*map(len, step)])
        for step in steps
    ]
    return np.stack([x if model.device == "cpu" else x.cpu().float().numpy() for x in found])


def test_logits_and_greedy_tokens_match_transformers(checkpoint, reference, prompt):
    model = Model(checkpoint)
    answer = [token for [token] in generate.generate(model, [prompt], 32, 0)]
    logits = logits_of(model, [prompt], *([[token]] for token in answer[:-1]))[:, 0]

    want = reference(torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :].numpy()
    assert want.argmax(-1).tolist() == answer
    np.testing.assert_allclose(logits, want, rtol=0, atol=1e-2)


def test_the_prompt_is_the_chat_that_transformers_makes(prompt):
    chat = transformers.AutoTokenizer.from_pretrained(REPOSITORY).apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True
    )
    assert prompt == chat["input_ids"]


@pytest.mark.parametrize("device", ["cpu", "cuda"] if has_gpu() else ["cpu"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"rope_parameters": LLAMA_3, "attention_bias": True, "mlp_bias": True}),
        ("mistral", {"sliding_window": 5}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
        ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    ],
)
def test_each_architecture_on_several_prompts(tmp_path, rng, device, kind, options):
    reference = saved(tmp_path, kind, **options)
    texts = [rng.integers(96, size=length).tolist() for length in (34, 3, 18)]
    steps = ([text[part] for text in texts] for part in np.s_[:-2, -2:-1, -1:])
    found = logits_of(Model(Checkpoint(str(tmp_path)), device), *steps)
    want = np.stack([reference(torch.tensor([text])).logits[0, -3:] for text in texts], 1)
    np.testing.assert_allclose(found, want, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gpt2"}, "has model_type 'gpt2', but this example runs only"),
        ({"model_type": "qwen2", "rope_scaling": {"type": "yarn"}}, "has rope_type 'yarn'"),
        ({"model_type": "llama", "quantization_config": {"bits": 4}}, "has quantization"),
        ({"model_type": "llama"}, "cannot get model.safetensors"),
    ],
)
def test_checkpoints_that_it_cannot_run(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        Model(Checkpoint(str(tmp_path)))


def test_sparsity_is_the_model_with_its_weakest_blocks_zeroed(tmp_path):
    reference, size, sparsity, text = saved(tmp_path, "llama"), generate.BLOCK_SIZE, 0.3, [5, 1, 8]
    for name, weight in reference.named_parameters():
        if ".mlp." in name:
            blocks = weight.view(len(weight) // size, size, -1, size)
            norms = blocks.double().square().sum((1, 3), keepdim=True)
            blocks *= norms > norms.quantile(sparsity)

    model = Model(Checkpoint(str(tmp_path)), sparsity=sparsity)
    want = reference(torch.tensor([text])).logits[0, -2:, None]
    np.testing.assert_allclose(logits_of(model, [text[:-1]], [text[-1:]]), want, atol=1e-3)


@pytest.mark.parametrize("device", ["cpu", "cuda"] if has_gpu() else ["cpu"])
def test_bits_give_the_model_with_its_weights_dequantized(tmp_path, device):
    reference, text = saved(tmp_path, "llama", initializer_range=0.1), [*range(20)]
    for name, weight in reference.named_parameters():
        if weight.ndim == 2:
            bits = 4 if ".layers." in name else 8
            weight.copy_(sk.dequantize(*sk.quantize(weight, bits=bits), bits=bits))

    found = logits_of(Model(Checkpoint(str(tmp_path)), device, bits=4), [text[:-1]], [text[-1:]])
    want = reference(torch.tensor([text])).logits[0, -2:, None].numpy()
    # Nine roundings of activations to 8 bits add 0.6% each, at random. Four bits add 10% each.
    assert np.linalg.norm(found - want) < 2 * 0.006 * 9**0.5 * np.linalg.norm(want)


@pytest.mark.sweep
def test_perplexity_matches_transformers_and_barely_changes_at_8_bits(checkpoint, reference):
    tokens = compare_bits.read_tokens(checkpoint)[:200]
    want = reference(torch.tensor([tokens]), labels=torch.tensor([tokens])).loss.exp().item()
    for bits, tolerance in [(None, 1e-4), (8, 0.03)]:
        got = compare_bits.perplexity(Model(checkpoint, bits=bits), tokens)
        assert got == pytest.approx(want, rel=tolerance)


def test_sampling_draws_from_the_nucleus_in_proportion():
    chances, draws = np.float32([0.04, 0.5, 0.03, 0.28, 0.15]), 4000
    rng = np.random.default_rng(0)
    tokens = [generate.sample(np, 2 * np.log(chances), 2.0, rng) for _ in range(draws)]
    nucleus = chances * [0, 1, 0, 1, 1] / 0.93
    four_deviations = 4 * np.sqrt(nucleus * (1 - nucleus) / draws)
    assert (abs(np.bincount(tokens, minlength=5) / draws - nucleus) <= four_deviations).all()


@pytest.mark.parametrize("bits", [None, pytest.param(4, marks=pytest.mark.sweep)])
def test_the_command_answers_without_pytorch(checkpoint, bits):
    without_torch = "import runpy, sys; sys.modules['torch'] = None; sys.argv.pop(0); "
    without_torch += "runpy.run_path(sys.argv[0], run_name='__main__')"
    arguments = ["--temperature", "0", "--max-tokens", "12", *["--bits", str(bits)] * bool(bits)]
    for country in ("France", "Italy"):
        arguments += "--prompt", f"What is the capital of {country}?"
    command = [sys.executable, "-c", without_torch, generate.__file__, *arguments]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.index("Paris") < printed.index("Rome") < printed.index("tokens a second")


@pytest.mark.parametrize(
    "template",
    [
        [{"name": "default", "template": "w2 {{ messages[0].content }}"}],
        "w{{ strftime_now('%Y')[0] }} {% for x in messages %}{{x.content}}{% break %}{% endfor %}",
        "{% generation %}w2 {% endgeneration %}{{ messages[0].content }}",
    ],
)
def test_spellings_of_a_checkpoint(tmp_path, template):
    config = {"model_type": "mistral", "eos_token_id": 0}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    tokenizer = Tokenizer(WordLevel({f"w{n}": n for n in range(4)}, "w0"))
    tokenizer.pre_tokenizer = Whitespace()
    checkpoint = Checkpoint(str(tmp_path))
    assert checkpoint.encode(tokenizer, "w3") == [2, 3]
    assert checkpoint.last_tokens() == {0}
    assert checkpoint.window(0) == transformers.MistralConfig().sliding_window


@pytest.mark.parametrize("bits", [None, 4])
def test_batch_invariant_logits(tmp_path, rng, bits):
    saved(tmp_path, "qwen3")
    model, prompt = Model(Checkpoint(str(tmp_path)), bits=bits), rng.integers(96, size=300).tolist()
    others = [rng.integers(96, size=size).tolist() for size in rng.integers(1, 40, 31)]
    with sk.batch_invariant():
        alone = logits_of(model, [prompt])[0, 0]
        among = logits_of(model, [*others[:9], prompt, *others[9:]])[0, 9]
        chunked = logits_of(model, [prompt[:71]], [prompt[71:]])[-1, 0]
        by_token = logits_of(model, *([[token]] for token in prompt))[-1, 0]
    assert alone.tobytes() == among.tobytes() == chunked.tobytes() == by_token.tobytes()
