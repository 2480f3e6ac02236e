"""Trials of `steelkit.torch.accelerate`, beside stock transformers on the same weights."""

import copy
import functools
import importlib
import io
from collections.abc import Callable
from typing import Any

from steelkit._bench import quantized_peers
from steelkit._bench.arenas import Arena, CpuArena
from steelkit._bench.contenders import Contender, is_installed
from steelkit._bench.decoder import Architecture
from steelkit._bench.trials import Trial
from steelkit._ir.dtypes import DType

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BERT = "google-bert/bert-base-uncased"
VIT = "google/vit-base-patch16-224"
WHISPER = "openai/whisper-tiny"

CONTEXT = 512  # tokens that are cached before a step of decoding
_GENERATED = 32
_LEAST_TOLERANCE = 1e-3

# The defaults of these configs are the widths of Qwen3-30B-A3B, Mamba-130M and Qwen3-Next-80B.
LAYERS = {
    "Qwen3-MoE's experts": ("qwen3_moe", "Qwen3MoeSparseMoeBlock"),
    "Mamba": ("mamba", "MambaMixer"),
    "Qwen3-Next's gated delta": ("qwen3_next", "Qwen3NextGatedDeltaNet"),
}

Work = Callable[[Any], Callable[[], Any]]  # from a model to what is timed


def language(arena: Arena, source: str | Architecture, work: str, bits: int | None = None) -> Trial:
    """A causal model in bfloat16: from the Hub, or of these sizes with random weights."""
    torch, transformers = _modules()
    with torch.device(_device(arena)):
        if isinstance(source, str):
            model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
        else:
            model = transformers.AutoModelForCausalLM.from_config(_llama(source), dtype="bfloat16")
    step, shape, passes = _LANGUAGE_WORK[work]
    tokens = torch.randint(model.config.vocab_size, shape, device=model.device)
    name = source.rpartition("/")[2] if isinstance(source, str) else source.name
    label = f"{name}, {work}" + (f", {bits} bits" if bits else "")
    return _race(label, model.eval(), functools.partial(step, tokens), passes, bits)


def _prompt(tokens: Any, model: Any) -> Callable[[], Any]:
    """As in `generate`, which wants only the last token's logits."""
    return _without_gradients(lambda: model(tokens, logits_to_keep=1).logits)


def _decoding(tokens: Any, model: Any) -> Callable[[], Any]:
    output = _without_gradients(lambda: model(tokens, logits_to_keep=1))()
    [(name, cache)] = ((x, y) for x, y in output.items() if isinstance(y, _modules()[1].Cache))

    def step() -> Any:
        logits = model(tokens[:, :1], **{name: cache}).logits
        cache.crop(-1)
        return logits

    return _without_gradients(step)


def _generating(tokens: Any, model: Any) -> Callable[[], Any]:
    lengths = {"min_new_tokens": _GENERATED, "max_new_tokens": _GENERATED}
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    mask = tokens.new_ones(tokens.shape)
    return lambda: model.generate(tokens, attention_mask=mask, **lengths, **options).logits[0]


def _training(tokens: Any, model: Any) -> Callable[[], Any]:
    return _both_passes(model.train(), lambda: model(tokens, labels=tokens, use_cache=False).loss)


# Each has its tokens' shape, and how often all the weights are read and how many tokens they meet.
_LANGUAGE_WORK: dict[str, tuple[Any, tuple[int, int], tuple[int, int]]] = {
    "a prompt": (_prompt, (1, CONTEXT), (1, CONTEXT)),
    "decoding": (_decoding, (1, CONTEXT), (1, 1)),
    "generate": (_generating, (1, 8), (_GENERATED, _GENERATED)),
    "training on 1x1024": (_training, (1, 1024), (3, 3 * 1024)),
    "training on 2x4096": (_training, (2, 4096), (3, 3 * 2 * 4096)),
}


