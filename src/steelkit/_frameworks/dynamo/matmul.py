"""`@` on a compiled function's stand-ins. It is the one operator that torch.compile follows on
tensors alone, so it is given a handler, which leaves all other objects as they were.
"""

from typing import Any

from torch._dynamo.variables import BuiltinVariable, UserDefinedObjectVariable

from steelkit._frameworks.compiler.stand_in import StandIn


def _call_matmul(_: Any, frame: Any, a: Any, b: Any) -> Any:
    for own, other, method in ((a, b, "__matmul__"), (b, a, "__rmatmul__")):
        if isinstance(own, UserDefinedObjectVariable) and own.python_type() is StandIn:
            return own.call_method(frame, method, [other], {})
    return None


def register() -> None:
    if not hasattr(BuiltinVariable, "call_matmul"):
        BuiltinVariable.call_matmul = _call_matmul  # type: ignore[attr-defined]
        BuiltinVariable.call_function_handler_cache.clear()
