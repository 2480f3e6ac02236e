"""Plans the fixed-point sums that add up a Scatter, and their conversion back to floats."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from steelkit._backends.cuda.plan import Function, Plan
from steelkit._backends.cuda.planners.attention.score_parts import DISTANCE, sources_with_distance
from steelkit._backends.cuda.planners.elementwise import plan_map, plan_zeros
from steelkit._backends.cuda.portable.attention.scatters import MINUS, PLUS, Read, Totals
from steelkit._integers import ceil_div
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.bounds import BATCH, FIRST_OPERAND, HEAD, KEY, QUERY
from steelkit._ir.expr.expressions import constant, parameters, to_graph, where
from steelkit._ir.expr.graph import Graph
from steelkit._ir.problems import AttentionProblem, MapProblem, Scatter
from steelkit._ir.view import View

_ROOM_BITS = 62  # of an int64, less its sign and the bit by which a term may pass its unit


@dataclass(frozen=True)
class Sums:
    scatter: Scatter
    units: View
    limbs: tuple[View, ...]
    limb_bits: int


def plan_sums(plan: Plan, attention: AttentionProblem, scatter: Scatter) -> Sums:
    target = scatter.target
    terms = sum(_most_terms(attention, read) for read in scatter.reads)
    count, bits = choose_limbs(terms, target.dtype)
    limbs = tuple(plan_zeros(plan, target.shape, DType.int64) for _ in range(count))
    return Sums(scatter, plan_zeros(plan, target.shape, target.dtype), limbs, bits)


def choose_limbs(terms: int, dtype: DType) -> tuple[int, int]:
    """How many, and the bits of each.

    No limb can overflow, and all that the terms lose together is under an ulp of the largest.
    """
    precision = np.finfo(dtype.numpy).nmant + 1
    sizes = ((count, ceil_div(precision + _ROOM_BITS, count + 1)) for count in itertools.count(1))
    return next((count, bits) for count, bits in sizes if terms <= 1 << (_ROOM_BITS - bits))


def _most_terms(attention: AttentionProblem, read: Graph) -> int:
    """How many terms can fall on one element. A position that is an index is fixed there."""
    batch, heads, queries, _ = attention.q.shape
    sizes = {BATCH: batch, HEAD: heads, QUERY: queries, KEY: attention.most_keys}
    indices = {node.value for at in read.outputs[1:] if (node := read.nodes[at]).op == "input"}
    if _row_input(attention) in indices:
        indices.add(QUERY)
    return math.prod(size for position, size in sizes.items() if position not in indices)


def _row_input(attention: AttentionProblem) -> int:
    return FIRST_OPERAND + len(attention.operands) + 1


def arguments(
    attention: AttentionProblem, sums: Sequence[Sums], finds_units: bool
) -> dict[str, Any]:
    """The kernel's arguments for one of the two passes, with an item for each read."""
    row = _row_input(attention)
    score = row - 1

    def is_by_distance(read: Graph) -> bool:
        sources = sources_with_distance(read)
        indexed_by = frozenset().union(*(sources[index] for index in read.outputs[1:]))
        return indexed_by & {QUERY, KEY, DISTANCE, score, row} == {DISTANCE}

    reads = [(each, read) for each in sums for read in each.scatter.reads]
    return {
        "scatters": tuple(
            Totals(each.units, () if finds_units else each.limbs, each.units.strides)
            for each, _ in reads
        ),
        "READS": tuple(
            Read(Function(read, row + 1), is_by_distance(read), each.limb_bits)
            for each, read in reads
        ),
    }


def plan_conversion(plan: Plan, sums: Sums) -> None:
    target, inputs = sums.scatter.target, (sums.units, *sums.limbs)
    unit, *limbs = parameters([view.dtype for view in inputs])
    total = constant(0, DType.float64)
    for limb in reversed(limbs):
        total = (total + limb.to(DType.float64)) * 2.0**-sums.limb_bits
    signs, nan = limbs[0], constant(math.nan, DType.float64)
    sign = where(signs.equals(PLUS.value), 1, where(signs.equals(MINUS.value), -1, nan))
    total = where(unit.equals(math.inf), sign, total)
    function = to_graph([(total * unit.to(DType.float64)).to(target.dtype)])
    *flat_inputs, flat_target = (view.with_axes([(view.size, 1)]) for view in (*inputs, target))
    plan_map(plan, MapProblem(function, tuple(flat_inputs), (flat_target,)))
