"""Calls under `torch.autocast`, which does to each what it does to PyTorch's matching op."""

from typing import Any

import torch
from torch import Tensor

from steelkit._frameworks.options import place_of
from steelkit._ir.dtypes import DType
from steelkit._ops.attention import ops as attention
from steelkit._ops.folds import reductions, scans
from steelkit._ops.gathered import ops as gathered
from steelkit._ops.products import ops as products
from steelkit._ops.quantized import ops as quantized
from steelkit._runtime.program import Call

# As in ATen/autocast_mode.h. Products and attention go to the lower precision on both devices.
IN_FLOAT32 = {
    "cpu": ("prod",),
    "cuda": ("sum", "prod", "cumsum", "cumprod", "softmax", "logsumexp"),
}
_HALVES = (torch.float16, torch.bfloat16)
# Beside one of these, rounding the other matrix would lose precision and gain no speed.
_NEVER_LOWERED = (torch.float64, torch.complex64)
# Found beforehand, since torch.compile traces `recast`, and cannot read a signature.
_PLACES_OF_DTYPE = [
    (state, place_of(state, "dtype"))
    for state in (
        products.state_product,
        products.state_addmm,
        reductions.state_built_in,
        reductions.state_softmax,
        scans.state_built_in,
    )
]

is_enabled = torch._C._is_any_autocast_enabled


def run(call: Call) -> Any:
    call = recast(call)
    with torch._C._DisableAutocast():
        return call.run()


def recast(call: Call) -> Call:
    """The Call that gives, outside autocast, what this one should give here."""
    if call.out is not None or not call.arrays or not isinstance(call.arrays[0], Tensor):
        return call
    device, state = call.arrays[0].device.type, call.state
    if device not in IN_FLOAT32 or not torch.is_autocast_enabled(device):
        return call
    place = _place_of_dtype(call)
    if place is not None and call.options[place] is not None:
        return call
    if state is attention.state_attention:
        return _lowered(call, 3, device)
    if state is products.state_product or state is products.state_addmm:
        return _lowered(call, 2, device)
    if state is gathered.state_gathered or state is gathered.state_segmented:
        return _lowered(call, 2, device)
    if state is quantized.state_packed_product:
        return _lowered(call, 4, device)
    if call.name not in IN_FLOAT32[device] or call.arrays[0].dtype not in _HALVES:
        return call
    assert place is not None
    options = (*call.options[:place], DType.float32, *call.options[place + 1 :])
    return Call(call.name, state, call.arrays, call.operands, options)  # the input needs no copy


def _place_of_dtype(call: Call) -> int | None:
    for state, place in _PLACES_OF_DTYPE:
        if state is call.state:
            return place
    return None


def _lowered(call: Call, count: int, device: str) -> Call:
    """With its first arrays, the matrices, cast. Masks and operands are read as they are."""
    matrices, dtype = call.arrays[:count], torch.get_autocast_dtype(device)
    if not all(isinstance(x, Tensor) and x.dtype not in _NEVER_LOWERED for x in matrices):
        return call
    lowered = [x.to(dtype) if x.is_floating_point() else x for x in matrices]
    return Call(
        call.name, call.state, [*lowered, *call.arrays[count:]], call.operands, call.options
    )
