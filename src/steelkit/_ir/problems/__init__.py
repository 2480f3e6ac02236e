"""What a back end is asked to compute: checked, broadcast, and with axes merged.

No axis of a Problem is empty, and no output overlaps itself or an input. A Graph takes and gives
values in the dtypes of the Views it is paired with, so a kernel only loads, applies it, and stores.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass
from typing import Any, TypeAlias

from steelkit._ir.expr.graph import Graph
from steelkit._ir.problems.attention import (
    AttentionGradientProblem,
    AttentionProblem,
    Dropout,
    Scatter,
    Sequences,
)
from steelkit._ir.problems.folds import Fold, ReduceProblem, ScanProblem
from steelkit._ir.problems.indexing import GroupProblem, Groups, TakeProblem, TargetProblem
from steelkit._ir.problems.losses import LossGradientProblem, LossProblem
from steelkit._ir.problems.maps import MapProblem, Placement
from steelkit._ir.problems.products import BlockMasks, BlockScales, ProductProblem, Segments, Totals
from steelkit._ir.problems.recurrences import DeltaRule, RecurrenceProblem
from steelkit._ir.problems.rows import RowProblem
from steelkit._ir.view import Iota, Layout, Scalar, View

__all__ = [
    "AttentionGradientProblem",
    "AttentionProblem",
    "BlockMasks",
    "BlockScales",
    "DeltaRule",
    "Dropout",
    "Fold",
    "GroupProblem",
    "Groups",
    "LossGradientProblem",
    "LossProblem",
    "MapProblem",
    "Placement",
    "Problem",
    "ProductProblem",
    "RecurrenceProblem",
    "ReduceProblem",
    "RowProblem",
    "ScanProblem",
    "Scatter",
    "Segments",
    "Sequences",
    "TakeProblem",
    "TargetProblem",
    "Totals",
    "operands_in",
    "with_operands",
]

Problem: TypeAlias = (
    MapProblem
    | ReduceProblem
    | RowProblem
    | ScanProblem
    | RecurrenceProblem
    | ProductProblem
    | LossProblem
    | LossGradientProblem
    | GroupProblem
    | TakeProblem
    | TargetProblem
    | AttentionProblem
    | AttentionGradientProblem
)


def with_operands(item: Any, change: Callable[[Any], Any], kinds: Any = Layout) -> Any:
    """A Problem with `change` applied to each operand of some kinds: by default not Scalars."""
    if isinstance(item, kinds):
        return change(item)
    if type(item) is tuple:
        return tuple([with_operands(part, change, kinds) for part in item])
    if names := _fields_of(type(item)):
        return type(item)(*[with_operands(getattr(item, name), change, kinds) for name in names])
    return item


def _find_fields(kind: type) -> tuple[str, ...]:
    """Of a Problem or one of its parts. Nothing for a type that holds no operands."""
    holds_operands = is_dataclass(kind) and kind not in (Graph, Fold, View, Iota, Scalar)
    return tuple(field.name for field in fields(kind)) if holds_operands else ()


_fields_of: Callable[[type], tuple[str, ...]] = functools.cache(_find_fields)


def operands_in(item: Any) -> Iterator[View | Scalar]:
    """All that a Problem reads or writes."""
    if isinstance(item, View | Scalar):
        yield item
    elif isinstance(item, tuple):
        for part in item:
            yield from operands_in(part)
    else:
        for name in _fields_of(type(item)):
            yield from operands_in(getattr(item, name))
