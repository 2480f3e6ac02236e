"""Running a function compiled and uncompiled, where it may write to its arguments."""

import numpy as np

import steelkit as sk
from support.backends import flatten


def run_both(backend, function, *arguments):
    """Compiled on the back end, and as it is on NumPy. Each gives its results and arguments."""
    theirs, ours = [x.copy() for x in arguments], [backend.array(x.copy()) for x in arguments]
    found, wanted = sk.compile(function)(*ours), function(*theirs)
    found, wanted = (flatten([() if x is None else x]) for x in (found, wanted))
    return tuple(map(backend.numpy, [*found, *ours])), (*wanted, *theirs)


def assert_same(found, wanted):
    for ours, theirs in zip(flatten([found]), flatten([wanted]), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        wide = np.complex128 if ours.dtype.kind not in "biu" else ours.dtype
        np.testing.assert_array_equal(ours.astype(wide), theirs.astype(wide))
