"""A Call's options by name. They travel as a bare tuple, which is quicker to make and to hash."""

import functools
import inspect
from typing import Any

from steelkit._runtime.program import Call, State

_LEADING = 3  # the Builder, the arrays and the operands


@functools.cache
def place_of(state: State, name: str) -> int:
    """An option is named by its parameter in the function that states the Call's Problems."""
    return [*inspect.signature(state).parameters][_LEADING:].index(name)


def option(call: Call, name: str) -> Any:
    return call.options[place_of(call.state, name)]
