"""Whether anything could tell our kernels from a layer's own PyTorch operations.

Modes, tracers and transforms work on those operations, so under them a layer runs its own code.
"""

import contextlib
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes

_is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_is_jit_tracing = torch._C._is_tracing
_has_functorch_transform = torch._C._are_functorch_transforms_active
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_count_function_modes = torch._C._len_torch_function_stack
_backward_pass_id = torch._C._current_graph_task_id

_observed_in_forward: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def is_plain(x: object) -> bool:
    """No subclass, such as a quantized or sharded tensor, and no sparse or nested tensor."""
    if type(x) is not Tensor and type(x) is not nn.Parameter:
        return False
    return x.layout == torch.strided and not x.is_nested


def is_observed(layer: nn.Module, has_observer: bool = False) -> bool:
    """`has_observer` tells of one that only the caller knows, such as a hook."""
    if _is_dynamo_compiling():
        # An exported program must run without steelkit.
        is_exported = torch.compiler._is_exporting_flag
        return has_observer or is_exported or _is_transformed() or _has_function_mode()
    if _is_jit_tracing() or _is_transformed():
        return True
    # Checkpointing runs a layer again in the backward pass, where other modes are active. That run
    # must take the path of the first, to save the same tensors and to drop the same weights.
    if _backward_pass_id() >= 0:
        return layer in _observed_in_forward
    has_observer = has_observer or _count_dispatch_modes() > 0 or _has_function_mode()
    if layer.training or torch.is_grad_enabled():
        (_observed_in_forward.add if has_observer else _observed_in_forward.discard)(layer)
    return has_observer


def is_plain_backward(gradient: Tensor) -> bool:
    """Whether this backward pass is unobserved, unbatched and will not be differentiated."""
    if torch.is_grad_enabled() or _count_dispatch_modes() or _is_transformed():
        return False
    return is_plain(gradient) and not _functorch.is_legacy_batchedtensor(gradient)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For a trial, which is no part of the user's program."""
    with (
        torch._C.DisableTorchFunction(),
        _disable_current_modes(),
        torch.autocast("cpu", enabled=False),
    ):
        yield


def _is_transformed() -> bool:
    return _has_functorch_transform() or forward_ad._current_level >= 0


def _has_function_mode() -> bool:
    """`torch.set_default_device` installs a mode too, which concerns only new tensors."""
    if _count_function_modes() == 0:
        return False
    return not all(isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack())  # type: ignore[no-untyped-call]
