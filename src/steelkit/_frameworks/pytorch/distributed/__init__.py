"""Calls on DTensors, as Calls on each rank's shards with collectives between them.

Any Op runs on shards of the free axes of its Equation. Splitting an axis that is summed, reduced or
scanned takes a collective, and each family that has one for such axes has a module here.
"""

from typing import Any

from steelkit._frameworks.pytorch.distributed import attention, free, products, reductions, scans
from steelkit._frameworks.pytorch.distributed.arguments import checked
from steelkit._frameworks.pytorch.distributed.shards import forward_versions
from steelkit._ir.expr.trace import restructure
from steelkit._ops.attention.ops import Attention
from steelkit._ops.attention.varlen import VarlenAttention
from steelkit._ops.folds.extrema import MinMax
from steelkit._ops.folds.reductions import BuiltInReduction, Reduce
from steelkit._ops.folds.scans import Scanning
from steelkit._ops.op import Call
from steelkit._ops.products.ops import Product
from steelkit._ops.rows.built_ins import Softmax


def distribute(call: Call) -> Any:
    on_mesh, builder = checked(call)
    equation = call.op.equation(*on_mesh.input_shapes(), builder.results[0].rank)
    match call.op:
        case Product():
            results = products.multiply(on_mesh, builder, equation)
        case Attention():
            results = attention.attend(on_mesh, builder, equation)
        case VarlenAttention():
            results = attention.attend_ragged(on_mesh, builder, equation)
        case Reduce() | BuiltInReduction() | MinMax():
            results = reductions.reduce(on_mesh, builder, equation)
        case Softmax() if type(call.op) is Softmax:
            results = reductions.softmax(on_mesh, builder, equation)
        case Scanning():
            results = scans.scan(on_mesh, builder, equation)
        case _:
            results = free.run(on_mesh, builder, equation)
    forward_versions(call.inputs, results)
    if call.out is None:
        return restructure(results, builder.structure)
    return call.out.copy_(results[0].redistribute(placements=call.out.placements))
