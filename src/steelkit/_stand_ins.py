"""Where torch.compile, which reads bytecode, must read something other than what runs."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def has_stand_in(function: Function) -> Function:
    """Have the compiler trace the function of the same name in `compiled.stand_ins` instead.

    The function is only marked, so calls pay nothing, and PyTorch need not have been imported.
    """
    name = function.__name__

    def stand_in(*arguments: Any, **keywords: Any) -> Any:
        from steelkit._frameworks.dynamo.stand_ins import STAND_INS

        return STAND_INS[name](*arguments, **keywords)

    function._torchdynamo_inline = stand_in  # type: ignore[attr-defined]
    return function
