"""Quantized weights, in MLX's formats."""

from collections.abc import Sequence
from typing import Any, Literal, Unpack, overload

from steelkit._api.hints import ArrayLike, DTypeLike, FloatMode, Function, Kind, Mode
from steelkit._frameworks.dispatch import call
from steelkit._ops.keywords import NoKeywords, public
from steelkit._ops.quantized.ops import Dequantize, Quantize, QuantizedMatmul
from steelkit._ops.quantized.rounded_products import QQMM


@overload
def quantize(
    w: ArrayLike[Kind],
    /,
    group_size: int | None = None,
    bits: int | None = None,
    mode: Literal["affine"] = "affine",
    *,
    global_scale: None = None,
) -> tuple[Kind, Kind, Kind]: ...
@overload
def quantize(
    w: ArrayLike[Kind],
    /,
    group_size: int | None = None,
    bits: int | None = None,
    mode: Mode = ...,
    *,
    global_scale: ArrayLike[Kind] | None = None,
) -> tuple[Kind, ...]: ...
@public
def quantize(
    w: ArrayLike[Kind],
    /,
    group_size: int | None = None,
    bits: int | None = None,
    mode: Mode = "affine",
    *,
    global_scale: ArrayLike[Kind] | None = None,
    **unknown: Unpack[NoKeywords],
) -> tuple[Kind, ...]:
    """The uint32 words, scales and biases that stand for `w` as `scale * code + bias`.

    Along the last axis, each `group_size` weights (16 to 256, or a whole row; by default 64) share
    a scale and a bias, which have the dtype of `w`. A code has `bits` bits (1 to 6, or 8; by
    default 4), and a row of words is a little-endian stream of codes.

    In the modes "mxfp4", "mxfp8" and "nvfp4" a code is a small float, and the results are only the
    words and uint8 scales. "nvfp4" may take the greatest magnitude of `w` as `global_scale`.
    The results are MLX's, bit for bit, unless MLX would overflow.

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
    mode: Mode = "affine",
    global_scale: ArrayLike[Kind] | None = None,
    dtype: DTypeLike = None,
    **unknown: Unpack[NoKeywords],
) -> Kind:
    """The weights that the results of `quantize` stand for, given the same arguments.

    Affine ones are computed in the dtype of the scales, as in MLX, and then converted to any
    `dtype`. The others are bfloat16 by default, and float32 with a `global_scale`.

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
    mode: Mode = "affine",
    *,
    epilogue: Function | None = None,
    operands: Sequence[Any] = (),
    precision: Literal["full", "int8"] = "full",
    **unknown: Unpack[NoKeywords],
) -> Kind:
    """`x @ weights.mT`, or `x @ weights` if not `transpose`, for the results of `quantize`.

    The weights are unpacked inside the kernel. Batches, a 1-D `x`, `epilogue` and `operands` are as
    in `matmul`. The result has the dtype of `x`, plus any float scales and biases.
    `precision="int8"` lets a CPU round `x` to 8 bits, in groups, which is about twice as fast.

    >>> weights = sk.quantize(np.arange(128.0).reshape(2, 64) % 16)
    >>> sk.quantized_matmul(np.ones(64), *weights, epilogue=lambda y, c: y + c, operands=([0, 1],))
    array([480., 481.])
    """
    given = x, w, scales, biases, transpose, epilogue, operands, precision, group_size, bits, mode
    return call(QuantizedMatmul, given, unknown)


@public
def qqmm(
    x: ArrayLike[Kind],
    w: ArrayLike[Kind],
    scales: ArrayLike[Kind] | None = None,
    group_size: int | None = None,
    bits: int | None = None,
    mode: FloatMode = "nvfp4",
    global_scale_x: ArrayLike[Kind] | None = None,
    global_scale_w: ArrayLike[Kind] | None = None,
    **unknown: Unpack[NoKeywords],
) -> Kind:
    """`x @ weights.T`, where `x` is first quantized as the weights are.

    `w` and `scales` are the results of `quantize`, or `w` alone is a matrix of floats, which is
    then quantized too. Gradients pass straight through the rounding.

    >>> sk.qqmm(np.full(32, 2.9), np.ones((2, 32)), mode="mxfp4")
    array([96., 96.])
    """
    given = x, w, scales, group_size, bits, mode, global_scale_x, global_scale_w
    return call(QQMM, given, unknown)
