"""varlen_attn, whose sequences are packed one after another, and whose keys may be in pages."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from steelkit._ir.problems import Sequences
from steelkit._ir.view import Operand, View
from steelkit._ops import checks
from steelkit._ops.attention import dropout, score_functions
from steelkit._ops.attention.attending import (
    MAX_LENGTH,
    Arrays,
    Attending,
    check_heads,
    check_integers,
)
from steelkit._ops.op import Broadcast, Equation, Parsed, Shapes, Sizes, optional
from steelkit._runtime.builder import Builder, refuse_complex
from steelkit._sizes import at_most


@dataclass(frozen=True)
class VarlenAttention(Attending, name="varlen_attn"):
    """Its arrays are query, key, value, cu_seq_q, cu_seq_k, seqused_k, block_table and sinks."""

    scale: float | None
    causal: bool
    keys_before: int  # in the window, or -1 for all
    keys_after: int
    return_lse: bool
    functions: score_functions.Traces | None
    dropout_p: float

    array_count = 8
    dynamic_options = ("scale", "keys_before", "keys_after")

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        arrays, hints, mask, *others = given
        scale, window_size, score_mod, operands, return_lse, dropout_p, seed = others
        if not (mask is None or isinstance(mask, str) or callable(mask)):
            raise ValueError(
                f'{cls.name}: mask must be "causal", a function or None, got '
                f"{type(mask).__name__}; pass an array in operands=, and index it in a function"
            )
        for what, hint in zip(("max_q", "max_k"), hints, strict=True):
            if hint is not None and not hasattr(hint, "shape"):
                checks.integer(cls.name, what, hint)
        scale, causal, functions = cls.parse_scores(scale, mask, score_mod, operands)
        dropout_p, seeds = dropout.parse(cls.name, dropout_p, seed)
        inputs = [*arrays[:4], *[optional(x) for x in arrays[4:]], *operands, *seeds]
        window = cls._parse_sides(window_size)
        return inputs, (scale, causal, *window, bool(return_lse), functions, dropout_p), None

    @classmethod
    def _parse_sides(cls, window_size: Any) -> list[int]:
        if not isinstance(window_size, tuple | list):
            return [max(cls.parse_window(window_size) - 1, -1)] * 2
        sides = [checks.integer(cls.name, "each side of window_size", x) for x in window_size]
        if len(sides) != 2 or min(sides) < -1:
            raise ValueError(
                f"{cls.name}: window_size must be a number, or the keys seen to the left and to "
                f"the right, with -1 for all; got {window_size}"
            )
        return sides

    def lower(self, builder: Builder, arrays: Sequence[Any], operands: Sequence[Operand]) -> None:
        q, k, v, query_bounds, key_bounds, key_lengths, pages, sinks = arrays
        _check_shapes(q, k, v, sinks, is_paged=pages is not None)
        count = _check_sequences(query_bounds, key_bounds, key_lengths, pages)
        refuse_complex([*arrays, *operands])
        (tokens, heads, _), dtype = q.shape, checks.float_result(builder, (q, k, v))
        out = builder.result((tokens, heads, v.shape[-1]), dtype)
        lse = builder.result((heads, tokens), dtype.widened) if self.return_lse else None
        builder.structure = 2 if self.return_lse else None

        if pages is None:
            most_keys, key_bounds = k.shape[0], key_bounds or query_bounds
        else:
            most_keys = at_most(pages.shape[1] * k.shape[1], MAX_LENGTH - 1) if k.size else 0
        diagonals = self.diagonals(self.keys_before, self.keys_after)
        places = query_bounds, key_bounds, pages
        sequences = Sequences(self.name, count, diagonals, most_keys, key_lengths, None, *places)
        q, k, v, out = map(_by_head, (q, k, v, out))
        given = Arrays(q, k, v, out, lse and lse.insert_axis(0), None, sinks)
        self.emit(builder, given, operands, sequences)

    def shapes(self, arrays: Shapes, operands: Shapes, broadcast: Broadcast) -> list[Sizes]:
        (tokens, heads, _), _, v, *_ = arrays
        lse, statistics = (heads, tokens), (1, heads, tokens)
        return [(tokens, heads, v[-1]), *[lse] * self.return_lse, *[statistics] * 3]

    def equation(self, arrays: Shapes, operands: Shapes, rank: int) -> Equation:
        """In key and value, one element along h serves a group of query heads."""
        sizes = {"b": -1, "h": arrays[0][1], "j": -1}
        indexed = score_functions.labels_of_operands(self.functions, operands, sizes)
        by_head = (None, "h", None)
        inputs = [*[by_head] * 3, *[()] * 4, ("h",), *indexed]
        return Equation(inputs, by_head, others=[("h", None)] * self.return_lse)


def _by_head(view: View) -> View:
    """With a Problem's axes: the batch or the pages, heads, rows and columns."""
    return (view if view.rank == 4 else view.insert_axis(0)).permute([0, 2, 1, 3])


def _check_shapes(q: View, k: View, v: View, sinks: View | None, is_paged: bool) -> None:
    def refuse(reason: str) -> ValueError:
        return ValueError(f"got query {q.shape}, key {k.shape} and value {v.shape}, but {reason}")

    if q.rank != 3:
        raise refuse("query must have the 3 axes (tokens, heads, head size)")
    if not k.rank == v.rank == 3 + is_paged:
        raise refuse(
            "key and value must have the axes (tokens, heads, head size), or with block_table "
            "(pages, page size, heads, head size)"
        )
    if k.shape[:-1] != v.shape[:-1]:
        raise refuse("key and value may differ only in their head size")
    check_heads(_by_head(q).shape[1:], _by_head(k).shape[1:], _by_head(v).shape[1:], sinks, refuse)


def _check_sequences(
    query_bounds: View, key_bounds: View | None, key_lengths: View | None, pages: View | None
) -> int:
    """Returns their number."""
    if query_bounds.rank != 1 or not 1 <= query_bounds.size <= MAX_LENGTH:
        raise ValueError(
            f"cu_seq_q has shape {query_bounds.shape}, but needs one axis, with where each "
            f"sequence starts and where the last ends: from 1 to {MAX_LENGTH:,} entries"
        )
    if pages is not None and (key_lengths is None or key_bounds is not None):
        raise ValueError("with block_table, give the keys' lengths in seqused_k, and no cu_seq_k")
    count = query_bounds.size - 1
    wanted = [
        ("cu_seq_q", query_bounds, query_bounds.shape),
        ("cu_seq_k", key_bounds, query_bounds.shape),
        ("seqused_k", key_lengths, (count,)),
        ("block_table", pages, (count, pages.shape[-1] if pages and pages.rank == 2 else "pages")),
    ]
    for what, view, shape in wanted:
        if view is None:
            continue
        if view.shape != shape:
            raise ValueError(
                f"{what} has shape {view.shape}, but the {count} sequences of cu_seq_q need {shape}"
            )
        check_integers(what, view)
    return count
