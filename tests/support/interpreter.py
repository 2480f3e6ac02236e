"""The GPU's plans and kernels on CPU tensors, in Triton's interpreter.

Arguments get the types of the compiled variant, and whatever that variant assumes of them is
checked. Gluon has no interpreter, so these are the portable kernels. The interpreter needs
Triton 3.9, and TRITON_INTERPRET=1 before Triton is imported.
"""

import dataclasses
import functools
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.tools.tensor_descriptor import TensorDescriptor

from steelkit import _backends
from steelkit._backends import cuda
from steelkit._backends.cuda import compiler, graphs, hardware, launch, variants
from steelkit._backends.cuda.hardware import Hardware
from steelkit._backends.cuda.plan import Descriptor, Multiple, carrier_of
from steelkit._backends.cuda.portable import architecture, matrices
from steelkit._backends.cuda.portable.products import spans
from steelkit._backends.cuda.portable.recurrences import vector_decays
from steelkit._frameworks.pytorch.arrays import torch_dtype
from steelkit._ir.expr.primitives import FLOATING
from steelkit._ir.library import Device
from steelkit._ir.view import Scalar, View
from steelkit._sizes import deferred
from support import interpreter_types
from support.problems import for_each_shape

# So few SMs that small shapes are split, walked and given to TMA as large ones are.
HARDWARE = Hardware(capability=90, sm_count=2, shared_bytes=227 << 10)
_HELD_AS_BITS = {
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
}


def install():
    """From now on, calls on PyTorch's CPU tensors run on the GPU's kernels."""
    _complete_interpreter()
    hardware.describe = lambda ordinal: HARDWARE
    cuda.binaries_for = lambda launches, gpu: [*map(variants.variant_of, launches)]
    launch.load = graphs.load = _load
    _backends.prepare = functools.partial(_prepare, _backends.prepare)
    _backends.prepare_program = functools.partial(_prepare, _backends.prepare_program)


def _prepare(natively, problems, temporaries, library, device, *others):
    back_end = Device("cuda", 0) if library.name == "PyTorch" else device
    return natively(problems, temporaries, library, back_end, *others)


def _load(plan, compiled, library, device):
    return deferred(_interpreted, for_each_shape(plan), compiled)


def _interpreted(plan, compiled):
    """Temporaries share the arena's memory, as they do on a GPU."""
    # A whole class of shapes shares the Variants of its first call.
    assert [*map(variants.variant_of, plan.launches)] == compiled
    offsets, size = plan.arena()

    def step(slots):
        arena = torch.full((size,), 0x7F, dtype=torch.uint8)
        slots = dict(enumerate(slots)) | {slot: arena[at:] for slot, at in offsets.items()}
        with np.errstate(all="ignore"):
            for each in plan.launches:
                _run(each, slots)

    return step


def _value(argument, slots):
    match argument:
        case View(slot):
            return slots[slot].data_ptr() + argument.offset_bytes
        case Scalar(slot):
            return slots[slot]
        case Multiple(value):
            return value
        case Descriptor(view, block):
            block = [1] * (view.rank - 2) + list(block)
            base = SimpleNamespace(
                data_ptr=lambda: _value(view, slots), dtype=torch_dtype(carrier_of(view.dtype))
            )
            return TensorDescriptor(base, *argument.axes(), block)
    return argument


def _run(each, slots):
    variant = variants.variant_of(each)
    constants, factors = dict(variant.constants), dict(variant.factors)
    given = variants.positional_arguments(each)
    bound = variants.map_leaves(lambda leaf: _value(leaf, slots), given)

    def typed(kind, value, path):
        if isinstance(kind, tuple):
            items = [
                typed(*pair, (*path, at)) for at, pair in enumerate(zip(kind, value, strict=True))
            ]
            return kind._make(items) if hasattr(kind, "_make") else tuple(items)
        if kind == "constexpr":
            return compiler.constant_value(constants[path])
        if kind.startswith("tensordesc"):
            return interpreter._implicit_cvt(value)
        assert path not in factors or value % factors[path] == 0
        dtype = tl.str_to_ty(kind, None)
        data = np.array([value], interpreter._get_np_dtype(dtype))
        return tl.tensor(interpreter.TensorHandle(data, dtype), dtype)

    kernel, builder = each.kernel.rewrite(), interpreter.interpreter_builder
    arguments = typed(variant.signature, bound, ())
    builder.set_grid_dim(each.programs, 1, 1)
    for number in range(each.programs):
        builder.set_grid_idx(number, 0, 0)
        kernel(*arguments)


@functools.cache
def _complete_interpreter():
    """Add what the interpreter lacks or gets wrong, and replace what it does too slowly."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    _patch_language_once()
    interpreter_types.build_each_once()
    for name, function in FLOATING.items():
        name = {"divide": "div_rn", "sqrt": "sqrt_rn"}.get(name, name)
        setattr(libdevice, name, _elementwise(function))
    _add_bfloat16(builder)
    _keep_bools_in_splats(builder)
    tl.inline_asm_elementwise = _known_assembly
    architecture.has_capability = lambda least: False
    interpreter.InterpretedFunction.is_gluon = lambda self: False
    tl.constexpr.__rmod__ = lambda self, number: number % self.value  # a loop's index is an int
    interpreter.ReduceOps.generic_reduce = _reduce_in_halves
    interpreter.ScanOps.generic_scan = _scan_by_doubling


def _patch_language_once():
    """The interpreter would patch Triton's language anew at each call of each function."""
    interpreter._patch_lang(_run)  # as seen from here
    interpreter._patch_lang(tl.standard.cdiv.fn)  # and from Triton's own functions
    interpreter.InterpretedFunction.__call__ = lambda self, *a, **k: self.rewrite()(*a, **k)


