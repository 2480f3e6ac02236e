"""scaled_dot_product_attention, whose sequences are the members of a batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from steelkit._ir.dtypes import DType
from steelkit._ir.problems import Sequences
from steelkit._ir.problems.attention import MAX_POSITION
from steelkit._ir.view import Iota, Operand, Shape, View, by_falling_stride
from steelkit._ops import checks
from steelkit._ops.attention import dropout, score_functions
from steelkit._ops.attention.attending import Arrays, Attending, check_heads, check_integers
from steelkit._ops.op import OMITTED, Broadcast, Equation, Parsed, Shapes, Sizes, optional
from steelkit._runtime.builder import Builder, refuse_complex

# The labels of the last axes of the lse, q and the result, k and v, and the mask.
ROWS = ("h", "i")
QUERIES, KEYS, SCORES = (*ROWS, None), ("h", "j", None), (*ROWS, "j")


@dataclass(frozen=True)
class Attention(Attending, name="scaled_dot_product_attention"):
    """Its arrays are q, k, v, the mask, the sinks, the key lengths and the query offsets.

    Programs that 0.1.0 exported have only the first five, and expect a row-major result.
    """

    scale: float | None
    causal: bool
    window_size: int
    query_offset: int | None
    return_lse: bool
    functions: score_functions.Traces | None
    dropout_p: float = 0.0
    lies_like_q: bool = False

    array_count = 7
    dynamic_options = ("scale", "window_size", "query_offset")

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        q, k, v, mask, sinks, key_lengths, offset, *others = given
        scale, window_size, score_mod, operands, return_lse, dropout_p, seed = others
        scale, causal, functions = cls.parse_scores(scale, mask, score_mod, operands)
        dropout_p, seeds = dropout.parse(cls.name, dropout_p, seed)
        offsets: Any = OMITTED
        if checks.is_array(offset):
            offset, offsets = None, offset
        elif offset is not None:
            offset = checks.integer(cls.name, "query_offset", offset)
        mask = OMITTED if mask is None or causal or callable(mask) else mask
        arrays = q, k, v, mask, optional(sinks), optional(key_lengths), offsets
        options = scale, causal, cls.parse_window(window_size), offset, bool(return_lse), functions
        return [*arrays, *operands, *seeds], (*options, dropout_p, True), None

    def lower(self, builder: Builder, arrays: Sequence[Any], operands: Sequence[Operand]) -> None:
        q, k, v, mask, sinks, key_lengths, offsets, *_ = *arrays, None, None
        batch = _check_shapes(q, k, v, sinks)
        refuse_complex([*arrays, *operands])
        (heads, queries, _), keys = q.shape[-3:], k.shape[-2]
        if mask is not None:
            meaning = "the batch, heads, queries and keys"
            mask = checks.broadcast("mask", mask, (*batch, heads, queries, keys), meaning)
        q, k, v = (x.broadcast_to((*batch, *x.shape[-3:])) for x in (q, k, v))

        dtype, shape = checks.float_result(builder, (q, k, v)), (*q.shape[:-1], v.shape[-1])
        order = _order_in_memory(q) if self.lies_like_q else range(q.rank)
        builder.results.append(result := builder.temporary_in_order(shape, dtype, order))
        lse = builder.result(shape[:-1], dtype.widened) if self.return_lse else None
        builder.structure = 2 if self.return_lse else None

        def with_one_batch_axis(x: Any) -> Any:
            return x and builder.with_first_axes_as_one(x, len(batch))

        out = result.flattened(len(batch))
        target = out or builder.temporary((math.prod(batch), *shape[-3:]), dtype)
        q, k, v, lse, mask = map(with_one_batch_axis, (q, k, v, lse, mask))
        given, reach = Arrays(q, k, v, target, lse, mask, sinks), self.window_size - 1
        if key_lengths is None and offsets is None:
            offset = keys - queries if self.query_offset is None else self.query_offset
            self.emit(builder, given, operands, None, self.diagonals(reach, reach, offset), offset)
        else:
            lengths = key_lengths and _for_each_member(builder, "key_lengths", key_lengths, batch)
            offsets = offsets and _for_each_member(builder, "query_offset", offsets, batch)
            lengths_and_offsets = lengths, offsets or self._shared_offset(q)
            bounds = self.diagonals(reach, reach), keys
            sequences = Sequences(self.name, q.shape[0], *bounds, *lengths_and_offsets)
            self.emit(builder, given, operands, sequences)
        if out is None:
            builder.copy(View.contiguous(target.slot, dtype, shape), result)

    def _shared_offset(self, q: View) -> Iota | None:
        if self.query_offset is None:
            return None
        if not -MAX_POSITION <= self.query_offset <= MAX_POSITION - q.shape[2]:
            raise ValueError(
                f"query_offset is {self.query_offset}, but with key_lengths it must fit int32"
            )
        return Iota(DType.int64, q.shape[:1], (0,), self.query_offset)

    def shapes(self, arrays: Shapes, operands: Shapes, broadcast: Broadcast) -> list[Sizes]:
        q, k, v, *_ = arrays
        batch = tuple(broadcast(q[:-3], k[:-3], v[:-3]))
        rows, statistics = (*batch, *q[-3:-1]), (math.prod(batch), *q[-3:-1])
        return [(*rows, v[-1]), *[rows] * self.return_lse, *[statistics] * 3]

    def equation(self, arrays: Shapes, operands: Shapes, rank: int) -> Equation:
        """In k and v, one element along h serves a group of query heads.

        b counts through all the batch's axes, so only one of them is free, and only if it is alone.
        """
        q, k, v, *_ = arrays
        shape = checks.broadcast_shape("the batches", [x[:-3] for x in (q, k, v)])
        batch = ("b",) if rank == 4 else (None,) * (rank - 3)
        sizes = {"b": math.prod(shape) if rank == 4 else -1, "h": q[-3], "j": k[-2]}
        indexed = score_functions.labels_of_operands(self.functions, operands, sizes)
        matrices = [(*batch, *labels) for labels in (QUERIES, KEYS, KEYS, SCORES)]
        return Equation([*matrices, ("h",), batch, batch, *indexed], matrices[0], ("j",))


def _check_shapes(q: View, k: View, v: View, sinks: View | None) -> Shape:
    """Returns the batch's shape."""

    def refuse(reason: str) -> ValueError:
        return ValueError(f"got q {q.shape}, k {k.shape} and v {v.shape}, but {reason}")

    if min(q.rank, k.rank, v.rank) < 3:
        raise refuse("each must end in the 3 axes (heads, length, head size)")
    if k.shape[-3:-1] != v.shape[-3:-1]:
        raise refuse("k and v must have the same heads and length")
    check_heads(q.shape[-3:], k.shape[-3:], v.shape[-3:], sinks, refuse)
    try:
        return checks.broadcast_shape("", [x.shape[:-3] for x in (q, k, v)])
    except ValueError:
        raise refuse("their batch sizes must be equal or 1") from None


def _order_in_memory(q: View) -> list[int]:
    """An axis that is broadcast or has size 1 tells no order, so it keeps its place."""
    ordered = iter(by_falling_stride([axis for axis, x in enumerate(q.strides) if x], [q]))
    return [next(ordered) if stride else axis for axis, stride in enumerate(q.strides)]


def _for_each_member(builder: Builder, what: str, view: View, batch: Shape) -> View:
    """It has the batch's shape, or one axis that counts through the batch."""
    check_integers(what, view)
    if view.shape == (math.prod(batch),):
        return view
    whole = checks.broadcast(what, view, batch, "the batch's shape")
    return builder.flattened(whole, len(batch))
