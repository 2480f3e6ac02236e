"""Saving and loading quantized models, and exchanging them with mlx-lm."""

import contextlib
import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import architectures
from support.backends import swept
from support.models import assert_agree, batch, tiny
from support.quantized_models import formats, logits

import steelkit as sk
from steelkit.torch import from_pretrained, quantize

with contextlib.suppress(ImportError):  # without it, the fixture `mlx_lm` skips
    import mlx.core as mx

pytestmark = pytest.mark.filterwarnings("ignore:quantize leaves")

QUERIES = "model.layers.0.self_attn.q_proj"


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.fixture
def saved(tmp_path):
    quantize(tiny("llama")).save_pretrained(tmp_path)
    return tmp_path


def test_the_stored_format(tmp_path):
    model = tiny("llama", tie_word_embeddings=True).bfloat16()
    want = sk.quantize(model.get_submodule(QUERIES).weight.detach())
    quantize(model, skip="*.up_proj").save_pretrained(tmp_path)

    tensors, config = load_file(tmp_path / "model.safetensors"), config_in(tmp_path)
    for name, array in zip(("weight", "scales", "biases"), want, strict=True):
        torch.testing.assert_close(tensors[f"{QUERIES}.{name}"], array, rtol=0, atol=0)
    assert tensors["model.layers.0.mlp.up_proj.weight"].dtype == torch.bfloat16
    assert not any(name.startswith("lm_head") for name in tensors)
    usual = {"group_size": 64, "bits": 4, "mode": "affine"}
    assert config["quantization"] == {**usual, "model.embed_tokens": usual | {"bits": 8}}
    method = {"quant_method": "steelkit", "precision": "full"}
    assert config["quantization_config"] == config["quantization"] | method


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma2", {}),
        ("gpt2", {"skip": "*.c_fc"}),
        ("gpt_oss", {"skip": "*.0.mlp"}),
        ("llama", {"mode": "mxfp4"}),
        ("t5", {}),
        swept("bert", {"bits": 6, "group_size": 16}),
    ],
    ids=str,
)
def test_a_model_comes_back_as_it_was(name, options, tmp_path):
    model = quantize(tiny(name), **options)
    model.save_pretrained(tmp_path / "first", max_shard_size="10KB")
    first = type(model).from_pretrained(tmp_path / "first")
    first.save_pretrained(tmp_path / "second")
    for loaded in (first, type(model).from_pretrained(tmp_path / "second")):
        assert formats(loaded) == formats(model)
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
        needs = [
            {name: x.requires_grad for name, x in y.named_parameters()} for y in (loaded, model)
        ]
        assert needs[0] == needs[1]
        assert torch.equal(logits(loaded), logits(model))


def test_gains_that_are_stored_shifted_lose_nothing_in_a_half(tmp_path):
    model = architectures.builder("qwen3_next")().bfloat16()
    torch.nn.init.uniform_(model.model.norm.weight, 0.001, 0.1)
    quantize(model).save_pretrained(tmp_path)
    torch.testing.assert_close(
        from_pretrained(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0
    )
    assert torch.equal(
        transformers.AutoModel.from_pretrained(tmp_path).norm.weight, model.model.norm.weight
    )


def test_a_float_layer_that_was_tied_to_a_quantized_one_is_saved(tmp_path):
    model = quantize(tiny("llama", tie_word_embeddings=True))
    model.lm_head = torch.nn.Linear(64, 96, bias=False)
    model.tie_weights()
    model.save_pretrained(tmp_path)
    assert_agree(logits(from_pretrained(tmp_path)), logits(model))


def test_options_reach_the_model(tmp_path):
    quantize(tiny("llama"), precision="int8").save_pretrained(tmp_path)
    assert from_pretrained(str(tmp_path)).lm_head.precision == "int8"
    options = {"dtype": torch.bfloat16, "attn_implementation": "eager", "use_cache": False}
    model = from_pretrained(tmp_path, precision="full", device_map="cpu", **options)
    assert (model.lm_head.precision, model.lm_head.scales.dtype) == ("full", torch.bfloat16)
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    assert model.float().dtype == torch.float32


def test_a_model_loads_with_another_head_or_none(saved):
    want = from_pretrained(saved).model
    want.save_pretrained(saved / "base")
    for folder in (saved, saved / "base"):
        for kind in (transformers.AutoModel, transformers.AutoModelForSequenceClassification):
            got = kind.from_pretrained(folder).base_model
            torch.testing.assert_close(got.state_dict(), want.state_dict(), rtol=0, atol=0)


def test_float_models_are_saved_and_loaded_as_before(saved):
    model = tiny("llama")
    sharing = type(model)(model.config)
    quantize(model).save_pretrained(saved)
    for each in (sharing, from_pretrained(saved).dequantize()):
        each.save_pretrained(saved / "float")
        assert not [key for key in config_in(saved / "float") if "quant" in key]
        assert torch.equal(logits(from_pretrained(saved / "float")), logits(each))


def test_a_model_that_was_quantized_through_a_part_is_refused(tmp_path):
    model = tiny("llama")
    sharing = type(model)(model.config).eval()
    quantize(model.model)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="Call quantize on the whole model"):
        type(model).from_pretrained(tmp_path)
    for each in (sharing, quantize(model, skip="lm_head")):
        each.save_pretrained(tmp_path)
        assert torch.equal(logits(type(model).from_pretrained(tmp_path)), logits(each))