def encoder(arena: Arena, name: str, dtype: DType, batch: int, length: int = 0) -> Trial:
    """`length` is that of a text. Images and sounds have their model's own."""
    torch, transformers = _modules()
    model = transformers.AutoModel.from_pretrained(name, dtype=getattr(torch, dtype.name))
    config = model.config
    if name == WHISPER:
        model, length = model.encoder, config.max_source_positions
        given = torch.randn(batch, config.num_mel_bins, 2 * length, dtype=model.dtype)
    elif name == VIT:
        given = torch.randn(batch, 3, config.image_size, config.image_size, dtype=model.dtype)
        length = (config.image_size // config.patch_size) ** 2 + 1
    else:
        given = torch.randint(1000, config.vocab_size, (batch, length))

    def work(model: Any) -> Callable[[], Any]:
        return _without_gradients(lambda: model(_as_weights(given, model)).last_hidden_state)

    label = f"{name.rpartition('/')[2]}, {batch}x{length} {dtype.short_name}"
    trial = _race(label, model, work, (1, batch * length))
    if dtype is DType.float32 and batch > 1 and all(map(is_installed, ("onnxruntime", "onnx"))):
        trial.peers["ONNX Runtime"] = _onnx_runtime(model, given)
    return trial


def layer(arena: Arena, name: str, dtype: DType, batch: int, length: int, trains: bool) -> Trial:
    torch, transformers = _modules()
    model_type, kind = LAYERS[name]
    config = transformers.AutoConfig.for_model(model_type)
    file = importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    config._experts_implementation = "auto" if "auto" in _experts_names() else "grouped_mm"
    with torch.device(_device(arena)):
        module = getattr(file, kind)(config, *[0] * (model_type != "qwen3_moe"))
        x = torch.randn(batch, length, config.hidden_size)
    for path, weight in module.named_parameters():
        if ("proj" in path and weight.ndim > 1) or path == "gate.weight":
            weight.data.normal_(0, weight.shape[-1] ** -0.5)
    module.to(getattr(torch, dtype.name))

    def work(module: Any) -> Callable[[], Any]:
        given = _as_weights(x, module)
        if trains:
            return _both_passes(module, lambda: module(given).float().square().mean())
        return _without_gradients(lambda: module(given))

    share = config.num_experts_per_tok / config.num_experts if model_type == "qwen3_moe" else 1
    passes = 3 if trains else 1
    label = f"{name}, {batch}x{length} {dtype.short_name}{', both passes' * trains}"
    reads = passes * min(1, share * batch * length)
    return _race(label, module, work, (reads, passes * share * batch * length))


def _race(
    label: str, stock: Any, work: Work, passes: tuple[float, float], bits: int | None = None
) -> Trial:
    """The reference is the stock code in float32, on the weights that ours has.

    In bfloat16, ours may be twice as far from it as the stock code is.
    """
    torch, ours_torch = _modules()[0], importlib.import_module("steelkit.torch")
    shared = {} if bits else {id(weight): weight for weight in stock.parameters()}
    ours = copy.deepcopy(stock, shared)
    ours = ours_torch.accelerate(ours_torch.quantize(ours, bits) if bits else ours)
    is_single = next(stock.parameters()).dtype is torch.float32

    plain = stock if is_single else ours_torch.restore(copy.deepcopy(ours))
    own = work(plain)()
    exact = own if is_single else work(plain.float())()
    error = ((own - exact).abs() / (exact.abs() + exact.square().mean().sqrt())).max()

    tables = sum(x.weight.numel() for x in stock.modules() if type(x) is torch.nn.Embedding)
    weights = sum(x.numel() for x in stock.parameters()) - tables
    return Trial(
        label,
        list,
        work(ours),
        {"transformers": Contender(work(stock))},
        lambda: exact,
        passes[0] * sum(x.nbytes for x in ours.parameters()),
        passes[1] * 2 * weights,
        tolerance=max(2 * float(error), _LEAST_TOLERANCE),
        peak=(DType.float32 if is_single else DType.bfloat16, 1),
    )


def _onnx_runtime(model: Any, given: Any) -> Contender:
    torch, exported = _modules()[0], io.BytesIO()

    class Hidden(torch.nn.Module):  # type: ignore[misc, name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, x: Any) -> Any:
            return self.model(x).last_hidden_state

    def convert() -> tuple[Any]:
        torch.onnx.export(Hidden().eval(), (given,), exported, input_names=["x"], dynamo=False)
        return (quantized_peers.onnx_session(exported.getvalue()),)

    return Contender(lambda session: session.run(None, {"x": given.numpy()})[0], convert)


def _modules() -> tuple[Any, Any]:
    return importlib.import_module("torch"), importlib.import_module("transformers")


def _experts_names() -> Any:
    return importlib.import_module("transformers.integrations.moe").ALL_EXPERTS_FUNCTIONS


def _device(arena: Arena) -> str:
    return "cpu" if isinstance(arena, CpuArena) else "cuda"


def _llama(sizes: Architecture) -> Any:
    return _modules()[1].LlamaConfig(
        num_hidden_layers=sizes.layers,
        hidden_size=sizes.width,
        intermediate_size=sizes.hidden,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.key_heads,
        vocab_size=sizes.vocabulary,
        tie_word_embeddings=sizes.is_tied,
        max_position_embeddings=8192,
    )


def _as_weights(x: Any, model: Any) -> Any:
    return x.to(next(model.parameters()).dtype) if x.is_floating_point() else x


def _without_gradients(function: Callable[[], Any]) -> Callable[[], Any]:
    return _modules()[0].no_grad()(function)  # type: ignore[no-any-return]


def _both_passes(model: Any, loss: Callable[[], Any]) -> Callable[[], Any]:
    def step() -> Any:
        _modules()[0].autograd.grad(found := loss(), [*model.parameters()])
        return found.detach()

    return step
