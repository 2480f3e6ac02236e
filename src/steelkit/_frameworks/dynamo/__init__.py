"""torch.compile reads bytecode, so in place of a few functions it must read their `stand_ins`.

Those functions are only marked here. Calls pay nothing for it, and PyTorch is not imported.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from steelkit._frameworks import dispatch, elementwise
from steelkit._frameworks.compiler import function as compiled
from steelkit._ir import dtypes
from steelkit._ir.expr import symbols, trace
from steelkit._ops import checks
from steelkit._ops.attention import score_functions
from steelkit._ops.folds import tracing

Function = TypeVar("Function", bound=Callable[..., Any])


def has_stand_in(function: Function) -> Function:
    """Have the compiler trace the function of the same name in `stand_ins` instead."""
    name = function.__name__

    def stand_in(*arguments: Any, **keywords: Any) -> Any:
        from steelkit._frameworks.dynamo import stand_ins

        return getattr(stand_ins, name)(*arguments, **keywords)

    function._torchdynamo_inline = stand_in  # type: ignore[attr-defined]
    return function


for _function in (
    *(dispatch.call, dispatch.run, dispatch.seed_for, compiled.run_compiled),
    *(elementwise.interpret, elementwise.needs_a_kernel),
    *(score_functions.kinds_of, tracing.trace_monoid),
    *(checks.is_array, checks.number, checks.optional_dtype, checks.real, checks.traced),
    *(dtypes.parse_dtype, symbols.constant_step, trace.trace),
):
    has_stand_in(_function)
