"""One Problem from a *host* and a map beside it, its *guest*.

The two are *linked* by an array that one writes and the other reads. Through that, each of the
guest's operands is restated along the host's axes. Its Graph then goes into the host's.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from steelkit import _invariance
from steelkit._ir.expr.arrays import as_function, read
from steelkit._ir.expr.expressions import Expression, call, leaf, meanings, to_graph
from steelkit._ir.expr.graph import Graph
from steelkit._ir.layouts import is_one_to_one, relocate
from steelkit._ir.problems import (
    MapProblem,
    Placement,
    Problem,
    ProductProblem,
    ReduceProblem,
    RowProblem,
    with_operands,
)
from steelkit._ir.view import Iota, Layout, Operand, View, only_views

Stores: TypeAlias = list[tuple[View, Expression]]
Move: TypeAlias = Callable[[Any], Any]  # from an operand of the guest, to the host's axes or None

# Compile time follows a Graph's length, and more streams than this run no faster together.
_MAX_NODES, _MAX_ARRAYS = 128, 16
_PRODUCT = "product"  # the leaf that stands for an element of one


def joined(producer: Problem, consumer: Problem, dead: Collection[int]) -> Problem | None:
    """`dead` has the slots of the producer's outputs that only the consumer reads."""
    if isinstance(producer, MapProblem) and producer.placement:
        return None
    if _invariance.is_on() and _may_change_bits(producer, consumer):
        return None
    if isinstance(consumer, MapProblem):
        return next(filter(None, _with_map_after(producer, consumer, dead)), None)
    if isinstance(producer, MapProblem) and isinstance(consumer, RowProblem | ReduceProblem):
        return _with_map_before(producer, consumer, dead)
    return None


def _may_change_bits(producer: Problem, consumer: Problem) -> bool:
    """Whether two can be joined depends on their shapes. It may make an FMA, or reorder a sum."""
    if not (isinstance(consumer, MapProblem) and isinstance(producer, MapProblem | ProductProblem)):
        return True
    first = producer.function if isinstance(producer, MapProblem) else producer.epilogue
    nodes = consumer.function.nodes
    terms = (at for x in nodes if x.op in ("add", "subtract") for at in x.arguments)
    gives_product = any(first.nodes[at].op == "multiply" for at in first.outputs)
    return gives_product and any(nodes[at].op == "input" for at in terms)


def _with_map_after(
    given: Problem, guest: MapProblem, dead: Collection[int]
) -> Iterator[Problem | None]:
    """An attempt for each input of the guest that could be the link."""
    written = {view.slot for view in given.outputs}
    for link in (x for x in only_views(guest.inputs) if x.slot in written):
        if link.broadcast_axes and not isinstance(given, RowProblem):
            continue
        host = _split_like(given, link) if isinstance(given, MapProblem) else given
        if (stores := _stores_of(host)) is None:
            return
        # `rope` stores each half of its result apart, and the guest is then applied to both.
        pieces = [(view, move) for view, _ in stores if (move := _move(host, view, link))]
        if sum(_distinct(view) for view, _ in pieces) != _distinct(link):
            continue
        parts = [_stores_of_map(guest, move, stores) for _, move in pieces]
        if all(parts):
            kept = [(view, value) for view, value in stores if view.slot not in dead]
            added = [store for part in parts for store in part or ()]
            yield _rebuilt(host, kept, added, guest.placement, [move for _, move in pieces])


def _with_map_before(
    guest: MapProblem, host: RowProblem | ReduceProblem, dead: Collection[int]
) -> Problem | None:
    written = {view.slot for view in guest.outputs}
    links = [x for x in only_views(host.inputs) if x.slot in written]
    moves = (_move(host, links[0], view) for view in guest.outputs)
    move = next(filter(None, moves), None)
    # The host must read each element once, or the map would be computed in part, or many times.
    if move is None or not links[0].size == _distinct(links[0]) == guest.outputs[0].size:
        return None
    stores = _stores_of_map(guest, move, [])
    values = stores and _values(host.inputs, stores)
    if not (stores and values):
        return None
    kept = [(view, value) for view, value in stores if view.slot not in dead]
    if isinstance(host, RowProblem):
        own = [*zip(host.outputs, call(host.function, values), strict=True)]
        return _rebuilt(host, own, kept)
    prologue, inputs = as_function(call(host.fold.prologue, values))
    if kept or not _is_small(prologue, [*inputs, *host.outputs]):
        return None
    return replace(host, fold=replace(host.fold, prologue=prologue), inputs=inputs)


def _stores_of(host: Problem) -> Stores | None:
    """None if it can take no map after it."""
    match host:
        case MapProblem(function, inputs) | RowProblem(function, inputs, sums=()):
            values = call(function, [*map(read, inputs)])
        case ProductProblem(totals=None, segments=None) if not host.accumulates:
            product = leaf(host.accumulator, _PRODUCT)
            values = call(host.epilogue, [product, *map(read, host.operands)])
        case _:
            return None
    return [*zip(host.outputs, values, strict=True)]


