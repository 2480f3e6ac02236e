"""MLX's own functions on steelkit's kernels: `rules` says which, and `replacements` how."""

import sys
import threading
from collections.abc import Callable
from typing import Any

from steelkit._frameworks.mlx.probe import is_transforming
from steelkit._mlx import activations, replacements
from steelkit._mlx.rules import RULES

_installed: dict[tuple[Any, str], tuple[Any, Any]] = {}  # by place: MLX's function, and ours
_lock = threading.Lock()


def accelerate() -> None:
    if sys.platform != "linux":  # on a Mac, MLX has Apple's kernels
        return
    is_transforming()  # which makes a lazy array, that no other thread could evaluate
    with _lock:
        for place, rule in RULES.items():
            _install(place, replacements.replacement, rule)
        _install((activations.COMPILED, "__call__"), activations.replacement)
        replacements.switch.is_on = True


def _install(place: tuple[Any, str], make: Callable[..., Any], *arguments: Any) -> None:
    if place not in _installed:
        own = getattr(*place)
        _installed[place] = own, make(own, *arguments)
        setattr(*place, _installed[place][1])


def restore() -> None:
    with _lock:
        replacements.switch.is_on = False  # for any that were imported by name, or wrapped since
        for place, (own, ours) in [*_installed.items()]:
            if getattr(*place) is ours:
                setattr(*place, own)
                del _installed[place]
