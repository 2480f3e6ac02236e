"""A copy of a layer's own code, in which a few of its file's names mean our stand-ins.

An attention layer looks its function up in `ALL_ATTENTION_FUNCTIONS`, by the name in its config.
Models, masks and `generate_batch` branch on that name, and other models share the config, the
registry and the file's functions, so none of those may change.
"""

import dis
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CellType, FunctionType
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface

from steelkit._models.transformers import functions, stand_ins
from steelkit._models.transformers.twins import is_stock

REGISTRY = "ALL_ATTENTION_FUNCTIONS"
_MAX_DEPTH = 1  # of the file's functions between a `forward` and one that has a stand-in


@functools.cache
def rewritten(function: Any, depth: int = 0) -> FunctionType | None:
    """Decorators and all. None if nothing that it calls has a stand-in."""
    if type(function) is not FunctionType:
        return None
    code, namespace, cells = function.__code__, function.__globals__, function.__closure__ or ()
    if wrapped := getattr(function, "__wrapped__", None):
        inner = rewritten(wrapped, depth)
        if inner is None:
            return None
        cells = tuple(CellType(inner) if cell == CellType(wrapped) else cell for cell in cells)
    else:
        steps = [step for step in dis.get_instructions(code) if step.opcode in dis.hasname]
        attributes = {step.argval for step in steps if step.opname != "LOAD_GLOBAL"}
        names = [x if x in attributes else _renamed(x, function, depth) for x in code.co_names]
        if names == [*code.co_names]:
            return None
        code = code.replace(co_names=tuple(names))
    # The copy shares its file's globals, so that it too sees later patches of them.
    copy = FunctionType(code, namespace, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _renamed(name: str, caller: FunctionType, depth: int) -> str:
    """The name of its stand-in, which is added to the file, or else its own."""
    namespace, ours = caller.__globals__, f"_steelkit_{name}"
    found = namespace.get(name)
    if name == REGISTRY and isinstance(found, AttentionInterface) and depth == 0:
        for each in caller.__code__.co_names:  # "eager" is not registered: each file has its own
            if each.endswith("eager_attention_forward") and each in namespace:
                stand_ins.add(namespace[each], is_sdpa=False)
        stand_ins.add(found["sdpa"], is_sdpa=True)
        namespace.setdefault(ours, _RegistryView(namespace))
    elif ours not in namespace and is_stock(found := _function_in(found)):
        stand_in = functions.stand_in_for(name, found)
        if stand_in is None and depth < _MAX_DEPTH and found.__module__ == caller.__module__:
            stand_in = rewritten(found, depth + 1)
        if stand_in is not None:
            namespace[ours] = _guarded(namespace, name, stand_in)
    return ours if ours in namespace else name


def _function_in(found: Any) -> Any:
    """The package `kernels` turns a function into a module, so that it can be replaced."""
    if isinstance(found, nn.Module) and type(found).forward.__globals__["__name__"].startswith(
        "kernels."
    ):
        return inspect.getclosurevars(type(found).forward).nonlocals.get("func")
    return found


def _guarded(namespace: dict[str, Any], name: str, ours: Any) -> Callable[..., Any]:
    """It leaves the call to torch.compile, to a later patch, and to a kernel from the Hub."""
    stock = namespace[name]
    forward = getattr(type(stock), "forward", None)
    active = forward and forward.__globals__.get("_ACTIVE_KERNEL_FUNCS")

    def is_from_hub() -> bool:
        own = ((active and active.get()) or {}).get(id(stock), [stock])[0]  # the layer's wrapper
        return "forward" in own.__dict__

    def stand_in(*arguments: Any, **keywords: Any) -> Any:
        is_ours = not torch.compiler.is_compiling() and namespace[name] is stock
        is_ours = is_ours and not is_from_hub()
        return (ours if is_ours else namespace[name])(*arguments, **keywords)

    return stand_in


class _RegistryView(AttentionInterface):  # type: ignore[misc]
    """A file's registry, with each function that has a stand-in replaced by it."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        super().__init__()
        self.namespace = namespace

    def get_interface(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        return stand_ins.of(self.namespace[REGISTRY].get_interface(*args, **kwargs))

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return stand_ins.of(self.namespace[REGISTRY][name])

    def __iter__(self) -> Iterator[str]:
        yield from self.namespace[REGISTRY]

    def __len__(self) -> int:
        return len(self.namespace[REGISTRY])
