"""A Call as a callback of an XLA program, which runs the kernels on XLA's own buffers.

XLA allocates the results, and on a GPU names the stream. So the work is ordered like any of JAX's,
nothing is copied, and the host does not wait for a GPU.
"""

import contextlib
import functools
import itertools
import struct
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import Tracer
from jax.custom_batching import custom_vmap
from jax.experimental.buffer_callback import buffer_callback

from steelkit import _backends
from steelkit._backends.plan import Step
from steelkit._extras import require
from steelkit._frameworks.jax.arrays import JAX
from steelkit._frameworks.numpy import NUMPY
from steelkit._ir.expr.trace import restructure
from steelkit._ir.library import CPU, Array, Device, Library
from steelkit._ir.view import Scalar, View, only_views
from steelkit._ops.batching import batched
from steelkit._ops.lowering import lower_for_backend
from steelkit._ops.op import Call
from steelkit._runtime import dlpack


class Callback:
    """For the calls that have the signature of one, which is given on Views."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._batched = functools.cache(self._for_batch)
        scalars = [x for x in call.inputs if isinstance(x, Scalar)]
        self._builder = builder = lower_for_backend(call, JAX)
        self._slot_count = len(call.inputs) + len(builder.allocations)
        self._array_slots = [view.slot for view in only_views(call.inputs)]
        self._number_slots = [scalar.slot for scalar in scalars]
        self._numbers = struct.Struct("".join("d" if x.dtype.is_float else "q" for x in scalars))
        self._results = {view.slot: _type_of(view) for view in builder.allocated_results}
        self._steps: dict[Device, Step] = {}
        stage = functools.partial(self._stage)
        stage.__name__ = f"steelkit_{call.op.name}"  # type: ignore[attr-defined]  # for JAX's messages
        self._jitted = jax.jit(stage, static_argnums=0)
        self._has_only_cpus = jax.default_backend() == "cpu"
        if self._has_only_cpus:  # else only the callback will learn which device it is for
            self._step_for(NUMPY, CPU)

    def __call__(self, inputs: Sequence[Any]) -> Any:
        """Python numbers are packed, as JAX would narrow them to 32 bits.

        On a CPU they travel in one more array. A GPU's kernels take them from the host, so there
        they are a constant of the XLA program.
        """
        arrays = [inputs[slot] for slot in self._array_slots]
        numbers = self._numbers.pack(*[inputs[slot] for slot in self._number_slots])
        if not self._has_only_cpus:
            return self._jitted(numbers, *arrays)
        if numbers:
            results = self._jitted(None, *arrays, np.frombuffer(numbers, np.uint8))
        else:
            results = self._jitted(numbers, *arrays)
        # A callback that is left to run later has to win the GIL from the caller, and never does
        # if that calls `unsafe_buffer_pointer`.
        first = results[0] if isinstance(results, tuple) else results
        if not isinstance(first, Tracer):
            first.block_until_ready()
        return results

    def _step_for(self, library: Library, device: Device) -> Step:
        if device not in self._steps:
            problems, temporaries = self._builder.problems, self._builder.temporaries
            self._steps[device] = _backends.prepare(problems, temporaries, library, device)
        return self._steps[device]

    def _stage(self, numbers: bytes | None, *arrays: Any) -> Any:
        def rule(count: int, mapped: Sequence[bool], *arrays: Any) -> tuple[Any, Any]:
            results = self._batched(count, tuple(mapped))._stage(numbers, *arrays)
            return results, jax.tree.map(lambda _: True, results)

        function = custom_vmap(functools.partial(self._stage_one, numbers))
        function.def_vmap(rule)
        return function(*arrays)

    def _for_batch(self, count: int, mapped: Sequence[bool]) -> "Callback":
        """`mapped` has a flag for each array."""
        slots = set(itertools.compress(self._array_slots, mapped))
        inputs, flags = self._call.inputs, [at in slots for at in range(len(self._call.inputs))]
        for at in slots:
            whole = View.contiguous(at, inputs[at].dtype, (count, *inputs[at].shape))
            inputs[at] = inputs[at].with_axes(whole.axes())
        return Callback(batched(self._call.with_inputs(inputs), flags))

    def _stage_one(self, numbers: bytes | None, *arrays: Any) -> Any:
        run = functools.partial(self._run, numbers)
        outputs = buffer_callback(run, [*self._results.values()])(*arrays)
        slots = self._slots(arrays, outputs)
        for slot in self._results:
            if order := self._builder.axis_order(slot):
                slots[slot] = JAX.permute(slots[slot], order)
        return restructure([slots[x.slot] for x in self._builder.results], self._builder.structure)

    def _slots(self, arrays: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """The array of numbers, which may follow the others, has no slot."""
        slots: list[Any] = [None] * self._slot_count
        for slot, array in zip(self._array_slots, arrays, strict=False):
            slots[slot] = array
        for slot, array in zip(self._results, outputs, strict=True):
            slots[slot] = array
        return slots

    def _run(self, numbers: bytes | None, context: Any, outputs: list[Any], *buffers: Any) -> None:
        device = CPU if self._has_only_cpus else dlpack.device_of(outputs[0])
        assert device is not None
        library, borrow, on_stream = _ON_CPU if device == CPU else _on_gpu(context.stream, device)
        with on_stream:
            slots = self._slots([*map(borrow, buffers)], [*map(borrow, outputs)])
            packed = np.asarray(buffers[-1]).tobytes() if numbers is None else numbers
            for slot, number in zip(self._number_slots, self._numbers.unpack(packed), strict=True):
                slots[slot] = number
            self._step_for(library, device)(slots)


def _type_of(result: View) -> jax.ShapeDtypeStruct:
    if JAX.storable(result.dtype) is not result.dtype:
        raise ValueError(f"a JAX array cannot have dtype {result.dtype} without jax_enable_x64")
    return jax.ShapeDtypeStruct(result.shape, result.dtype.numpy)


class _Host(NamedTuple):
    """The library whose arrays the kernels are given, in place of XLA's buffers."""

    library: Library
    borrow: Callable[[Any], Array]
    stream: AbstractContextManager[Any]


_ON_CPU = _Host(NUMPY, np.asarray, contextlib.nullcontext())


def _on_gpu(stream: int, device: Device) -> _Host:
    require("cuda", "torch")
    import torch
    from torch.utils.dlpack import from_dlpack

    from steelkit._frameworks.pytorch.arrays import TORCH

    def borrow(buffer: Any) -> Array:
        tensor = from_dlpack(buffer.__dlpack__())
        assert tensor.data_ptr() % 16 == 0  # as XLA promises, and the Views say
        return tensor

    external = torch.cuda.ExternalStream(stream, device.ordinal)
    return _Host(TORCH, borrow, torch.cuda.stream(external))
