"""Everything between the products: maps, row functions, norms, losses and rotations."""

from typing import Any, SupportsIndex, TypedDict, Unpack, overload

from steelkit._api.hints import (
    ArrayLike,
    Axes,
    DTypeLike,
    Function,
    GivesTuple,
    GivesValue,
    Kind,
    Out,
)
from steelkit._frameworks.dispatch import call
from steelkit._ops.keywords import NoKeywords, public
from steelkit._ops.rows import built_ins, ops
from steelkit._ops.rows.rope import Rope


class _MapOptions(TypedDict, total=False):
    dtype: DTypeLike
    out: Any


class _RowOptions(_MapOptions, total=False):
    axis: Axes
    keepdims: bool


@overload
def map(function: GivesValue, *xs: ArrayLike[Kind], **options: Unpack[_MapOptions]) -> Kind: ...
@overload
def map(
    function: GivesTuple, *xs: ArrayLike[Kind], **options: Unpack[_MapOptions]
) -> tuple[Kind, ...]: ...
@public
def map(
    function: Function,
    *xs: ArrayLike[Kind],
    dtype: DTypeLike = None,
    out: Out[Kind] | None = None,
    **unknown: Unpack[NoKeywords],
) -> Any:
    """`function` of each element of `xs`, which are arrays that broadcast, and numbers.

    It is one kernel, however long the function. If that returns a tuple, so does this.

    >>> sk.map(lambda x, y: sk.math.relu(x - y) * 2, [1.0, 5.0], 2)
    array([0., 6.])
    """
    return call(ops.Map, (function, xs, dtype, out, True), unknown)


@overload
def rowwise(function: GivesValue, *xs: ArrayLike[Kind], **options: Unpack[_RowOptions]) -> Kind: ...
@overload
def rowwise(
    function: GivesTuple, *xs: ArrayLike[Kind], **options: Unpack[_RowOptions]
) -> tuple[Kind, ...]: ...
@public
def rowwise(
    function: Function,
    *xs: ArrayLike[Kind],
    axis: Axes = -1,
    keepdims: bool = False,
    dtype: DTypeLike = None,
    out: Out[Kind] | None = None,
    **unknown: Unpack[NoKeywords],
) -> Any:
    """Like `map`, but `function` may also reduce along `axis`, as often as it likes.

    It does that with `sk.math.sum`, `mean`, `max`, `min` and `logsumexp`. A result that depends
    only on those and on numbers loses the axis, unless `keepdims`.

    >>> sk.rowwise(lambda x: (x / sk.math.sum(x), sk.math.max(x)), [[1.0, 3.0], [2.0, 2.0]])
    (array([[0.25, 0.75],
           [0.5 , 0.5 ]]), array([3., 2.]))
    """
    return call(ops.Rowwise, (function, xs, axis, keepdims, dtype, out, True), unknown)


@public
def log_softmax(a: ArrayLike[Kind], /, axis: Axes = -1, **unknown: Unpack[NoKeywords]) -> Kind:
    """The logarithm of `softmax`, which stays finite where that would round to 0.

    >>> sk.log_softmax([0.0, -1000.0])
    array([    0., -1000.])
    """
    return call(built_ins.LogSoftmax, (a, axis, None), unknown)


@public
def rms_norm(
    x: ArrayLike[Kind], weight: ArrayLike[Kind] | None, eps: float, **unknown: Unpack[NoKeywords]
) -> Kind:
    """`x / sqrt(mean(x * x) + eps) * weight` along the last axis, in the dtype of `x`.

    >>> sk.rms_norm([2.0, -2.0], [1.0, 3.0], 0.0)
    array([ 1., -3.])
    """
    return call(built_ins.RmsNorm, (x, weight, None, eps), unknown)


@public
def layer_norm(
    x: ArrayLike[Kind],
    weight: ArrayLike[Kind] | None,
    bias: ArrayLike[Kind] | None,
    eps: float,
    **unknown: Unpack[NoKeywords],
) -> Kind:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias` along the last axis, in x's dtype.

    >>> sk.layer_norm([1.0, 5.0], None, [10.0, 10.0], 0.0)
    array([ 9., 11.])
    """
    return call(built_ins.LayerNorm, (x, weight, bias, eps), unknown)


@public
def cross_entropy(
    logits: ArrayLike[Kind],
    targets: ArrayLike[Kind],
    *,
    ignore_index: SupportsIndex = -100,
    **unknown: Unpack[NoKeywords],
) -> Kind:
    """Each row's `-log_softmax(logits)[target]`, in float32 or float64, and 0 at `ignore_index`.

    The classes are the last axis. A target out of range is a ValueError, or on a GPU gives NaN.

    >>> sk.cross_entropy([[0.0, 0.0], [3.0, 1.0]], [1, -100])
    array([0.69314718, 0.        ])
    """
    return call(built_ins.CrossEntropy, (logits, targets, ignore_index), unknown)


@public
def rope(
    a: ArrayLike[Kind],
    dims: SupportsIndex,
    *,
    traditional: bool = False,
    base: float | None = None,
    scale: float = 1.0,
    offset: ArrayLike[Kind] = 0,
    freqs: ArrayLike[Kind] | None = None,
    **unknown: Unpack[NoKeywords],
) -> Kind:
    """Rotary position embedding of the first `dims` features of `a`, which is (B, ..., L, D).

    Pair i at position p turns by `(p + offset) * scale / freqs[i]`, where `freqs[i]` is
    `base ** (2 * i / dims)` unless given. The pairs are features i and i + dims / 2, or if
    `traditional` neighbours. `offset` is a number, or has one for each member of the batch.

    >>> sk.rope([[[1.0, 0.0], [1.0, 0.0]]], 2, base=10000.0)
    array([[[1.        , 0.        ],
            [0.54030231, 0.84147098]]])
    """
    return call(Rope, (a, dims, traditional, base, scale, offset, freqs), unknown)
