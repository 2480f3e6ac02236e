"""Cuts out of attention's functions the costly values that many scores of a block share."""

from dataclasses import replace

from steelkit._backends.cuda.plan import Function
from steelkit._backends.cuda.portable.attention.scores import ScoreFunctions
from steelkit._ir.expr.bounds import FIRST_OPERAND, KEY, QUERY
from steelkit._ir.expr.graph import Graph
from steelkit._ir.expr.primitives import FLOATING

DISTANCE = -1  # as the source of `i - j` or `j - i`, in place of both

_COSTLY = {"lookup", "quotient", *FLOATING}  # more so than passing a value between threads
_HASHING = {"multiply"}
_MAX_DISTANCE_BYTES = 4  # for each value: shared memory has no room for more


def cut_parts(
    functions: ScoreFunctions, operands: int
) -> tuple[ScoreFunctions, list[Function | None]]:
    """The functions with their `sm90.attention.scores.Parts` cut out, and those parts."""
    score = FIRST_OPERAND + operands
    mask, mask_by_key = _cut(functions.mask, KEY, score)
    score_mod, score_by_key = _cut(functions.score_mod, KEY, score)
    score_mod, score_by_distance = _cut(score_mod, DISTANCE, score)
    draw, draw_by_key = _cut(functions.draw, KEY, score, _HASHING)
    parts = [mask_by_key, score_by_key, score_by_distance, draw_by_key]
    return ScoreFunctions(mask, score_mod, draw), parts


def _cut(
    function: Function | None, line: int, score: int, costly_ops: set[str] = _COSTLY
) -> tuple[Function | None, Function | None]:
    """Splits off the costly part that varies only with `line` within a block, if there is one."""
    if function is None:
        return None, None
    graph = function.graph
    varying = {QUERY, KEY, DISTANCE, *range(score, function.arity)}
    costly: set[int] = set()
    sources = sources_with_distance(graph)
    for position, (node, read) in enumerate(zip(graph.nodes, sources, strict=True)):
        is_costly = node.op in costly_ops or costly.intersection(node.arguments)
        if is_costly and read & varying == {line}:
            costly.add(position)
    others = (node for position, node in enumerate(graph.nodes) if position not in costly)
    needed = sorted(costly & {*graph.outputs, *(x for node in others for x in node.arguments)})
    if line == DISTANCE:
        needed = [x for x in needed if graph.nodes[x].dtype.itemsize <= _MAX_DISTANCE_BYTES]
    if not needed:
        return function, None
    part, rest = graph.cut(needed, function.arity)
    return replace(function, graph=rest, arity=function.arity + len(needed)), Function(part, score)


def sources_with_distance(graph: Graph) -> list[frozenset[int]]:
    """As `Graph.sources`, but with DISTANCE."""
    found: list[frozenset[int]] = []
    for node, plain in zip(graph.nodes, graph.sources, strict=True):
        arguments = [graph.nodes[argument] for argument in node.arguments]
        inputs = {argument.value for argument in arguments if argument.op == "input"}
        if node.op == "subtract" and inputs == {QUERY, KEY}:
            found.append(frozenset([DISTANCE]))
        elif node.op == "input":
            found.append(plain)
        else:
            found.append(frozenset().union(*(found[argument] for argument in node.arguments)))
    return found
