"""Arrays on a GPU whose library has no adapter. They are read as tensors, and give tensors."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch

from steelkit._frameworks.arguments import is_foreign_on_gpu
from steelkit._frameworks.outs import check_out
from steelkit._frameworks.pytorch import layers
from steelkit._frameworks.pytorch.arrays import torch_dtype
from steelkit._ops.checks import errors_of
from steelkit._ops.op import Call
from steelkit._runtime import dlpack

_LEGACY_DEFAULT_STREAM = 1  # in DLPack, which forbids CUDA's own 0


def run(call: Call) -> Any:
    with errors_of(call.op.name):
        if is_foreign_on_gpu(call.out):
            check_out(call.out)
        inputs = [_as_tensor(x) if is_foreign_on_gpu(x) else x for x in call.inputs]
    results = layers.run(call.with_inputs(inputs))
    # The producer may reuse its memory as soon as this returns, on a stream that it does not name.
    for tensor, given in zip(inputs, call.inputs, strict=True):
        if tensor is not given:
            torch.cuda.current_stream(tensor.device).synchronize()
    return results


def _as_tensor(producer: Any) -> torch.Tensor:
    device = torch.device(str(dlpack.device_of(producer)))
    stream = torch.cuda.current_stream(device).cuda_stream
    exported = dlpack.export(producer, stream or _LEGACY_DEFAULT_STREAM)
    view, dtype = exported.view, torch_dtype(exported.view.dtype)
    if view.size == 0:
        return torch.empty(view.shape, dtype=dtype, device=device)
    if exported.address % view.dtype.itemsize:
        raise ValueError(
            f"the {type(producer).__name__} on {device} is not aligned to its item size; copy it"
        )
    forward = replace(view, strides=tuple(map(abs, view.strides)))
    exported = replace(exported, address=exported.address + view.span.start, view=forward)
    holder = SimpleNamespace(exported=exported, __cuda_array_interface__=exported.interface())
    tensor = torch.as_tensor(holder, device=device)
    backward = [axis for axis, stride in enumerate(view.strides) if stride < 0]
    return (tensor.flip(backward) if backward else tensor).view(dtype)
