"""A causal model's loss, without a float32 copy of the logits, or without the logits at all.

When a model is given labels, its output layer returns `LazyLogits`, from whose factors the loss is
computed in blocks. Whoever reads the logits gets them then.
"""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.loss import loss_utils

import steelkit as sk
from steelkit._frameworks.pytorch.autograd import needs_gradient
from steelkit._models import linear, observers, speed
from steelkit._models.fallback import with_fallback
from steelkit._models.transformers.lazy import LazyTensor
from steelkit._models.transformers.twins import has_hooks, is_stock

_STOCK, _CROSS_ENTROPY = loss_utils.ForCausalLMLoss, functional.cross_entropy
_PROPERTIES = ("device", "dtype", "ndim", "shape", "layout", "requires_grad")


def accelerate(model: nn.Module) -> None:
    """Through transformers' own setter of `loss_function`."""
    if not isinstance(model, PreTrainedModel) or "_loss_function" in vars(model):
        return
    is_causal = loss_utils.LOSS_MAPPING.get(getattr(model, "loss_type", None), _STOCK) is _STOCK
    code = getattr(inspect.unwrap(type(model).forward), "__code__", None)
    if is_causal and code and "loss_function" in code.co_names:
        model.loss_function = causal_lm_loss
        model.register_forward_pre_hook(note_labels, with_kwargs=True)


def is_taken(model: nn.Module) -> bool:
    return vars(model).get("_loss_function") is causal_lm_loss


def restore(model: nn.Module) -> None:
    if is_taken(model):
        del model._loss_function
    for key in [key for key, hook in model._forward_pre_hooks.items() if hook is note_labels]:
        del model._forward_pre_hooks[key], model._forward_pre_hooks_with_kwargs[key]


def note_labels(model: Any, arguments: Any, keywords: dict[str, Any]) -> None:
    """Pickles name this function, so it must not move."""
    if torch.compiler.is_compiling() or keywords.get("labels") is None:
        return
    if is_taken(model) and (head := model.get_output_embeddings()):
        linear.defer_next_call(head, _lazy_logits)


class LazyLogits(LazyTensor):
    READS_NO_ELEMENT = (
        *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
        *(Tensor.dim, Tensor.size, Tensor.is_floating_point),
    )

    factors: tuple[Tensor, Tensor, Tensor | None]

    @staticmethod
    def of(factors: Any, dtype: torch.dtype) -> "LazyLogits":
        def make() -> Tensor:
            with torch.enable_grad(), torch.autocast(factors[0].device.type, enabled=False):
                return functional.linear(*factors).to(dtype)

        # An autograd.Function that is given the logits sends its gradient here, and not to `made`.
        lazy = _Blank.apply(dtype, *factors).as_subclass(LazyLogits)  # type: ignore[no-untyped-call]
        lazy.array, lazy.make, lazy.factors = None, make, factors
        return lazy  # type: ignore[no-any-return]

    def float(self, *arguments: Any, **keywords: Any) -> Tensor:
        """Some models call this before the loss, and mixed precision does on every output."""
        if self.array is not None or arguments or keywords or not torch.is_grad_enabled():
            return self.made().float(*arguments, **keywords)
        return self if self.dtype is torch.float32 else LazyLogits.of(self.factors, torch.float32)


class _Blank(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, x: Tensor, weight: Tensor, bias: Any) -> Tensor:
        ctx.factors = x, weight
        shape = *x.shape[:-1], len(weight)
        return x.new_full((), torch.nan, dtype=dtype).expand(shape)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.factors
        rows = dout.to(x.dtype).reshape(-1, len(weight))
        dbias = rows.sum(0) if ctx.needs_input_grad[3] else None
        return None, (rows @ weight).reshape(x.shape), rows.T @ x.reshape(len(rows), -1), dbias


def _lazy_logits(head: nn.Module, x: Tensor) -> Tensor | None:
    given = [x, head._parameters.get("weight"), head._parameters.get("bias")]
    if has_hooks(head) or not all(observers.is_plain(y) for y in given[:2]) or x.ndim < 2:
        return None
    weight: Any = given[1]
    if not any(map(needs_gradient, given)) or x.shape[-1:] != weight.shape[1:]:
        return None
    if not speed.wins_fused_loss(x, weight):
        return None
    # Copies, since the logits may be read after a step of the optimizer.
    dtype = speed.working_dtype(x)
    return LazyLogits.of([y if y is None else y.to(dtype, copy=True) for y in given], dtype)


def causal_lm_loss(logits: Any, labels: Any, vocab_size: int, *others: Any, **options: Any) -> Any:
    """Pickles name this function, so it must not move."""
    if others or not _takes(logits, labels, vocab_size, options.get("shift_labels")):
        return loss_utils.LOSS_MAPPING["ForCausalLM"](
            logits, labels, vocab_size, *others, **options
        )
    is_lazy = isinstance(logits, LazyLogits) and logits.array is None
    inputs = (
        logits.factors if is_lazy else [logits.made() if type(logits) is LazyLogits else logits]
    )

    def reference(*inputs: Any) -> list[Tensor]:
        logits = functional.linear(*inputs) if is_lazy else inputs[0]
        return [_STOCK(logits, labels, vocab_size, **options)]

    loss = _loss(inputs, labels, **options)
    return with_fallback([loss], reference, inputs)[0] if loss.requires_grad else loss


class _Site:
    training = False  # which `is_observed` asks of a layer


_SITE: Any = _Site()


def _takes(logits: Any, labels: Any, vocab_size: int, shifted: Any) -> bool:
    is_patched = functional.cross_entropy is not _CROSS_ENTROPY
    is_patched |= loss_utils.LOSS_MAPPING["ForCausalLM"] is not _STOCK
    if torch.compiler.is_compiling() or observers.is_observed(_SITE, is_patched) or not _is_known():
        return False
    targets = labels if shifted is None else shifted
    if not (observers.is_plain(targets) and targets.dtype is torch.int64):
        return False
    if not (type(logits) is LazyLogits or observers.is_plain(logits)):
        return False
    if logits.shape != (*targets.shape, vocab_size) or not targets.ndim or not targets.numel():
        return False
    return type(logits) is LazyLogits or speed.wins_loss(logits)


def _loss(
    inputs: Any,
    labels: Tensor,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Any:
    """`inputs` has the logits, or their three factors."""
    x = inputs[0]
    if shift_labels is None:
        shift_labels = functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    targets = shift_labels.to(x.device)
    if len(inputs) == 1:
        total = sk.cross_entropy(x, targets, ignore_index=ignore_index).sum()
    else:
        options = {"linear_bias": inputs[2], "reduction": "sum", "ignore_index": ignore_index}
        total = sk.linear_cross_entropy(x, inputs[1], targets, **options)
    count = (targets != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    return total / (count.to(x.device) if isinstance(count, Tensor) else count)


@functools.cache
@torch.no_grad()
def _is_known() -> bool:
    """Whether this release's loss is still the one that `_loss` computes."""
    with observers.unobserved():
        logits = torch.arange(30.0, dtype=torch.float32, device="cpu").cos().reshape(2, 3, 5)
        labels = torch.tensor([[0, 4, -100], [1, 3, 2]], device="cpu")
        calls: list[dict[str, Any]] = [{}, {"num_items_in_batch": 7, "shift_labels": labels}]
        pairs = ((_STOCK(logits, labels, 5, **x), _loss([logits], labels, **x)) for x in calls)
        return is_stock(_STOCK) and all(torch.allclose(*pair) for pair in pairs)
