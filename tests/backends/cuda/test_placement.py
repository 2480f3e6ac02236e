"""The map's writes by index, and its negative strides, which no library's GPU arrays need have."""

from dataclasses import replace

import numpy as np
import pytest

from steelkit import _backends
from steelkit._frameworks.pytorch.arrays import TorchLibrary
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.graph import identity_graph
from steelkit._ir.problems import MapProblem, Placement


def flipped(view, axes):
    for axis in axes:
        both, (size, stride) = view.axes(), view.axes()[axis]
        both[axis] = size, -stride
        view = replace(view.narrow(axis, size - 1, 1), shape=view.shape).with_axes(both)
    return view


@pytest.mark.parametrize("columns", [1, 37, 64])
@pytest.mark.parametrize(("of_source", "of_target"), [((), ()), ((0,), (1,)), ((1,), (0,))])
def test_a_write_by_index_skips_row_minus_one(backend, rng, columns, of_source, of_target):
    if not backend.uses_triton:
        pytest.skip("for the GPU's kernels")
    values, rows = rng.standard_normal((5, columns), np.float32), np.array([7, -1, 0, 3, -1])
    want = np.zeros((9, columns), np.float32)
    slots, library = [backend.array(x) for x in (values, rows, want)], TorchLibrary()
    source, indices, target = (library.view(x, slot) for slot, x in enumerate(slots))
    source, target = flipped(source, of_source), flipped(target, of_target)
    first_row = target.narrow(0, 0, 1).broadcast_to(source.shape)
    placement = Placement(indices.insert_axis(1), target)
    problem = MapProblem.arranged(identity_graph([DType.float32]), [source], [first_row], placement)

    _backends.prepare([problem], [], library, library.device(slots[0]))(slots)

    np.flip(want, of_target)[rows[rows >= 0]] = np.flip(values, of_source)[rows >= 0]
    np.testing.assert_array_equal(slots[2].cpu().numpy(), want)
