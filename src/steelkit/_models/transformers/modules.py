"""The `forward` of a module that is replaced whole: a norm, an MLP or experts."""

import inspect
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from steelkit import _debug
from steelkit._models import observers
from steelkit._models.transformers import experts, mlps, norms
from steelkit._models.transformers.twins import is_stock, names_read_by

# Each has `suits`, and `take`, which gives a function of the module and this many arguments.
_FAMILIES: dict[Any, range] = {norms: range(1, 3), mlps: range(1, 2), experts: range(3, 4)}
_SETTINGS = ("has_gate", "has_bias", "is_transposed", "has_post_expert_norm")  # of experts
_is_compiling = torch.compiler.is_compiling


def family_of(module: nn.Module, stock: Any) -> Any:
    if not is_stock(stock):
        return None
    count = inspect.unwrap(stock).__code__.co_argcount - 1
    return next((x for x, counts in _FAMILIES.items() if count in counts and x.suits(module)), None)


def forward_for(kind: Any, stock: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compile gets the module's own code, which it fuses with its neighbours."""
    own, names = inspect.unwrap(stock), (*names_read_by(kind), *_SETTINGS)
    signature = inspect.signature(own)
    count = len(signature.parameters) - 1
    runs: dict[Hashable, Any] = {}  # by the values of the attributes that its code may read

    def fit(module: nn.Module) -> Any:
        family = family_of(module, stock)
        if not (run := family and family.take(module, own)):
            _debug.log(_debug.PLANS, f"accelerate: {kind.__name__} is left alone: it is of no form")
        return run

    def attempt(module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        settings = (*module._parameters, *map(module.__dict__.get, names))
        try:
            if keywords or len(arguments) != count:
                bound = signature.bind(module, *arguments, **keywords)
                bound.apply_defaults()
                arguments = bound.args[1:]
            is_known = settings in runs
        except TypeError:  # a wrong call, or an attribute such as a config, which may hide anything
            return None
        run = runs[settings] if is_known else runs.setdefault(settings, fit(module))
        return run(module, *arguments) if run and len(arguments) == count else None

    def forward(self: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        is_ours = not (_is_compiling() or observers.is_observed(self))
        found = attempt(self, arguments, keywords) if is_ours else None
        return stock(self, *arguments, **keywords) if found is None else found

    return forward
