"""Whatever works on a stock model works after `accelerate`, and gives stock's values."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from support.backends import swept
from support.models import (
    assert_agree,
    batch,
    counted_attention,
    no_stock_code,
    take_every_call,
    tiny,
)
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

from steelkit._models.transformers import conventions
from steelkit.torch import accelerate, restore

each_attention = pytest.mark.parametrize("attention", ["sdpa", "eager"])


@pytest.fixture(autouse=True)
def every_call_is_ours(monkeypatch):
    take_every_call(monkeypatch)


def assert_unchanged(use, attention, name="llama", **changes):
    """`use` gives tensors for a model. Returns how many attentions ran on our kernels."""
    want = use(tiny(name, attention, **changes))
    with counted_attention() as calls:
        got = use(accelerate(tiny(name, attention, **changes)))
    if isinstance(want, torch.Tensor):
        got, want = [got], [want]
    assert len(want) > 0
    for pair in zip(got, want, strict=True):
        assert_agree(*pair)
    return len(calls)


def logits(model, **options):
    return model(**batch(), use_cache=False, **options).logits


def loss(model):
    return logits(model).square().mean()


def flat(tensors):
    return torch.cat([x.flatten() for x in tensors])


def embeddings():
    return torch.randn(1, 20, 64, generator=torch.Generator().manual_seed(0))


def on_embeddings(model):
    return lambda x: model(inputs_embeds=x, use_cache=False).logits[0, -1, :3]


def second_derivative(model):
    weights = [*model.parameters()]
    first = torch.autograd.grad(loss(model), weights, create_graph=True)
    return flat(first), flat(torch.autograd.grad(flat(first).square().sum(), weights))


def vectorized_jacobian(model):
    return torch.autograd.functional.jacobian(on_embeddings(model), embeddings(), vectorize=True)


def vectorized_hessian(model):
    x = embeddings()

    def function(gains):
        return on_embeddings(model)(x + gains.repeat(32)).sum()

    return torch.autograd.functional.hessian(function, torch.zeros(2), vectorize=True)


def vmap_of_a_backward_pass(model):
    x = embeddings().requires_grad_()
    out = on_embeddings(model)(x)
    return torch.vmap(lambda slope: torch.autograd.grad(out, x, slope))(torch.eye(3))


def flops_of_a_backward_pass(model):
    value = loss(model)
    with FlopCounterMode(display=False) as counter:
        value.backward()
    counts = counter.get_flop_counts()["Global"]
    return torch.tensor(float(counts[torch.ops.aten.mm])), flat(x.grad for x in model.parameters())


@each_attention
@pytest.mark.parametrize(
    "use",
    [
        second_derivative,
        vectorized_jacobian,
        vectorized_hessian,
        vmap_of_a_backward_pass,
        flops_of_a_backward_pass,
    ],
)
def test_a_forward_pass_of_ours_allows_any_backward_pass(use, attention):
    with sdpa_kernel(SDPBackend.MATH):  # the others have no second derivative
        assert assert_unchanged(use, attention) == 2


@pytest.mark.sweep
@pytest.mark.parametrize(("name", "attention"), [("gemma2", "eager"), ("gpt_oss", "eager")])
def test_second_derivatives_with_softcaps_and_sinks(name, attention):
    assert assert_unchanged(second_derivative, attention, name) == 2


def test_a_backward_pass_that_can_be_differentiated_drops_the_same_weights():
    model = accelerate(tiny("llama", "sdpa", attention_dropout=0.25)).train()
    with no_stock_code():
        value, weights = loss(model), [*model.parameters()]
    want = torch.autograd.grad(value, weights, retain_graph=True)
    assert_agree(flat(torch.autograd.grad(value, weights, create_graph=True)), flat(want))


def forward_mode(model):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(embeddings(), embeddings().flip(1))
        return tuple(forward_ad.unpack_dual(on_embeddings(model)(dual)))


def jvp(model):
    return torch.func.jvp(on_embeddings(model), (embeddings(),), (embeddings().flip(1),))


def vmap_of_grad(model):
    rows = torch.stack([embeddings(), embeddings().flip(1)])
    return torch.vmap(torch.func.grad(lambda x: on_embeddings(model)(x).sum()))(rows)


def compiled_vmap_of_grad(model):
    torch.compiler.reset()
    layer = model.model.layers[0].mlp
    function = torch.vmap(torch.func.grad(lambda x: layer(x).sum()))
    return torch.compile(function, fullgraph=True, backend="eager")(embeddings())


def jit_trace(model):
    layer, x = model.model.layers[0].requires_grad_(False), embeddings()
    angles = model.model.rotary_emb(x, torch.arange(20)[None])
    traced = torch.jit.trace(lambda x: layer(x, position_embeddings=angles), x, check_trace=False)
    return traced(x.flip(1))


def export(model, strict=False):
    program = torch.export.export(model, (), batch() | {"use_cache": False}, strict=strict)
    assert "steelkit." not in program.graph_module.code
    return program.module()(**batch(), use_cache=False).logits


def strict_export(model):
    return export(model, strict=True)


class Halving(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        names = ("linear", "scaled_dot_product_attention", "softmax")
        return out / 2 if function.__name__ in names else out


def function_mode(model):
    with Halving(), torch.no_grad():
        return logits(model)


def compiled_function_mode(model):
    torch.compiler.reset()
    with Halving(), torch.no_grad():
        return torch.compile(model.model.layers[0].mlp, backend="eager")(embeddings())


def flops(model):
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        logits(model)
    return torch.tensor(float(counter.get_total_flops()))


def tensor_subclass(model):
    class Marked(torch.Tensor):
        pass

    out = on_embeddings(model)(embeddings().as_subclass(Marked))
    assert type(out) is Marked
    return out.as_subclass(torch.Tensor)


def unknown_keyword(model):
    return logits(model, novelty=0.5)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@each_attention
@pytest.mark.parametrize(
    "use",
    [
        *(forward_mode, jvp, vmap_of_grad, jit_trace, function_mode, flops, tensor_subclass),
        unknown_keyword,
        *map(swept, (export, strict_export, compiled_vmap_of_grad, compiled_function_mode)),
    ],
)
def test_what_observes_or_transforms_a_model_gets_its_own_code(use, attention):
    with sdpa_kernel(SDPBackend.MATH):
        assert assert_unchanged(use, attention) == 0


def test_a_default_device_is_no_reason_to_leave_a_model_alone():
    model = accelerate(tiny("llama", "sdpa"))
    with torch.device("cpu"), no_stock_code():
        got = logits(model)
    assert_agree(got, logits(tiny("llama", "sdpa")))


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("observed", ["neither", "forward", "backward"])
def test_checkpointing_takes_the_same_path_twice_whichever_pass_is_observed(observed, is_reentrant):
    def use(model):
        model.train().gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        modes = {"forward": torch.device("cpu"), "backward": torch.device("cpu")}
        modes[observed] = FlopCounterMode(display=False)
        with modes["forward"]:
            value = loss(model)
        with modes["backward"]:
            value.backward()
        return flat(x.grad for x in model.parameters())

    assert assert_unchanged(use, "eager") == (0 if observed == "forward" else 4)


def asked_weights(model):
    output = model(**batch(), output_attentions=True)
    return *output.attentions, *torch.autograd.grad(output.logits.sum(), output.attentions)


def weights_by_config(model):
    model.config.output_attentions = True
    output = model(**batch())
    return *output.attentions, *torch.autograd.grad(output.logits.sum(), output.attentions)


def hooked_weights(model):
    seen = []
    for layer in model.model.layers:
        layer.self_attn.register_forward_hook(lambda layer, args, out: seen.append(out[1]))
    value = loss(model)
    return *seen, *torch.autograd.grad(value, seen)


@pytest.mark.parametrize("use", [asked_weights, weights_by_config, hooked_weights])
def test_eagers_weights_and_their_gradients_are_there_for_whoever_wants_them(use):
    assert assert_unchanged(use, "eager") == 0


def test_an_eager_layer_that_is_called_directly_returns_its_weights():
    def use(model):
        x = embeddings().requires_grad_()
        angles = model.model.rotary_emb(x, torch.arange(20)[None])
        out, weights = model.model.layers[0].self_attn(x, angles, None)
        return out, weights.clone(), *torch.autograd.grad(weights[..., 0].sum(), x)

    assert assert_unchanged(use, "eager") == 1


def test_asking_for_weights_once_does_not_slow_later_calls():
    model = accelerate(tiny("llama", "eager"))
    logits(model, output_attentions=True)
    with no_stock_code():
        logits(model, output_hidden_states=True)


@each_attention
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_users_mask_means_what_it_did(attention, dtype):
    """Eager adds even bools. A row that is all finfo.min averages the values."""
    keep = torch.rand(2, 1, 20, 20, generator=torch.Generator().manual_seed(0)) < 0.5
    keep[0, 0, 3] = False
    mask = keep if dtype == torch.bool else torch.where(keep, 0, torch.finfo(dtype).min)
    tokens = batch()["input_ids"]
    calls = assert_unchanged(lambda model: model(tokens, attention_mask=mask).logits, attention)
    assert calls == (0 if (attention, dtype) == ("eager", torch.bool) else 2)


@pytest.mark.sweep
@each_attention
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, "autocast"], ids=str)
@torch.no_grad()
def test_halves_are_as_close_to_float32_as_stocks_in_the_padding_too(attention, dtype):
    want = logits(tiny("llama", attention))

    def error(model):
        with torch.autocast("cpu", enabled=dtype == "autocast"):
            got = logits(model if dtype == "autocast" else model.to(dtype))
        return (got - want).norm()

    stock, ours = error(tiny("llama", attention)), accelerate(tiny("llama", attention))
    with no_stock_code():
        assert error(ours) < 1.2 * stock


def test_a_model_that_shares_the_config_is_untouched():
    first = tiny("llama", "eager")
    second = transformers.LlamaForCausalLM(first.config).eval()
    config, registry = copy.deepcopy(vars(first.config)), dict(ALL_ATTENTION_FUNCTIONS)
    want = second(**batch(), output_attentions=True)
    accelerate(first)
    assert (vars(first.config), dict(ALL_ATTENTION_FUNCTIONS)) == (config, registry)
    with counted_attention() as calls:
        assert torch.equal(logits(second), want.logits)
        got = second(**batch(), output_attentions=True)
    assert not calls
    assert torch.equal(torch.stack(got.attentions), torch.stack(want.attentions))


def test_an_accelerated_and_a_stock_model_run_side_by_side_in_threads():
    stock, ours = tiny("llama", "sdpa"), accelerate(tiny("llama", "sdpa"))
    want = [logits(stock), logits(ours)] * 4
    with counted_attention() as calls, ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(logits, [stock, ours] * 4), want))
    assert len(calls) == 8


def test_the_implementation_can_be_changed_afterwards():
    model = accelerate(tiny("llama", "sdpa"))
    for attention in ("eager", "sdpa"):
        model.set_attn_implementation(attention)
        with no_stock_code():
            got = logits(model)
        assert_agree(got, logits(tiny("llama", attention)))
        assert restore(copy.deepcopy(model)).config._attn_implementation == attention


@each_attention
def test_continuous_batching(attention):
    if not hasattr(transformers, "ContinuousBatchingConfig"):
        pytest.skip("this release configures continuous batching otherwise")
    pytest.importorskip("psutil")  # by which it finds the size of a CPU's memory

    def generate(model):
        results = model.generate_batch(
            [[5, 6, 7, 8, 9], [10, 11, 12]],
            transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1),
            continuous_batching_config=transformers.ContinuousBatchingConfig(
                num_blocks=8, max_batch_tokens=32
            ),
            progress_bar=False,
        )
        return sorted(result.generated_tokens for result in results.values())

    want = generate(tiny("llama", attention))
    assert [*map(len, want)] == [4, 4]
    assert generate(accelerate(tiny("llama", attention))) == want


@pytest.mark.parametrize("is_patched_first", [False, True])
@pytest.mark.parametrize("target", ["registry", "eager", "rotation", "forward"])
def test_a_users_patch_of_transformers_holds(monkeypatch, target, is_patched_first):
    attention, calls = "eager" if target == "eager" else "sdpa", []

    def counted(function):
        return lambda *args, **kwargs: calls.append(None) or function(*args, **kwargs)

    model = tiny("llama", attention)
    if not is_patched_first:
        accelerate(model)
    if target == "registry":
        functions = ALL_ATTENTION_FUNCTIONS._global_mapping
        monkeypatch.setitem(functions, "sdpa", counted(functions["sdpa"]))
    else:
        owner = modeling_llama.LlamaAttention if target == "forward" else modeling_llama
        names = {"eager": "eager_attention_forward", "rotation": "apply_rotary_pos_emb"}
        name = names.get(target, target)
        monkeypatch.setattr(owner, name, counted(getattr(owner, name)))
    logits(accelerate(model) if is_patched_first else model)
    assert len(calls) == 2


@pytest.mark.parametrize("name", ["scaled_dot_product_attention", "linear"])
def test_a_patch_of_pytorchs_function_holds(name):
    def use(model):
        function = getattr(torch.nn.functional, name)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.nn.functional, name, lambda *a, **k: function(*a, **k) / 2)
            return logits(model)

    assert assert_unchanged(use, "sdpa") == (2 if name == "linear" else 0)


def test_a_forward_that_was_taken_from_a_layer_outlives_restore():
    """As the hooks of Hugging Face's `accelerate` take it."""
    model = accelerate(tiny("gpt2", "sdpa"))
    for module in model.modules():
        module.forward = module.forward
    assert torch.equal(logits(restore(model)), logits(tiny("gpt2", "sdpa")))


