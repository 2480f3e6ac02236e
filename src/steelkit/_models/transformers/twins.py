"""A module as a function of its parameters, and what else its results may depend on."""

import copy
import functools
import inspect
from collections import OrderedDict
from types import FunctionType
from typing import Any

from torch import nn

_STOCK_PACKAGES = ("transformers", "kernels")  # of which the second has decorators for the first
_NOT_COMPUTING = ("__init__", "extra_repr", "reset_parameters")


def is_stock(function: Any) -> bool:
    """A user's own function may record or count, which no trial would show."""
    file = function.__globals__.get("__name__", "") if type(function) is FunctionType else ""
    if file.partition(".")[0] not in _STOCK_PACKAGES:
        return False
    return not hasattr(function, "__wrapped__") or is_stock(function.__wrapped__)


def twin_of(module: nn.Module, **members: Any) -> Any:
    """It has the module's settings and children, but other parameters, and no hooks."""
    twin: Any = object.__new__(type(module))
    state = vars(module).items()
    vars(twin).update({x: OrderedDict() if x.endswith("_hooks") else y for x, y in state})
    twin._parameters, twin._buffers = map(dict.fromkeys, (twin._parameters, twin._buffers))
    twin._modules = copy.copy(twin._modules)
    for name, member in members.items():
        tables = twin._parameters, twin._buffers, twin._modules
        next((table for table in tables if name in table), vars(twin))[name] = member
    return twin


@functools.cache
def names_read_by(kind: type[nn.Module]) -> tuple[str, ...]:
    """By the methods that a class adds to nn.Module. Its attributes are among them."""
    bases = kind.__mro__[: kind.__mro__.index(nn.Module)]
    members = [x for base in bases for name, x in vars(base).items() if name not in _NOT_COMPUTING]
    methods = [inspect.unwrap(x) for x in members if isinstance(x, FunctionType)]
    return tuple(sorted({name for method in methods for name in method.__code__.co_names}))


def has_hooks(module: nn.Module) -> bool:
    """Whether skipping a call of it would show."""
    own = module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__
    return bool(own or module._backward_hooks or module._backward_pre_hooks or any(GLOBAL_HOOKS))


GLOBAL_HOOKS = [
    getattr(nn.modules.module, f"_global_{name}_hooks")
    for name in ("forward", "forward_pre", "backward", "backward_pre")
]
