"""Reductions. `axis` is an axis, a tuple or list of them, or None for all."""

from typing import Any, TypedDict, Unpack, overload

from steelkit._api.hints import (
    ArrayLike,
    ArrayLikes,
    Axes,
    DTypeLike,
    Function,
    GivesTuple,
    GivesValue,
    Identity,
    Kind,
    Number,
    Out,
)
from steelkit._frameworks.dispatch import call
from steelkit._ops.folds import reductions
from steelkit._ops.keywords import NoKeywords, public
from steelkit._ops.rows.built_ins import Softmax


@public
def sum(
    a: ArrayLike[Kind],
    /,
    axis: Axes = None,
    keepdims: bool = False,
    *,
    dtype: DTypeLike = None,
    out: Out[Kind] | None = None,
    **unknown: Unpack[NoKeywords],
) -> Kind:
    """The sum. Floats are added pairwise, and halves in float32. `dtype` casts the input first.

    >>> sk.sum([[1, 2], [3, 4]], axis=0)
    array([4, 6])
    """
    return call(reductions.Sum, (a, axis, keepdims, dtype, out), unknown)


@public
def prod(
    a: ArrayLike[Kind],
    /,
    axis: Axes = None,
    keepdims: bool = False,
    *,
    dtype: DTypeLike = None,
    out: Out[Kind] | None = None,
    **unknown: Unpack[NoKeywords],
) -> Kind:
    """The product. `dtype` casts the input first.

    >>> sk.prod([[1, 2], [3, 4]], axis=0)
    array([3, 8])
    """
    return call(reductions.Prod, (a, axis, keepdims, dtype, out), unknown)


@public
def min(
    a: ArrayLike[Kind],
    /,
    axis: Axes = None,
    keepdims: bool = False,
    *,
    out: Out[Kind] | None = None,
    **unknown: Unpack[NoKeywords],
) -> Kind:
    """The least element, or NaN if there is one. An empty axis is an error.

    >>> sk.min([[1, 2], [3, 0]], axis=1)
    array([1, 0])
    """
    return call(reductions.Min, (a, axis, keepdims, None, out), unknown)


@public
def max(
    a: ArrayLike[Kind],
    /,
    axis: Axes = None,
    keepdims: bool = False,
    *,
    out: Out[Kind] | None = None,
    **unknown: Unpack[NoKeywords],
) -> Kind:
    """The greatest element, or NaN if there is one. An empty axis is an error.

    >>> sk.max([[1, 2], [3, 0]], axis=1)
    array([2, 3])
    """
    return call(reductions.Max, (a, axis, keepdims, None, out), unknown)


@public
def all(
    a: ArrayLike[Kind],
    /,
    axis: Axes = None,
    keepdims: bool = False,
    *,
    out: Out[Kind] | None = None,
    **unknown: Unpack[NoKeywords],
) -> Kind:
    """Whether every element is nonzero. NaN is.

    >>> sk.all([[1, 2], [3, 0]], axis=1)
    array([ True, False])
    """
    return call(reductions.All, (a, axis, keepdims, None, out), unknown)


@public
def any(
    a: ArrayLike[Kind],
    /,
    axis: Axes = None,
    keepdims: bool = False,
    *,
    out: Out[Kind] | None = None,
    **unknown: Unpack[NoKeywords],
) -> Kind:
    """Whether any element is nonzero. NaN is.

    >>> sk.any([[0, 0], [3, 0]], axis=1)
    array([False,  True])
    """
    return call(reductions.Some, (a, axis, keepdims, None, out), unknown)


@public
def logsumexp(
    a: ArrayLike[Kind],
    /,
    axis: Axes = None,
    keepdims: bool = False,
    *,
    out: Out[Kind] | None = None,
    **unknown: Unpack[NoKeywords],
) -> Kind:
    """`log(sum(exp(a)))`, in one pass and without overflow.

    >>> sk.logsumexp([1000.0, -np.inf])
    array(1000.)
    """
    return call(reductions.LogSumExp, (a, axis, keepdims, None, out), unknown)


@public
def softmax(
    a: ArrayLike[Kind],
    /,
    axis: Axes = None,
    *,
    precise: bool = False,
    out: Out[Kind] | None = None,
    **unknown: Unpack[NoKeywords],
) -> Kind:
    """`exp(a) / sum(exp(a))`, without overflow.

    `precise` is accepted for MLX's sake: the work is always done in float32 or wider.

    >>> sk.softmax([1000.0, 1000.0, -np.inf])
    array([0.5, 0.5, 0. ])
    """
    return call(Softmax, (a, axis, out), unknown)


class _Options(TypedDict, total=False):
    prologue: Function | None
    dtype: DTypeLike


# The result has the structure of what `epilogue` gives, or else of `identity`.
@overload
def reduce(
    combine: Function, xs: ArrayLikes[Kind], identity: Number, axis: Axes = None,
    keepdims: bool = False, *, epilogue: None = None, **options: Unpack[_Options],
) -> Kind: ...  # fmt: skip
@overload
def reduce(
    combine: Function, xs: ArrayLikes[Kind], identity: tuple[Number, ...], axis: Axes = None,
    keepdims: bool = False, *, epilogue: None = None, **options: Unpack[_Options],
) -> tuple[Kind, ...]: ...  # fmt: skip
@overload
def reduce(
    combine: Function, xs: ArrayLikes[Kind], identity: Identity, axis: Axes = None,
    keepdims: bool = False, *, epilogue: GivesValue, **options: Unpack[_Options],
) -> Kind: ...  # fmt: skip
@overload
def reduce(
    combine: Function, xs: ArrayLikes[Kind], identity: Identity, axis: Axes = None,
    keepdims: bool = False, *, epilogue: GivesTuple, **options: Unpack[_Options],
) -> tuple[Kind, ...]: ...  # fmt: skip
@public
def reduce(
    combine: Function,
    xs: ArrayLikes[Kind],
    identity: Identity,
    axis: Axes = None,
    keepdims: bool = False,
    *,
    prologue: Function | None = None,
    epilogue: Function | None = None,
    dtype: DTypeLike = None,
    **unknown: Unpack[NoKeywords],
) -> Any:
    """Reduce with your own operator, which must be associative. The first call checks that.

    `xs` is an array, or a tuple of arrays that broadcast. `prologue` takes an element of each and
    gives a carry, a value or a tuple; without one, the elements are the carry. `combine(x, y)`
    merges two carries, and `identity` is the carry that changes nothing. `epilogue` takes the
    parts of the final carry and gives what is stored, in `dtype` (one, or a tuple) if that is set.

    >>> sk.reduce(lambda x, y: x + y, [3.0, 4.0], 0, prologue=np.square, epilogue=sk.math.sqrt)
    array(5.)
    """
    given = combine, xs, identity, axis, keepdims, prologue, epilogue, dtype
    return call(reductions.Reduce, given, unknown)
