"""A decoder layer's step of decoding, replayed from a tape.

Between its kernels, such a step spends more time in Python than in them. On a tape it is two
programs, with the cache's update and the attention between them.
"""

import functools
import itertools
import operator
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, Cache

from steelkit import _debug
from steelkit._frameworks.signatures import is_cacheable, signer
from steelkit._models import observers, products, speed
from steelkit._models.classes import IS_WHOLE, stock_class
from steelkit._models.tape import Proxy, Tape, Untraceable
from steelkit._models.transformers.activations import activation_of
from steelkit._models.transformers.rewriting import REGISTRY
from steelkit._models.transformers.twins import (
    GLOBAL_HOOKS,
    has_hooks,
    is_stock,
    names_read_by,
    twin_of,
)

_CONSTANTS = frozenset([type(None), bool, int, float, str])
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_MAX_TAPES = 32  # of a layer
_tapes: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, "_Recording"]]
_tapes = weakref.WeakKeyDictionary()


def suits(module: nn.Module) -> bool:
    """It has an attention layer that has a place in a cache."""
    attends = (x for x in module.children() if REGISTRY in names_read_by(stock_class(x)))
    return is_stock(type(module).forward) and any(hasattr(x, "layer_idx") for x in attends)


def forget(module: nn.Module) -> None:
    _tapes.pop(module, None)


