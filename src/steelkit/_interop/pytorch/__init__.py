"""PyTorch's autograd, autocast, compiler and DTensor.

Each layer takes a Call, removes what is its own, and runs the Calls that are left.
"""

from collections.abc import Callable, Sequence
from typing import Any

from steelkit._interop.pytorch import autocast, autograd
from steelkit._ops.program import Call


def watcher(arguments: Sequence[Any]) -> Callable[[Call], Any] | None:
    """The outermost layer that has work to do on a call with these arguments."""
    if autocast.is_enabled():
        return autocast.run
    if any(map(autograd.needs_gradient, arguments)):
        return autograd.record
    return None
