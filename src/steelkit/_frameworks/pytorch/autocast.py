"""Calls under `torch.autocast`, which does to each what it does to PyTorch's matching op."""

import torch
from torch import Tensor

from steelkit._ir.dtypes import DType
from steelkit._ops.op import OMITTED, Autocast, Call

IN_FLOAT32 = {"cpu": (Autocast.FLOAT32,), "cuda": (Autocast.FLOAT32, Autocast.FLOAT32_ON_CUDA)}
_HALVES = (torch.float16, torch.bfloat16)


def recast(call: Call) -> Call:
    """The Call that gives, outside autocast, what this one should give here.

    torch.compile traces this function.
    """
    op, arrays, operands, out = call
    if out is not None or not arrays or not isinstance(arrays[0], Tensor):
        return call
    device = arrays[0].device.type
    if device not in IN_FLOAT32 or not torch.is_autocast_enabled(device):
        return call
    if getattr(op, "dtype", None) is not None:
        return call
    if op.autocast is Autocast.LOWER_PRECISION:  # masks and operands are read as they are
        matrices, dtype = arrays[: op.promoted], torch.get_autocast_dtype(device)
        if all(x is OMITTED or _can_be_lowered(x) for x in matrices):
            lowered = [x.to(dtype) if _is_wide_float(x) else x for x in matrices]
            return Call(op, [*lowered, *arrays[op.promoted :]], operands)
    elif op.autocast in IN_FLOAT32[device] and arrays[0].dtype in _HALVES:
        options = {**op.options(), "dtype": DType.float32}  # so the input needs no copy
        return Call(type(op)(**options), arrays, operands)
    return call


def _is_wide_float(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and x.itemsize > 1


def _can_be_lowered(x: object) -> bool:
    """Beside one that cannot, rounding the other matrices would lose precision and gain nothing."""
    return isinstance(x, Tensor) and x.dtype != torch.float64 and not x.is_complex()
