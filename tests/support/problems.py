"""The Problems that calls state. Nothing is planned or run, and no array's memory is touched."""

import contextlib
import dataclasses
from unittest import mock

from steelkit import _backends
from steelkit._ir.expr.graph import Graph
from steelkit._ir.problems import Fold
from steelkit._runtime import program
from steelkit._runtime.cache import Cache
from steelkit._sizes import deferred


def for_each_shape(item):
    """Problems or Plans on Sizes, as an argument of `deferred`, which then gets them with ints."""
    if type(item) is tuple:
        return tuple(map(for_each_shape, item))
    if type(item) in (list, dict):
        parts = tuple(item.items() if type(item) is dict else item)
        return deferred(type(item), for_each_shape(parts))
    if isinstance(item, Graph | Fold | type):
        return item
    if dataclasses.is_dataclass(item):
        parts = tuple(getattr(item, field.name) for field in dataclasses.fields(item))
        return deferred(type(item), *for_each_shape(parts))
    return deferred(type(item), *map(for_each_shape, item)) if hasattr(item, "_make") else item


@contextlib.contextmanager
def recorded_problems():
    recorded = []

    def record(problems, temporaries, library, device):
        return deferred(record_with_ints, for_each_shape(tuple(problems)))

    def record_with_ints(problems):
        recorded.extend(problems)
        return lambda slots: None

    with (
        mock.patch.object(_backends, "prepare", record),
        mock.patch.object(program, "_programs", Cache()),
    ):
        yield recorded
