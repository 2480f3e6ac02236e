"""What a quantized layer gives for `.weight`.

Much code reads a layer's weight instead of calling the layer: for its dtype, as T5 does, or to
multiply by it, as nn.MultiheadAttention and Mamba do. It gets a tensor with the float weight's
shape and dtype, and no memory. A product or a lookup reads the packed arrays, and any other use
dequantizes them, for that use alone. A write would be lost, so it is refused, through a view too.
"""

from typing import Any, NoReturn, Self
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from steelkit._models.quantized.packed import Packed

aten = torch.ops.aten


class QuantizedWeight(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    _is_param = True  # so that it is an instance of nn.Parameter
    _is_hf_initialized = True  # or transformers would draw it at random after loading it

    packed: Packed

    def __new__(cls, packed: Packed, layout: Tensor | None = None) -> Self:
        """`layout` is a view of the dequantized weights, on the meta device."""
        view: dict[str, Any] = {"size": packed.shape}
        if layout is not None:
            view = {"size": layout.shape, "strides": layout.stride()}
            view["storage_offset"] = layout.storage_offset()
        weight: Self = Tensor._make_wrapper_subclass(
            cls, **view, dtype=packed.dtype, device=packed.words.device
        )
        weight.packed = packed
        return weight

    def dequantize(self) -> Tensor:
        """A plain tensor."""
        with torch.no_grad():
            return self._viewing(self.packed.dequantized())

    def _viewing(self, whole: Tensor) -> Tensor:
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    def is_whole(self, is_transposed: bool = False) -> bool:
        shape = self.packed.shape
        step = -1 if is_transposed else 1
        return (self.shape[::step], self.stride()[::step]) == (shape, (shape[-1], 1))

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # In inference mode an operation such as `linear` arrives whole.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if any(isinstance(x, cls) for x in tree_leaves(_written(op, args, kwargs))):
            return _rescale(op, *args, **kwargs)
        if op.is_view and op is not aten.view.dtype:
            return _view(op, *args, **kwargs)
        with torch.no_grad():  # autograd has already seen this operation
            if not kwargs and (result := _on_packed(op, *args)) is not None:
                return result
        args, kwargs = tree_map_only(cls, cls.dequantize, (args, kwargs))
        return op(*args, **kwargs)

    # These do not reach the dispatcher.

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        _refuse_write()

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.dequantize().numpy(force=force)

    def __dlpack__(self, **options: Any) -> Any:
        return self.dequantize().__dlpack__(**options)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.dequantize()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dequantize().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return f"QuantizedWeight({self.dequantize()!r})"


# So that `a.weight is b.weight` still tells whether two layers are tied.
_in_use: WeakValueDictionary[Any, QuantizedWeight] = WeakValueDictionary()


def weight_of(packed: Packed) -> Tensor:
    if torch.compiler.is_compiling():  # which drops it if only its dtype is read
        return packed.dequantized()
    if torch.is_grad_enabled() and any(array.requires_grad for array in packed.arrays):
        return _Recorded.apply(packed, packed.scales, packed.biases)  # type: ignore[no-untyped-call, no-any-return]
    key = *map(id, packed.arrays), packed.dtype, packed.words.device
    if (weight := _in_use.get(key)) is None:
        weight = _in_use[key] = QuantizedWeight(packed)
    return weight


class _Recorded(torch.autograd.Function):
    """Passes the weight's gradient on to scales that are being trained."""

    @staticmethod
    def forward(ctx: Any, packed: Packed, *factors: Tensor) -> Tensor:
        ctx.packed = packed
        return QuantizedWeight(packed)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        packed, size = ctx.packed, ctx.packed.format.group_size
        scales, biases = torch.ones_like(packed.scales), torch.zeros_like(packed.biases)
        codes = packed._replace(scales=scales, biases=biases).dequantized()
        by_group = [x.unflatten(-1, (-1, size)).sum(-1) for x in (gradient * codes, gradient)]
        return None, *by_group


def _written(op: Any, args: Any, kwargs: Any) -> list[Any]:
    return [
        args[place] if place < len(args) else kwargs.get(argument.name)
        for place, argument in enumerate(op._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]


def _rescale(op: Any, weight: Any, *args: Any, **kwargs: Any) -> Tensor:
    """The one write that the codes survive. RWKV makes it whenever it starts or stops training."""
    is_scaling = op.overloadpacket in (aten.mul_, aten.div_) and not kwargs
    if not (is_scaling and isinstance(args[0], (int, float)) and weight.packed.biases is not None):
        _refuse_write()
    if not (weight.is_whole() or weight.is_whole(is_transposed=True)):
        _refuse_write()
    for factors in weight.packed.arrays[1:]:
        op(factors.detach(), *args)
    return weight  # type: ignore[no-any-return]


def _refuse_write() -> NoReturn:
    raise RuntimeError(
        "the weight of a layer that steelkit has quantized cannot be written. To merge an adapter, "
        "resize embeddings or the like, first call dequantize() on the layer, or on a model of "
        "transformers, and quantize it again afterwards"
    )


def _view(op: Any, weight: QuantizedWeight, *args: Any, **kwargs: Any) -> Any:
    packed = weight.packed
    layout = weight._viewing(torch.empty(packed.shape, dtype=packed.dtype, device="meta"))
    with torch.inference_mode(weight.is_inference()):  # a view is of its base's kind
        views = op(layout, *args, **kwargs)
        return tree_map_only(Tensor, lambda view: QuantizedWeight(packed, view), views)


def _on_packed(op: Any, *args: Any) -> Tensor | None:
    """The result of an operation that need not dequantize the whole weight. Else None."""
    places = [place for place, x in enumerate(args) if isinstance(x, QuantizedWeight)]
    if op is aten.embedding.default and places == [0] and args[0].is_whole():
        return args[0].packed.rows(args[1])  # type: ignore[no-any-return]
    if op in (aten.mm.default, aten.addmm.default) and places == [len(args) - 1]:
        *bias, x, weight = args
        is_transposed = weight.is_whole(is_transposed=True)
        if x.dtype == weight.dtype and (is_transposed or weight.is_whole()):
            return weight.packed.product(x, bias[0] if bias else None, "full", is_transposed)  # type: ignore[no-any-return]
    return None
