"""Calls on subclasses of Tensor, which go through `__torch_function__` as PyTorch's own do.

Unless a subclass has a method of its own, that runs the call and gives its results the subclass.
"""

from typing import Any

from torch.overrides import handle_torch_function

from steelkit._runtime.program import Call


def hand_over(call: Call) -> Any:
    def function(*inputs: Any, out: Any = None) -> Any:
        return call.with_inputs(inputs)._replace(out=out).run()

    function.__name__ = function.__qualname__ = f"steelkit_{call.name}"
    function.__module__ = "steelkit"
    if call.out is None:
        return handle_torch_function(function, call.inputs, *call.inputs)
    handle_torch_function(function, [*call.inputs, call.out], *call.inputs, out=call.out)
    return call.out
