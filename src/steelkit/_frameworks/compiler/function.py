"""What `sk.compile` gives: a function, with a Replay for each signature that it has met."""

import contextlib
import functools
import sys
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from steelkit._frameworks import dispatch
from steelkit._frameworks.arguments import modes
from steelkit._frameworks.compiler import call_by_call
from steelkit._frameworks.compiler.recorder import Recorder, Watched
from steelkit._frameworks.compiler.replay import Replay, Returned, picker
from steelkit._frameworks.compiler.stand_in import Tracer, run_user_code
from steelkit._frameworks.compiler.trees import flatten, is_array, map_leaves
from steelkit._frameworks.signatures import signer
from steelkit._ir.library import Array, Library
from steelkit._ops.checks import errors_of, line_of_user

MAX_SIGNATURES = 128  # for each function. The one that has gone unused for longest is dropped.


class Compiled:
    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self._replays: OrderedDict[Hashable, Replay | _Unrecorded] = OrderedDict()

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return run_compiled(self, arguments, keywords)

    def __get__(self, instance: Any, kind: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        """A copy starts with no programs. A decorated function is pickled by name, as any is."""
        module, name = sys.modules.get(self.__module__), getattr(self, "__qualname__", "")
        found: Any = functools.reduce(
            lambda x, part: getattr(x, part, None), name.split("."), module
        )
        return name if found is self else (Compiled, (self.function,))


def run_compiled(compiled: Compiled, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if dispatch.thread.tracer is not None:
        return inlined(dispatch.thread.tracer, compiled.function, arguments, keywords)
    arrays: list[Array] = []
    outline: list[Hashable] = []
    flatten((arguments, keywords) if keywords else arguments, arrays, outline)
    key, replays = _key(arrays, outline, bool(keywords)), compiled._replays
    replay = replays.get(key)
    if replay is None or not replay.is_current(arrays):
        for array in arrays:
            if (library := dispatch.adapter_of(array)).is_watched(array):
                return call_by_call.run(library, compiled.function, arguments, keywords)
        replay = _record(compiled.function, arrays, (arguments, keywords))
        _keep(compiled, _key(arrays, outline, bool(keywords)), replay, outline)
    else:
        with contextlib.suppress(KeyError):  # another thread may have dropped it
            replays.move_to_end(key)
    if isinstance(replay, _Unrecorded):
        return call_by_call.run(replay.library, compiled.function, arguments, keywords)
    return replay(arrays)


def inlined(tracer: Tracer, function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
    """Within another compiled function. Fusion removes most of the copies of its results."""
    given = map_leaves(lambda x: tracer.own(x) if is_array(x) else x, (arguments, keywords))
    found = run_user_code(function, given)
    return map_leaves(lambda x: tracer.own(x).astype(x.dtype) if is_array(x) else x, found)


def _key(arrays: list[Array], outline: list[Hashable], has_keywords: bool) -> Hashable:
    return signer()(tuple(outline), has_keywords, modes(), (), arrays)


class _Unrecorded:
    """In place of a Replay, for as long as the function has to run call by call."""

    def __init__(self, library: Library, array: Array) -> None:
        self.library = library
        self.watchers: list[Any] = []
        self._array = None if array is None else weakref.ref(array)

    def is_current(self, arguments: list[Array]) -> bool:
        array = self._array and self._array()
        return array is None or self.library.is_watched(array)


def _record(function: Callable[..., Any], arrays: list[Array], tree: Any) -> Replay | _Unrecorded:
    recorder = Recorder()
    with errors_of("compile"):
        stand_ins = iter([*map(recorder.argument, arrays)])
    given = map_leaves(lambda x: next(stand_ins) if is_array(x) else x, tree)
    dispatch.thread.tracer = recorder
    try:
        with recorder.library.sources() as sources:
            found = run_user_code(function, given)
        results = map_leaves(lambda x: Returned(recorder.result(x)) if is_array(x) else x, found)
    except Watched as watched:
        array = watched.array
        return _Unrecorded(recorder.library if array is None else dispatch.adapter_of(array), array)
    except TypeError as error:
        if str(error).startswith("compile:"):
            error.args = (f"{error}{line_of_user(error)}",)
        raise
    finally:
        dispatch.thread.tracer = None
    return Replay(recorder, len(arrays), picker(results), [*sources.values()])


def _keep(
    compiled: Compiled, key: Hashable, replay: Replay | _Unrecorded, outline: list[Hashable]
) -> None:
    replays = compiled._replays
    replays[key] = replay
    with contextlib.suppress(KeyError):
        while len(replays) > MAX_SIGNATURES:
            replays.popitem(last=False)
    # A program goes with any object that it was traced for, such as a method's own.
    owner = weakref.ref(replays)

    def drop(_: Any) -> None:
        if (kept := owner()) is not None:
            kept.pop(key, None)

    objects = (x() for x in outline if isinstance(x, weakref.ref))
    replay.watchers = [weakref.ref(x, drop) for x in objects]
