"""Calls on JAX arrays. Each is an operation of an XLA program, outside `jax.jit` too."""

from collections.abc import Sequence
from typing import Any

from steelkit._interop import Watcher
from steelkit._interop.jax import transforms


def watcher(arguments: Sequence[Any]) -> Watcher:
    return transforms.run
