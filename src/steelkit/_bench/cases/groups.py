"""How a table of cases is written, and the groups that both devices have."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from steelkit._bench.arenas import Arena
from steelkit._bench.trials import Trial, rows, shapes
from steelkit._bench.trials.folds import along_axis, recurrence
from steelkit._ir.dtypes import DType

BF16, F16, F32, F64 = DType.bfloat16, DType.float16, DType.float32, DType.float64
LAYOUTS = ("nt", "nn", "tn", "tt")
FLOAT_MODES = ("mxfp4", "nvfp4", "mxfp8")


class Case(NamedTuple):
    family: str
    group: str
    build: Callable[[Arena], Trial]
    is_quick: bool


def group(
    family: str, name: str, trial: Callable[..., Trial], *cases: Sequence[Any], quick: int = 0
) -> list[Case]:
    """Each case is a trial's arguments. The first few are `quick`."""

    def case(number: int, arguments: Sequence[Any]) -> Case:
        return Case(family, name, lambda arena: trial(arena, *arguments), number < quick)

    return [case(*numbered) for numbered in enumerate(cases)]


def cube(side: int) -> tuple[int, int, int]:
    return side, side, side


def shape_groups(dtype: DType) -> list[Case]:
    small = [(dtype, name) for name in shapes.SMALL_CALLS]
    repeats = [(dtype, name, True) for name in ("matmul", "softmax", "matmul, both passes")]
    return [
        *group("shapes", "A growing cache", shapes.growing_cache, (dtype,)),
        *group("shapes", "A new shape at each call", shapes.small_call, *small),
        *group("shapes", "A new shape, against a repeated one", shapes.small_call, *repeats),
    ]


def row_groups(dtype: DType, name: str, sizes: Sequence[tuple[int, int]]) -> list[Case]:
    def cases(trains: bool) -> list[Any]:
        return [(dtype, shape, function, trains) for function in rows.NAMES for shape in sizes]

    return [
        *group("rows", name, rows.row_function, *cases(False)),
        *group("rows", f"{name}, both passes", rows.row_function, *cases(True)),
    ]


def _axes(height: int, width: int) -> list[tuple[tuple[int, ...], int]]:
    """Along rows, down columns, over all, and over a middle axis."""
    square = height, width
    return [(square, 1), (square, 0), ((height * width,), 0), ((64, height, width // 64), 1)]


def fold_groups(
    side: int, steps: tuple[int, int, int], dtypes: Sequence[DType], narrow: Sequence[Any]
) -> list[Case]:
    """The scans and reductions of a square, and a recurrence of the shape `steps`.

    `dtypes` are summed besides float32, and `narrow` has shapes of few columns, each with an axis.
    """
    square, odd, axes = (side, side), (side - 3, side + 5), _axes(side, side)

    def calls(name: str, places: Sequence[Any], dtype: DType = F32) -> list[tuple[Any, ...]]:
        return [(dtype, shape, name, axis) for shape, axis in places]

    awkward = [(odd, 1), (odd, 0), *narrow]
    # Each of these has as many bytes as the float32 input.
    others = [call for x in dtypes for call in calls("sum", _axes(side, side * 4 // x.itemsize), x)]
    by_rows = [(square, 1)]
    return [
        *group("scan", "cumsum", along_axis, *calls("cumsum", axes), quick=2),
        *group("scan", "cumsum, odd and narrow", along_axis, *calls("cumsum", awkward)),
        *group("scan", "cummax", along_axis, *calls("cummax", axes[:3])),
        *group("scan", "logcumsumexp", along_axis, *calls("logcumsumexp", axes[:2])),
        *group("scan", "Linear recurrence", recurrence, (F32, steps)),
        *group("reduce", "sum, max", along_axis, *calls("sum", axes), *calls("max", axes), quick=2),
        *group("reduce", "sum, odd and narrow", along_axis, *calls("sum", awkward)),
        *group(
            "reduce", "argmax, var", along_axis, *calls("argmax", by_rows), *calls("var", by_rows)
        ),
        *group("reduce", "sum, other dtypes", along_axis, *others),
        *group(
            "reduce",
            "softmax, logsumexp",
            along_axis,
            *calls("softmax", by_rows),
            *calls("logsumexp", by_rows),
        ),
    ]
