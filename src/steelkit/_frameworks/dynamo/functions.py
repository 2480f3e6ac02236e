"""Tracing a plain user function under torch.compile.

The compiler itself runs the function on Symbols. So it guards all that the function reads, as it
does for any other code, and a changed closure or global is a new compile. Where it cannot follow
the function, the graph breaks.
"""

import dis
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch._dynamo import exc
from torch._dynamo.comptime import ComptimeContext, comptime

from steelkit._ir.expr.symbols import Symbol
from steelkit._ir.expr.trace import Parameters, Trace, run_on_symbols

_ADVICE = (
    "Wrap the function in sk.op, outside the compiled code, and pass any sizes and tensors that "
    "it captures in operands="
)
_LIBRARIES = f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[2]}/", inspect.__file__
_FORMULAS = ("composites.py", "math.py")  # steelkit's own functions of Symbols


def trace_plain(who: str, function: Callable[..., Any], structures: Parameters) -> Trace:
    run, found = run_on_symbols, None  # noqa: F841, as `_follow` reads the one and sets the other
    comptime(_follow)
    return found  # type: ignore[return-value]


def _follow(context: ComptimeContext) -> None:
    """Have the compiler trace `found = run(function, structures)`, and check what it did."""
    frame: Any = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    values, traced = frame.symbolic_locals, frame.output.tracing_context.traced_code
    who, first = values["who"].as_python_constant(), len(traced)
    try:
        # A captured number is a constant of the kernel, so there is no use in a symbol for it.
        with torch._dynamo.config.patch(specialize_int=True, specialize_float=True):
            found = values["run"].call_function(
                frame, [values["function"], values["structures"]], {}
            )
    except exc.ObservedException:  # the function's own, or one of steelkit's
        raise
    except (exc.Unsupported, NotImplementedError, TypeError) as error:
        reason = str(error).partition("\n")[0]
        context.graph_break(f"{who} cannot be traced by torch.compile ({reason}). {_ADVICE}")
    if frame.output.shape_env.var_to_range and not _recorded_every_equality(traced[first:]):
        context.graph_break(f"{who} may compare with a dynamic size. {_ADVICE}")
    values["found"] = found


def _recorded_every_equality(calls: Sequence[CodeType]) -> bool:
    """The compiler takes a Symbol and a dynamic size to be unequal, and does not ask the Symbol."""
    written = 0
    for code in calls:
        if code.co_filename.startswith(_LIBRARIES) and not code.co_filename.endswith(_FORMULAS):
            continue
        instructions = list(dis.get_instructions(code))
        count = sum(each.argval in ("==", "!=", "eq", "ne") for each in instructions)
        if count and any("BACKWARD" in each.opname for each in instructions):
            return False  # in a loop, they cannot be counted
        written += count
    return written == calls.count(Symbol.__eq__.__code__) + calls.count(Symbol.__ne__.__code__)
