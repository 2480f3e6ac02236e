"""Steps that are run in order."""

from typing import Any, Unpack

from steelkit._api.hints import ArrayLike, ArrayLikes, DTypeLike, Function, Kind
from steelkit._frameworks.dispatch import call
from steelkit._ir.expr.trace import flatten, restructure, structure_of
from steelkit._ops.keywords import NoKeywords, public, refusal
from steelkit._ops.recurrences.gated_delta import GatedDelta
from steelkit._ops.recurrences.ops import Recurrence


@public
def recurrence(
    step: Function,
    xs: ArrayLikes[Any],
    initial: ArrayLikes[Any],
    axis: int,
    *,
    row_axis: int | None = None,
    reverse: bool = False,
    dtype: DTypeLike = None,
    **unknown: Unpack[NoKeywords],
) -> tuple[Any, Any]:
    """Run `state, output = step(state, *elements)` in order along `axis`. It needs no law.

    It returns the outputs and the last state. Each of those may be a tuple. `initial` broadcasts
    to the shape of `xs` without the axis. With `row_axis`, `step` may reduce along that as in
    `rowwise`, and an output that depends only on such values loses it.

    >>> def smooth(h, x):
    ...     h = 0.5 * h + x
    ...     return h, h
    >>> sk.recurrence(smooth, [1.0, 2.0, 3.0], 0, axis=0)
    (array([1.  , 2.5 , 4.25]), array(4.25))
    """
    if unknown:  # before `step` is traced
        raise refusal(Recurrence.name, unknown)
    traced = Recurrence.traced(step, xs, initial)
    found = call(Recurrence, (traced, xs, initial, axis, row_axis, reverse, dtype))
    count = len(found) - len(flatten([initial]))
    outputs = restructure(found[:count], traced.structure)
    return outputs, restructure(found[count:], structure_of(initial))


@public
def gated_delta_update(
    q: ArrayLike[Kind],
    k: ArrayLike[Kind],
    v: ArrayLike[Kind],
    gamma: ArrayLike[Kind],
    beta: ArrayLike[Kind] | None,
    initial_state: ArrayLike[Kind] | None = None,
    mask: ArrayLike[Kind] | None = None,
    *,
    log_gamma: bool = False,
    cu_seqlens: ArrayLike[Kind] | None = None,
    **unknown: Unpack[NoKeywords],
) -> tuple[Kind, Kind]:
    """The gated delta rule: `S *= gamma`, `S += outer(beta * (v - S @ k), k)`, and then `S @ q`.

    q and k are (B, T, Hk, Dk), v (B, T, Hv, Dv), `gamma` (B, T, Hv) or (B, T, Hv, Dk), `beta`
    (B, T, Hv), and S (B, Hv, Dv, Dk). It returns the outputs and the last state. With `beta=None`
    the update is `S += outer(v, k)`. Where `mask` (B, T) is false, S stays and the output is 0.

    >>> x, half = np.ones((1, 2, 1, 1), np.float32), np.full((1, 2, 1), 0.5, np.float32)
    >>> sk.gated_delta_update(x, x, x, half, half)[0].ravel()
    array([0.5  , 0.625], dtype=float32)
    """
    given = q, k, v, gamma, beta, initial_state, mask, cu_seqlens, log_gamma
    return call(GatedDelta, given, unknown)
