"""The fusion that pays only on a GPU, where a product of one row lasts little longer than a launch.

Such a product becomes a GemvProblem, and two rules then remove the launches around it:

1. It joins the maps that read it, if together they read each element at most once. That takes in
   `rope` and a write by index. Two products of one row that meet in a map become one Problem.
2. It takes the row function or map that makes its row as a prologue, and leaves out that rounding.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from steelkit._backends.cuda.planners import AnyProblem
from steelkit._backends.cuda.planners.products.gemv import GemvProblem, Weight, last_axes
from steelkit._backends.cuda.programs.accesses import Accesses, Memory
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.arrays import as_function, read
from steelkit._ir.expr.expressions import Expression, call, leaf, meanings, to_graph
from steelkit._ir.expr.graph import Graph
from steelkit._ir.expr.primitives import ALONG_ROWS, FLOATING
from steelkit._ir.problems import MapProblem, Problem, ProductProblem, RowProblem
from steelkit._ir.view import Layout, View, only_views

_MAX_WEIGHTS = 4
_MAX_EPILOGUE_NODES = 128
_MAX_PROLOGUE_NODES = 32  # every program computes it
_MAX_FOLDED_K = 8192  # a row that is folded stays in registers


class _Dot(NamedTuple):
    """The leaf that stands for a weight's product with the row."""

    weight: Weight


def with_gemvs(
    problems: Iterable[Problem], temporaries: Collection[int], memory: Memory
) -> list[AnyProblem]:
    program = _Program(map(_restated, problems), temporaries, memory)
    for place in [*program.problems]:
        program.join_readers(place)
    for place in [*program.problems]:
        program.become_prologue(place)
    return [*program.problems.values()]


def _restated(problem: Problem) -> AnyProblem:
    return (GemvProblem.of(problem) if isinstance(problem, ProductProblem) else None) or problem


class _Program:
    """A Problem keeps its place when others are removed."""

    def __init__(
        self, problems: Iterable[AnyProblem], temporaries: Collection[int], memory: Memory
    ) -> None:
        self.problems: dict[int, AnyProblem] = {}
        self._accesses: dict[int, Accesses] = {}
        self._users: dict[int, set[int]] = defaultdict(set)  # by slot
        self._temporaries, self._memory = temporaries, memory
        for place, problem in enumerate(problems):
            self._replace(place, problem)

    def join_readers(self, place: int) -> None:
        gemv = self.problems[place]
        if not isinstance(gemv, GemvProblem) or gemv.epilogue.placement:
            return
        readers = self._readers(place, gemv.outputs)
        if readers is None or not all(x.strides == (1,) for x in gemv.outputs):
            return
        joined = {at: _joined(gemv, self.problems[at]) for at in readers}
        added = sum(
            _columns(x) - _columns(self.problems[at]) for at, x in joined.items() if x is not None
        )
        if all(joined.values()) and added <= _columns(gemv):
            for at, problem in (joined | {place: None}).items():
                self._replace(at, problem)

    def become_prologue(self, place: int) -> None:
        problem = self.problems[place]
        if not (isinstance(problem, MapProblem | RowProblem) and _is_one_row(problem)):
            return
        kept = []
        for number, output in enumerate(problem.outputs):
            readers = self._readers(place, [output]) or ()
            joined = {at: _with_prologue(self.problems[at], problem, number) for at in readers}
            if joined and all(joined.values()):
                for at, gemv in joined.items():
                    self._replace(at, gemv)
            else:
                kept.append(number)
        if len(kept) < len(problem.outputs):
            self._replace(place, _giving(problem, kept) if kept else None)

    def _readers(self, place: int, outputs: Sequence[View]) -> list[int] | None:
        """None unless each of them could compute these outputs itself, where it stands."""
        slots, own = {view.slot for view in outputs}, self._accesses[place]
        readers = sorted(set[int]().union(*(self._users[slot] for slot in slots)) - {place})
        if not (readers and readers[0] > place and all(x in self._temporaries for x in slots)):
            return None
        if any(view.slot in slots and view not in outputs for view in own.reads):
            return None
        later = (self._accesses.get(at) for at in range(place + 1, readers[-1] + 1))
        writes = [view for each in later if each for view in each.writes]
        return None if self._memory.meet(own.reads, writes) else readers

    def _replace(self, place: int, problem: AnyProblem | None) -> None:
        for view in self._accesses[place].reads if place in self._accesses else ():
            self._users[view.slot].discard(place)
        if problem is None:
            del self.problems[place], self._accesses[place]
            return
        self.problems[place], self._accesses[place] = problem, Accesses.of(problem)
        for view in self._accesses[place].reads:
            self._users[view.slot].add(place)


def _columns(problem: AnyProblem) -> int:
    """Of weights, that it reads."""
    return len(problem.weights) * problem.outputs[0].size if isinstance(problem, GemvProblem) else 0


