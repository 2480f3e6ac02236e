"""Sorting indices, and taking matrices by them."""

from dataclasses import dataclass

from steelkit._ir.view import Scalar, View, only_views


@dataclass(frozen=True)
class Groups:
    """The positions that share each index, as ranges of the sorted `keys`.

    There is a range for each index, unless indices far outnumber positions. The groups are then
    *sparse*: there are as many ranges as positions, and one that is not empty belongs to the index
    at its start. So their cost never grows with the number of indices.

    On a GPU a key may be *void*: out of range. It is in no range, unless the keys were only said to
    be sorted. Then it may be a hole in one, and the other keys may fall; `faults` says which.
    """

    count: int  # an index should lie in range(count)
    keys: View  # (positions,), of any integer dtype
    bounds: View  # (count or positions, 2), int64, row-major: a start and a stop
    faults: View | None  # (2,), bool: whether a key falls, and whether a range has a hole

    @property
    def is_sparse(self) -> bool:
        return self.bounds.shape[0] != self.count


@dataclass(frozen=True)
class GroupProblem:
    """A stable sort of positions by their indices, with void ones last.

    An index out of range, or out of order where there is no `order`, is a ValueError on the CPU.
    """

    what: str  # the function and its argument, for an error
    indices: View  # (positions,), of any integer dtype
    groups: Groups  # without an `order`, their keys are the indices; else int64 and dense
    order: View | None  # (positions,), int64, dense: the positions by index; None if said to be so
    places: View | None  # likewise: the inverse of `order`

    @property
    def outputs(self) -> tuple[View, ...]:
        keys = self.groups.keys if self.order else None
        return only_views([keys, self.groups.bounds, self.groups.faults, self.order, self.places])


@dataclass(frozen=True)
class TakeProblem:
    """out[p] = source[indices[p]], where an index counts through all the source's batch axes.

    With `groups`, out[p] is instead the sum, in order, of source[indices[q]] for q in the range of
    p. If they are sparse, the matrices that have no range are not written.

    An index out of range is a ValueError on the CPU. On a GPU it reads as NaN, or -1 for integers.
    """

    what: str  # the function and its argument, for an error
    source: View  # (*batch, rows, columns)
    indices: View  # (positions,), of any integer dtype
    out: View  # (positions or groups, rows, columns); values are converted to its dtype once
    groups: Groups | None = None  # that a sort made

    @property
    def outputs(self) -> tuple[View, ...]:
        return (self.out,)


@dataclass(frozen=True)
class TargetProblem:
    """On the CPU, a ValueError unless each target is below `classes`, or is the ignored one.

    With none to ignore, the targets are indices, and may also count back from the end. If they
    `are_bounds`, they may not, and none may be less than the one before.

    A GPU cannot raise without waiting, so it does nothing. The loss is NaN for such a target.
    """

    what: str  # in the error
    targets: View  # of one axis
    classes: int
    ignored: Scalar | None
    are_bounds: bool = False

    @property
    def outputs(self) -> tuple[View, ...]:
        return ()
