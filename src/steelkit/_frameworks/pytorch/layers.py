"""PyTorch's layers, in its dispatcher's order: subclasses, autocast, DTensor, graphs, autograd.

Each layer does its own part, and passes what is left of the Call to the layers below it.
"""

import sys
from typing import Any

import torch
from torch.overrides import handle_torch_function

from steelkit._frameworks.pytorch import autocast, autograd
from steelkit._frameworks.pytorch.arrays import is_recording, overrides_functions
from steelkit._ops.op import Call


def run(call: Call) -> Any:
    if any(map(overrides_functions, call.arguments)):
        return _hand_to_subclass(call)
    if not torch._C._is_any_autocast_enabled():
        return _run_below_autocast(call)
    call = autocast.recast(call)
    with torch._C._DisableAutocast():
        return _run_below_autocast(call)


def _hand_to_subclass(call: Call) -> Any:
    """Through `__torch_function__`, which by default runs the call and wraps its results."""

    def function(*inputs: Any, out: Any = None) -> Any:
        return run(call.with_inputs(inputs)._replace(out=out))

    function.__name__ = function.__qualname__ = f"steelkit_{call.op.name}"
    function.__module__ = "steelkit"
    if call.out is None:
        return handle_torch_function(function, call.inputs, *call.inputs)
    handle_torch_function(function, call.arguments, *call.inputs, out=call.out)
    return call.out


def _run_below_autocast(call: Call) -> Any:
    # DTensor's module takes a second to load, and whoever has a DTensor has loaded it.
    module = sys.modules.get("torch.distributed.tensor")
    if module is not None and any(isinstance(x, module.DTensor) for x in call.arguments):
        from steelkit._frameworks.pytorch.distributed import distribute

        return distribute(call)
    if is_recording() and not torch._C._is_tracing():
        from steelkit._frameworks.pytorch.compiled import recording  # which loads slowly

        return recording.record_or_refuse(call)
    return autograd.run(call)