def _tensor(data, dtype):
    data = np.asarray(data, interpreter._get_np_dtype(dtype))
    return tl.tensor(interpreter.TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def _elementwise(function):
    def apply(*arguments):
        first = arguments[0]
        exact = function(*(argument.handle.data.astype(np.float64) for argument in arguments))
        data = exact.astype(first.handle.data.dtype)
        return tl.tensor(interpreter.TensorHandle(data, first.dtype), first.type)

    return apply


def _known_assembly(assembly, constraints, arguments, *details):
    if assembly is matrices.ROUND_TO_TF32:
        bits = arguments[0].to(tl.int32, bitcast=True)
        has_room = (bits & 0x7FFFFFFF) < 0x7F7FF000
        return (tl.where(has_room, bits + 0x1000, bits) & -0x2000).to(tl.float32, bitcast=True)
    if assembly is spans.WIDEN_PAIR:
        return arguments[0].to(tl.float32)
    if assembly is vector_decays.WITHIN:
        value, x, middle, radius = arguments
        return tl.where(tl.abs(x - middle) < radius, value, tl.zeros_like(value))
    if assembly.startswith("ex2."):
        return tl.exp2(*arguments)
    if assembly.startswith("cvt.rn.bf16x2"):
        return arguments[0].to(tl.bfloat16).to(tl.float32)
    if assembly.startswith("mov.b32 $0, $2"):
        return arguments
    if assembly.startswith("lg2."):
        return tl.log2(*arguments)
    if assembly.startswith("rcp."):
        return 1 / arguments[0]
    if assembly.startswith("tanh."):
        return libdevice.tanh(*arguments)
    assert assembly.startswith("mov.")
    return arguments[0]


def _keep_bools_in_splats(builder):
    """The interpreter gives a comparison of scalars the dtype of what was compared."""
    splat = builder.create_splat

    def splat_as_it_is(kind, scalar):
        is_bool = scalar.data.dtype == np.bool
        return splat(kind, interpreter.TensorHandle(scalar.data, tl.int1) if is_bool else scalar)

    builder.create_splat = splat_as_it_is


def _add_bfloat16(builder):
    """The interpreter holds it as uint16, truncates to it, and multiplies the raw bits."""

    def numbers(handle):
        return handle.data.view(_HELD_AS_BITS.get(handle.dtype.scalar.name, handle.data.dtype))

    def cast(source, target):
        if target.scalar == tl.bfloat16:
            data = numbers(source).astype(ml_dtypes.bfloat16).view(np.uint16)
        else:
            data = numbers(source).astype(interpreter._get_np_dtype(target))
        return interpreter.TensorHandle(data, target.scalar)

    def dot(a, b, total, *precision):
        """Unlike BLAS, and like a tensor core, it rounds alike for any tile and its transpose."""
        rows, columns = (x.astype(total.data.dtype, order="C") for x in (numbers(a), numbers(b).mT))
        product = np.einsum("...mk,...nk->...mn", rows, columns)
        return interpreter.TensorHandle(product + total.data, total.dtype.scalar)

    builder.cast_impl, builder.create_dot = cast, dot


def _combine(operation, tensors, earlier, later):
    """The operation's function of two whole arrays for each tensor, and not of two elements."""
    dtypes = [tensor.dtype for tensor in tensors]
    results = operation.combine_fn(*map(_tensor, [*earlier, *later], dtypes * 2))
    results = results if isinstance(results, tuple) else (results,)
    return [np.broadcast_to(result.handle.data, earlier[0].shape) for result in results]


def _reduce_in_halves(operation, tensors):
    axis = operation.axis
    parts = [tensor.handle.data for tensor in tensors]
    while parts[0].shape[axis] > 1:
        halves = zip(*(np.split(part, 2, axis) for part in parts), strict=True)
        parts = _combine(operation, tensors, *halves)
    parts = parts if operation.keep_dims else [part.squeeze(axis) for part in parts]
    return [operation.to_tensor(part, t.dtype) for part, t in zip(parts, tensors, strict=True)]


def _scan_by_doubling(operation, tensors):
    parts = [np.moveaxis(tensor.handle.data, operation.axis, 0) for tensor in tensors]
    # Tensors have sides that are powers of two, so the shift wraps, and is then undone.
    for shift in (1 << bit for bit in range(len(parts[0]).bit_length() - 1)):
        combined = _combine(operation, tensors, [np.roll(part, shift, 0) for part in parts], parts)
        pairs = zip(parts, combined, strict=True)
        parts = [np.concatenate([old[:shift], new[shift:]]) for old, new in pairs]
    pairs = zip(parts, tensors, strict=True)
    return [_tensor(np.moveaxis(part, 0, operation.axis), tensor.dtype) for part, tensor in pairs]
