"""The Problems that calls state. Nothing is planned or run, and no array's memory is touched."""

import contextlib
from unittest import mock

from steelkit import _backends
from steelkit._runtime import program


@contextlib.contextmanager
def recorded_problems():
    recorded = []

    def record(problems, temporaries, library, device):
        recorded.extend(problems)
        return lambda slots: None

    with (
        mock.patch.object(_backends, "prepare", record),
        mock.patch.object(program, "_programs", {}),
    ):
        yield recorded
