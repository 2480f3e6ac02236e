"""The formulas of maps, row functions and products that reduce."""

import operator

import numpy as np
import torch
from numpy.lib.array_utils import normalize_axis_tuple

from fuzz.gradients import functions, products, steps


def _along_last(name, x):
    return {
        "sum": lambda: x.sum(-1),
        "max": lambda: steps.greatest(x),
        "min": lambda: -steps.greatest(-x),
    }[name]()


def _expanded(tape, x, shape):
    return (x if torch.is_tensor(x) else tape.constant(x)).expand(shape)


def map_(tape, function, *xs):
    shape = np.broadcast_shapes(*(x.shape for x in xs))
    found = functions.apply(tape, function, functions.arguments(tape, xs))
    return tuple(_expanded(tape, x, shape) for x in found)


def rowwise(tape, function, *xs, axis, keepdims):
    shape, values = xs[0].shape, functions.arguments(tape, xs)
    axes = normalize_axis_tuple(range(len(shape)) if axis is None else axis, len(shape))
    kept = [at for at in range(len(shape)) if at not in axes]
    with_ones = [1 if at in axes else size for at, size in enumerate(shape)]
    for name, stage in function.stages:
        [terms] = functions.apply(tape, stage, values)
        rows = _expanded(tape, terms, shape).permute(*kept, *axes)
        rows = rows.reshape(*(shape[at] for at in kept), -1)
        values.append(_along_last(name, rows).reshape(with_ones))
    [elements] = functions.apply(tape, function.elements, values)
    total = values[-1] if keepdims else values[-1].reshape([shape[at] for at in kept])
    return _expanded(tape, elements, shape), total


def matmul_reduce(tape, a, b, combine, identity, prologue, operands):
    terms = products.matmul(tape, a, b, epilogue=prologue, operands=operands)
    return _along_last("sum" if combine is operator.add else "max", terms)


FORMULAS = {"map": map_, "rowwise": rowwise, "matmul_reduce": matmul_reduce}
