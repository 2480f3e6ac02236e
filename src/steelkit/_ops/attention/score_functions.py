"""Attention's mask function and score_mod: traced, checked, and given types."""

import functools
import inspect
import traceback
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.bounds import FIRST_OPERAND
from steelkit._ir.expr.graph import Graph
from steelkit._ir.expr.trace import Indexed, Trace
from steelkit._ir.expr.typing import GraphBuilder, Term, Type, type_of
from steelkit._ir.problems import AttentionProblem
from steelkit._ir.problems.attention import MAX_POSITION
from steelkit._ir.view import Operand, View
from steelkit._ops import checks
from steelkit._ops.op import Label, Labels, Shapes
from steelkit._runtime.dlpack import rank_of
from steelkit._sizes import at_least, at_most

MASK_TAKES, SCORE_MOD_TAKES = ("b", "h", "i", "j"), ("score", "b", "h", "i", "j")
TAKEN = MASK_TAKES, SCORE_MOD_TAKES, MASK_TAKES  # by each of the Traces


class Traces(NamedTuple):
    mask: Trace | None
    score_mod: Trace | None
    draw: Trace | None = None  # dropout's, if it is not the usual one; it takes what a mask does


def trace_both(name: str, mask: Any, score_mod: Any, operands: Sequence[Any]) -> Traces:
    """`mask` may be any kind of mask."""
    if score_mod is None and not callable(mask):
        raise ValueError(f"{name}: got operands but no score_mod or mask function to take them")
    if score_mod is not None and not callable(score_mod):
        raise TypeError(
            f"{name}: score_mod must be a function, got {type(score_mod).__name__}; "
            "pass an array to be added to the scores as mask="
        )
    kinds = kinds_of(name, operands)

    def traced(role: str, function: Callable[..., Any], leading: Sequence[str]) -> Trace:
        try:
            found = checks.traced(name, role, function, (*[None] * len(leading), *kinds))
        except TypeError:
            _check_arity(name, role, function, leading, len(operands))
            raise
        if found.structure is not None:
            raise ValueError(f"{name}: {role} returned a tuple, but must return one value")
        return found

    return Traces(
        traced("mask", mask, MASK_TAKES) if callable(mask) else None,
        None if score_mod is None else traced("score_mod", score_mod, SCORE_MOD_TAKES),
    )


def kinds_of(name: str, operands: Sequence[Any]) -> list[Indexed | None]:
    with checks.errors_of(name):
        return [None if _is_number(x) else Indexed(rank_of(x)) for x in operands]


def _is_number(operand: Any) -> bool:
    """A compiler's symbol for one is too."""
    return isinstance(operand, int | float) or not (hasattr(operand, "shape") or rank_of(operand))


def _check_arity(
    name: str, role: str, function: Callable[..., Any], leading: Sequence[str], operands: int
) -> None:
    arguments = [*leading, *(f"operands[{number}]" for number in range(operands))]
    try:
        signature = inspect.signature(function)
        signature.bind(*arguments)
    except ValueError:  # a built-in that does not tell
        return
    except TypeError:
        raise TypeError(
            f"{name}: {role} takes {signature}, but is called with ({', '.join(arguments)}); "
            "mask and score_mod both get all the operands, so end with *_ to ignore some"
        ) from None


def specialise_both(
    traces: Traces | None, operands: Sequence[Operand], accumulator: DType
) -> tuple[Graph | None, Graph | None]:
    """The mask function and the score_mod of an AttentionProblem."""
    (mask, score_mod, _), types = traces or Traces(None, None), input_types(operands)
    return (
        None if mask is None else _mask(mask, types, accumulator),
        None if score_mod is None else _score_mod(score_mod, types, accumulator),
    )


def input_types(operands: Sequence[Operand]) -> list[Type]:
    """Of a mask function."""
    return [*[Type(DType.int32)] * FIRST_OPERAND, *map(type_of, operands)]


def _mask(function: Trace, types: Sequence[Type], accumulator: DType) -> Graph:
    builder = GraphBuilder(accumulator)
    keeps = _call(builder, "mask", function, builder.inputs(types))
    dtype = builder.common_type(keeps).dtype
    if dtype.is_float or dtype.is_complex:  # as a truth, -inf would keep and 0 would not
        raise ValueError(
            "mask returned a float, but must be true for a key to keep; return a comparison, "
            "or add the float in score_mod"
        )
    return builder.finish(keeps, [DType.bool])


def _score_mod(function: Trace, types: Sequence[Type], accumulator: DType) -> Graph:
    builder = GraphBuilder()
    *others, score = builder.inputs([*types, Type(accumulator)])
    scores = _call(builder, "score_mod", function, [score, *others])
    if builder.common_type(scores).dtype is DType.bool:
        raise ValueError("score_mod returned a bool, but must return a score; pass it as mask=")
    return builder.finish(scores, [accumulator])


