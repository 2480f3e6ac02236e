"""`steelkit.torch.quantize`, against float models on the rounded weights."""

import copy
import io
import pickle
import weakref

import pytest
import torch
from support.architectures import CAUSAL_LMS, builder
from support.backends import swept
from support.models import assert_agree, batch, forbidden, generated_logits, tiny
from support.quantized_models import formats, logits, on_rounded_weights, rounded, size_of
from torch import nn
from torch.nn import functional

import steelkit as sk
from steelkit._models.quantized import packed
from steelkit.torch import accelerate, quantize, restore

FOUR, EIGHT = (4, 64, "affine"), (8, 64, "affine")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64, bias=False))


def inputs(**options):
    return torch.randn(2, 20, 64, generator=torch.Generator().manual_seed(0), **options)


def never_dequantized():
    return forbidden((packed.Packed, "dequantized"))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bits": 3, "group_size": 32},
        {"mode": "mxfp4"},
        swept({"mode": "mxfp8"}),
        swept({"mode": "nvfp4"}),
    ],
    ids=str,
)
def test_a_linear_layer_multiplies_by_its_rounded_weights(options):
    layer, x = nn.Linear(64, 64), inputs()
    weights, bias = rounded(layer.weight, **options).double(), layer.bias.detach().double()
    assert quantize(layer, **options) is layer and isinstance(layer, nn.Linear)
    want, bound = (
        x.double() @ weights.T + bias,
        66 * 2**-23 * (abs(x).double() @ abs(weights.T) + 1),
    )
    for _ in range(2):  # the second call finds its Program
        with torch.no_grad(), never_dequantized():
            assert (abs(layer(x) - want) <= bound).all()


def test_a_call_follows_changed_options():
    layer, x = quantize(nn.Linear(64, 64, bias=False)), inputs()
    arrays = layer.words, layer.scales, layer.biases
    for precision in ("full", "int8", "full"):
        layer.precision = precision
        want = sk.quantized_matmul(x, *arrays, precision=precision)
        with forbidden((sk, "quantized_matmul")):
            assert torch.equal(layer(x), want)
    assert quantize(nn.Linear(64, 64), precision="int8").precision == "int8"


def test_an_embedding_looks_up_rows_of_eight_bits():
    layer = nn.Embedding(10, 64, padding_idx=0)
    weights = rounded(layer.weight, bits=8)
    quantize(layer, mode="nvfp4")
    for indices in (torch.tensor(3), torch.tensor([[0, 9], [2, 2]]), torch.zeros(0, 3).int()):
        assert torch.equal(layer(indices), weights[indices])
    assert not layer(torch.tensor(0)).any()
    for wrong in (-1, 10):
        with pytest.raises(IndexError):
            layer(torch.tensor([wrong]))


def test_large_weights_are_quantized_in_blocks_with_the_same_bits(monkeypatch):
    monkeypatch.setattr(packed, "_BLOCK_WEIGHTS", 64 * 24)
    layer = nn.Linear(64, 64)
    want = rounded(layer.weight)
    assert torch.equal(quantize(layer).weight, want)


def test_each_float_weight_is_freed_before_the_next_is_read(monkeypatch):
    model, alive, original = mlp(), [], sk.quantize
    weights = [weakref.ref(model[place].weight) for place in (0, 2)]

    def counting(*arguments):
        alive.append(sum(weight() is not None for weight in weights))
        return original(*arguments)

    monkeypatch.setattr(sk, "quantize", counting)
    before = size_of(model)
    quantize(model)
    assert alive == [2, 1] and weights[1]() is None
    assert size_of(model) < before / 6


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2", "gpt_oss", "t5", swept("bert")])
def test_a_model_computes_with_its_rounded_weights(name):
    model = tiny(name)
    if name == "gpt_oss":
        nn.init.normal_(model.model.layers[0].mlp.experts.gate_up_proj_bias)
    want = on_rounded_weights(model)
    quantize(model)
    with never_dequantized():
        assert_agree(logits(model), logits(want))
        if name in ("llama", "gpt_oss"):
            assert_agree(generated_logits(model, batch()), generated_logits(want, batch()))
    for key, weight in model.dequantize().state_dict().items():
        assert torch.equal(weight, want.state_dict()[key])
    assert len([*model.parameters()]) == len([*want.parameters()])
    assert [*map(type, model.modules())] == [*map(type, want.modules())]


SAMPLE = ["mixtral", "llama4_text", "mamba", "falcon", "rwkv"]


@pytest.mark.filterwarnings("ignore:quantize leaves")
@pytest.mark.parametrize("name", [x if x in SAMPLE else swept(x) for x in CAUSAL_LMS])
def test_every_architecture_runs_and_is_loaded_again(name, tmp_path):
    model = quantize(builder(name)())
    got = logits(model)
    assert formats(model)
    assert_agree(got, logits(copy.deepcopy(model).dequantize()))
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert formats(loaded) == formats(model)
    assert torch.equal(logits(loaded), got)


