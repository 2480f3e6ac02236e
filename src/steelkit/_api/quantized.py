"""Quantized weights, in MLX's affine format."""

from collections.abc import Sequence
from typing import Any, Literal, Unpack

from steelkit._api.hints import ArrayLike, DTypeLike, Function, Kind
from steelkit._frameworks.dispatch import call
from steelkit._ops.keywords import NoKeywords, public
from steelkit._ops.quantized.ops import Dequantize, Quantize, QuantizedMatmul


@public
def quantize(
    w: ArrayLike[Kind],
    /,
    group_size: int | None = None,
    bits: int | None = None,
    mode: Literal["affine"] = "affine",
    *,
    global_scale: None = None,
    **unknown: Unpack[NoKeywords],
) -> tuple[Kind, Kind, Kind]:
    """The uint32 words, scales and biases that stand for `w` as `scale * code + bias`.

    Along the last axis, each `group_size` weights (32, 64 or 128; by default 64) share a scale and
    a bias, which have the dtype of `w`. A code has `bits` bits (2, 3, 4, 5, 6 or 8; by default 4),
    and a row of words is a little-endian stream of codes. All three are MLX's, bit for bit,
    unless MLX would overflow. `global_scale` belongs to MLX's other modes, and must be None.

    >>> words, scales, biases = sk.quantize(np.arange(64.0).reshape(1, 64) % 16)
    >>> words.shape, hex(words[0, 0]), scales, biases
    ((1, 8), '0x89abcdef', array([[-1.]]), array([[15.]]))
    """
    return call(Quantize, (w, group_size, bits, mode, global_scale), unknown)


@public
def dequantize(
    w: ArrayLike[Kind],
    /,
    scales: ArrayLike[Kind],
    biases: ArrayLike[Kind] | None = None,
    group_size: int | None = None,
    bits: int | None = None,
    mode: Literal["affine"] = "affine",
    global_scale: None = None,
    dtype: DTypeLike = None,
    **unknown: Unpack[NoKeywords],
) -> Kind:
    """The weights that the results of `quantize` stand for, with the same `group_size` and `bits`.

    They are computed in the dtype of the scales, as in MLX, and then converted to any `dtype`.

    >>> sk.dequantize(*sk.quantize(np.arange(64.0).reshape(1, 64) % 16))[0, :4]
    array([0., 1., 2., 3.])
    """
    return call(
        Dequantize, (w, scales, biases, dtype, group_size, bits, mode, global_scale), unknown
    )


@public
def quantized_matmul(
    x: ArrayLike[Kind],
    w: ArrayLike[Kind],
    /,
    scales: ArrayLike[Kind],
    biases: ArrayLike[Kind] | None = None,
    transpose: bool = True,
    group_size: int | None = None,
    bits: int | None = None,
    mode: Literal["affine"] = "affine",
    *,
    epilogue: Function | None = None,
    operands: Sequence[Any] = (),
    **unknown: Unpack[NoKeywords],
) -> Kind:
    """`x @ weights.mT`, or `x @ weights` if not `transpose`, for the results of `quantize`.

    The weights are unpacked inside the kernel, and never as a whole. Batches, a 1-D `x`, `epilogue`
    and `operands` are as in `matmul`. The result has the dtype of `x + scales + biases`.

    >>> weights = sk.quantize(np.arange(128.0).reshape(2, 64) % 16)
    >>> sk.quantized_matmul(np.ones(64), *weights, epilogue=lambda y, c: y + c, operands=([0, 1],))
    array([480., 481.])
    """
    given = x, w, scales, biases, transpose, epilogue, operands, group_size, bits, mode
    return call(QuantizedMatmul, given, unknown)