def _stores_of_map(guest: MapProblem, move: Move, earlier: Stores) -> Stores | None:
    inputs, outputs = [*map(move, guest.inputs)], [*map(move, guest.outputs)]
    values = None if None in inputs or None in outputs else _values(inputs, earlier)
    return None if values is None else [*zip(outputs, call(guest.function, values), strict=True)]


def _values(inputs: Sequence[Operand], stores: Stores) -> list[Expression] | None:
    """Of each input. None if one is stored to, but not at the element that is being computed."""
    slots, known = {view.slot for view, _ in stores}, {_place(x): value for x, value in stores}
    values = [known.get(_place(x)) if x.slot in slots else read(x) for x in inputs]
    return None if None in values else values  # type: ignore[return-value]


def _place(view: Any) -> tuple[Any, ...]:
    return view.slot, view.dtype, view.offset, view.shape, view.strides


def _distinct(view: View) -> int:
    return view.without_repeats().size


def _move(host: Problem, view: View, link: View) -> Move | None:
    """If the host's `view` has some or all of the elements of the guest's `link`."""
    if (view.slot, view.dtype) != (link.slot, link.dtype):
        return None
    stored, axes = view.without_repeats(), [at for at, size in enumerate(view.shape) if size > 1]
    is_aligned = [view.axes()[at] for at in axes] == [x for x in link.axes() if x[0] > 1]
    if is_aligned and view.offset == link.offset:  # they may both repeat a row's total

        def along_host(x: Any) -> Any:
            own = iter(axis for axis in x.axes() if axis[0] > 1)
            return x.with_axes([next(own) if at in axes else (1, 0) for at in range(view.rank)])

    elif is_one_to_one(stored) and is_one_to_one(link) and _relocated(stored, link, link):

        def along_host(x: Any) -> Any:
            found = _relocated(stored, link, x)
            return found and found.broadcast_to(view.shape)

    else:
        return None

    def move(operand: Any) -> Any:
        if not isinstance(operand, Layout):
            return operand
        moved = along_host(operand)
        is_fast = isinstance(host, MapProblem) or (moved and _streams_with(moved, view))
        return moved if is_fast else None

    return move


def _relocated(view: View, link: View, operand: View | Iota) -> Any:
    """Every layer of a model asks the same, of other slots."""
    if isinstance(operand, Iota):
        return relocate(view, link, operand)
    found = _relocate_once(view.in_slot(0), link.in_slot(0), operand.in_slot(0))
    return found and found.in_slot(operand.slot)


_relocate_once = functools.lru_cache(maxsize=128)(relocate)


def _streams_with(operand: Any, view: View) -> bool:
    """Only a map's kernel steps backward on a GPU, and transposes on a CPU."""
    if not isinstance(operand, View):
        return True
    pairs = zip(operand.strides, view.strides, strict=True)
    return all(own >= 0 and (its != 1 or own <= 1) for own, its in pairs)


def _split_like(host: MapProblem, link: View) -> MapProblem:
    """With each axis split wherever the link begins another, since a map has merged all it can."""
    for step in link.strides:
        model = next(view for view in host.outputs if view.slot == link.slot)
        for axis, (size, stride) in enumerate(model.axes()):
            if 0 < stride < step < size * stride and step % stride == size * stride % step == 0:
                host = _split(host, axis, step // stride)
                break
    return host


def _split(host: MapProblem, axis: int, inner: int) -> Any:
    def split(x: Any) -> Any:
        axes = x.axes()
        size, stride = axes[axis]
        axes[axis : axis + 1] = (size // inner, stride * inner), (inner, stride)
        return x.with_axes(axes)

    return with_operands(host, split)


def _rebuilt(
    host: Problem,
    kept: Stores,
    added: Stores,
    placement: Placement | None = None,
    moves: Sequence[Move] = (),
) -> Problem | None:
    """With these stores in place of its own. A placement is that of the added ones."""
    stores = kept + added
    if placement:
        rows, *others = (move(placement.rows) for move in moves)
        if kept or not isinstance(host, MapProblem) or not rows or any(x != rows for x in others):
            return None
        if rows.slot in {view.slot for view in host.outputs}:
            return None
        placement = replace(placement, rows=rows)
    if isinstance(host, RowProblem):
        stores.sort(key=lambda store: not host.varies_along_rows(store[0]))
    outputs, values = (tuple(column) for column in zip(*stores, strict=True))
    if isinstance(host, ProductProblem):
        inputs = tuple(x for x in meanings(values) if x is not _PRODUCT)
        function = to_graph(values, [_PRODUCT, *inputs])
    else:
        function, inputs = as_function(values)
    if not _is_small(function, [*inputs, *outputs]):
        return None
    match host:
        case ProductProblem():
            out, *rest = outputs
            return replace(host, out=out, others=(*rest,), epilogue=function, operands=inputs)
        case RowProblem() if host.length > 1:
            count = sum(map(host.varies_along_rows, outputs))
            elements, totals = outputs[:count], outputs[count:]
            return replace(host, function=function, inputs=inputs, elements=elements, totals=totals)
        case MapProblem():
            return MapProblem.arranged(function, inputs, outputs, placement)
    return None


def _is_small(function: Graph, operands: Sequence[Operand]) -> bool:
    return len(function.nodes) <= _MAX_NODES and len(operands) <= _MAX_ARRAYS