def _joined(gemv: GemvProblem, reader: AnyProblem) -> GemvProblem | None:
    """The reader, which computes what it needs of a product of one axis."""
    slots = {view.slot for view in gemv.outputs}
    if isinstance(reader, MapProblem):
        dots, last = [], reader
    elif isinstance(reader, GemvProblem) and _are_alike(gemv, reader):
        dots, last = [*map(_dot, reader.weights)], reader.epilogue
    else:
        return None
    inputs = [_element(gemv, x) if x.slot in slots else read(x) for x in last.inputs]
    if None in inputs or (last.placement and last.placement.rows.slot in slots):
        return None
    values = call(last.function, [*dots, *filter(None, inputs)])
    found = meanings(values)
    weights, operands = ([x for x in found if isinstance(x, _Dot) == y] for y in (True, False))
    function = to_graph(values, [*weights, *operands])
    if not 0 < len(weights) <= _MAX_WEIGHTS or len(function.nodes) > _MAX_EPILOGUE_NODES:
        return None
    epilogue = replace(last, function=function, inputs=tuple(operands))
    return replace(gemv, weights=tuple(x.weight for x in weights), epilogue=epilogue)


def _are_alike(first: GemvProblem, second: GemvProblem) -> bool:
    def kind(x: GemvProblem) -> Any:
        return x.row, x.encoding, x.weights[0][0].dtype

    return bool(kind(first) == kind(second))


def _dot(weight: Weight) -> Expression:
    return leaf(DType.float32, _Dot(weight))


def _element(gemv: GemvProblem, link: Any) -> Expression | None:
    """The value that `link` reads from one of the outputs."""
    outputs, (start, stop) = gemv.outputs, link.ends
    number = next(at for at, x in enumerate(outputs) if x.slot == link.slot)
    first, own = link.offset - outputs[number].offset, outputs[number]
    is_inside = start == 0 <= first and first * own.dtype.itemsize + stop <= own.span_bytes
    if link.dtype is not own.dtype or not is_inside:
        return None

    def moved(x: Any) -> Any:
        if not isinstance(x, Layout):
            return x
        (_, step), *rest = x.axes()
        axes = [(size, stride * step) for size, stride in link.axes()]
        return x.narrow(0, first, 1).with_axes([*axes, *rest])  # type: ignore[attr-defined]

    dots = [_dot(tuple(map(moved, weight))) for weight in gemv.weights]
    operands = [read(moved(x)) for x in gemv.epilogue.inputs]
    return call(gemv.epilogue.function, [*dots, *operands])[number]


def _is_one_row(problem: MapProblem | RowProblem) -> bool:
    if isinstance(problem, MapProblem):
        return len(problem.shape) == 1 and problem.placement is None
    is_vector = problem.outputs[0].size == problem.shape[-1] == problem.length
    return is_vector and problem.length <= _MAX_FOLDED_K and not problem.sums


def _with_prologue(
    gemv: AnyProblem, maker: MapProblem | RowProblem, number: int
) -> GemvProblem | None:
    """If its row is that output of the maker, and it reads the output in no other way."""
    output = last_axes(maker.outputs[number], 1)
    if not (isinstance(gemv, GemvProblem) and gemv.row == (output,) and output.strides[0]):
        return None
    if any(x.slot == output.slot for x in Accesses.of(gemv.epilogue).reads):
        return None
    value = call(maker.function, [read(last_axes(x, 1)) for x in maker.inputs])[number]
    [value] = call(gemv.prologue, [value])
    if (
        value.op == "cast"
        and (rounded := value.arguments[0]).op == "cast"
        and rounded.dtype.is_half
    ):
        value = rounded.arguments[0] if rounded.arguments[0].dtype is value.dtype else value
    prologue, row = as_function([value])
    if not (only_views(row) and _is_cheap(prologue, row)):
        return None
    return replace(gemv, row=row, prologue=prologue)


def _is_cheap(function: Graph, inputs: Sequence[Any]) -> bool:
    """Whether it is short, and needs divisions and elementary functions only once for a row."""
    varies = list[bool]()
    for node in function.nodes:
        if node.op == "input":
            given = inputs[int(node.value)]
            varies.append(isinstance(given, Layout) and any(given.strides))
        else:
            varies.append(node.op not in ALONG_ROWS and any(varies[x] for x in node.arguments))
    is_slow = any(x and node.op in FLOATING for x, node in zip(varies, function.nodes, strict=True))
    return len(function.nodes) <= _MAX_PROLOGUE_NODES and not is_slow


def _giving(problem: MapProblem | RowProblem, numbers: Sequence[int]) -> Problem:
    """With only these outputs. A row function that is left with no reduction is a map."""
    values = call(problem.function, [*map(read, problem.inputs)])
    function, inputs = as_function([values[number] for number in numbers])
    outputs = [problem.outputs[number] for number in numbers]
    if isinstance(problem, RowProblem) and (
        any(node.op in ALONG_ROWS for node in function.nodes) or set(outputs) & {*problem.totals}
    ):
        return problem.giving(numbers)
    return MapProblem.arranged(function, inputs, outputs)
