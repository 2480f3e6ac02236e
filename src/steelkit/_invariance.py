"""Whether a token's bits must not depend on the rest of its call.

The setting is part of every signature, so planners may read it.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any


def _from_environment() -> bool:
    setting = os.environ.get("STEELKIT_BATCH_INVARIANT") or "0"
    if setting not in ("0", "1"):
        raise ValueError(f"STEELKIT_BATCH_INVARIANT is {setting!r}; set it to 0 or 1")
    return setting == "1"


class _Thread(threading.local):
    is_on = _from_environment()


thread = _Thread()

# For frameworks that cache whole graphs: contexts that are part of their keys.
graph_keys: list[Callable[[bool], Any]] = []


def is_on() -> bool:
    return thread.is_on


@contextlib.contextmanager
def as_it_was(setting: bool) -> Iterator[None]:
    """For planning that is put off until after the call."""
    before, thread.is_on = thread.is_on, setting
    try:
        yield
    finally:
        thread.is_on = before


@contextlib.contextmanager
def turned_on() -> Iterator[None]:
    with as_it_was(True), contextlib.ExitStack() as stack:
        for key in graph_keys:
            stack.enter_context(key(True))
        yield
