"""Arguments that NumPy reads for us: sequences, and objects with `__array__`."""

import array
from collections import deque

import numpy as np
import pytest
import torch

import steelkit as sk

MASKED = np.ma.array([1.0, 100.0], mask=[False, True])


class Holder:
    """As a variable of a netCDF file is."""

    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values


HIDDEN_MASKS = {
    "list": [MASKED, MASKED],
    "nested": ([np.ones(2)], [MASKED]),
    "deque": deque([MASKED]),
    "element": [1.0, np.ma.masked],
    "holder": Holder(MASKED),
    "list of holders": [Holder(np.ones(2)), Holder(MASKED)],
}


@pytest.mark.parametrize("name", HIDDEN_MASKS)
def test_a_mask_is_never_dropped(name):
    with pytest.raises(TypeError, match=r"^sum: the mask of a numpy\.ma array would be ignored"):
        sk.sum(HIDDEN_MASKS[name])


def test_no_sequence_hides_a_frameworks_arrays():
    with pytest.raises(TypeError, match=r"^sum: got a deque of PyTorch arrays"):
        sk.sum([deque([torch.ones(2)])])


def test_all_else_that_numpy_reads_is_taken():
    row = np.array([1, 2])
    grid = memoryview(np.array([[1, 2]]))
    for argument in (range(3), array.array("q", row), grid, deque([row]), [Holder(row)]):
        assert sk.sum(argument) == 3
