"""scaled_dot_product_attention, as an AttentionProblem."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from steelkit._integers import clamp
from steelkit._ir.expr.trace import trace
from steelkit._ir.expr.typing import specialise, type_of
from steelkit._ir.problems import AttentionProblem
from steelkit._ir.view import Operand, View, only_views
from steelkit._ops import checks
from steelkit._ops.attention import score_functions
from steelkit._ops.op import (
    OMITTED,
    Autocast,
    Broadcast,
    Equation,
    Op,
    Parsed,
    Shapes,
    Sizes,
    optional,
)
from steelkit._runtime.builder import Builder, refuse_complex

MAX_HEAD_DIM = 576
MAX_LENGTH = 1 << 30  # positions, and the differences between them, are int32

# The labels of the axes of the lse, q and the result, k and v, and the mask.
ROWS = ("b", "h", "i")
QUERIES, KEYS, SCORES = (*ROWS, None), ("b", "h", "j", None), (*ROWS, "j")


@dataclass(frozen=True)
class Attention(Op, name="scaled_dot_product_attention"):
    """Its arrays are q, k, v, the mask and the sinks."""

    scale: float | None
    causal: bool
    window_size: int
    query_offset: int | None
    return_lse: bool
    functions: score_functions.Traces | None

    array_count, promoted = 5, 3
    autocast = Autocast.LOWER_PRECISION
    dynamic_options = ("scale", "window_size", "query_offset")
    indexes_operands = True

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        q, k, v, scale, mask, window_size, sinks, offset, score_mod, operands, return_lse = given
        name, functions = cls.name, None
        if checks.operand_tuple(name, operands) or score_mod is not None or callable(mask):
            functions = score_functions.trace_both(name, mask, score_mod, operands)
        causal = isinstance(mask, str)
        if causal and mask != "causal":
            raise ValueError(
                f'{name}: mask must be "causal", an array, a function or None, got {mask!r}'
            )
        window_size = checks.integer(name, "window_size", window_size)
        if window_size < 1 and window_size != -1:
            raise ValueError(
                f"{name}: window_size must be positive, or -1 for none, got {window_size}"
            )
        if scale is not None:
            scale = checks.real(name, "scale", scale)
        if offset is not None:
            offset = checks.integer(name, "query_offset", offset)
        mask = OMITTED if mask is None or causal or callable(mask) else mask
        options = (scale, causal, window_size, offset, bool(return_lse), functions)
        return [q, k, v, mask, optional(sinks), *operands], options, None

    def lower(self, builder: Builder, arrays: Sequence[Any], operands: Sequence[Operand]) -> None:
        q, k, v, mask, sinks = arrays
        _check_shapes(q, k, v, sinks)
        refuse_complex([*arrays, *operands])
        batch, heads, queries, head_dim = q.shape
        keys = k.shape[2]
        if mask is not None:
            meaning = "the batch, heads, queries and keys"
            mask = checks.broadcast("mask", mask, (batch, heads, queries, keys), meaning)

        dtype = checks.float_result(builder, (q, k, v))
        out = builder.result((batch, heads, queries, v.shape[3]), dtype)
        lse = builder.result((batch, heads, queries), dtype.widened) if self.return_lse else None
        builder.structure = 2 if self.return_lse else None
        graphs = score_functions.specialise_both(self.functions, operands, dtype.widened)
        if out.size == 0 or keys == 0:
            _lower_no_keys(builder, out, lse, sinks)
            return
        if mask is not None and mask.dtype.is_integer:  # added, as in MLX
            mask = builder.copied(mask.without_repeats(), dtype.widened).broadcast_to(mask.shape)
        scale = head_dim**-0.5 if self.scale is None else self.scale
        offset = keys - queries if self.query_offset is None else self.query_offset
        diagonals = _diagonals(queries, keys, self.causal, self.window_size, offset)
        given = (tuple(operands), offset) if self.functions else ((), 0)
        problem = AttentionProblem(
            q, k, v, out, lse, dtype.widened, scale, diagonals, mask, sinks, *graphs, *given
        )
        score_functions.check_ranges(problem)
        if self.functions:
            score_functions.check_positions(problem, self.functions)
        builder.problems.append(problem)

    def shapes(self, arrays: Shapes, operands: Shapes, broadcast: Broadcast) -> list[Sizes]:
        q, _, v, *_ = arrays
        return [(*q[:3], v[3])]

    def equation(self, arrays: Shapes, operands: Shapes, rank: int) -> Equation:
        """In k and v, one element along h serves a group of query heads."""
        q, k, *_ = arrays
        sizes = {"b": q[0], "h": q[1], "j": k[2]}
        indexed = score_functions.labels_of_operands(self.functions, operands, sizes)
        return Equation([QUERIES, KEYS, KEYS, SCORES, ("h",), *indexed], QUERIES, ("j",))


def with_statistics(builder: Builder, problem: AttentionProblem) -> AttentionProblem:
    shape, dtype = problem.q.shape[:3], problem.accumulator
    row_max, log_sum, origin = (builder.temporary(shape, dtype) for _ in range(3))
    return replace(problem, row_max=row_max, log_sum=log_sum, origin=origin)


def _check_shapes(q: View, k: View, v: View, sinks: View | None) -> None:
    def refuse(reason: str) -> ValueError:
        return ValueError(f"got q {q.shape}, k {k.shape} and v {v.shape}, but {reason}")

    if not q.rank == k.rank == v.rank == 4:
        raise refuse("each must have the 4 axes (batch, heads, length, head size)")
    if q.shape[0] != k.shape[0]:
        raise refuse("q and k must have the same batch size")
    if k.shape[:3] != v.shape[:3]:
        raise refuse("k and v must have the same batch size, heads and length")
    if q.shape[3] != k.shape[3]:
        raise refuse("q and k must have the same head size")
    if q.shape[1] and (k.shape[1] == 0 or q.shape[1] % k.shape[1]):
        raise refuse("the number of query heads must be a multiple of the number of key heads")
    if not (1 <= q.shape[3] <= MAX_HEAD_DIM and 1 <= v.shape[3] <= MAX_HEAD_DIM):
        raise refuse(f"head sizes must be from 1 to {MAX_HEAD_DIM}")
    if any(size >= MAX_LENGTH for size in (*q.shape[1:3], k.shape[2])):
        raise refuse(f"heads and lengths must be below {MAX_LENGTH:,}")
    if sinks is not None and sinks.shape != q.shape[1:2]:
        raise ValueError(f"sinks has shape {sinks.shape}, but q {q.shape} needs {q.shape[1:2]}")


def _diagonals(
    queries: int, keys: int, causal: bool, window_size: int, offset: int
) -> tuple[int, int]:
    """The least and the greatest `key - query row` that is kept."""
    lowest, highest = -queries, keys
    if window_size > 0:
        lowest, highest = offset - window_size + 1, offset + window_size - 1
    if causal:
        highest = offset
    return clamp(lowest, -queries, keys), clamp(highest, -queries, keys)


def _lower_no_keys(builder: Builder, out: View, lse: View | None, sinks: View | None) -> None:
    builder.clear(out)
    if lse is not None:
        inputs = [view.insert_axis(-1) for view in only_views([sinks])]
        logit = trace(lambda sink=-math.inf: sink, (None,) * len(inputs))
        builder.map(specialise(logit, [*map(type_of, inputs)], [lse.dtype]), inputs, [lse])
