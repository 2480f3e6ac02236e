"""Trying a user's operator on samples, since kernels regroup it and pad with its identity.

An operator need only be lawful on the values that it is meant for, which are not known here. So
the samples come in families, and it is refused only if it breaks a law in every one of them.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.evaluate import evaluate
from steelkit._ir.expr.expressions import (
    Expression,
    call,
    parameters,
    parameters_of,
    to_graph,
    where,
)
from steelkit._ir.expr.graph import Graph
from steelkit._ir.problems import Fold
from steelkit._ops.folds.samples import draw_families

Carries: TypeAlias = list[np.ndarray]  # for each part, the samples of each family

# Trials run in float64. This leaves room for constants that were rounded to float32, and for the
# 1e-6 that guards a division, and yet tells a decay of 0.99999 from 1.
_TOLERANCE = 3e-6

_HOW_TO_RESTATE = """\
Kernels regroup the steps, so the result would be wrong. State a recurrence as a composition of \
its steps. For h = gain * h + x:
    def compose(earlier, later):
        return earlier[0] * later[0], earlier[1] * later[0] + later[1]
    h = sk.scan(compose, (gain, x), (1, 0), axis)[1]
If only the element is to be transformed, as in h + x * x, do that in prologue=. \
Any other step can run in order, with sk.recurrence."""

_NEIGHBOURS = slice(0, -2), slice(1, -1), slice(2, None)
_ASSOCIATIVE = "combine(combine(a, b), c)", "combine(a, combine(b, c))"
_LEFT_IDENTITY, _RIGHT_IDENTITY = ("combine(identity, a)", "a"), ("combine(a, identity)", "a")


class _Law(NamedTuple):
    """Two sides that should be equal."""

    names: tuple[str, str]
    left: Carries
    right: Carries
    broken: np.ndarray  # at each sample
    holds: np.ndarray  # in each family


class _Trial:
    """The laws, on the triples (a, b, c) of neighbouring samples."""

    def __init__(self, combine: Graph, identity: Carries, samples: Carries) -> None:
        self._combine, e = combine, identity
        self._is_float = np.array([[[x.dtype.kind == "f"]] for x in samples])
        self.triple = a, b, c = [[x[:, steps] for x in samples] for steps in _NEIGHBOURS]
        values = np.array(samples, np.float64)
        # A sample that is not finite lies outside the prologue's domain, unless all are so.
        finite = np.isfinite(values)
        is_valid = np.asarray((finite | ~finite.any((1, 2), keepdims=True)).all(0))
        self._counts = np.logical_and.reduce([is_valid[:, steps] for steps in _NEIGHBOURS])
        self.has_samples = self._counts.any(-1)
        differs = (values[..., _NEIGHBOURS[0]] != values[..., _NEIGHBOURS[1]]).any(0)
        self.varies = (differs & self._counts).any(-1)

        self.ab, bc, ba, ea, ae = self.combine((a, b), (b, c), (b, a), (e, a), (a, e))
        ab_c, a_bc = self.combine((self.ab, c), (a, bc))
        self.laws = [
            self.compare(ab_c, a_bc, _ASSOCIATIVE),
            self.compare(ea, a, _LEFT_IDENTITY),
            self.compare(ae, a, _RIGHT_IDENTITY),
        ]
        self.holds = np.logical_and.reduce([law.holds for law in self.laws])
        self.commutes = self.compare(self.ab, ba).holds

    def combine(self, *pairs: tuple[Carries, Carries]) -> list[Carries]:
        """All in one run of the interpreter, whose time goes mostly by nodes."""
        stacked = [*map(np.array, zip(*([*x, *y] for x, y in pairs), strict=True))]
        parts = _spread(evaluate(self._combine, stacked), stacked[0].shape)
        return [[part[number] for part in parts] for number in range(len(pairs))]

    def compare(self, left: Carries, right: Carries, names: tuple[str, str] = ("", "")) -> _Law:
        broken = ~_agree(left, right, self._is_float).all(0) & self._counts
        return _Law(names, left, right, broken, ~broken.any(-1))


@functools.lru_cache(maxsize=256)
def made_lawful(fold: Fold, inputs: tuple[DType, ...]) -> Fold:
    """A Fold that gives what a loop from the identity would, in any grouping; or a ValueError."""
    prologue, combine, identity = map(_in_float64, (fold.prologue, fold.combine, fold.identity))
    numbers = evaluate(identity, [])
    elements = draw_families(inputs, numbers, (prologue, combine))
    samples = _spread(evaluate(prologue, elements), elements[0].shape)
    start = _spread(numbers, elements[0][:, _NEIGHBOURS[0]].shape)
    with np.errstate(all="ignore"):
        trial = _Trial(combine, start, samples)
        # Equal samples prove nothing, as where a prologue turns a whole family into zeros.
        counts = trial.varies if trial.varies.any() else trial.has_samples
        is_lawful, commutes = trial.holds & counts, bool(counts.any() and trial.commutes.all())
        if not trial.laws[1].holds.all():
            # The identity changes some elements, as 0 does those of a maximum that are negative.
            # A loop would give the same if each had met it beforehand, and then the laws may hold.
            changed = evaluate(combine, [*numbers, *samples])
            met = _Trial(combine, start, _spread(changed, samples[0].shape))
            [from_met] = trial.combine((met.triple[0], trial.triple[1]))
            is_mended = met.holds & met.compare(from_met, met.ab).holds & ~trial.holds
            is_lawful |= is_mended & met.varies
            fold = _meeting_identity(fold) if is_mended.any() else fold
        twice = _spread(evaluate(combine, numbers * 2), start[0].shape)
        fold = fold if trial.compare(twice, start).holds.all() else _keeping_identity(fold)
    if counts.any() and not is_lawful.any():
        raise ValueError(_counter_example(trial, counts, numbers))
    return replace(fold, commutes=commutes)


def _in_float64(graph: Graph) -> Graph:
    nodes = (x._replace(dtype=DType.float64) if x.dtype.is_float else x for x in graph.nodes)
    return Graph(tuple(nodes), graph.outputs)


def _spread(parts: Sequence[np.ndarray], shape: Sequence[int]) -> Carries:
    return [x if x.shape == shape else np.full(shape, x) for x in parts]


def _agree(left: Carries, right: Carries, is_float: np.ndarray) -> np.ndarray:
    x, y = np.array(left, np.float64), np.array(right, np.float64)
    if (is_equal := x == y).all():
        return np.asarray(is_equal)
    size = np.fmin(abs(x), abs(y))
    size[~(np.isfinite(size) & is_float)] = 0
    # A result that cancels to nothing keeps the rounding errors of its family's larger ones.
    bound = _TOLERANCE * size + 1e-12 * size.max(-1, keepdims=True)
    return np.asarray(is_equal | (abs(x - y) <= bound) | ((x != x) & (y != y)))


def _meeting_identity(fold: Fold) -> Fold:
    """An element that the identity leaves as it is does not share its gradient with it."""
    element = call(fold.prologue, parameters_of(fold.prologue))
    met = call(fold.combine, [*call(fold.identity, []), *element])
    is_same = _are_equal(met, element)
    parts = [where(is_same, *pair) for pair in zip(element, met, strict=True)]
    return replace(fold, prologue=to_graph(parts))


def _keeping_identity(fold: Fold) -> Fold:
    """Only kernels combine the identity with itself, and a mean of no elements is then 0 / 0."""
    both, identity = parameters(fold.carry * 2), call(fold.identity, [])
    is_empty = _are_equal(both, identity * 2)
    pairs = zip(identity, call(fold.combine, both), strict=True)
    return replace(fold, combine=to_graph([where(is_empty, *pair) for pair in pairs]))


def _are_equal(first: Sequence[Expression], second: Sequence[Expression]) -> Expression:
    tests = (x.equals(y) for x, y in zip(first, second, strict=True))
    return functools.reduce(operator.and_, tests)


def _counter_example(trial: _Trial, counts: np.ndarray, identity: Sequence[np.ndarray]) -> str:
    """Of the law that is broken in the most families, from the first of those."""
    law = max(trial.laws, key=lambda law: int((counts & ~law.holds).sum()))
    at = tuple(np.argwhere(law.broken & counts[:, None])[0])

    def show(parts: Sequence[np.ndarray]) -> str:
        numbers = [(x[at] if x.ndim else x).item() for x in parts]
        texts = [f"{x:.7g}" if isinstance(x, float) else str(x) for x in numbers]
        return texts[0] if len(texts) == 1 else f"({', '.join(texts)})"

    a, b, c = map(show, trial.triple)
    found = f"{law.names[0]} is {show(law.left)}"
    if law.names is _ASSOCIATIVE:
        return (
            f"combine is not associative: for a = {a}, b = {b} and c = {c}, {found}, but "
            f"{law.names[1]} is {show(law.right)}. {_HOW_TO_RESTATE}"
        )
    return (
        f"{show(identity)} is not an identity of combine: for a = {a}, {found}. Kernels pad with "
        "the identity, so it must change nothing on either side; a scan takes the carry to start "
        "from as initial="
    )