def test_positions_that_are_never_saved_are_computed_again(tmp_path):
    config = architectures.tiny_config("marian", is_decoder=False, decoder_vocab_size=128)
    model = transformers.MarianMTModel(config)
    want = model.model.encoder.embed_positions.weight
    quantize(model).save_pretrained(tmp_path)
    assert torch.equal(model.from_pretrained(tmp_path).model.encoder.embed_positions.weight, want)


def test_a_file_loads_as_a_state_dict(saved):
    model = quantize(tiny("llama", initializer_range=1.0))
    model.load_state_dict(load_file(saved / "model.safetensors"))
    assert torch.equal(logits(model), logits(from_pretrained(saved)))


LOADERS = [from_pretrained, transformers.AutoModelForCausalLM.from_pretrained]


@pytest.mark.parametrize("load", LOADERS)
@pytest.mark.parametrize("kept", [0, 100, -1])
def test_a_truncated_file_is_named(saved, load, kept):
    file = saved / "model.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"model\.safetensors is missing, truncated or not"):
        load(saved)


def test_a_missing_shard_is_named(tmp_path):
    quantize(tiny("llama")).save_pretrained(tmp_path, max_shard_size="20KB")
    shard = max(tmp_path.glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(ValueError, match=f"{shard.name} is missing"):
        from_pretrained(tmp_path)


def changed(name, change):
    return lambda tensors, config: tensors.update({name: change(tensors[name])})


def set_to(**settings):
    return lambda tensors, config: config["quantization"].update(settings)


FAULTS = {
    r"q_proj.weight has shape \(64, 8\), but needs \(64, 16\).*bits=8": set_to(
        bits=8, group_size=32
    ),
    r"q_proj.scales has shape \(64, 1\), but needs \(64, 2\)": set_to(group_size=32),
    "q_proj.weight cannot hold.*group_size=128": set_to(group_size=128),
    "config.json.*q_proj: mode must be": set_to(mode="nf4"),
    '"quantization" must give "bits"': lambda _, config: config["quantization"].pop("bits"),
    "q_proj.scales is missing": lambda tensors, _: tensors.pop(f"{QUERIES}.scales"),
    "q_proj.biases is missing": lambda tensors, _: tensors.pop(f"{QUERIES}.biases"),
    "lm_head.weight is missing": lambda tensors, _: tensors.pop("lm_head.weight"),
    "model.norm.weight is missing": lambda tensors, _: tensors.pop("model.norm.weight"),
    "q_proj.weight is F32, but must be U32": changed(f"{QUERIES}.weight", torch.Tensor.float),
    "q_proj.scales is U8, but must be floats": changed(f"{QUERIES}.scales", torch.Tensor.byte),
    "embed_tokens.weight has shape": lambda _, config: config.update(vocab_size=100),
    "model.layers.2.* is missing": lambda _, config: config.update(num_hidden_layers=3),
    "no place for model.layers.1.": lambda _, config: config.update(num_hidden_layers=1),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_checkpoint_that_does_not_fit_its_config_is_refused(saved, message):
    tensors, config = load_file(saved / "model.safetensors"), config_in(saved)
    FAULTS[message](tensors, config)
    save_file({name: x.clone() for name, x in tensors.items()}, saved / "changed")
    (saved / "changed").replace(saved / "model.safetensors")
    (saved / "config.json").write_text(json.dumps(config))
    for load in LOADERS:
        with pytest.raises(ValueError, match=f"^from_pretrained: .*{message}"):
            load(saved)


@pytest.fixture
def mlx_lm():
    utils = pytest.importorskip("mlx_lm.utils")
    mx.disable_compile()  # which would run a C++ compiler
    yield utils
    mx.enable_compile()


def assert_same_logits(ours, theirs):
    tokens = batch(padded=False)["input_ids"]
    want = torch.tensor(np.array(theirs(mx.array(tokens.numpy()))))
    assert_agree(logits(ours, padded=False), want)


# What these architectures' published configs have, or mlx-lm assumes.
_WIDE, _ROPE = {"intermediate_size": 256}, {"rope_type": "default", "rope_theta": 500.0}
_SCALED = {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}
SETTINGS = {
    "llama": {"rope_parameters": _SCALED},
    "gemma3_text": {
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {"sliding_attention": _ROPE, "full_attention": _SCALED},
    },
    "gpt2": {"n_inner": 256},
    "llama4_text": {
        "num_experts_per_tok": 1,
        "num_hidden_layers": 4,
        "layer_types": None,
        "attention_chunk_size": 64,
    },
    "gptj": {"n_inner": 256},
    "gemma4_text": {
        "global_head_dim": 32,
        "hidden_size_per_layer_input": 64,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
        "sliding_window": 64,
    },
    "gpt_neox": _WIDE | {"hidden_act": "gelu_pytorch_tanh"},
    "gpt_oss": {"rope_parameters": _ROPE},
    "mamba2": {"intermediate_size": 128, "num_heads": 8},
    **{name: {"head_dim": 16} for name in ("glm4_moe", "qwen3_moe")},
    **{name: {"sliding_window": None} for name in ("mistral", "mixtral", "phi3", "ministral3")},
    "starcoder2": {"sliding_window": None, "hidden_act": "gelu"},
    "gemma2": {"sliding_window": 64},
    "deepseek_v3": {"num_key_value_heads": 4, "head_dim": 8, "qk_nope_head_dim": 32},
}
SAMPLE = ["llama", "gpt2", "gpt_oss", "qwen3_moe", "mamba"]
SHARED = [
    *("afmoe", "cohere", "cohere2", "dots1", "falcon_mamba", "gemma2", "gemma3_text"),
    *(
        "gemma4_text",
        "gptj",
        "glm4",
        "glm4_moe",
        "gpt_neox",
        "granite",
        "granitemoe",
        "laguna",
        "lfm2_moe",
        "mamba2",
    ),
    *("ministral3", "mistral", "mixtral", "nemotron_h", "olmo2", "olmo3", "olmoe", "phi", "phi3"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_next", "smollm3", "stablelm", "starcoder2"),
]


def random_model(name):
    """With no gain or bias at its default, under which a misplaced one would not show."""
    torch.manual_seed(0)
    config = architectures.tiny_config(name, **SETTINGS.get(name, {}))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for key, weight in model.state_dict().items():
        if weight.is_floating_point() and (weight.ndim == 1 or key.endswith("bias")):
            weight += 0.1 * torch.randn_like(weight)
    return model.eval()


def written_by_mlx_lm(utils, config, folder, *format, dtype="float32", **options):
    """A random model of its own, from the settings in a config.json."""
    mx.random.seed(0)
    config = {key: value for key, value in config.items() if not key.startswith("quantization")}
    kind, arguments = utils._get_classes(config)
    model = kind(arguments.from_dict(json.loads(json.dumps(config))))
    model.apply(lambda x: x + 0.05 * mx.random.normal(x.shape))
    model.set_dtype(getattr(mx, dtype))
    model, config = utils.quantize_model(model, config, *format, **options)
    utils.save_model(folder, model)
    utils.save_config(config, folder / "config.json")
    return model.eval()


@pytest.mark.parametrize("name", [*SAMPLE, *map(swept, SHARED)])
def test_each_library_loads_what_the_other_wrote(name, mlx_lm, tmp_path):
    ours = quantize(random_model(name))
    ours.save_pretrained(tmp_path / "ours")
    loaded, config = mlx_lm.load_model(tmp_path / "ours")
    assert_same_logits(ours, loaded)
    assert_agree(
        logits(from_pretrained(tmp_path / "ours", attn_implementation="eager")), logits(ours)
    )

    theirs = written_by_mlx_lm(mlx_lm, config, tmp_path / "theirs", 64, 4)
    loaded = from_pretrained(tmp_path / "theirs", attn_implementation="eager")
    assert_same_logits(loaded, theirs)
    assert formats(loaded).keys() == formats(ours).keys()


@pytest.mark.parametrize("mode", ["mxfp4", swept("mxfp8"), swept("nvfp4")])
def test_small_floats_are_exchanged(mode, mlx_lm, tmp_path):
    ours = quantize(random_model("qwen3_moe"), mode=mode)
    ours.save_pretrained(tmp_path / "ours")
    loaded, config = mlx_lm.load_model(tmp_path / "ours")
    assert_same_logits(ours, loaded)

    # Its embeddings of small floats would give bfloat16 in a model of float32.
    options = {"quant_predicate": lambda path, _: "embed" not in path}
    theirs = written_by_mlx_lm(mlx_lm, config, tmp_path / "theirs", None, None, mode, **options)
    assert_same_logits(from_pretrained(tmp_path / "theirs"), theirs)


@pytest.fixture
def moe_config(mlx_lm, tmp_path):
    quantize(random_model("qwen3_moe")).save_pretrained(tmp_path / "ours")
    return mlx_lm.load_config(tmp_path / "ours")


def test_mixed_formats_load(mlx_lm, moe_config, tmp_path):
    chosen = {
        "0.self_attn.v_proj": {"group_size": 32, "bits": 3},
        "0.mlp.switch_mlp.gate_proj": {"group_size": 32, "bits": 4, "mode": "mxfp4"},
        "1.mlp.switch_mlp.up_proj": False,
    }

    def choose(path, module):
        return chosen.get(path.removeprefix("model.layers."), True)

    theirs = written_by_mlx_lm(mlx_lm, moe_config, tmp_path, 64, 4, quant_predicate=choose)
    assert_same_logits(loaded := from_pretrained(tmp_path), theirs)
    assert formats(loaded)["model.layers.0.self_attn.v_proj"] == (3, 32, "affine")
    assert formats(loaded)["model.layers.0.mlp.experts.gates"] == (4, 32, "mxfp4")
    with pytest.raises(ValueError, match="quant_method"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.sweep
def test_experts_keep_their_global_scales(mlx_lm, moe_config, tmp_path):
    """MLX multiplies by these only on a GPU, so the weights are compared."""
    theirs = written_by_mlx_lm(mlx_lm, moe_config, tmp_path, None, None, "nvfp4", global_scale=True)
    stack = theirs.model.layers[0].mlp.switch_mlp.down_proj
    arrays = stack.weight[1], stack.scales[1]
    want = mx.dequantize(
        *arrays, mode="nvfp4", global_scale=stack.global_scale[1], dtype=mx.float32
    )
    loaded = from_pretrained(tmp_path)
    assert_agree(logits(loaded), logits(loaded.dequantize()))
    assert_agree(loaded.model.layers[0].mlp.experts.down_proj[1], torch.tensor(np.array(want)))


def test_the_tensors_say_the_dtype_of_a_folder_of_mlx_lm(mlx_lm, moe_config, tmp_path):
    theirs = written_by_mlx_lm(mlx_lm, moe_config, tmp_path, None, None, "mxfp4", dtype="float16")
    loaded = from_pretrained(tmp_path)
    assert config_in(tmp_path)["dtype"] == "float32" and loaded.dtype == torch.float16
    want = np.array(theirs.model.embed_tokens(mx.arange(128)).astype(mx.float16))
    assert torch.equal(loaded.model.embed_tokens(torch.arange(128)), torch.tensor(want))


@pytest.mark.sweep
@pytest.mark.parametrize(
    "name", ["deepseek_v3", "gemma3", "gemma4", "llama4", "qwen3_5", "qwen3_5_moe"]
)
def test_folders_that_mlx_lm_rearranged_load(name, mlx_lm, tmp_path):
    """It takes latent attention's projection apart, and keeps only a model's text part."""
    text_name = name if name == "deepseek_v3" else f"{name}_text"
    quantize(random_model(text_name)).save_pretrained(tmp_path / "ours")
    config = mlx_lm.load_config(tmp_path / "ours")
    del config["quantization"], config["quantization_config"]
    if name != text_name:
        config = {"model_type": name, "vocab_size": 128, "text_config": config}
    theirs = written_by_mlx_lm(mlx_lm, config, tmp_path, 32, 4)
    assert_same_logits(from_pretrained(tmp_path), theirs)


@pytest.mark.sweep
def test_weights_that_mlx_lm_has_rescaled_are_refused(mlx_lm, tmp_path):
    quantize(random_model("falcon_h1")).save_pretrained(tmp_path / "ours")
    config = mlx_lm.load_config(tmp_path / "ours") | {"head_dim": 16}
    written_by_mlx_lm(mlx_lm, config, tmp_path, 64, 4)
    with pytest.raises(ValueError, match=r"conv1d\.weight has shape"):
        from_pretrained(tmp_path)
