"""How `accelerate` takes over one of transformers' modules, and nothing else.

The module gets a subclass. Its `forward` is the module's own code with stand-ins for what that
calls (`rewriting`), or replaces it whole (`modules`), or replays its steps of `decoding`.
"""

import dis
import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from steelkit._models.classes import IS_WHOLE, STOCK_CLASS
from steelkit._models.transformers import decoding, loss, modules, stand_ins
from steelkit._models.transformers.rewriting import rewritten


def accelerate(model: nn.Module) -> None:
    # A module that reads `output_attentions` may return a layer's weights without telling it.
    returns_weights: dict[str, bool] = {}
    for path, module in model.named_modules():
        kind: Any = type(module)
        is_inherited = returns_weights.get(path.rpartition(".")[0], False)
        is_inherited &= not isinstance(module, PreTrainedModel)
        returns_weights[path] = is_inherited or _reads_output_attentions(kind)
        loss.accelerate(module)
        if "forward" not in vars(module) and _can_derive(kind):
            module.__class__ = _derive(kind, kind.forward, returns_weights[path], _way_for(module))


def restore(model: nn.Module) -> None:
    for module in model.modules():
        loss.restore(module)
        decoding.forget(module)
        if stock := vars(type(module)).get(STOCK_CLASS):
            module.__class__ = stock


def is_taken(module: nn.Module) -> bool:
    return STOCK_CLASS in vars(type(module)) or loss.is_taken(module)


def blank_layer(kind: Any, returns_weights: bool, way: str = "rewritten") -> nn.Module:
    """Pickles name this function, so it must not move."""
    return object.__new__(_derive(kind, kind.forward, returns_weights, way))


def _way_for(module: nn.Module) -> str:
    if modules.family_of(module, type(module).forward):
        return "whole"
    return "decoding" if decoding.suits(module) else "rewritten"


def _reads_output_attentions(kind: type[nn.Module]) -> bool:
    forward = getattr(kind, "forward", None)  # a TorchScript module's class has none
    code = getattr(inspect.unwrap(forward), "__code__", None) if forward else None
    if code is None or "output_attentions" not in code.co_varnames + code.co_cellvars:
        return False
    return any("output_attentions" in step.argrepr for step in dis.get_instructions(code))


def _can_derive(kind: type[nn.Module]) -> bool:
    if not getattr(kind, "forward", None) or hasattr(kind, STOCK_CLASS):
        return False
    return kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__


@functools.cache
def _derive(
    kind: type[nn.Module], stock: Callable[..., Any], returns_weights: bool, way: str
) -> type[nn.Module]:
    """`kind` itself, if there is nothing in it to take."""
    ours: Any = modules.forward_for(kind, stock) if way == "whole" else rewritten(stock)
    if way == "decoding":
        ours = decoding.forward_for(ours or stock)
    if ours is None:
        return kind

    @functools.wraps(stock)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # The layer may since have been sharded, which derives a class, or its class been patched.
        is_intact = type(self) is subclass and kind.forward is stock
        return (ours if is_intact else kind.forward)(self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> Any:
        if type(self) is not subclass:
            return object.__reduce_ex__(self, protocol)
        return blank_layer, (kind, returns_weights, way), self.__getstate__()  # type: ignore[no-untyped-call]

    # It keeps the name, by which transformers, FSDP and PEFT find layers.
    members = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"forward": forward, "__reduce_ex__": reduce}
    members |= {STOCK_CLASS: kind, stand_ins.RETURNS_WEIGHTS: returns_weights}
    members |= {IS_WHOLE: True} if way == "whole" else {}
    subclass = type(kind.__name__, (kind,), members)
    return subclass
