"""PyTorch's subclasses, autograd, autocast, compiler and DTensor.

Each layer takes a Call, removes what is its own, and runs the Calls that are left.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from steelkit._frameworks.dispatch import Watcher
from steelkit._frameworks.pytorch import autocast, autograd, subclasses, transforms
from steelkit._frameworks.pytorch.arrays import is_recording, overrides_functions
from steelkit._frameworks.pytorch.compiled import ops as ops  # which registers them


def watcher(arguments: Sequence[Any]) -> Watcher:
    """The outermost layer that has work to do on a call with these arguments."""
    if any(map(overrides_functions, arguments)):
        return subclasses.hand_over
    if autocast.is_enabled():
        return autocast.run
    if _has_dtensor(arguments):
        from steelkit._frameworks.pytorch.distributed import distribute

        return distribute
    if is_recording() and not torch._C._is_tracing():
        from steelkit._frameworks.pytorch.compiled import recording  # which loads slowly

        return recording.record_or_refuse
    if any(map(transforms.is_watched, arguments)):
        return transforms.record
    if any(map(autograd.needs_gradient, arguments)):
        return autograd.record
    return None


def _has_dtensor(arguments: Sequence[Any]) -> bool:
    """Its module takes a second to load, and whoever has one has loaded it."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and any(isinstance(x, module.DTensor) for x in arguments)
