"""A Call as a custom call in an XLA program, which runs the kernels on XLA's own buffers.

XLA allocates the results, and on a GPU names the stream. So the work is ordered like any of JAX's,
nothing is copied, and the host does not wait for a GPU. On the CPU, XLA calls native code (see
`ffi`). On a GPU it calls back into Python, which launches the kernels.
"""

import functools
import itertools
import struct
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray, Tracer
from jax.custom_batching import custom_vmap
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import mlir, xla

from steelkit import _backends, _invariance
from steelkit._backends import cpu
from steelkit._backends.cpu.runtime.standalone import StandalonePlan
from steelkit._backends.plan import Step
from steelkit._extras import require
from steelkit._frameworks.jax import ffi
from steelkit._frameworks.jax.arrays import JAX
from steelkit._ir.expr.trace import restructure
from steelkit._ir.library import Array, Device
from steelkit._ir.view import Scalar, View, only_views
from steelkit._ops.batching import batched
from steelkit._ops.checks import errors_of
from steelkit._ops.lowering import lower_for_backend
from steelkit._ops.op import Call
from steelkit._runtime import dlpack

_BAD_VALUE = "INVALID_ARGUMENT: "  # as XLA starts the message

_invariance.graph_keys.append(jax.make_user_context(False))  # so that jax.jit traces again


class CustomCall:
    """For the calls that have the signature of one, which is given on Views."""

    def __init__(self, call: Call) -> None:
        self._call, self._is_invariant = call, _invariance.is_on()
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

    def __repr__(self) -> str:
        return self._call.op.name

    def __call__(self, inputs: Sequence[Any]) -> Any:
        """Python numbers are packed, as JAX would narrow them to 32 bits.

        On a CPU they travel in one more array. A GPU's kernels take them from the host, so there
        they are a constant of the XLA program.
        """
        arrays = [inputs[slot] for slot in self._array_slots]
        numbers = self._numbers.pack(*[inputs[slot] for slot in self._number_slots])
        if numbers and self._has_only_cpus:
            arrays, numbers = [*arrays, np.frombuffer(numbers, np.uint8)], b""
        if self._can_fail and not any(isinstance(x, Tracer) for x in arrays):
            return self._checked(numbers, arrays)
        return self._jitted(numbers, *arrays)

    @functools.cached_property
    def _can_fail(self) -> bool:
        return self._has_only_cpus and self._target.plan.can_fail

    def _checked(self, numbers: bytes, arrays: Sequence[Any]) -> Any:
        """Outside `jax.jit`, a bad index raises at once, as it does with other arrays."""
        try:
            return jax.block_until_ready(self._jitted(numbers, *arrays))
        except (ValueError, jax.errors.JaxRuntimeError) as error:
            if not str(error).startswith(_BAD_VALUE):
                raise
            raise ValueError(str(error).removeprefix(_BAD_VALUE)) from None

    def _stage(self, numbers: bytes, *arrays: Any) -> Any:
        def rule(count: int, mapped: Sequence[bool], *arrays: Any) -> tuple[Any, Any]:
            results = self._batched(count, tuple(mapped))._stage(numbers, *arrays)
            return results, jax.tree.map(lambda _: True, results)

        function = custom_vmap(functools.partial(self._stage_one, numbers))
        function.def_vmap(rule)
        return function(*arrays)

    def _for_batch(self, count: int, mapped: Sequence[bool]) -> "CustomCall":
        """`mapped` has a flag for each array."""
        slots = set(itertools.compress(self._array_slots, mapped))
        inputs, flags = self._call.inputs, [at in slots for at in range(len(self._call.inputs))]
        for at in slots:
            whole = View.contiguous(at, inputs[at].dtype, (count, *inputs[at].shape))
            inputs[at] = inputs[at].with_axes(whole.axes())
        with _invariance.as_it_was(self._is_invariant):
            return CustomCall(batched(self._call.with_inputs(inputs), flags))

    def _stage_one(self, numbers: bytes, *arrays: Any) -> Any:
        outputs = _primitive.bind(*arrays, call=self, numbers=numbers)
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

    def result_types(self) -> list[ShapedArray]:
        return [*self._results.values()]

    @functools.cached_property
    def _target(self) -> ffi.Target:
        builder = self._builder
        with errors_of(builder.name), _invariance.as_it_was(self._is_invariant):
            plan = StandalonePlan(cpu.plan_of(builder.problems, builder.temporaries), JAX)
        results = [(x.slot, x.size * x.dtype.itemsize) for x in builder.allocated_results]
        slots = ffi.Slots(self._slot_count, self._array_slots, self._number_slots, results)
        return ffi.load(plan, slots)

    def lower_for_cpu(self, context: Any, operands: Sequence[Any], numbers: bytes) -> Any:
        if context.module_context.lowering_parameters.for_export:
            raise ValueError(
                f"{self}: jax.export is not supported, as the kernels exist only in this process"
            )
        if numbers:
            constant = np.frombuffer(numbers, np.uint8)
            operands = [*operands, mlir.ir_constant(constant)]
            context = context.replace(avals_in=[*context.avals_in, jax.typeof(constant)])
        context.module_context.add_keepalive(self._target)
        return jax.ffi.ffi_lowering(ffi.NAME)(context, *operands, key=np.int64(self._target.key))

    def lower_for_gpu(self, context: Any, operands: Sequence[Any], numbers: bytes) -> Any:
        callback = buffer_callback(functools.partial(self._launch, numbers), self.result_types())
        return mlir.lower_fun(callback)(context, *operands)

    def _launch(self, numbers: bytes, context: Any, outputs: list[Any], *buffers: Any) -> None:
        """The kernels are given PyTorch's tensors, in place of XLA's buffers."""
        require("cuda", "torch")
        import torch

        from steelkit._frameworks.pytorch.arrays import TORCH

        device = dlpack.device_of(outputs[0])
        assert device is not None
        with torch.cuda.stream(torch.cuda.ExternalStream(context.stream, device.ordinal)):
            slots = self._slots([*map(_as_tensor, buffers)], [*map(_as_tensor, outputs)])
            for slot, number in zip(self._number_slots, self._numbers.unpack(numbers), strict=True):
                slots[slot] = number
            if device not in self._steps:
                problems, temporaries = self._builder.problems, self._builder.temporaries
                with _invariance.as_it_was(self._is_invariant):
                    self._steps[device] = _backends.prepare(problems, temporaries, TORCH, device)
            self._steps[device](slots)


def _type_of(result: View) -> ShapedArray:
    if JAX.storable(result.dtype) is not result.dtype:
        raise ValueError(f"a JAX array cannot have dtype {result.dtype} without jax_enable_x64")
    return ShapedArray(result.shape, result.dtype.numpy)


def _as_tensor(buffer: Any) -> Array:
    from torch.utils.dlpack import from_dlpack

    tensor = from_dlpack(buffer.__dlpack__())
    assert tensor.data_ptr() % 16 == 0  # as XLA promises, and the Views say
    return tensor


# Only when it lowers a program does JAX know the platform.
_primitive = Primitive("steelkit")
_primitive.multiple_results = True
_primitive.def_impl(functools.partial(xla.apply_primitive, _primitive))
_primitive.def_abstract_eval(lambda *_, call, numbers: call.result_types())
mlir.register_lowering(
    _primitive, lambda on, *xs, call, numbers: call.lower_for_cpu(on, xs, numbers), "cpu"
)
mlir.register_lowering(
    _primitive, lambda on, *xs, call, numbers: call.lower_for_gpu(on, xs, numbers)
)
