"""Running a Plan on the current stream of its device, with nothing that waits for the GPU."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from triton.runtime import driver
from triton.tools.tensor_descriptor import TensorDescriptor

from steelkit._arrays.torch_arrays import torch_dtype
from steelkit._arrays.view import Scalar, View
from steelkit._cuda.compiler import binary_for, leaves, map_leaves, positional_arguments
from steelkit._cuda.hardware import VECTOR_BYTES
from steelkit._cuda.plan import Descriptor, Launch, Multiple, Plan

Slots: TypeAlias = Sequence[Any]
Step: TypeAlias = Callable[[Slots], None]


def load(plan: Plan, ordinal: int) -> Step:
    """Compile and load all that the plan needs."""
    with torch.cuda.device(ordinal):
        launchers = [_launcher(launch, plan, ordinal) for launch in plan.launches]
    allocators = scratch_allocators(plan, torch.device("cuda", ordinal))
    current_stream = driver.active.get_current_stream

    def step(slots: Slots) -> None:
        if torch.cuda.current_device() != ordinal:
            with torch.cuda.device(ordinal):
                step(slots)
            return
        if allocators:
            slots = [*slots, *[allocate() for allocate in allocators]]
        stream = current_stream(ordinal)
        for launcher in launchers:
            launcher(slots, stream)

    return step


def scratch_allocators(plan: Plan, device: torch.device) -> list[Callable[[], torch.Tensor]]:
    """Last first, since scratch slots count from the end.

    PyTorch reuses freed memory only on the stream it was allocated for, so scratch may be dropped
    as soon as the launches are queued.
    """
    return [
        functools.partial(
            torch.zeros if zeroed else torch.empty,
            view.size,
            dtype=torch_dtype(view.dtype),
            device=device,
        )
        for view, zeroed in reversed(plan.scratch)
    ]


def binder(argument: Any) -> Callable[[Slots], Any]:
    """A function from the slots of a call to the argument, as Triton's launcher takes it."""
    match argument:
        case View(slot):
            return lambda slots: slots[slot].data_ptr()
        case Scalar(slot):
            return operator.itemgetter(slot)
        case Descriptor():
            return _descriptor_binder(argument)

    # A tuple. Most of what it holds is the same at every call.
    template = [None if _varies(item) else map_leaves(_fixed_value, item) for item in argument]
    varying = [(position, binder(item)) for position, item in enumerate(argument) if _varies(item)]

    def bind(slots: Slots) -> tuple[Any, ...]:
        values = template.copy()
        for position, bind_item in varying:
            values[position] = bind_item(slots)
        return tuple(values)

    return bind


def _launcher(launch: Launch, plan: Plan, ordinal: int) -> Callable[[Slots, int], None]:
    binary = binary_for(launch, plan.hardware, ordinal)
    run = binary.run  # loads it on the current device
    bind = binder(positional_arguments(launch))
    grid = (launch.programs, 1, 1)
    handles = (binary.function, binary.packed_metadata)
    no_hooks = (None, None, None)
    return lambda slots, stream: run(*grid, stream, *handles, *no_hooks, *bind(slots))


def _descriptor_binder(descriptor: Descriptor) -> Callable[[Slots], Any]:
    view = descriptor.view
    # TMA cannot broadcast, so such an axis gets size 1, and the kernel clamps its index.
    unused_stride = VECTOR_BYTES // view.dtype.itemsize
    axes = [(size, stride) if stride else (1, unused_stride) for size, stride in view.axes()]
    shape, strides = map(list, zip(*axes, strict=True))
    block = [1] * (view.rank - 2) + list(descriptor.block)
    return lambda slots: TensorDescriptor(slots[view.slot], shape, strides, block)


def _varies(argument: Any) -> bool:
    return any(isinstance(leaf, View | Scalar | Descriptor) for _, leaf in leaves(argument))


def _fixed_value(leaf: Any) -> Any:
    """The launcher skips a Constant, whatever stands in its place."""
    return leaf.value if isinstance(leaf, Multiple) else leaf
