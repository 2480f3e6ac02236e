"""How `accelerate` takes over an attention layer, and nothing else.

A layer looks its attention function up in `ALL_ATTENTION_FUNCTIONS`, by the name in its config.
Models, masks and `generate_batch` branch on that name, and other models share both the config and
the registry, so neither may change. Instead the layer gets a subclass. Its `forward` is the layer's
own code, except that the registry's name there means a view of it, which holds our stand-ins.
"""

import dis
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from torch import nn
from transformers import AttentionInterface, PreTrainedModel

from steelkit._models.transformers import stand_ins

_REGISTRY = "ALL_ATTENTION_FUNCTIONS"
_VIEW = "_steelkit_attention_functions"
_STOCK_CLASS = "_steelkit_stock_class"


def accelerate(model: nn.Module) -> None:
    # A module that reads `output_attentions` may return a layer's weights without telling it.
    returns_weights: dict[str, bool] = {}
    for path, module in model.named_modules():
        is_inherited = returns_weights.get(path.rpartition(".")[0], False)
        is_inherited &= not isinstance(module, PreTrainedModel)
        returns_weights[path] = is_inherited or _reads_output_attentions(type(module))
        subclass = _subclass(type(module), returns_weights[path])
        if subclass is not type(module) and "forward" not in vars(module):
            module.__class__ = subclass


def restore(model: nn.Module) -> None:
    for module in model.modules():
        if stock := vars(type(module)).get(_STOCK_CLASS):
            module.__class__ = stock


def blank_layer(kind: type[nn.Module], returns_weights: bool) -> nn.Module:
    """Pickles name this function, so it must not move."""
    return object.__new__(_subclass(kind, returns_weights))


def _code_of_forward(kind: type[nn.Module]) -> CodeType | None:
    forward = getattr(kind, "forward", None)  # a TorchScript module's class has none
    return getattr(inspect.unwrap(forward), "__code__", None) if forward else None


def _reads_output_attentions(kind: type[nn.Module]) -> bool:
    code = _code_of_forward(kind)
    if code is None or "output_attentions" not in code.co_varnames + code.co_cellvars:
        return False
    return any("output_attentions" in step.argrepr for step in dis.get_instructions(code))


def _subclass(kind: type[nn.Module], returns_weights: bool) -> type[nn.Module]:
    """`kind` itself, if it is no attention layer that we can take over."""
    code = _code_of_forward(kind)
    if code is None or _REGISTRY not in code.co_names or hasattr(kind, _STOCK_CLASS):
        return kind
    if kind.__reduce_ex__ is not object.__reduce_ex__ or kind.__reduce__ is not object.__reduce__:
        return kind
    return _derive(kind, kind.forward, returns_weights)  # type: ignore[arg-type]


@functools.cache
def _derive(kind: type[nn.Module], stock: Any, returns_weights: bool) -> type[nn.Module]:
    ours = _with_view(stock)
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
        return blank_layer, (kind, returns_weights), self.__getstate__()  # type: ignore[no-untyped-call]

    # It keeps the name, by which transformers, FSDP and PEFT find layers.
    members = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"forward": forward, "__reduce_ex__": reduce}
    members |= {_STOCK_CLASS: kind, stand_ins.RETURNS_WEIGHTS: returns_weights}
    subclass = type(kind.__name__, (kind,), members)
    return subclass


def _with_view(function: Any) -> FunctionType | None:
    """A copy of `function`, decorators and all, that reads the view in place of the registry."""
    if type(function) is not FunctionType:
        return None
    code, namespace, cells = function.__code__, function.__globals__, function.__closure__ or ()
    if wrapped := getattr(function, "__wrapped__", None):
        inner = _with_view(wrapped)
        if inner is None:
            return None
        cells = tuple(CellType(inner) if cell == CellType(wrapped) else cell for cell in cells)
    else:
        uses = {step.opname for step in dis.get_instructions(code) if step.argval == _REGISTRY}
        if uses != {"LOAD_GLOBAL"} or not isinstance(namespace.get(_REGISTRY), AttentionInterface):
            return None
        for name in code.co_names:  # "eager" is not registered: each file has its own function
            if name.endswith("eager_attention_forward") and name in namespace:
                stand_ins.add(namespace[name], is_sdpa=False)
        stand_ins.add(namespace[_REGISTRY]["sdpa"], is_sdpa=True)
        # The copy shares its file's globals, so that it too sees later patches of them.
        namespace.setdefault(_VIEW, _RegistryView(namespace))
        code = code.replace(co_names=tuple(_VIEW if x == _REGISTRY else x for x in code.co_names))
    copy = FunctionType(code, namespace, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class _RegistryView(AttentionInterface):  # type: ignore[misc]
    """A file's registry, with each function that has a stand-in replaced by it."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        super().__init__()
        self.namespace = namespace

    def get_interface(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        return stand_ins.of(self.namespace[_REGISTRY].get_interface(*args, **kwargs))

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return stand_ins.of(self.namespace[_REGISTRY][name])

    def __iter__(self) -> Iterator[str]:
        yield from self.namespace[_REGISTRY]

    def __len__(self) -> int:
        return len(self.namespace[_REGISTRY])
