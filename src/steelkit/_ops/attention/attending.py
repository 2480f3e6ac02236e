"""What the Ops of dense and of ragged attention share, from their options to their Problem."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from steelkit import _invariance
from steelkit._integers import clamp
from steelkit._ir.expr.trace import trace
from steelkit._ir.expr.typing import specialise, type_of
from steelkit._ir.problems import AttentionProblem, Sequences
from steelkit._ir.problems.attention import OPEN
from steelkit._ir.view import Operand, Shape, View, only_views
from steelkit._ops import checks
from steelkit._ops.attention import dropout, score_functions
from steelkit._ops.attention.score_functions import Traces
from steelkit._ops.op import Autocast, Op
from steelkit._runtime.builder import Builder

MAX_HEAD_DIM = 576
MAX_LENGTH = 1 << 30  # positions, and the differences between them, are int32


class Arrays(NamedTuple):
    """As in an AttentionProblem."""

    q: View
    k: View
    v: View
    out: View
    lse: View | None
    mask: View | None
    sinks: View | None


class Attending(Op):
    scale: float | None
    causal: bool
    return_lse: bool
    functions: Traces | None
    dropout_p: float

    promoted = 3
    autocast = Autocast.LOWER_PRECISION
    indexes_operands = True

    @classmethod
    def parse_scores(
        cls, scale: Any, mask: Any, score_mod: Any, operands: Any
    ) -> tuple[float | None, bool, Traces | None]:
        """The options `scale`, `causal` and `functions`."""
        name, functions = cls.name, None
        if checks.operand_tuple(name, operands) or score_mod is not None or callable(mask):
            functions = score_functions.trace_both(name, mask, score_mod, operands)
        causal = isinstance(mask, str)
        if causal and mask != "causal":
            raise ValueError(f'{name}: the only mask with a name is "causal", got {mask!r}')
        return None if scale is None else checks.real(name, "scale", scale), causal, functions

    @classmethod
    def parse_window(cls, window_size: Any) -> int:
        window_size = checks.integer(cls.name, "window_size", window_size)
        if window_size < 1 and window_size != -1:
            raise ValueError(
                f"{cls.name}: window_size must be positive, or -1 for none, got {window_size}"
            )
        return window_size  # type: ignore[no-any-return]

    def diagonals(self, before: int, after: int, offset: int = 0) -> tuple[int, int]:
        """The range of `j - i + offset`, in a window of so many keys. A negative count is open."""
        lowest = -OPEN if before < 0 else clamp(offset - before, -OPEN, OPEN)
        after = 0 if self.causal else after
        return lowest, OPEN if after < 0 else clamp(offset + after, -OPEN, OPEN)

    def emit(
        self,
        builder: Builder,
        arrays: Arrays,
        operands: Sequence[Operand],
        sequences: Sequences | None,
        diagonals: tuple[int, int] = (-OPEN, OPEN),
        offset: int = 0,
    ) -> None:
        """`diagonals` and `offset` are those that all sequences share, if there are no others."""
        q, k, v, out, lse, mask, sinks = arrays
        accumulator, functions = out.dtype.widened, self.functions
        dropping = dropout.lower(self.dropout_p, functions, operands) if self.dropout_p else None
        graphs = score_functions.specialise_both(functions, operands, accumulator)
        if out.size == 0 or (sequences.count if sequences else k.size) == 0:
            _lower_no_keys(builder, out, lse, None if sequences else sinks)
            return
        if sequences and sequences.most_keys == 0:  # their lengths must still be checked
            k, v, mask = _one_key(builder, k), _one_key(builder, v), None
            sequences = replace(sequences, pages=None)
        if mask is not None and mask.dtype.is_integer:  # added, as in MLX
            mask = builder.copied(mask.without_repeats(), accumulator).broadcast_to(mask.shape)

        scale = q.shape[3] ** -0.5 if self.scale is None else self.scale
        queries, keys = q.shape[2], sequences.most_keys if sequences else k.shape[2]
        diagonals = clamp(diagonals[0], -queries, keys), clamp(diagonals[1], -queries, keys)
        given = (tuple(operands), offset) if functions or dropping else ((), 0)
        rules = scale, diagonals, mask, sinks, *graphs, *given
        problem = AttentionProblem(
            q,
            k,
            v,
            out,
            lse,
            accumulator,
            *rules,
            sequences,
            dropping,
            is_invariant=_invariance.is_on(),
        )
        score_functions.check_ranges(problem)
        if functions:
            problem = score_functions.with_positions_checked(problem, functions)
        builder.problems.append(problem)


def with_statistics(builder: Builder, problem: AttentionProblem) -> AttentionProblem:
    shape, dtype = problem.q.shape[:3], problem.accumulator
    row_max, log_sum, origin = (builder.temporary(shape, dtype) for _ in range(3))
    return replace(problem, row_max=row_max, log_sum=log_sum, origin=origin)


def check_heads(
    q: Shape, k: Shape, v: Shape, sinks: View | None, refuse: Callable[[str], ValueError]
) -> None:
    """Each shape is (heads, length, head size)."""
    if q[2] != k[2]:
        raise refuse("queries and keys must have the same head size")
    if q[0] and (k[0] == 0 or q[0] % k[0]):
        raise refuse("the number of query heads must be a multiple of the number of key heads")
    if not (1 <= q[2] <= MAX_HEAD_DIM and 1 <= v[2] <= MAX_HEAD_DIM):
        raise refuse(f"head sizes must be from 1 to {MAX_HEAD_DIM}")
    if any(size >= MAX_LENGTH for size in (*q[:2], k[1])):
        raise refuse(f"heads and lengths must be below {MAX_LENGTH:,}")
    if sinks is not None and sinks.shape != q[:1]:
        raise ValueError(f"sinks has shape {sinks.shape}, but the queries' heads need {q[:1]}")


def check_integers(what: str, view: View) -> None:
    if not view.dtype.is_integer and view.size:  # an empty list has no dtype of its own
        raise ValueError(f"{what} has dtype {view.dtype}, but must hold integers")


def _one_key(builder: Builder, like: View) -> View:
    keys = builder.temporary((1, like.shape[1], 1, like.shape[3]), like.dtype)
    builder.clear(keys)
    return keys


def _lower_no_keys(builder: Builder, out: View, lse: View | None, sinks: View | None) -> None:
    builder.clear(out)
    if lse is not None:
        inputs = [view.insert_axis(-1) for view in only_views([sinks])]
        logit = trace(lambda sink=-math.inf: sink, (None,) * len(inputs))
        builder.map(specialise(logit, [*map(type_of, inputs)], [lse.dtype]), inputs, [lse])
