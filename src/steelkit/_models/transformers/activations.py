"""Which of our functions a model's activation is."""

import functools
import weakref
from typing import Any

import torch
from torch import nn
from torch.nn import functional

import steelkit as sk
from steelkit._models import observers
from steelkit._models.products import Activation
from steelkit._models.transformers.twins import has_hooks, is_stock


def _without_tail(gelu: Any) -> Any:
    """PyTorch's is 0 there. Ours reaches subnormal numbers, which slow the next product."""
    return lambda x: sk.math.where(x < -8, 0 * x, gelu(x))


_KNOWN = (
    Activation(sk.math.silu, functional.silu),
    Activation(_without_tail(sk.math.gelu), functional.gelu),
    Activation(
        _without_tail(sk.math.gelu_tanh), functools.partial(functional.gelu, approximate="tanh")
    ),
    Activation(sk.math.relu, functional.relu),
    Activation(lambda x: sk.math.relu(x) ** 2, lambda x: x.relu() ** 2),
    Activation(lambda x: x * sk.math.sigmoid(1.702 * x), lambda x: x * (1.702 * x).sigmoid()),
)
_OF_TORCH = nn.SiLU, nn.GELU, nn.ReLU
_found: weakref.WeakKeyDictionary[nn.Module, Activation | None] = weakref.WeakKeyDictionary()


def activation_of(module: Any) -> Activation | None:
    """None if it is unknown, or if skipping its call would show."""
    if not isinstance(module, nn.Module) or observers.is_observed(module, has_hooks(module)):
        return None
    if module not in _found:
        _found[module] = _identify(module)
    return _found[module]


@torch.no_grad()
def _identify(module: nn.Module) -> Activation | None:
    """The two GELUs differ by 5e-4, and clipped ones only far out."""
    has_state = module._parameters or module._buffers or module._modules
    if has_state or not (type(module) in _OF_TORCH or is_stock(type(module).forward)):
        return None
    x = torch.linspace(-8, 8, 64, dtype=torch.float64, device="cpu").sinh().reshape(2, -1)
    try:
        wanted = type(module).forward(module, x.clone())
    except Exception:
        return None
    known = _KNOWN if wanted.shape == x.shape else ()
    return next((each for each in known if torch.allclose(each.stock(x), wanted, 1e-7, 1e-7)), None)
