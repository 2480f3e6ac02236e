"""The epilogue of a product and its operands: traced at each call, and typed on the first."""

from collections.abc import Callable, Sequence
from typing import Any

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.expressions import call, parameters, to_graph
from steelkit._ir.expr.graph import Graph
from steelkit._ir.expr.trace import UNCHANGED, Trace, trace
from steelkit._ir.expr.typing import Type, result_types, specialise, type_of
from steelkit._ir.library import Library
from steelkit._ir.view import Operand, View
from steelkit._ops import checks
from steelkit._ops.folds.carries import least_float_of, stored_dtype


def traced_epilogue(name: str, epilogue: Callable[..., Any] | None, operands: Any) -> Trace | None:
    operands = checks.operand_tuple(name, operands)
    if epilogue is not None:
        return checks.traced(name, "epilogue", epilogue, (None,) * (1 + len(operands)))
    if operands:
        raise ValueError(f"{name}: got operands but no epilogue to take them")
    return None


def parse_epilogue(
    name: str, epilogue: Callable[..., Any] | None, operands: Any, dtype: Any, out: Any
) -> tuple[Trace | None, Any]:
    """Its trace, and the option `dtype`."""
    traced = traced_epilogue(name, epilogue, operands)
    if traced is not None:
        checks.one_result_for_out(name, traced, out)
        if isinstance(dtype, tuple):
            return traced, checks.result_dtypes(name, dtype, len(traced.outputs))
    return traced, checks.optional_dtype(name, dtype)


def result_dtypes(epilogue: Trace | None, named: Any, natural: DType) -> list[DType]:
    """`named` is None, one dtype for all results, or a tuple with a dtype or None for each."""
    return [each or natural for each in _for_each_result(epilogue, named)]


def of_integers(
    library: Library, epilogue: Trace, named: Any, operands: Sequence[Operand]
) -> tuple[list[DType], DType]:
    """The results' dtypes and the least float, as in `map`: no float is truncated unasked."""
    named = _for_each_result(epilogue, named)
    least_float = least_float_of([View.contiguous(0, DType.int32, ()), *operands], named)
    kinds = result_types(epilogue, [Type(DType.int32), *map(type_of, operands)], least_float)
    own = (stored_dtype(kind, (), library, least_float) for kind in kinds)
    return [x or y for x, y in zip(named, own, strict=True)], least_float


def _for_each_result(epilogue: Trace | None, named: Any) -> Sequence[DType | None]:
    count = len(epilogue.outputs) if epilogue else 1
    return named if isinstance(named, tuple) else [named] * count


def typed_epilogue(
    epilogue: Trace | None,
    product: DType,
    operands: Sequence[Operand],
    results: Sequence[View],
    least_float: DType = DType.float32,
) -> Graph:
    """From an element of the product and one of each operand, to one of each result."""
    types, dtypes = [Type(product), *map(type_of, operands)], [x.dtype for x in results]
    return specialise(epilogue or trace(UNCHANGED, (None,)), types, dtypes, least_float)


def after_scaling(
    epilogue: Graph, sums: DType, operands: Sequence[Operand], factors: Sequence[Operand]
) -> tuple[Graph, list[Operand]]:
    """An epilogue and its operands, if the sums are first multiplied by each of the factors."""
    every = [*operands, *factors]
    product, *values = parameters([sums, *(x.dtype for x in every)])
    product = product.to(sums if sums.is_float else DType.float32)
    for factor in values[len(operands) :]:
        product *= factor.to(product.dtype)
    return to_graph(call(epilogue, [product, *values[: len(operands)]])), every


def gives_tuple(epilogue: Trace | None) -> bool:
    return epilogue is not None and epilogue.structure is not None


def broadcast_operands(operands: Sequence[Operand], out: View) -> list[Operand]:
    return [
        checks.broadcast(f"operands[{number}]", operand, out.shape, "the shape of the result")
        for number, operand in enumerate(operands)
    ]