@pytest.mark.parametrize("name", ["mixtral", "llama4_text"])
def test_experts_compute_and_differentiate_with_their_rounded_weights(name):
    model = builder(name)()
    want = on_rounded_weights(model)
    for each in (quantize(model), want):
        each(**batch(), labels=batch()["input_ids"]).loss.backward()
    assert_agree(*(x.model.layers[0].input_layernorm.weight.grad for x in (model, want)))


def test_embeddings_and_the_output_layer_get_eight_bits_and_stay_tied():
    untied = formats(quantize(tiny("llama"), mode="mxfp4"))
    assert untied.pop("lm_head") == untied.pop("model.embed_tokens") == EIGHT
    assert {*untied.values()} == {(4, 32, "mxfp4")}

    model = quantize(tiny("gpt2"))
    for change in (model.tie_weights, model.double, lambda: model.to("meta")):
        assert model.lm_head.words is model.transformer.wte.words
        assert model.lm_head.weight is model.transformer.wte.weight
        change()


def test_skip_leaves_modules_and_all_inside_them_and_all_tied_to_them():
    model = quantize(tiny("gpt2"), skip=["lm_head", "*.0.attn", "*.c_fc"])
    names = ["wpe", "h.0.mlp.c_proj", "h.1.attn.c_attn", "h.1.attn.c_proj", "h.1.mlp.c_proj"]
    assert [*formats(model)] == [f"transformer.{name}" for name in names]
    assert model.lm_head.weight is model.transformer.wte.weight
    with pytest.warns(UserWarning, match="'c_fc' in skip matches no module") as caught:
        quantize(tiny("gpt2"), skip="c_fc")
    assert caught[0].filename == __file__


def test_a_second_call_takes_what_the_first_skipped():
    assert formats(quantize(quantize(mlp(), 8, skip="0"))) == {"0": FOUR, "2": EIGHT}


def test_a_width_gets_smaller_groups_or_stays_float(monkeypatch, capsys):
    model = nn.Sequential(nn.Linear(96, 100), nn.Linear(100, 128), nn.Linear(128, 8))
    monkeypatch.setenv("STEELKIT_DEBUG", "1")
    with pytest.warns(UserWarning, match="1.weight: no group size divides 100") as caught:
        quantize(model, group_size=128)
    assert caught[0].filename == __file__
    assert formats(model) == {"0": (4, 32, "affine"), "2": (4, 128, "affine")}
    assert "quantize leaves 1.weight as it is" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:quantize leaves")
def test_weights_that_something_else_owns_or_writes_stay_float():
    shared = nn.Linear(64, 8)
    model = nn.Sequential(
        shared, nn.Embedding(4, 64, max_norm=1), nn.Linear(64, 8), nn.Linear(64, 8)
    )
    model.also = shared.weight
    nn.utils.parametrizations.weight_norm(model[2])
    assert formats(quantize(model)) == {"3": FOUR}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"bits": 7}, ValueError, "bits must be 1, 2, 3, 4, 5, 6 or 8, got 7"),
        ({"bits": "4"}, ValueError, "bits must be an integer"),
        ({"group_size": 48}, ValueError, "group_size must be 16, 32, 64, 128 or 256, got 48"),
        ({"mode": "nf4"}, ValueError, "mode must be"),
        ({"mode": "mxfp4", "bits": 8}, ValueError, "has group_size=32 and bits=4"),
        ({"precision": "half"}, ValueError, "precision must be"),
        ({"skip": [nn.Linear]}, TypeError, "skip must hold patterns"),
        ({}, ValueError, "the weight of 2 is on meta"),
    ],
)
def test_a_refused_call_changes_nothing(options, error, message):
    model = mlp()
    model[2].to("meta")
    with pytest.raises(error, match=f"^quantize: .*{message}"):
        quantize(model, **options)
    assert not formats(model)


@pytest.mark.parametrize("mode", ["affine", "mxfp4"])
def test_a_cast_changes_the_dtype_and_keeps_the_codes(mode):
    model = quantize(mlp(), mode=mode)
    want, words = model(inputs()), model[0].words.clone()
    model.to(torch.bfloat16)
    assert model[0].weight.dtype == torch.bfloat16 and torch.equal(model[0].words, words)
    got = model(inputs().bfloat16())
    assert got.dtype == torch.bfloat16 and abs(got - want).max() < 2**-5 * abs(want).max()


def test_autocast_lowers_the_product():
    model = quantize(mlp())
    want = model(inputs())
    with torch.autocast("cpu"):
        got = model(inputs())
    assert got.dtype == torch.bfloat16 and abs(got - want).max() < 2**-5 * abs(want).max()


