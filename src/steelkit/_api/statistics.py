"""Moments, and the places and values of extrema. `axis` is as for the reductions."""

from typing import Unpack

from steelkit._api.hints import ArrayLike, Axes, Kind
from steelkit._frameworks.dispatch import call
from steelkit._ops.folds import extrema
from steelkit._ops.keywords import NoKeywords, public
from steelkit._ops.rows import built_ins


@public
def mean(
    a: ArrayLike[Kind], /, axis: Axes = None, keepdims: bool = False, **unknown: Unpack[NoKeywords]
) -> Kind:
    """The sum over the count. Integers are added exactly, and give the library's usual float.

    >>> sk.mean([[1, 2], [3, 5]], axis=0)
    array([2. , 3.5])
    """
    return call(built_ins.Mean, (a, axis, keepdims), unknown)


@public
def var(
    a: ArrayLike[Kind],
    /,
    axis: Axes = None,
    keepdims: bool = False,
    ddof: float = 0,
    **unknown: Unpack[NoKeywords],
) -> Kind:
    """The sum of squared deviations over `count - ddof`. It is as accurate far from 0 as near it.

    >>> sk.var([1e9 + 1, 1e9 + 3])
    array(1.)
    """
    return call(built_ins.Variance, (a, axis, keepdims, ddof), unknown)


@public
def std(
    a: ArrayLike[Kind],
    /,
    axis: Axes = None,
    keepdims: bool = False,
    ddof: float = 0,
    **unknown: Unpack[NoKeywords],
) -> Kind:
    """The square root of `var`.

    >>> sk.std([1.0, 5.0])
    array(2.)
    """
    return call(built_ins.Deviation, (a, axis, keepdims, ddof), unknown)


@public
def argmax(
    a: ArrayLike[Kind], /, axis: Axes = None, keepdims: bool = False, **unknown: Unpack[NoKeywords]
) -> Kind:
    """The place of the greatest element: the first of equals, or the first NaN.

    Over several axes, places count row-major through them.

    >>> sk.argmax([[1, 7, 7], [9, 2, 3]], axis=1)
    array([1, 0])
    """
    return call(extrema.ArgMax, (a, axis, keepdims), unknown)


@public
def argmin(
    a: ArrayLike[Kind], /, axis: Axes = None, keepdims: bool = False, **unknown: Unpack[NoKeywords]
) -> Kind:
    """The place of the least element: the first of equals, or the first NaN.

    >>> sk.argmin([[1, 7, 7], [9, 0, 3]])
    array(4)
    """
    return call(extrema.ArgMin, (a, axis, keepdims), unknown)


@public
def minmax(
    a: ArrayLike[Kind], /, axis: Axes = None, keepdims: bool = False, **unknown: Unpack[NoKeywords]
) -> tuple[Kind, Kind]:
    """`min` and `max`, in one pass.

    >>> sk.minmax([3, 1, 2])
    (array(1), array(3))
    """
    return call(extrema.MinMax, (a, axis, keepdims), unknown)
