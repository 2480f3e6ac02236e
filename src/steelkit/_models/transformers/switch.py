"""Which attention layers `accelerate` takes over, and how they are given back."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from steelkit._models.transformers.attention import NAME, STOCK, Stock

# Any of these says that a layer passes to its attention function all that there is to know.
_PROMISES = ("_supports_sdpa", "_supports_flash_attn", "_supports_flex_attn")


def to_steelkit(model: nn.Module) -> None:
    """Layers read the implementation from a config, so those that share one switch together."""
    layers = dict(_attention_layers(model, is_promised=False))
    declined = {id(layer.config) for layer, function in layers.items() if function is None}
    stocks = {
        module: Stock(config._attn_implementation, layers.get(module))
        for module in model.modules()
        if (config := _replaceable_config(module)) is not None
        and id(config) not in declined
        and any(layers.get(part) for part in module.modules())
    }
    for module, stock in stocks.items():
        setattr(module, STOCK, stock)
        _set_implementation(module, NAME)


def back(model: nn.Module) -> None:
    for module in model.modules():
        stock = vars(module).pop(STOCK, None)
        if stock is not None and vars(module)["config"]._attn_implementation == NAME:
            _set_implementation(module, stock.name)


def _set_implementation(module: Any, name: str) -> None:
    module.config._attn_implementation_internal = name  # the property would set sub-configs too


def _replaceable_config(module: nn.Module) -> Any:
    """Whoever chose another implementation than the two defaults, or wants weights, keeps it."""
    config = vars(module).get("config")
    if not isinstance(config, PreTrainedConfig) or config.output_attentions:
        return None
    return config if config._attn_implementation in ("sdpa", "eager") else None


def _attention_layers(
    module: nn.Module, is_promised: bool
) -> Iterator[tuple[Any, Callable[..., Any] | None]]:
    """Each layer that looks its attention up, and what it finds, if we can stand in for that."""
    if isinstance(module, PreTrainedModel):
        is_promised = any(getattr(module, promise) for promise in _PROMISES)
    config, forward = _replaceable_config(module), inspect.unwrap(type(module).forward)
    names = forward.__code__.co_names if inspect.isfunction(forward) else ()
    if config is not None and "ALL_ATTENTION_FUNCTIONS" in names:
        if config._attn_implementation == "sdpa":
            function = AttentionInterface()["sdpa"]
        else:  # "eager" is not registered: each layer names a function of its own file
            eager = next((name for name in names if name.endswith("eager_attention_forward")), "")
            function = forward.__globals__.get(eager)
        yield module, function if is_promised else None
    for child in module.children():
        yield from _attention_layers(child, is_promised)
