"""Where every public call starts: at its cached Program, or else at its arrays' framework."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

from steelkit._extras import require
from steelkit._frameworks import plain
from steelkit._frameworks.arguments import is_foreign_on_gpu, library_name, signature
from steelkit._ops.checks import errors_of
from steelkit._ops.op import Call, Op
from steelkit._runtime import program


def call(op: type[Op], *given: Any) -> Any:
    """Run a public function, whose arguments are `given` as its Op's `parse` takes them."""
    arrays, operands, options, out = op.parse(given)
    arguments = [*arrays, *operands] if out is None else [*arrays, *operands, out]
    # This is `plain.key_of`, without the cost of making the Op. It finds only Programs for plain
    # arrays that no framework is watching.
    kept = program._programs.get(signature((op, options, out is None), arguments))
    if kept is None:
        return run(Call(op(*options), arrays, operands, out))
    if out is None or plain.can_write_in_place(op.name, kept, arguments, out):
        return kept.run(arguments)
    return plain.run_and_copy(Call(op(*options), arrays, operands, out))


def run(call: Call) -> Any:
    with errors_of(call.op.name):
        framework = _framework_of(call.arguments)
    return framework(call)


def _framework_of(arguments: Sequence[Any]) -> Callable[[Call], Any]:
    frameworks, has_foreign = set(), False
    for argument in arguments:
        if name := library_name(type(argument)):
            frameworks.add(_load(name))
        else:
            has_foreign |= is_foreign_on_gpu(argument)
    if has_foreign:
        require("cuda", "torch", "triton")
        from steelkit._frameworks.pytorch import foreign

        return foreign.run
    frameworks.discard(plain.run)
    return frameworks.pop() if len(frameworks) == 1 else plain.run  # which refuses a mixture


@functools.cache
def _load(library: str) -> Callable[[Call], Any]:
    """A library's module registers its adapter, and has a function `run` if it has transforms."""
    return getattr(importlib.import_module(f"{__package__}.{library.lower()}"), "run", plain.run)
