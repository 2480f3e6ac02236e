"""Products whose matrices, or parts of them, are picked by indices."""

from collections.abc import Sequence
from typing import Any, Literal, Unpack

from steelkit._api.hints import ArrayLike, Function, Kind, Mode
from steelkit._frameworks.dispatch import call
from steelkit._ops.gathered.ops import GatherMM, GatherQMM, SegmentedMM
from steelkit._ops.keywords import NoKeywords, public


@public
def gather_mm(
    a: ArrayLike[Kind],
    b: ArrayLike[Kind],
    /,
    lhs_indices: ArrayLike[Kind] | None = None,
    rhs_indices: ArrayLike[Kind] | None = None,
    *,
    sorted_indices: bool = False,
    epilogue: Function | None = None,
    operands: Sequence[Any] = (),
    **unknown: Unpack[NoKeywords],
) -> Kind:
    """`a[lhs_indices] @ b[rhs_indices]`, without a copy of the operand with the larger matrices.

    An index counts through all the batch axes of its operand. The two arrays of indices broadcast
    together, and one that is left out picks every matrix in its place. `sorted_indices` promises
    that the only one given never falls, which saves sorting it. On the CPU, an index out of range
    or a broken promise is a ValueError. On a GPU the first makes its own product NaN, and the
    second all. `epilogue` and `operands` are as in `matmul`.

    >>> tokens, experts = np.ones((3, 1, 2)), np.stack([np.eye(2), 10 * np.eye(2)])
    >>> sk.gather_mm(tokens, experts, rhs_indices=[1, 0, 1])[:, 0, 0]
    array([10.,  1., 10.])
    """
    given = a, b, lhs_indices, rhs_indices, sorted_indices, epilogue, operands
    return call(GatherMM, given, unknown)


@public
def gather_qmm(
    x: ArrayLike[Kind],
    w: ArrayLike[Kind],
    /,
    scales: ArrayLike[Kind],
    biases: ArrayLike[Kind] | None = None,
    lhs_indices: ArrayLike[Kind] | None = None,
    rhs_indices: ArrayLike[Kind] | None = None,
    transpose: bool = True,
    group_size: int | None = None,
    bits: int | None = None,
    mode: Mode = "affine",
    global_scale: ArrayLike[Kind] | None = None,
    *,
    sorted_indices: bool = False,
    epilogue: Function | None = None,
    operands: Sequence[Any] = (),
    precision: Literal["full", "int8"] = "full",
    **unknown: Unpack[NoKeywords],
) -> Kind:
    """`quantized_matmul` of `x[lhs_indices]` with the weights that `rhs_indices` pick.

    The weights are read in place, and unpacked inside the kernel. The indices and `sorted_indices`
    are as in `gather_mm`. In the mode "nvfp4", `global_scale` has a number for each matrix.

    >>> experts = sk.quantize(np.ones((2, 1, 64)) * [[[1.0]], [[2.0]]])
    >>> sk.gather_qmm(np.ones((3, 1, 64)), *experts, rhs_indices=[1, 0, 1])[:, 0, 0]
    array([128.,  64., 128.])
    """
    arrays = x, w, scales, biases, lhs_indices, rhs_indices, global_scale
    options = transpose, sorted_indices, epilogue, operands, precision, (group_size, bits, mode)
    return call(GatherQMM, (*arrays, *options), unknown)


@public
def segmented_mm(
    a: ArrayLike[Kind],
    b: ArrayLike[Kind],
    /,
    segments: ArrayLike[Kind],
    **unknown: Unpack[NoKeywords],
) -> Kind:
    """`a[:, start:end] @ b[start:end]` for each pair along the last axis of `segments`.

    `a` and `b` have two axes, and the other axes of `segments` lead the result's. An empty range
    gives zeros. One that leaves the matrices is a ValueError on the CPU, and NaN on a GPU.

    >>> sk.segmented_mm(np.ones((1, 5)), np.ones((5, 1)), [[0, 2], [2, 2], [2, 5]])[:, 0, 0]
    array([2., 0., 3.])
    """
    return call(SegmentedMM, (a, b, segments), unknown)
