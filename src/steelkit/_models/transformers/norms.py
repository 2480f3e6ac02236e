"""Norms that a model writes out in PyTorch's operations, as one row function."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import steelkit as sk
from steelkit._models import speed
from steelkit._models.classes import stock_class
from steelkit._models.replacement import Formula, fixed, replacement
from steelkit._models.transformers.twins import names_read_by, twin_of

_GATINGS = ("silu after", "silu before", "sigmoid after")


@dataclass(frozen=True)
class Norm(Formula):
    eps: float
    gating: str | None
    offset: int  # of the weight: Gemma stores it less 1
    is_centred: bool

    axes = fixed(x="*d", gate="*d", weight="d", bias="d")

    def run(self, dtypes: tuple[Any, ...], /, *tensors: Any) -> Any:
        function = _row_function(self, tuple([x is not None for x in tensors]))
        return sk.rowwise(function, *[x for x in tensors if x is not None], dtype=dtypes[0])

    def wins(self, *tensors: Any) -> bool:
        return speed.wins_norm(*tensors)

    def example(self, name: str, normal: Tensor, shapes: dict[str, Any]) -> Tensor:
        """Some rows are so small that eps matters, and some large. None has a mean of 0."""
        if name != "x":
            return 3 * normal
        rows = normal.reshape(-1, normal.shape[-1])
        scales = torch.tensor([1e-3, 1e3, 1.0], dtype=rows.dtype, device="cpu").repeat(len(rows))
        return ((rows + 1) * scales[: len(rows), None]).reshape(normal.shape)


@functools.cache
def _row_function(norm: Norm, present: tuple[bool, ...]) -> Any:
    def normalise(*given: Any) -> Any:
        remaining = iter(given)
        placed: list[Any] = [next(remaining) if is_given else None for is_given in present]
        x, gate, weight, bias = placed
        activation, _, place = (norm.gating or "").partition(" ")
        if place == "before":
            x = x * getattr(sk.math, activation)(gate)
        if norm.is_centred:
            x = x - sk.math.mean(x)
        x = x * sk.math.rsqrt(sk.math.mean(x * x) + norm.eps)
        if weight is not None:
            x = x * (weight + 1 if norm.offset else weight)
        if bias is not None:
            x = x + bias
        return x * getattr(sk.math, activation)(gate) if place == "after" else x

    return sk.op(normalise)


def suits(module: nn.Module) -> bool:
    has_only_weights = module._parameters.keys() <= {"weight", "bias"} and not module._buffers
    return (
        has_only_weights and not module._modules and "rsqrt" in names_read_by(stock_class(module))
    )


def take(module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    template, names = twin_of(module), [*module._parameters]
    settings = (vars(module).get(name) for name in names_read_by(stock_class(module)))
    epsilons = [x for x in settings if isinstance(x, float)]

    def stock(x: Tensor, gate: Tensor | None, *weights: Tensor | None) -> Any:
        given = dict(zip(("weight", "bias"), weights, strict=True))
        twin = twin_of(template, **{name: given[name] for name in names})
        return forward(twin, x) if gate is None else forward(twin, x, gate)

    def for_gatings(*gatings: str | None) -> Any:
        choices = itertools.product(epsilons, gatings, (0, 1), (False, True))
        return replacement(type(module).__name__, stock, [*itertools.starmap(Norm, choices)])

    plain, gated = for_gatings(None), for_gatings(*_GATINGS)

    def run(self: nn.Module, x: Any, gate: Any = None) -> Any:
        weights = self._parameters
        return (plain if gate is None else gated)(
            [x, gate, weights.get("weight"), weights.get("bias")]
        )

    return run
