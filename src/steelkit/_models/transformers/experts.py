"""Experts with the layout that transformers' `use_experts_implementation` describes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.integrations import moe

import steelkit as sk
from steelkit._frameworks import dispatch
from steelkit._models import products, speed
from steelkit._models.products import Activation
from steelkit._models.replacement import Formula, fixed, replacement
from steelkit._models.transformers.activations import activation_of
from steelkit._models.transformers.twins import twin_of
from steelkit._ops.indexing import Take

_IMPLEMENTATIONS = (None, "auto", "eager", "batched_mm", "grouped_mm")
_LAYOUT = ("has_gate", "has_bias", "is_transposed")
_WIDTHS = {"D": 8, "I": 6, "G": 12}  # in the trial: the model's, an expert's, and twice that
_SIZE_NAMES = {
    **dict.fromkeys(("hidden_dim", "hidden_size"), _WIDTHS["D"]),
    **dict.fromkeys(("intermediate_dim", "intermediate_size", "expert_dim"), _WIDTHS["I"]),
}


@dataclass(frozen=True)
class Experts(Formula):
    """The gate is `activation(first half) * second half`, or else the model's own."""

    is_transposed: bool
    has_gate: bool
    gate: Callable[[Tensor], Tensor] = field(repr=False)
    activation: Activation | None

    long = fixed(T=5, **_WIDTHS)
    is_program = False

    @property
    def axes(self) -> dict[str, str]:  # type: ignore[override]
        wide = "G" if self.has_gate else "I"
        up, down = (f"eD{wide}", "eID") if self.is_transposed else (f"e{wide}D", "eDI")
        routing = {"x": "TD", "chosen": "Tk", "shares": "Tk"}
        return routing | {"up": up, "up_bias": f"e{wide}", "down": down, "down_bias": "eD"}

    def run(self, dtypes: tuple[Any, ...], /, *tensors: Any) -> Any:
        x, chosen, shares, up, up_bias, down, down_bias = tensors
        if chosen.is_floating_point() or not 0 <= chosen.min() <= chosen.max() < len(up):
            return None  # some models mark a token that goes to no expert
        experts, order = chosen.flatten().sort(stable=True)  # once, for both products
        # Ours asks for huge pages, which makes it several times as fast as PyTorch's indexing.
        rows = dispatch.call(Take, (x, order // chosen.shape[1]))
        hidden = self._product(rows, up, up_bias, experts)
        if self.activation:
            function = products.epilogue(False, self.activation, True)
            hidden = sk.map(function, *hidden.chunk(2, -1))
        else:
            hidden = self.gate(hidden)
        rows = self._product(hidden, down, down_bias, experts)
        places, weights = order.argsort().view(chosen.shape), shares.to(rows.dtype)
        total = functional.embedding_bag(places, rows, mode="sum", per_sample_weights=weights)
        return total.to(dtypes[0])

    def _product(self, x: Tensor, weights: Tensor, biases: Any, experts: Tensor) -> Tensor:
        operands = [] if biases is None else [biases[experts, None]]
        options = {"epilogue": products.epilogue(bool(operands), None, False), "operands": operands}
        matrices = weights if self.is_transposed else weights.mT
        return sk.gather_mm(x[:, None], matrices, None, experts, sorted_indices=True, **options)[
            :, 0
        ]

    def wins(self, *tensors: Any) -> bool:
        x, chosen, _, up, _, down, _ = tensors
        return speed.wins_experts(x, up, down, chosen.numel())

    def example(self, name: str, normal: Tensor, shapes: dict[str, Any]) -> Tensor:
        if name != "chosen":
            return normal
        steps = torch.arange(normal.numel(), device="cpu").reshape(normal.shape)
        return steps % shapes["up"][0]  # type: ignore[no-any-return]


def suits(module: nn.Module) -> bool:
    has_layout = all(name in vars(module) for name in _LAYOUT) and not module._buffers
    return has_layout and module._parameters.keys() == {x for x in _names(module) if x}


def _names(module: Any) -> list[str | None]:
    up = "gate_up_proj" if module.has_gate else "up_proj"
    up_bias, down_bias = (f"{x}_bias" if module.has_bias else None for x in (up, "down_proj"))
    return [up, up_bias, "down_proj", down_bias]


def take(module: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
    names, known = _names(module), {}

    def replace(self: Any, activations: tuple[Any, ...]) -> Any:
        template = twin_of(self)

        def stock(x: Tensor, chosen: Tensor, shares: Tensor, *weights: Any) -> Any:
            sizes = _SIZE_NAMES if x.shape[1] == _WIDTHS["D"] else {}
            given = {name: x for name, x in zip(names, weights, strict=True) if name}
            return forward(twin_of(template, **sizes, **given), x, chosen, shares)

        gate = template._apply_gate if self.has_gate else template.act_fn
        is_usual = self.has_gate and type(self)._apply_gate is getattr(
            moe, "_default_apply_gate", 0
        )
        fused = [*activations[: int(is_usual)], None]
        formulas = [Experts(self.is_transposed, self.has_gate, gate, x) for x in fused]
        return replacement(type(self).__name__, stock, formulas)

    def run(self: Any, x: Any, chosen: Any, shares: Any) -> Any:
        activations = tuple(map(activation_of, self._modules.values()))
        is_usual = (
            self.config._experts_implementation in _IMPLEMENTATIONS and None not in activations
        )
        is_usual &= "_apply_gate" not in vars(self) and not vars(self).get("_is_expert_parallel")
        if not (is_usual and suits(self)):
            return None
        if activations not in known:
            known[activations] = replace(self, activations)
        return known[activations]([x, chosen, shares, *map(self._parameters.get, names)])

    return run
