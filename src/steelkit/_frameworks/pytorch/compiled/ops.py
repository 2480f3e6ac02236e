"""The registered ops. Each takes a Call's text, and the values for its Holes.

A graph is recorded with `steelkit::call`, which gives the Call's results. Compiling turns that into
`steelkit::forward`, which also gives residuals, and `steelkit::backward`. Those two are opaque, and
run the same Programs as an eager call. They share a *manifest*, which holds for all sizes.
"""

import functools
import json
import math
from collections.abc import Callable, Iterable, Sequence
from itertools import islice, repeat
from typing import Any, NamedTuple

import torch
from numpy.exceptions import AxisError
from torch import Tensor

from steelkit._frameworks import plain
from steelkit._frameworks.arguments import describe
from steelkit._frameworks.pytorch import layers
from steelkit._frameworks.pytorch.arrays import NO_FORWARD_MODE, TORCH, is_recording, torch_dtype
from steelkit._frameworks.pytorch.autograd import needs_gradient
from steelkit._frameworks.pytorch.compiled.descriptions import Hole, filled, from_text
from steelkit._ir.dtypes import DType, parse_dtype
from steelkit._ir.expr.trace import flatten
from steelkit._ir.problems import ReduceProblem, ScanProblem
from steelkit._ir.view import View, by_falling_stride
from steelkit._ops.checks import errors_of
from steelkit._ops.op import OMITTED, Call, Op, optional
from steelkit._ops.pullback import Pullback
from steelkit._runtime.cache import MAX_SIGNATURES

_UNKNOWN_SIZE = 64  # the example for a size that depends on data


class _Manifest(NamedTuple):
    """A *place* counts the Call's inputs, and then the outputs."""

    inputs: list[tuple[int, str, list[int]]]  # each tensor's place, dtype, and axes by stride
    outputs: list[tuple[str, int]]  # the dtype and rank of each result, and then of each residual
    result_count: int
    wanted: list[int]  # the places that need gradients
    saved: list[int]  # those of the tensors that the backward pass reads
    kept: Sequence[int] = ()  # the outputs' numbers in `Op.shapes`, if not 0, 1 and so on
    orders: Sequence[tuple[int, list[int]]] = ()  # results that are not row-major, and their axes

    def shapes(self, call: Call) -> list[Any]:
        """Of the outputs."""
        known = call.op.shapes(*call.input_shapes(), torch.broadcast_shapes)
        pairs = zip(self.kept or range(len(self.outputs)), self.outputs, strict=True)
        return [known[at] if at < len(known) else known[0][:rank] for at, (_, rank) in pairs]

    def with_layouts(self, sizes_and_strides: Iterable[Any]) -> Iterable[Any]:
        """Each of `inputs`, with its shape and its strides."""
        numbers = iter(sizes_and_strides)
        for at, dtype, order in self.inputs:
            shape, strides = (tuple(islice(numbers, len(order))) for _ in range(2))
            yield at, DType[dtype], order, shape, strides


@functools.lru_cache(maxsize=MAX_SIGNATURES)
def _read(manifest_text: str) -> _Manifest:
    return _Manifest(*json.loads(manifest_text))


def _on_views(text: str, views: Iterable[View], integers: Iterable[int]) -> Call:
    """The Call as a Pullback takes it. No dtype, shape or error depends on a float's value."""
    call = filled(text, views, integers, repeat(1.0))
    inputs = [
        None if x is OMITTED else x if isinstance(x, View) else describe(x, at, TORCH)
        for at, x in enumerate(call.inputs)
    ]
    return call.with_inputs(inputs)


