"""Applying a user function to every element. Many results share a kernel, to save compiling."""

import numpy as np

import steelkit as sk
from steelkit._ir.dtypes import parse_dtype
from steelkit._ir.expr.evaluate import evaluate
from steelkit._ir.expr.trace import trace
from steelkit._ir.expr.typing import Type, result_types, specialise


def in_kernel(backend, function, *xs, dtype=None):
    """The tuple `function(*xs)`, as a reduction over no axes that carries bits unchanged."""

    def unchanged(*values):
        return values

    def keep_the_element(x, y):
        return tuple(sk.math.where(x[0], *parts) for parts in zip(x, y, strict=True))

    # A Python number is weak only until it has passed the prologue.
    has_numbers = not all(isinstance(x, np.ndarray) for x in xs)
    first, last = (function, unchanged) if has_numbers else (unchanged, function)
    width = len(trace(first, (None,) * len(xs)).outputs)
    return backend.run(
        sk.reduce,
        keep_the_element,
        xs,
        (False,) * (1 + width),
        axis=(),
        prologue=lambda *values: (True, *first(*values)),
        epilogue=lambda is_element, *values: last(*values),
        dtype=dtype,
    )


def in_evaluator(function, *xs):
    """The tuple `function(*xs)`, from the interpreter that defines what a traced function means."""
    traced = trace(function, (None,) * len(xs))
    types = [Type(parse_dtype(np.asarray(x).dtype), not isinstance(x, np.ndarray)) for x in xs]
    graph = specialise(traced, types, [kind.dtype for kind in result_types(traced, types)])
    shape = np.broadcast_shapes(*map(np.shape, xs))
    return tuple(np.broadcast_to(result, shape) for result in evaluate(graph, xs))


def each_result(backend, functions, *xs):
    """The name and result of each of a dict of functions, from the evaluator and from a kernel."""

    def together(*values):
        return tuple(function(*values) for function in functions.values())

    for results in (in_evaluator(together, *xs), in_kernel(backend, together, *xs)):
        yield from zip(functions, results, strict=True)


def check_each(results, check):
    """`check(name, got)` for each result, with all failures reported together."""
    failures = []
    for name, got in results:
        try:
            with np.errstate(all="ignore"):
                check(name, got)
        except AssertionError as error:
            failures.append(f"{name}: {error}")
    if failures:
        raise AssertionError("\n".join(failures))


def all_pairs(values):
    return values.repeat(len(values)), np.tile(values, len(values))
