"""Finds the models that compare the attention implementation's name in a way that misreads ours.

With "steelkit" a model gets the masks of "eager", and a function that also has the conventions of
"sdpa". So it is right wherever it takes all the branches of one of the two. A model that singles
out both takes any other name for a kernel that needs no mask, and drops its own.
"""

import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Iterator
from types import CodeType

import torch


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_foreign_to(layer: type) -> bool:
    """Whether the code of this class, or of a base, is in the file of such a model."""
    return _is_foreign_to(layer)


@functools.cache
def _is_foreign_to(layer: type) -> bool:
    for file in {base.__module__ for base in layer.__mro__[:-1]} & sys.modules.keys():
        members = [
            x for x in [*vars(sys.modules[file]).values()] if getattr(x, "__module__", 0) == file
        ]
        compared = {name for code in _codes(members) for name in _compared_names(code)}
        models = [x for x in members if hasattr(x, "_supports_sdpa")]
        has_sdpa_branch = not models or any(model._supports_sdpa for model in models)
        if "eager" in compared and ("sdpa" in compared or not has_sdpa_branch):
            return True
    return False


def _codes(members: list[object]) -> Iterator[CodeType]:
    """Of functions, and of the methods of classes."""
    for member in members:
        for function in vars(member).values() if isinstance(member, type) else [member]:
            function = getattr(function, "__func__", function)
            if inspect.isfunction(function) and inspect.isfunction(
                inner := inspect.unwrap(function)
            ):
                yield inner.__code__


def _compared_names(code: CodeType) -> Iterator[object]:
    """The constants that a function which reads the implementation's name compares anything to."""
    if not any("attn_implementation" in name for name in (*code.co_names, *code.co_varnames)):
        return
    for load, use in itertools.pairwise(dis.get_instructions(code)):
        if load.opname == "LOAD_CONST" and use.opname in ("COMPARE_OP", "CONTAINS_OP"):
            yield from load.argval if isinstance(load.argval, (tuple, frozenset)) else [load.argval]
