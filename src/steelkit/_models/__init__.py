"""PyTorch models on steelkit's kernels. Only the subpackage needs transformers."""

import importlib.metadata
import importlib.util
import warnings
from collections import Counter

from torch import nn

from steelkit import _debug
from steelkit._models.linear import AcceleratedLinear

_OLDEST_TRANSFORMERS = (5, 4)  # earlier ones describe their masks in other terms


def _has_transformers() -> bool:
    if importlib.util.find_spec("transformers") is None:
        return False
    version = importlib.metadata.version("transformers")
    if tuple(map(int, version.split(".")[:2])) >= _OLDEST_TRANSFORMERS:
        return True
    warnings.warn(
        f"with transformers {version}, steelkit can accelerate only nn.Linear; for attention and "
        f"Conv1D it needs {'.'.join(map(str, _OLDEST_TRANSFORMERS))} or later",
        stacklevel=1,
    )
    return False


_HAS_TRANSFORMERS = _has_transformers()

# A layer is changed by giving it a subclass, so its parameters, hooks and names stay as they are,
# and its copies need no care. Pickles name these classes, so they must not move.
_ACCELERATED: dict[type[nn.Module], type[nn.Module]] = {nn.Linear: AcceleratedLinear}

if _HAS_TRANSFORMERS:
    from steelkit._models.transformers import attention, conv1d, layers

    _ACCELERATED[conv1d.Conv1D] = conv1d.AcceleratedConv1D


def accelerate(model: nn.Module) -> None:
    for layer in model.modules():
        # A subclass, or a layer that was given a `forward` of its own, may compute anything.
        if type(layer) in _ACCELERATED and "forward" not in vars(layer):
            layer.__class__ = _ACCELERATED[type(layer)]
    if _HAS_TRANSFORMERS:
        attention.restore_names(model)
        layers.accelerate(model)
    if _debug.enabled(_debug.PLANS):
        for (name, verdict), count in Counter(map(_verdict, model.modules())).items():
            _debug.log(_debug.PLANS, f"accelerate: {count} {name}: {verdict}")


def _verdict(module: nn.Module) -> tuple[str, str]:
    name = type(module).__name__
    if type(module) in _ACCELERATED.values() or (_HAS_TRANSFORMERS and layers.is_taken(module)):
        return name, "taken, for the calls that agree in a trial and are faster"
    if "forward" in vars(module):
        return name, "left alone, as it was given a forward of its own"
    if isinstance(module, tuple(_ACCELERATED)):
        return name, "left alone, as a subclass may compute anything"
    return name, "left alone, as its own code is of no known form"


def restore(model: nn.Module) -> None:
    stock = {accelerated: kind for kind, accelerated in _ACCELERATED.items()}
    for layer in model.modules():
        if type(layer) in stock:
            layer.__class__ = stock[type(layer)]
    if _HAS_TRANSFORMERS:
        attention.restore_names(model)
        layers.restore(model)