def _layouts(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    return tuple([number for x in tensors for number in (*x.shape, *x.stride())])


def _hint(size: Any) -> Any:
    """A symbol's value in the call that is being recorded. Asking does not tie the graph to it."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def _example(size: Any) -> int:
    return _UNKNOWN_SIZE if _hint(size) is None else int(_hint(size))


def _with_shared_operands(call: Call) -> Call:
    """With operands that have axes of length 1, which any made-up position may index."""
    operands = [
        View.contiguous(x.slot, x.dtype, (1,) * x.rank) if isinstance(x, View) else x
        for x in call.operands
    ]
    return call._replace(operands=operands)


def _lengthened(view: View) -> View:
    shape = tuple(3 if size == 2 else size for size in view.shape)
    return View.contiguous(view.slot, view.dtype, shape)


def _make_manifest(text: str, tensors: list[Tensor], integers: list[Any]) -> _Manifest:
    """Also checks the Call. Sizes 0 and 1, which may plan otherwise, get graphs of their own."""
    places = [at for at, argument in enumerate(from_text(text).inputs) if argument is Hole.ARRAY]
    views = [
        View(at, parse_dtype(x.dtype), (*map(_example, x.shape),), (*map(_example, x.stride()),))
        for at, x in zip(places, tensors, strict=True)
    ]
    call = _on_views(text, views, map(_example, integers))
    sizes = [*integers, *(size for x in tensors for size in x.shape)]
    if call.op.indexes_operands and None in map(_hint, sizes):
        call = _with_shared_operands(call)  # they are checked when the graph runs
    builder = call.lower(TORCH)

    outputs, saved, kept = [(x.dtype, x.rank) for x in builder.results], [], []
    wanted = [at for at, x in zip(places, tensors, strict=True) if needs_gradient(x)]
    if wanted:
        pullback = Pullback.of(call, TORCH, tuple(wanted))
        outputs, read, kept = [*pullback.outputs], set(pullback.saved), [*pullback.passes.kept]
        has_fold = any(isinstance(x, ReduceProblem | ScanProblem) for x in builder.problems)
        if has_fold and any(2 in view.shape for view in views):
            # A scan of 2 steps may read less than a longer one, which the same graph will serve.
            longer = _on_views(text, map(_lengthened, views), map(_example, integers))
            read.update(Pullback.of(longer, TORCH, tuple(wanted)).saved)
        saved = [at for at in sorted(read) if at in places or at >= len(call.inputs)]
    inputs = [(x.slot, x.dtype.name, _axes_by_stride(x)) for x in views]
    kinds = [(dtype.name, rank) for dtype, rank in outputs]
    results = enumerate(builder.results)
    orders = [(at, _axes_by_stride(x)) for at, x in results if builder.axis_order(x.slot)]
    return _Manifest(inputs, kinds, len(builder.results), wanted, saved, kept, orders)


def _axes_by_stride(view: View) -> list[int]:
    return by_falling_stride(range(view.rank), [view])


def _call(text: str, tensors: list[Tensor], integers: list[Any], floats: list[Tensor]) -> Any:
    if not is_recording():
        return flatten([layers.run(filled(text, tensors, integers, map(float, floats)))])
    try:
        with errors_of(from_text(text).op.name):
            manifest = _make_manifest(text, tensors, integers)
    except AxisError as error:  # the compiler may show its repr, which lacks the message
        raise AxisError(str(error)) from None
    outputs = _Compiled.apply((text, integers, floats), manifest, *tensors)  # type: ignore[no-untyped-call]
    return list(outputs[: manifest.result_count])


class _Compiled(torch.autograd.Function):
    """Runs only while a graph is being recorded."""

    @staticmethod
    def forward(ctx: Any, given: tuple[Any, ...], manifest: _Manifest, *tensors: Tensor) -> Any:
        text, integers, floats = given
        outputs = _overload("forward", floats)(
            text, tensors, integers, floats, json.dumps(manifest)
        )
        values = {at: x for (at, _, _), x in zip(manifest.inputs, tensors, strict=True)}
        values.update(enumerate(outputs, len(from_text(text).inputs)))
        ctx.save_for_backward(*(values[at] for at in manifest.saved))
        ctx.given, ctx.manifest = given, manifest
        ctx.layouts = _layouts(tensors)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        (text, integers, floats), manifest = ctx.given, ctx.manifest
        if torch.is_grad_enabled():
            raise ValueError(f"{from_text(text).op.name}: a second derivative cannot be compiled")
        reached = {number: x for number, x in enumerate(gradients) if x is not None}
        if not reached:
            return (None,) * len(ctx.needs_input_grad)
        tensors = [*ctx.saved_tensors, *reached.values()]
        found = _overload("backward", floats)(
            text, tensors, integers, floats, json.dumps(manifest), [*reached], ctx.layouts
        )
        by_place = dict(zip(manifest.wanted, found, strict=True))
        return None, None, *(by_place.get(at) for at, _, _ in manifest.inputs)

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> Any:
        name = from_text(ctx.given[0]).op.name
        raise ValueError(f"{name}: {NO_FORWARD_MODE}")


def _forward(
    text: str, tensors: list[Tensor], integers: list[int], floats: list[Tensor], manifest_text: str
) -> list[Tensor]:
    given, manifest = filled(text, tensors, integers, map(float, floats)), _read(manifest_text)
    call = given
    if manifest.wanted:
        call = _pullback(text, call.op, manifest_text, _layouts(tensors)).forward(call.inputs)
    # An exported graph may have room for fewer residuals: see `_run_again`.
    outputs = flatten([layers.run(call)])[: len(manifest.outputs)]
    # A size that depends on data may turn out to be 0, and then no residual is made, or read.
    for at in range(len(outputs), len(manifest.outputs)):
        dtype = torch_dtype(DType[manifest.outputs[at][0]])
        outputs.append(outputs[0].new_full(manifest.shapes(given)[at], math.nan, dtype=dtype))
    for at, order in manifest.orders:
        outputs[at] = _in_order(outputs[at], order)
    return outputs


def _fake_forward(
    text: str, tensors: list[Tensor], integers: list[Any], floats: list[Tensor], manifest_text: str
) -> list[Tensor]:
    call, manifest = filled(text, tensors, integers, floats), _read(manifest_text)
    outputs = [
        tensors[0].new_empty(shape, dtype=torch_dtype(DType[dtype]))
        for (dtype, _), shape in zip(manifest.outputs, manifest.shapes(call), strict=True)
    ]
    for at, order in manifest.orders:
        outputs[at] = _empty_in_order(outputs[at], order)
    return outputs


def _backward(
    text: str,
    tensors: list[Tensor],
    integers: list[int],
    floats: list[Tensor],
    manifest_text: str,
    reached: list[int],
    layouts: list[int],
) -> list[Tensor]:
    """`tensors` are those that were saved, and then the gradients of the outputs `reached`."""
    call = filled(text, repeat(Hole.ARRAY), integers, map(float, floats))
    manifest = _read(manifest_text)
    pullback = _pullback(text, call.op, manifest_text, tuple(layouts))
    values = {at: x for at, x in enumerate(call.inputs) if x is not Hole.ARRAY}
    values.update(zip(manifest.saved, tensors, strict=False))
    if len(pullback.outputs) > len(manifest.outputs) or not values.keys() >= {*pullback.saved}:
        values.update(_run_again(pullback, values, len(call.inputs)))
    given = dict(zip(reached, tensors[len(manifest.saved) :], strict=True))
    gradients = [optional(given.get(number)) for number in range(len(pullback.outputs))]
    found = layers.run(pullback.backward([values[at] for at in pullback.saved], gradients))
    orders = [order for at, _, order in manifest.inputs if at in manifest.wanted]
    return [*map(_in_order, found, orders)]


def _run_again(pullback: Pullback, values: dict[int, Any], count: int) -> Iterable[tuple[int, Any]]:
    """The outputs by place, for an exported graph that has saved other values than are read."""
    if not all(at in values for at in range(count)):
        raise ValueError(
            f"{pullback.name}: this backward graph was exported with another version of steelkit; "
            "export it again"
        )
    return enumerate(layers.run(pullback.forward([values[at] for at in range(count)])), count)


@functools.lru_cache(maxsize=MAX_SIGNATURES)
def _pullback(text: str, op: Op, manifest_text: str, layouts: tuple[int, ...]) -> Pullback:
    manifest = _read(manifest_text)
    views = [View(at, dtype, *layout) for at, dtype, _, *layout in manifest.with_layouts(layouts)]
    call = _on_views(text, views, repeat(1))._replace(op=op)
    return plain.pullback_on_views(call, TORCH, tuple(manifest.wanted))


def _in_order(x: Tensor, order: list[int]) -> Tensor:
    """As the graph was promised. That follows an input's layout, so it seldom needs the copy."""
    return x if x.permute(order).is_contiguous() else _empty_in_order(x, order).copy_(x)


def _empty_in_order(like: Tensor, order: list[int]) -> Tensor:
    return torch.empty_permuted(like.shape, order, dtype=like.dtype, device=like.device)


def _fake_backward(
    text: str,
    tensors: list[Tensor],
    integers: list[Any],
    floats: list[Tensor],
    manifest_text: str,
    reached: list[int],
    layouts: list[Any],
) -> list[Tensor]:
    manifest = _read(manifest_text)
    return [
        torch.empty_permuted(shape, order, dtype=torch_dtype(dtype), device=tensors[0].device)
        for at, dtype, order, shape, _ in manifest.with_layouts(layouts)
        if at in manifest.wanted
    ]


def _overload(name: str, floats: Sequence[Tensor]) -> Any:
    return getattr(getattr(torch.ops.steelkit, name), "with_floats" if floats else "default")


def _register(name: str, more: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    always = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
    # A float is read on the host, so a CUDA graph would keep its first value.
    for overload, tags in (("", always), (".with_floats", (*always, torch.Tag.cudagraph_unsafe))):
        _library.define(f"{name}{overload}({_HOLES}, str manifest{more}) -> Tensor[]", tags=tags)
        _library.impl(name + overload, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"steelkit::{name}{overload}", fake, lib=_library)


_HOLES = "str text, Tensor[] tensors, SymInt[] integers, Tensor[] floats"
_library: Any = torch.library.Library("steelkit", "DEF")  # type: ignore[no-untyped-call]
_library.define(f"call({_HOLES}) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))
_library.impl("call", _call, "CompositeImplicitAutograd")
_register("forward", "", _forward, _fake_forward)
_register("backward", ", int[] reached, SymInt[] layouts", _backward, _fake_backward)
