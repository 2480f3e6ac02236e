"""Sorting indices, and taking matrices by them."""

from dataclasses import dataclass

from steelkit._arrays.view import View, only_views


@dataclass(frozen=True)
class GroupProblem:
    """A stable sort of positions by their indices, which should lie in `range(len(bounds))`.

    An index outside it, or out of order where there is no `order`, is a ValueError on the CPU. On
    a GPU it sets `fault`, and the other outputs are still those of some indices that are in range.
    """

    what: str  # the function and its argument, for an error
    indices: View  # (positions,), of any integer dtype
    bounds: View  # (groups, 2), int64, row-major: where each index starts and stops, once sorted
    order: View | None  # (positions,), int64, dense: the positions by index; None if said to be so
    places: View | None  # likewise: the inverse of `order`
    fault: View  # (1,), bool

    @property
    def outputs(self) -> tuple[View, ...]:
        return only_views([self.bounds, self.order, self.places, self.fault])


@dataclass(frozen=True)
class TakeProblem:
    """out[p] = source[indices[p]], where an index counts through all the source's batch axes.

    With `bounds`, out[p] is instead the sum, in order, of source[indices[q]] for q in bounds[p].
    An index out of range is a ValueError on the CPU. On a GPU it reads as NaN, or -1 for integers.
    """

    what: str  # the function and its argument, for an error
    source: View  # (*batch, rows, columns)
    indices: View  # (positions,), of any integer dtype
    out: View  # (positions or groups, rows, columns); a sum is rounded to its dtype once
    bounds: View | None = None  # a GroupProblem's

    @property
    def outputs(self) -> tuple[View, ...]:
        return (self.out,)