def _call(builder: GraphBuilder, role: str, function: Trace, inputs: Sequence[Term]) -> list[Any]:
    """An error of types is found only after the function has run, so its first line is shown."""
    try:
        return builder.call(function, inputs)
    except (TypeError, ValueError) as error:
        code = function.code
        frames = [(code.co_filename, code.co_firstlineno, code.co_name, None)] if code else []
        error.args = (f"in {role}: {error}\n{''.join(traceback.format_list(frames))}".rstrip(),)
        raise


def check_ranges(problem: AttentionProblem) -> None:
    """Positions and indices are int32, and an index needs an element to be clamped to."""
    graphs = [graph for graph in (problem.mask_function, problem.score_mod) if graph]
    _, heads, queries, _ = problem.q.shape
    offset = problem.query_offset
    positions = problem.batch, heads, offset, offset + queries
    takes_positions = graphs or problem.dropout
    if takes_positions and not all(-MAX_POSITION - 1 <= x <= MAX_POSITION for x in positions):
        raise ValueError(
            f"with q {problem.q.shape} and query_offset {offset}, the positions that a mask "
            "function, score_mod or dropout takes do not fit int32"
        )
    for number, operand in enumerate(problem.operands):
        is_read = any(graph.reads(FIRST_OPERAND + number) for graph in graphs)
        shape = operand.shape if is_read and isinstance(operand, View) else ()
        if not all(0 < size <= MAX_POSITION for size in shape):
            raise ValueError(
                f"operands[{number}] has shape {shape}, but to be indexed each axis needs from 1 "
                f"to {MAX_POSITION:,} elements"
            )


def with_positions_checked(problem: AttentionProblem, functions: Traces) -> AttentionProblem:
    """An axis that a bare b, h, i or j indexes must hold all of them, or have length 1.

    Where arrays give the lengths, only a back end can check i and j. It is told their limits.
    """
    (_, heads, queries, _), offset = problem.q.shape, problem.query_offset
    spans = (0, problem.batch), (0, heads), (offset, offset + queries), (0, problem.most_keys)
    limits = dict.fromkeys("ij", MAX_POSITION) if problem.sequences else {}
    for (number, axis), names in indices_of(functions).items():
        operand = problem.operands[number]
        assert isinstance(operand, View)
        size = operand.shape[axis]
        for name, (start, stop) in zip(MASK_TAKES, spans, strict=True):
            needed = at_least(stop, -start)  # a negative i counts from the end
            if name not in names or size <= 1:
                continue
            if name in limits:
                limits[name] = at_most(limits[name], size)
            elif size < needed:
                remedy = f"give that axis at least {needed} elements, or 1 to share among all"
                if name == "i" and offset:
                    remedy += f"; or subtract query_offset, which is {offset}, from i"
                raise ValueError(
                    f"operands[{number}] has shape {operand.shape}, but its axis {axis} is indexed "
                    f"by {name}, which runs from {start} to {stop - 1}; {remedy}"
                )
    if problem.sequences is None:
        return problem
    sequences = replace(problem.sequences, position_limits=(limits["i"], limits["j"]))
    return replace(problem, sequences=sequences)


@functools.lru_cache(maxsize=256)
def indices_of(functions: Traces) -> Mapping[tuple[int, int], set[str | None]]:
    """For each axis of each operand, the positions that index it, and None for anything else."""
    found = defaultdict(set)
    for function, leading in zip(functions[:2], TAKEN, strict=False):
        steps = function.steps if function else ()
        inputs = {at: step[1] for at, step in enumerate(steps) if step[0] == "input"}
        names = {at: leading[number] for at, number in inputs.items() if number < len(leading)}
        for _, array, *indices in (step for step in steps if step[0] == "lookup"):
            for axis, index in enumerate(indices):
                found[inputs[array] - len(leading), axis].add(names.get(index))
    return dict(found)


def labels_of_operands(
    functions: Traces | None, operands: Shapes, sizes: Mapping[Label, int]
) -> list[Labels]:
    """An axis that is only ever indexed by b, by h or by j, as in slopes[h], can be sharded."""
    indices = indices_of(functions) if functions else {}

    def labels(number: int, shape: Sequence[int]) -> Labels:
        found: list[Label] = []
        for axis, size in enumerate(shape):
            [label, *others] = indices.get((number, axis), [None])
            is_whole = others or label not in ("b", "h", "j") or label in found
            found.append(None if is_whole or size != sizes[label] else label)
        return tuple(found)

    return [labels(number, shape) for number, shape in enumerate(operands)]
