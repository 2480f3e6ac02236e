"""Matrix products."""

from collections.abc import Sequence
from typing import Any, Literal, SupportsIndex, Unpack

from steelkit._api.hints import ArrayLike, DTypeLike, Function, Identity, Kind, Out, Precision
from steelkit._frameworks.dispatch import call
from steelkit._ops.folded.losses import LinearCrossEntropy
from steelkit._ops.folded.ops import MatmulReduce
from steelkit._ops.keywords import NoKeywords, public
from steelkit._ops.products.ops import AddMM, BlockMaskedMM, Matmul
from steelkit._ops.products.scaled import ScaledMM


@public
def matmul(
    a: ArrayLike[Kind],
    b: ArrayLike[Kind],
    /,
    *,
    epilogue: Function | None = None,
    operands: Sequence[Any] = (),
    precision: Precision = "full",
    dtype: DTypeLike = None,
    out: Out[Kind] | None = None,
    **unknown: Unpack[NoKeywords],
) -> Kind:
    """`a @ b`, with NumPy's rules for batches and vectors, and an optional fused epilogue.

    `epilogue(product, *operands)` maps each element before it is rounded and stored. Operands are
    Python numbers, or arrays that broadcast to the result. The result has the dtype of `a + b`,
    unless `dtype` names another. If the epilogue returns a tuple, so does this. `precision="tf32"`
    lets a GPU multiply float32 faster and coarser.

    >>> sk.matmul(np.eye(2), [1.0, -2.0], epilogue=lambda x, c: sk.math.relu(x + c), operands=(1,))
    array([2., 0.])
    """
    return call(Matmul, (a, b, epilogue, operands, precision, dtype, out), unknown)


@public
def scaled_mm(
    a: ArrayLike[Kind],
    b: ArrayLike[Kind],
    /,
    scale_a: ArrayLike[Kind],
    scale_b: ArrayLike[Kind],
    *,
    epilogue: Function | None = None,
    operands: Sequence[Any] = (),
    dtype: DTypeLike = None,
    out: Out[Kind] | None = None,
    **unknown: Unpack[NoKeywords],
) -> Kind:
    """`(a * scale_a) @ (b * scale_b)` for matrices of float8 or int8, by default in bfloat16.

    Along each axis a scale array has one scale, one for each element, or one for each block of 128.
    So (1, 1) is one scale, (M, 1) and (1, N) are for rows and columns, and (M, K/128) with
    (K/128, N/128) is DeepSeek's layout. The rest is as in `matmul`. Only operands get gradients.

    >>> a, b = np.int8([[1, 2], [3, 4]]), np.int8([[1], [1]])
    >>> sk.scaled_mm(a, b, [[1.0], [0.5]], 2.0, dtype=np.float32)[:, 0]
    array([6., 7.], dtype=float32)
    """
    return call(ScaledMM, (a, b, scale_a, scale_b, epilogue, operands, dtype, out), unknown)


@public
def addmm(
    c: ArrayLike[Kind],
    a: ArrayLike[Kind],
    b: ArrayLike[Kind],
    /,
    alpha: complex = 1.0,
    beta: complex = 1.0,
    *,
    precision: Precision = "full",
    dtype: DTypeLike = None,
    out: Out[Kind] | None = None,
    **unknown: Unpack[NoKeywords],
) -> Kind:
    """`alpha * (a @ b) + beta * c`. `c` broadcasts to the product, and is not read if `beta` is 0.

    >>> sk.addmm([10.0, 20.0], np.eye(2), [1.0, 2.0], alpha=2)
    array([12., 24.])
    """
    return call(AddMM, (c, a, b, alpha, beta, precision, dtype, out), unknown)


@public
def block_masked_mm(
    a: ArrayLike[Kind],
    b: ArrayLike[Kind],
    /,
    block_size: int = 64,
    mask_out: ArrayLike[Kind] | None = None,
    mask_lhs: ArrayLike[Kind] | None = None,
    mask_rhs: ArrayLike[Kind] | None = None,
    *,
    epilogue: Function | None = None,
    operands: Sequence[Any] = (),
    precision: Precision = "full",
    dtype: DTypeLike = None,
    out: Out[Kind] | None = None,
    **unknown: Unpack[NoKeywords],
) -> Kind:
    """`matmul` with square blocks of `a`, `b` and the product masked, before the epilogue.

    `block_size` is 32, 64 or 128, and a mask has a value for each block, partial ones included.
    Bools select and numbers multiply. A block under False or 0 is skipped: it takes no time, and
    a NaN in it, or in the block it would have met, does not reach the result.

    >>> sk.block_masked_mm(np.ones((1, 96)), np.ones(96), 32, mask_lhs=[[True, False, True]])
    array([64.])
    """
    masks = (mask_out, mask_lhs, mask_rhs)
    given = block_size, masks, a, b, epilogue, operands, precision, dtype, out
    return call(BlockMaskedMM, given, unknown)


@public
def matmul_reduce(
    a: ArrayLike[Kind],
    b: ArrayLike[Kind],
    /,
    combine: Function,
    identity: Identity,
    *,
    prologue: Function | None = None,
    operands: Sequence[Any] = (),
    epilogue: Function | None = None,
    precision: Precision = "full",
    dtype: DTypeLike = None,
    **unknown: Unpack[NoKeywords],
) -> Any:
    """`reduce` of `(a @ b, *operands)` along the last axis, without storing the product.

    The product is not rounded to a half, and the backward pass stores only a chunk at a time.

    >>> sk.matmul_reduce(np.eye(2), [[1.0, -5.0], [2.0, 3.0]], sk.math.maximum, 0, prologue=abs)
    array([5., 3.])
    """
    given = a, b, operands, precision, combine, identity, prologue, epilogue, dtype
    return call(MatmulReduce, given, unknown)


@public
def linear_cross_entropy(
    input: ArrayLike[Kind],
    linear_weight: ArrayLike[Kind],
    target: ArrayLike[Kind],
    *,
    linear_bias: ArrayLike[Kind] | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
    ignore_index: SupportsIndex = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    **unknown: Unpack[NoKeywords],
) -> Kind:
    """`cross_entropy` of `input @ linear_weight.T + linear_bias`, without storing all the logits.

    `softcap` replaces each logit x by `softcap * tanh(x / softcap)`. The mean is over the targets
    that are not ignored.

    >>> sk.linear_cross_entropy([[1.0, 1.0], [9.0, 0.0]], np.eye(2), [0, -100])
    array(0.69314718)
    """
    arrays = input, linear_weight, target, linear_bias
    options = reduction, ignore_index, label_smoothing, softcap
    return call(LinearCrossEntropy, (*arrays, *options), unknown)