def forward_for(stock: Callable[..., Any]) -> Callable[..., Any]:
    def forward(self: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or observers.is_observed(self):
            return stock(self, *arguments, **keywords)
        x = arguments[0] if arguments else keywords.get("hidden_states")
        if type(x) is not Tensor or x.ndim != 3 or not speed.is_step(x.shape[0] * x.shape[1]):
            return stock(self, *arguments, **keywords)

        values: list[Any] = []
        outline: list[Hashable] = [x.shape, len(arguments), *keywords]
        _flatten((*arguments, *keywords.values()), values, outline)
        tapes, key = _tapes.get(self) or _tapes.setdefault(self, {}), tuple(outline)
        if (tape := tapes.get(key)) is None or not tape.is_current(values):
            if len(tapes) >= _MAX_TAPES:
                tapes.clear()
            tape = tapes[key] = _Recording(self, stock, arguments, keywords, values)
        if tape.replay is None:
            return stock(self, *arguments, **keywords)
        return tape.replay([*values, *itertools.chain(*tape.weights)])

    return forward


def _flatten(items: Iterable[Any], values: list[Any], outline: list[Any]) -> None:
    for item in items:
        outline.append(kind := type(item))
        if kind in _CONSTANTS:
            outline.append(item)
        elif kind is tuple:
            outline.append(len(item))
            _flatten(item, values, outline)
        else:
            values.append(item)


class _Recording:
    """A tape, or the lack of one, with all that it depends on. It holds no weight."""

    def __init__(
        self, layer: nn.Module, stock: Any, arguments: Any, keywords: Any, values: list[Any]
    ) -> None:
        everything = [*layer.modules()]
        self.weights = [y.values() for x in everything for y in (x._parameters, x._buffers) if y]
        self._state = _reader_of_state(layer, everything[1:])
        self._before, self._read, self.replay = self._state(), [0], None
        try:
            tape = Tape({"update": _update})
            proxies = iter([*map(tape.given, values)])
            weights = {id(x): tape.given(x) for x in itertools.chain(*self.weights)}

            def proxied(x: Any) -> Any:
                if type(x) is tuple:
                    return tuple(map(proxied, x))
                return x if type(x) in _CONSTANTS else next(proxies)

            given = proxied(arguments), {name: proxied(x) for name, x in keywords.items()}
            found = _trace(tape, layer, stock, weights, *given)
            self._read = sorted(x for x in tape.were_read if x < len(values))
            self.replay = tape.finish(found) if is_cacheable(self._sign(values)) else None
        except (Untraceable, Exception) as reason:  # which the real call raises too, if it is due
            name = type(layer).__name__
            _debug.log(_debug.PLANS, f"accelerate: {name} decodes piece by piece: {reason}")
        self._signature = self._sign(values)

    def is_current(self, values: list[Any]) -> bool:
        state = self._state()
        is_same = len(state) == len(self._before) and all(map(operator.is_, state, self._before))
        return is_same and self._sign(values) == self._signature

    def _sign(self, values: list[Any]) -> Any:
        tensors = [*map(values.__getitem__, self._read), *itertools.chain(*self.weights)]
        return signer()(None, None, None, (), tensors)


def _reader_of_state(layer: nn.Module, inner: list[nn.Module]) -> Callable[[], list[Any]]:
    """The attributes, children, hooks, classes, configs and functions that a call may depend on."""
    configs = {id(y): vars(y) for x in (layer, *inner) if (y := vars(x).get("config"))}
    tables: list[Any] = [vars(layer), layer._modules, *configs.values(), *GLOBAL_HOOKS]
    tables += [y for x in inner for y in (vars(x), x._modules, *map(vars(x).get, _HOOKS))]
    tables.append(AttentionInterface._global_mapping)
    named: list[tuple[Any, str]] = [(functional, "linear")]
    for kind in {stock_class(x) for x in (layer, *inner)}:
        file = sys.modules[kind.__module__]
        named += [(kind, "forward"), *((file, x) for x in names_read_by(kind) if x in vars(file))]
        if isinstance(registry := vars(file).get(REGISTRY), AttentionInterface):
            tables.append(registry._local_mapping)
    views, (owners, names) = [x.values() for x in tables], zip(*named, strict=True)
    return lambda: [*itertools.chain(*views), *map(getattr, owners, names), *map(type, inner)]


def _trace(
    tape: Tape, layer: nn.Module, stock: Any, weights: dict[int, Any], arguments: Any, keywords: Any
) -> Any:
    """The code runs on twins of the modules, whose linear layers only record."""
    twins: list[tuple[Any, dict[str, Any]]] = []

    def seen(module: Any) -> Any:
        if module is None:
            return None
        if module is not layer and has_hooks(module):
            raise Untraceable(f"its {type(module).__name__} has a hook")
        held = {**module._parameters, **module._buffers}
        own = {name: x if x is None else weights[id(x)] for name, x in held.items()}
        if form := products.form_of(module):
            return functools.partial(_product, tape, form, *map(own.get, form.names))
        if hasattr(type(module), IS_WHOLE):
            children = (x for x in module.children() if activation_of(x) is None)
            if any(has_hooks(x) or not products.form_of(x) for x in children):
                raise Untraceable(f"its {type(module).__name__} has a hook or an unknown part")
            return module
        if not is_stock(stock_class(module).forward):
            return Proxy(tape, type(module), None)
        twin = twin_of(module, **own, **{name: seen(x) for name, x in module._modules.items()})
        tape.substitute(twin, module)
        twins.append((twin, vars(twin).copy()))
        return twin

    found = stock(seen(layer), *arguments, **keywords)
    for twin, before in twins:
        if not all(before.get(name) is x for name, x in vars(twin).items()):
            raise Untraceable("it sets attributes")
    return found


def _product(tape: Tape, form: products.Form, *tensors: Any) -> Any:
    *weights, x = tensors
    if not form.wins(tape.read(x), [*map(tape.read, weights)]):
        raise Untraceable("a product of it is left alone")
    return tape.compute(_multiply(form), x, *weights)


@functools.cache
def _multiply(form: products.Form) -> Callable[..., Any]:
    return lambda x, *weights: form.multiply(x, [*weights])


def _update(cache: Any, keys: Any, values: Any, *others: Any, **keywords: Any) -> Any:
    """Its results grow, so only their heads' size is known, and they go only to the attention."""
    if not isinstance(cache, Cache):
        raise Untraceable("it updates what is no cache")
    found = tuple(cache._tape.read(x).shape[-1] for x in (keys, values))
    return cache._tape.keep(_call_update, (cache, keys, values, *others), keywords, found)


def _call_update(cache: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return cache.update(*arguments, **keywords)
