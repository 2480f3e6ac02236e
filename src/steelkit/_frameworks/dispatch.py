"""Where every public call starts: at its cached Program, or else at its arrays' framework."""

import functools
import importlib
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

from steelkit._extras import require
from steelkit._frameworks import plain
from steelkit._frameworks.arguments import is_foreign_on_gpu, library_name, library_of
from steelkit._frameworks.signatures import signer
from steelkit._ir.library import Array, Library
from steelkit._ops.checks import errors_of
from steelkit._ops.keywords import refusal
from steelkit._ops.op import Call, Op, call_of
from steelkit._runtime import program


class _Thread(threading.local):
    tracer: Any = None  # takes every call, while a compiled function's own code runs


thread = _Thread()


def call(op: type[Op], given: Sequence[Any], unknown: Collection[str] = ()) -> Any:
    """Run a public function, on the arguments that its Op's `parse` takes."""
    if unknown:
        raise refusal(op.name, unknown)
    inputs, options, out = parsed = op.parse(given)
    if thread.tracer is not None:
        return thread.tracer.call(call_of(op, parsed))
    arguments = inputs if out is None else [*inputs, out]
    # `plain.known_for`, written out: making the Op or calling a function would slow a small call.
    # It finds only the Programs of plain arrays that no framework is watching.
    options, numbers = op.split_options(options) if op.dynamic_options else (options, ())
    family, sizes = signer()(op, options, out is None, numbers, arguments)
    instance = program._programs.get(family)
    kept = instance and instance(sizes)
    if kept is None:
        return run(call_of(op, parsed))
    if out is None or plain.can_write_in_place(op.name, kept, arguments, out):
        return kept.run(arguments)
    return plain.run_and_copy(call_of(op, parsed))


def run(call: Call) -> Any:
    frameworks, others = set(), []
    for argument in call.arguments:
        if name := library_name(type(argument)):
            frameworks.add(_load(name))
        elif hasattr(argument, "__dlpack_device__"):
            others.append(argument)
    if others:
        with errors_of(call.op.name):
            has_foreign = any(map(is_foreign_on_gpu, others))
        if has_foreign:
            require("cuda", "torch")
            from steelkit._frameworks.pytorch import foreign

            return foreign.run(call)
    frameworks.discard(plain.run)
    framework = frameworks.pop() if len(frameworks) == 1 else plain.run  # which refuses a mixture
    return framework(call)


def adapter_of(array: Array) -> Library:
    _load(library_name(type(array)))
    library = library_of(type(array))
    assert library is not None
    return library


def draw_seed(first: Any, *others: Any) -> Any:
    return (seed_for if thread.tracer is None else thread.tracer.draw_seed)(first, *others)


def seed_for(first: Any, *others: Any) -> Any:
    """From the generator of these inputs' library, or None if it has no global one."""
    if library_name(type(first)) != "PyTorch":
        return None
    from steelkit._frameworks.pytorch import seeds

    return seeds.draw_seed(first, *others)


@functools.cache
def _load(library: str) -> Callable[[Call], Any]:
    """A library's module registers its adapter, and has a function `run` if it has transforms."""
    return getattr(importlib.import_module(f"{__package__}.{library.lower()}"), "run", plain.run)
