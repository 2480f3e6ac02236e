"""Matrix products."""

from collections.abc import Sequence
from typing import Any, Unpack

from steelkit._api.hints import ArrayLike, DTypeLike, Function, Kind, Out, Precision
from steelkit._frameworks.dispatch import call
from steelkit._ops.keywords import NoKeywords, public
from steelkit._ops.products.ops import AddMM, BlockMaskedMM, Matmul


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
    unless `dtype` names another. `precision="tf32"` lets a GPU multiply float32 faster and coarser.

    >>> sk.matmul(np.eye(2), [1.0, -2.0], epilogue=lambda x, c: sk.math.relu(x + c), operands=(1,))
    array([2., 0.])
    """
    return call(Matmul, (a, b, epilogue, operands, precision, dtype, out), unknown)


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
