"""MLPs: `down(activation(first(x)) * up(x))`, where `up` or `down` may be missing.

With no gradient to keep, the activation is an epilogue, and a step of decoding is one program.
Otherwise the layers are called as they are, and the activation and the product are one map.
"""

import functools
import inspect
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import steelkit as sk
from steelkit._frameworks.pytorch.autograd import needs_gradient
from steelkit._models import observers, products, speed
from steelkit._models.products import Activation, Form
from steelkit._models.replacement import Formula, Judgements, Runner, Tensors, fixed, replacement
from steelkit._models.transformers.activations import activation_of
from steelkit._models.transformers.twins import has_hooks, twin_of


class _Roles(NamedTuple):
    """The names of the children."""

    activation: str
    first: str
    up: str | None = None
    down: str | None = None


def suits(module: nn.Module) -> bool:
    """Its code names its children and nothing else."""
    names = inspect.unwrap(type(module).forward).__code__.co_names
    return 2 <= len(names) <= 4 and all(name in module._modules for name in names)


def take(module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any] | None:
    with observers.unobserved():
        roles = _find_roles(module, forward)
    if roles is None:
        return None

    def run(self: nn.Module, x: Any) -> Any:
        children = self._modules
        if (activation := activation_of(children.get(roles.activation))) is None:
            return None
        layers: list[Any] = [name and children.get(name) for name in roles[1:]]
        forms: list[Form | None] = []
        tensors = [x]
        for layer in layers:
            if layer is None:
                forms.append(None)
            elif (form := products.form_of(layer)) and not has_hooks(layer):
                forms.append(form)
                tensors += map(layer._parameters.get, form.names)
            else:
                break
        else:
            if (out := _whole(activation, tuple(forms))(tensors)) is not None:
                return out
        first, up, down = layers
        if up is None:
            return None
        gate, value = first(x), up(x)
        gated = _gated(activation)([gate, value])
        return down(children[roles.activation](gate) * value if gated is None else gated)  # type: ignore[misc]

    return run


def _find_roles(module: nn.Module, forward: Callable[..., Any]) -> _Roles | None:
    """Each child becomes a small random function. The code may only have composed them."""
    names, generator = inspect.unwrap(forward).__code__.co_names, torch.Generator().manual_seed(0)
    x, *matrices = torch.randn(5, 6, 6, generator=generator, dtype=torch.float64, device="cpu")
    parts: dict[str, Any] = {
        name: lambda x, matrix=matrix: (x @ matrix).sin()
        for name, matrix in zip(names, matrices, strict=False)
    }
    try:
        wanted = forward(twin_of(module, **parts), x)
    except Exception:
        return None
    for activation, first, *others in itertools.permutations(names):
        roles = _Roles(activation, first, *[None, *others, None][len(others) // 2 :][:2])
        found = parts[activation](parts[first](x)) * (parts[roles.up](x) if roles.up else 1)
        found = parts[roles.down](found) if roles.down else found
        if isinstance(wanted, Tensor) and wanted.shape == x.shape and torch.equal(found, wanted):
            return roles
    return None


@functools.cache
def _whole(activation: Activation, forms: tuple[Form | None, ...]) -> Judgements:
    """Its tensors are x, and then those of each layer."""
    first, up, down = forms

    def by_layer(tensors: Tensors) -> list[list[Any]]:
        remaining = iter(tensors)
        return [[*itertools.islice(remaining, len(form.names) if form else 0)] for form in forms]

    def mlp(x: Any, *tensors: Any) -> Any:
        of_first, of_up, of_down = by_layer(tensors)
        assert first is not None
        hidden = first.multiply(x, of_first, activation, up and up.multiply(x, of_up))
        return down.multiply(hidden, of_down) if down else hidden

    program = sk.compile(mlp)

    def judge(tensors: Tensors) -> Runner | None:
        x = tensors[0]
        if x is None or any(map(needs_gradient, tensors)) or speed.working_dtype(x) != x.dtype:
            return None
        layers = zip(forms, by_layer(tensors[1:]), strict=True)
        if not all(form.wins(x, own) for form, own in layers if form):
            return None
        return program if speed.is_step(math.prod(x.shape[:-1])) else mlp

    return Judgements(judge)


@dataclass(frozen=True)
class _Gate(Formula):
    activation: Activation

    axes = fixed(gate="*D", value="*D")
    long = fixed(D=16)

    def run(self, dtypes: tuple[Any, ...], /, *tensors: Any) -> Any:
        return sk.map(products.epilogue(False, self.activation, True), *tensors, dtype=dtypes[0])

    def wins(self, *tensors: Any) -> bool:
        return speed.wins_gate(*tensors)


@functools.cache
def _gated(activation: Activation) -> Judgements:
    return replacement(
        "the gate of an MLP", lambda x, y: activation.stock(x) * y, [_Gate(activation)]
    )