def test_accelerating_draws_no_random_numbers_and_needs_no_real_tensors():
    state = torch.get_rng_state()
    with torch.device("meta"), torch.autocast("cpu"), FlopCounterMode(display=False) as counter:
        found = conventions.find(modeling_llama.eager_attention_forward, is_sdpa=False)
    assert "scaling" in found.keywords
    assert counter.get_total_flops() == 0
    assert torch.equal(torch.get_rng_state(), state)


def eager_with(change):
    def function(module, q, k, v, mask, scaling, softcap=None, **options):
        scores = q @ k.mT * (module.head_dim**-0.5 if change == "own scale" else scaling)
        if change == "softcap" and softcap is not None:
            scores = softcap * torch.tanh(scores / softcap)
        if change == "window" and options.get("sliding_window"):
            scores = scores.triu()
        if change == "attribute":
            scores = scores * getattr(module, "temperature", 1)
        scores = scores if mask is None or change == "no mask" else scores + mask
        return (scores.softmax(-1) @ v).transpose(1, 2), None

    return function


def test_a_function_is_known_by_what_it_computes():
    def find(change):
        return conventions.find(eager_with(change), is_sdpa=False)

    assert [*map(find, ("own scale", "no mask", "attribute"))] == [None] * 3
    assert (find("softcap").drops_softcap, find(None).drops_softcap) == (False, True)
    assert "position_bias" not in find(None).keywords
    assert "sliding_window" in find(None).keywords - find("window").keywords
