"""Quantized experts, for the modules that transformers' `use_experts_implementation` decorates.

Their children `gates` (unless they have no gate), `ups` and `downs` each hold a stack of
(experts, outputs, inputs), with a quantized layer's attributes, and a `bias` of (experts, outputs)
or None. Gates and ups are apart, as in mlx-lm's checkpoints, which may give them other bits.
"""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

import steelkit as sk
from steelkit._models.quantized.layers import Matrices, QuantizedModule
from steelkit._models.quantized.packed import Packed, add_bias


class Stack(Matrices):
    bias: Tensor | None

    def __init__(self, packed: Packed, bias: Tensor | None, precision: Any) -> None:
        super().__init__()
        self.hold(packed)
        self.precision = precision
        own = None if bias is None else nn.Parameter(bias.detach().clone(), bias.requires_grad)
        self.register_parameter("bias", own)

    def forward(self, rows: Tensor, experts: Tensor) -> Tensor:
        """For rows of (n, 1, inputs), which are sorted by their experts."""
        bias = self.bias
        return sk.gather_qmm(
            *(rows, self.words, self.scales, self.biases, None, experts, True),
            *(self.group_size, self.bits, self.mode, self.global_scale),
            sorted_indices=True,
            epilogue=None if bias is None else add_bias,
            operands=() if bias is None else (bias[experts, None],),
            precision=self.precision,  # type: ignore[arg-type]
        )


class Layout(NamedTuple):
    """How a float module's parameters hold the stacks."""

    has_gate: bool = True
    has_bias: bool = False
    is_transposed: bool = False  # whether a matrix is (inputs, outputs)
    is_concatenated: bool = True  # or else the outputs of gates and ups alternate

    @property
    def weights(self) -> dict[str, tuple[str, ...]]:
        """Each parameter's stacks."""
        first = {"gate_up_proj": ("gates", "ups")} if self.has_gate else {"up_proj": ("ups",)}
        return first | {"down_proj": ("downs",)}

    @property
    def biases(self) -> dict[str, tuple[str, ...]]:
        return {f"{name}_bias": x for name, x in self.weights.items() if self.has_bias}

    def split(self, module: nn.Module, parameters: dict[str, tuple[str, ...]]) -> dict[str, Tensor]:
        """Views of the `weights` or the `biases`, by stack."""
        views: dict[str, Tensor] = {}
        for name, stacks in parameters.items():
            views |= dict(zip(stacks, self.parts(getattr(module, name), len(stacks)), strict=True))
        return views

    def parts(self, whole: Tensor, count: int) -> tuple[Tensor, ...]:
        shape, axis = ((count, -1), 1) if self.is_concatenated else ((-1, count), 2)
        return torch.unflatten(self._by_output(whole), 1, shape).unbind(axis)

    def joined(self, *parts: Tensor) -> Tensor:
        whole = torch.stack(parts, 1 if self.is_concatenated else 2).flatten(1, 2)
        return self._by_output(whole).contiguous()

    def _by_output(self, array: Tensor) -> Tensor:
        return array.mT if self.is_transposed and array.ndim == 3 else array


class QuantizedExperts(QuantizedModule):
    gates: Stack
    ups: Stack
    downs: Stack
    act_fn: Any
    _apply_gate: Any
    _apply_post_expert_norm: Any

    _is_hf_initialized = True  # or transformers would look for the float weights, to draw them

    @classmethod
    def layout(cls, module: nn.Module) -> Layout:
        return Layout(**{x: vars(module)[x] for x in Layout._fields if x in vars(module)})

    @classmethod
    def matrices(cls, module: Any) -> dict[str, Tensor]:
        layout = cls.layout(module)
        return layout.split(module, layout.weights)

    @classmethod
    def weight_names(cls, module: Any) -> list[str]:
        return [*cls.layout(module).weights]

    @classmethod
    def convert(cls, module: Any, packed: dict[str, Packed], precision: str) -> None:
        layout = cls.layout(module)
        biases = layout.split(module, layout.biases)
        for name in layout.weights | layout.biases:
            delattr(module, name)
        cls.adopt(module)
        for name, each in packed.items():
            module.add_module(name, Stack(each, biases.get(name), precision))

    def dequantize(self) -> Self:
        layout = self.layout(self)
        stacks = {x: self._modules.pop(x) for names in layout.weights.values() for x in names}
        self.__class__ = self.stock  # type: ignore[assignment]
        for name, names in (layout.weights | layout.biases).items():
            held: list[Any] = [stacks[x] for x in names]
            parts = [x.bias if name in layout.biases else x.packed.dequantized() for x in held]
            self.register_parameter(name, nn.Parameter(layout.joined(*parts).detach(), False))
        return self

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        tokens, top_k = top_k_index.shape
        experts, order = top_k_index.flatten().sort(stable=True)
        rows = self.downs(self._hidden(hidden_states[order // top_k, None], experts), experts)[:, 0]
        if getattr(self, "has_post_expert_norm", False):
            rows = self._apply_post_expert_norm(rows, experts)
        rows = torch.empty_like(rows).index_copy_(0, order, rows) * top_k_weights.reshape(-1, 1)
        return rows.view(tokens, top_k, rows.shape[1]).sum(1).to(hidden_states.dtype)

    def _hidden(self, rows: Tensor, experts: Tensor) -> Any:
        up = self.ups(rows, experts)
        if not self.has_gate:
            return self.act_fn(up)
        axis = -2 if getattr(self, "is_concatenated", True) else -1
        gate_up = torch.stack((self.gates(rows, experts), up), axis).flatten(1)
        return self._apply_gate(gate_up)[:, None]


class QuantizedDenseExperts(QuantizedExperts):
    """Llama 4's, which give each expert an equal share of the rows, and have no decorator."""

    @classmethod
    def layout(cls, module: nn.Module) -> Layout:
        return Layout(is_transposed=True)

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        def product(stack: Stack, x: Tensor) -> Tensor:
            return stack.packed.product(x, None, stack.precision)

        rows = torch.unflatten(hidden_states, 0, (len(self.ups.words), -1))
        hidden = product(self.ups, rows) * self.act_fn(product(self.gates, rows))
        return product(self.downs, hidden).flatten(0, 1)
