"""The families of elements on which `laws` tries an operator. They are the same at every call."""

import math
import random
from collections.abc import Sequence

import numpy as np

from steelkit._integers import clamp
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.graph import Graph

_KINDS = range(9)
_FLAGS, _SMALL, _POSITIVE, _FRACTIONS, _NEGATIVE, _SIGNS, _ABOVE, _BELOW, _CONSTANTS = _KINDS
_MIXED_KINDS = np.array([_FLAGS, _POSITIVE, _FRACTIONS, _NEGATIVE])
_MIXTURES = 8

# In a family. A wide operator takes longer, and has more parts in which to show a fault.
_MOST_SAMPLES, _FEWEST_SAMPLES, _SAMPLES_OF_ALL_PARTS = 64, 12, 160


def draw_families(
    inputs: Sequence[DType], identity: Sequence[np.ndarray], functions: Sequence[Graph]
) -> list[np.ndarray]:
    """For each input, an array of (families, samples), in float64 if it is any float.

    In most families all inputs are of one kind. Where there are several, others give them kinds
    of their own, and the last two make them equal, as when `xs` has one array twice.
    """
    count = len(inputs)
    samples = clamp(_SAMPLES_OF_ALL_PARTS // len(identity), _FEWEST_SAMPLES, _MOST_SAMPLES)
    noise = _noise(len(_KINDS), count, samples)
    constants = {x.value for graph in functions for x in graph.nodes if x.op == "constant"}
    special = np.array(sorted({0, 1, *filter(math.isfinite, constants)}), np.float64)
    starts = np.array([[identity[at % len(identity)]] for at in range(count)], np.float64)
    starts[~np.isfinite(starts)] = 0

    whole = np.floor(noise * 8)
    reals = np.where([[dtype.is_float] for dtype in inputs], noise, whole)
    families = [
        whole[_FLAGS] % 2,
        whole[_SMALL] - 3,
        whole[_POSITIVE] + 1,
        reals[_FRACTIONS],
        -reals[_NEGATIVE],
        whole[_SIGNS] % 2 * 2 - 1,
        starts + whole[_ABOVE],  # for a maximum that starts from a bound of its values
        starts - whole[_BELOW],
        special[(noise[_CONSTANTS] * len(special)).astype(int)],  # such as a sentinel
    ]
    if count > 1:
        picks = _MIXED_KINDS[(noise[_FLAGS, :, :_MIXTURES].T * len(_MIXED_KINDS)).astype(int)]
        equal = (families[kind][[0] * count] for kind in (_SMALL, _POSITIVE))
        families += [*np.array(families)[picks, np.arange(count)], *equal]
    return [*map(_as, np.stack(families, axis=1), inputs)]


def _as(values: np.ndarray, dtype: DType) -> np.ndarray:
    if dtype.is_float:
        return values
    if dtype is DType.bool:
        return np.asarray(values % 2 == 1)
    lowest, highest = dtype.limits
    return np.asarray(values.clip(lowest, min(highest, 2**53)), dtype.numpy)


def _noise(*shape: int) -> np.ndarray:
    """Between 0 and 1. Importing numpy.random would take longer than the whole trial."""
    words = np.frombuffer(random.Random(0).randbytes(4 * math.prod(shape)), "<u4")
    return np.asarray(words.reshape(shape) / 2**32)
