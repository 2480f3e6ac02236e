"""Products of any format and schedule, stated straight on a Builder. No function has them all."""

import dataclasses

import numpy as np
import pytest

from steelkit import _backends
from steelkit._frameworks.numpy import NUMPY
from steelkit._frameworks.pytorch.arrays import TORCH
from steelkit._ir.dtypes import DType
from steelkit._ir.formats import MODES, Packed
from steelkit._ir.problems import GroupProblem, Groups, ProductProblem, Segments
from steelkit._runtime.builder import Builder, conversion
from support.numerics import sample, wide
from support.packed import exact_weights, sample_weights


@dataclasses.dataclass
class Weights:
    """Random (batch, k, n) matrices. `form` is their contiguous axis, and any Encoding."""

    form: tuple
    arrays: tuple
    values: np.ndarray  # in float64
    sizes: np.ndarray  # of the terms that a kernel may add apart

    @staticmethod
    def sample(rng, form, batch, k, n):
        along, *affine = form
        shape = (batch, n, k) if along == "k" else (batch, k, n)
        if affine:
            options = dict(zip(("bits", "group_size", "mode"), affine, strict=False))
            arrays = sample_weights(rng, shape, np.float32, **options)
            values, sizes = exact_weights(arrays, **options)
        else:
            arrays = (sample(rng, shape),)
            values, sizes = wide(arrays[0]), abs(wide(arrays[0]))
        if along == "k":
            arrays, values, sizes = tuple(x.mT for x in arrays), values.mT, sizes.mT
        return Weights(form, arrays, values, sizes)


def stated_product(backend, a, weights, out_shape, batch, schedule, *others):
    """The result, which starts as zeros. `schedule` gets the Builder and Views of the `others`."""
    if backend.library not in ("numpy", "torch"):
        pytest.skip("this library does not lend its memory")
    library, (along, *affine) = NUMPY if backend.library == "numpy" else TORCH, weights.form

    def solve(*slots):
        views = [library.view(array, slot) for slot, array in enumerate(slots)]
        builder, count = Builder("product", library, len(slots), None), 1 + len(weights.arrays)
        result = builder.result(out_shape, DType.float32)
        builder.clear(result)
        out, a, b, *factors = (
            x.broadcast_to((batch, *x.shape[-2:])) for x in (result, *views[:count])
        )
        rounding = conversion(DType.float32, DType.float32)
        problem = ProductProblem(
            a,
            b,
            out,
            DType.float32,
            rounding,
            (),
            b_format=Packed(encoding_of(*affine), along == "k", (*factors,)) if affine else None,
            schedule=schedule(builder, *views[count:]),
        )
        _, *temporaries = builder.allocations.values()
        device = library.device(slots[0])
        step = _backends.prepare([*builder.problems, problem], temporaries, library, device)
        array = library.allocator(out_shape, DType.float32, device)()
        step([*slots, array, *[None] * len(temporaries)])
        return array

    return backend.run(solve, a, *weights.arrays, *others)


def encoding_of(bits, group_size, mode="affine"):
    return MODES[mode]._replace(bits=bits, group_size=group_size)


def in_segments(axis, unit=1):
    return lambda builder, bounds: Segments(axis, bounds, unit)


def in_groups(axis, count, unit, is_sparse):
    """Of sorted indices."""

    def schedule(builder, indices):
        bounds = builder.temporary((indices.size if is_sparse else count, 2), DType.int64)
        groups = Groups(count, indices, bounds, builder.temporary((2,), DType.bool))
        builder.problems.append(GroupProblem("indices", indices, groups, None, None))
        return Segments(axis, bounds, unit, groups)

    return schedule
