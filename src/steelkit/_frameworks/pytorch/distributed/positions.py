"""Attention's functions on a shard, where they must still see global positions."""

import functools
from collections.abc import Sequence
from typing import Any

from steelkit._ir.expr.symbols import apply, as_symbols
from steelkit._ir.expr.trace import Trace, trace
from steelkit._ops.attention.score_functions import TAKEN, Traces
from steelkit._ops.op import Label, Labels


@functools.lru_cache(maxsize=256)
def made_global(functions: Traces, moved: Sequence[str], indexed: Sequence[Labels]) -> Traces:
    """With one more operand for each of `moved`: where this rank's positions along it start.

    Being run-time numbers, they let all ranks and all lengths share a kernel.
    """
    pairs = zip(functions, TAKEN, strict=True)
    return Traces(*(x and _made_global(x, leading, moved, indexed) for x, leading in pairs))


def _made_global(
    function: Trace, leading: Sequence[str], moved: Sequence[str], indexed: Sequence[Labels]
) -> Trace:
    def on_shard(*arguments: Any) -> Any:
        own: dict[Label, Any] = dict(zip(leading, arguments, strict=False))
        operands = arguments[len(leading) : -len(moved)]
        starts = dict(zip(moved, arguments[-len(moved) :], strict=True))
        if "j" in starts:
            starts["i"] = starts["j"]
        labels = {x.position: y for x, y in zip(operands, indexed, strict=True)}

        def record(op: str, first: Any, *rest: Any) -> Any:
            if op == "lookup":  # a sharded axis takes this rank's own position
                rest = tuple(map(own.get, labels[first.position], rest))
            return apply(op, as_symbols([first, *arguments])[0], *rest)

        given = [own[name] + starts[name] if name in starts else own[name] for name in leading]
        [result] = function.replay([*given, *operands], record)
        return result

    return trace(on_shard, (None,) * (len(leading) + len(indexed) + len(moved)))
