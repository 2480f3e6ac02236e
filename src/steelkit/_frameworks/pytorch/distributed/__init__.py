"""Calls on DTensors, as Calls on each rank's shards with collectives between them.

Each family gets the checked Call and its Builder for the global shapes, and chooses a `Split`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch.distributed.tensor import DTensor

from steelkit._frameworks.pytorch.distributed import (
    attention,
    local_products,
    products,
    reductions,
    scans,
)
from steelkit._frameworks.pytorch.distributed.arguments import checked
from steelkit._frameworks.pytorch.distributed.shards import forward_versions
from steelkit._ir.expr.trace import restructure
from steelkit._ops.attention.ops import state_attention
from steelkit._ops.folds import reductions as plain_reductions
from steelkit._ops.folds import scans as plain_scans
from steelkit._ops.gathered import ops as gathered
from steelkit._ops.products.ops import state_addmm, state_product
from steelkit._ops.quantized import ops as quantized
from steelkit._runtime.builder import Builder
from steelkit._runtime.program import Call, State

_FAMILIES: dict[State, Callable[[Call, Builder], Sequence[DTensor]]] = {
    state_product: products.multiply,
    state_addmm: products.multiply,
    gathered.state_gathered: local_products.multiply_gathered,
    gathered.state_segmented: local_products.multiply_segmented,
    quantized.state_packed_product: local_products.multiply_packed,
    quantized.state_quantize: local_products.convert,
    quantized.state_dequantize: local_products.convert,
    state_attention: attention.attend,
    plain_reductions.state_built_in: reductions.reduce,
    plain_reductions.state_reduction: reductions.reduce,
    plain_reductions.state_softmax: reductions.softmax,
    plain_scans.state_built_in: scans.scan,
    plain_scans.state_scan: scans.scan,
}


def distribute(call: Call) -> Any:
    on_mesh, builder = checked(call)
    results = _FAMILIES[call.state](on_mesh, builder)
    forward_versions(call.inputs, results)
    if call.out is None:
        return restructure(results, builder.structure)
    return call.out.copy_(results[0].redistribute(placements=call.out.placements))
