"""The epilogue of a product and its operands: traced at each call, and typed on the first."""

from collections.abc import Callable, Sequence
from typing import Any

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.graph import Graph
from steelkit._ir.expr.trace import UNCHANGED, Trace, trace
from steelkit._ir.expr.typing import Type, specialise, type_of
from steelkit._ir.view import Operand, View
from steelkit._ops import checks


def traced_epilogue(name: str, epilogue: Callable[..., Any] | None, operands: Any) -> Trace | None:
    operands = checks.operand_tuple(name, operands)
    if epilogue is not None:
        return checks.traced(name, "epilogue", epilogue, (None,) * (1 + len(operands)))
    if operands:
        raise ValueError(f"{name}: got operands but no epilogue to take them")
    return None


def typed_epilogue(
    epilogue: Trace | None, product: DType, operands: Sequence[Operand], out: View
) -> Graph:
    """From an element of the product and one of each operand, to an element of `out`."""
    epilogue = epilogue or trace(UNCHANGED, (None,))
    if epilogue.structure is not None:
        raise ValueError("the epilogue returned a tuple, but must return one value")
    return specialise(epilogue, [Type(product), *map(type_of, operands)], [out.dtype])


def broadcast_operands(operands: Sequence[Operand], out: View) -> list[Operand]:
    return [
        checks.broadcast(f"operands[{number}]", operand, out.shape, "the shape of the result")
        for number, operand in enumerate(operands)
    ]
