"""The Problems that calls state. Nothing is planned or run, and no array's memory is touched."""

import contextlib
from unittest import mock

from steelkit import _backends
from steelkit._ir.problems import for_each_shape
from steelkit._runtime import program
from steelkit._runtime.cache import Cache
from steelkit._sizes import deferred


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