def through_a_file(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("name", ["gemma2", "gpt2", "gpt_oss"])
def test_copies_compute_the_same_and_share_nothing(name):
    model = quantize(tiny(name, tie_word_embeddings=True))
    loaded = quantize(tiny(name, tie_word_embeddings=True, initializer_range=1.0))
    loaded.load_state_dict(model.state_dict())
    for other in (
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        through_a_file(model),
        loaded,
    ):
        assert torch.equal(logits(other), logits(model))
        assert [*map(type, other.modules())] == [*map(type, model.modules())]
        assert other.lm_head.words is other.get_input_embeddings().words is not model.lm_head.words


def test_a_state_dict_of_another_format_is_refused():
    state = quantize(mlp()).state_dict()
    for other in (mlp(), quantize(mlp(), 8, 32), quantize(mlp(), mode="mxfp4")):
        with pytest.raises(RuntimeError, match="loading state_dict"):
            other.load_state_dict(state)


def test_layers_and_a_read_of_their_weights_compile_whole():
    model = quantize(
        nn.Sequential(nn.Embedding(96, 64), nn.Linear(64, 64), Reader(functional.linear))
    )
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert_agree(compiled(batch()["input_ids"]), model(batch()["input_ids"]))


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["gpt_oss", "gemma2", "gpt2", "t5"])
def test_a_model_compiles_whole(name):
    model = quantize(tiny(name, "eager"))
    want = logits(model)
    model.compile(fullgraph=True, backend="aot_eager")
    assert_agree(logits(model), want)


def test_accelerate_and_restore_come_before_or_after():
    want = logits(quantize(tiny("llama")))
    for model in (accelerate(quantize(tiny("llama"))), quantize(accelerate(tiny("llama")))):
        with never_dequantized():
            assert_agree(logits(model), want)
        assert torch.equal(logits(restore(model)), want)


class Reader(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.layer, self.use = nn.Linear(64, 64), use

    def forward(self, x):
        return self.use(x, self.layer.weight, self.layer.bias)


PRODUCTS = {
    "linear": functional.linear,
    "transposed": lambda x, w, bias: x @ w.T,
    "plain": lambda x, w, bias: x.to(w.dtype) @ w.data,
    "lookup": lambda x, w, bias: x * functional.embedding(torch.arange(20), w),
}
OTHER_USES = {
    "left": lambda x, w, bias: w @ x.mT,
    "slice": lambda x, w, bias: x @ w[8:, :].T[:, ::2],
    "chunks": lambda x, w, bias: x @ torch.cat(w.chunk(2)[::-1]),
    "cast": lambda x, w, bias: x.double() @ w.double(),
    "reshaped": lambda x, w, bias: x @ w.T.reshape(64, 64),
    "list": lambda x, w, bias: x * w.tolist()[1][2] + float(w.detach().numpy()[3, 4]),
    "copy": lambda x, w, bias: x @ copy.deepcopy(w.detach()).add_(1),
}


@pytest.mark.parametrize("name", [*PRODUCTS, *OTHER_USES])
def test_a_module_may_read_its_childs_weight(name, monkeypatch):
    model = Reader((PRODUCTS | OTHER_USES)[name])
    stock, x = on_rounded_weights(model), inputs(requires_grad=True)
    quantize(model)
    if name in PRODUCTS:
        monkeypatch.delattr(packed.Packed, "dequantized")
    with torch.inference_mode():
        assert_agree(model(x), stock(x))
    assert_agree(*(torch.autograd.grad(each(x).square().sum(), x)[0] for each in (model, stock)))


def test_scales_that_are_trained_get_their_gradient_from_such_a_module():
    model = quantize(Reader(functional.linear))
    factors = [x.requires_grad_() for x in (model.layer.scales, model.layer.biases)]
    got, want = (
        torch.autograd.grad(x(inputs()).square().sum(), factors) for x in (model, model.layer)
    )
    assert_agree(torch.stack(got), torch.stack(want))


@pytest.mark.parametrize("is_training", [False, True])
def test_pytorchs_transformer_layer_reads_its_weights(is_training):
    model = nn.TransformerEncoderLayer(64, 4, 64, 0.0, batch_first=True).train(is_training)
    stock = on_rounded_weights(model)
    with pytest.warns(UserWarning, match="in_proj_weight"):
        quantize(model)
    with torch.set_grad_enabled(is_training):
        assert_agree(model(inputs()), stock(inputs()))


WRITES = [
    lambda w: w.data.add_(1),
    lambda w: w.T[3].zero_(),
    lambda w: w[:2].mul_(2),
    lambda w: w.__setitem__(0, 1),
    lambda w: setattr(w, "data", torch.ones(64, 64)),
    lambda w: torch.add(torch.ones(64, 64), 1, out=w),
    nn.init.normal_,
]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_to_the_weight_is_refused(write, mode):
    layer = quantize(nn.Linear(64, 64))
    with mode(), pytest.raises(RuntimeError, match=r"cannot be written.*dequantize\(\)"):
        write(layer.weight)


def test_a_whole_weight_can_be_rescaled_or_replaced():
    layer = quantize(nn.Linear(64, 64))
    before = layer.weight.clone()
    layer.weight.div_(4)
    assert torch.equal(layer.weight, before / 4)
    layer.weight = new = nn.Parameter(before)
    assert type(layer) is nn.Linear and layer.weight is new
    assert [*layer.state_dict()] == ["weight", "bias"]
