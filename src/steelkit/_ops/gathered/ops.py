"""gather_mm, gather_qmm and segmented_mm, as products over segments.

In gather_mm the operand with the larger matrices is the *experts*, and stays where it is. The other
is the *tokens*, which are sorted by expert, so that all that share one are the rows of one product.
In gather_qmm the weights are always the experts.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.arrays import read
from steelkit._ir.expr.trace import Trace
from steelkit._ir.formats import Format
from steelkit._ir.problems import GroupProblem, Groups, ProductProblem, Segments, TakeProblem
from steelkit._ir.view import Operand, Shape, View, only_views
from steelkit._ops import checks
from steelkit._ops.op import Autocast, Broadcast, Equation, Op, Parsed, Shapes, Sizes, optional
from steelkit._ops.products.epilogues import (
    after_scaling,
    broadcast_operands,
    gives_tuple,
    result_dtypes,
    traced_epilogue,
    typed_epilogue,
)
from steelkit._ops.products.matrices import (
    batch_labels,
    check_factors,
    picked_batches,
    product_labels,
    rows_and_columns,
    with_batches_merged,
)
from steelkit._ops.products.ops import Matmul
from steelkit._ops.quantized.microscaled import GLOBAL_RANGE
from steelkit._ops.quantized.ops import QuantizedMatmul, QuantizedProduct
from steelkit._ops.quantized.weights import check_extras, parse_format
from steelkit._ops.tape.tape import write
from steelkit._runtime.builder import Builder, conversion, refuse_complex

# With more matrices than this for each position, groups are sparse. Most of a gradient is then
# zeros, so clearing all of it first costs little.
_MAX_DENSE_GROUPS = 4


class _Side(NamedTuple):
    """An operand of a gathered product."""

    matrices: View
    indices: View | None
    what: str  # the indices, in an error
    format: Format | None = None
    allow_int8: bool = False

    @property
    def picked_shape(self) -> Shape:
        return self.indices.shape if self.indices else self.matrices.shape[:-2]

    def as_factor(self, rearrange: Callable[[View], View]) -> tuple[View, Format | None]:
        """The `b` of a ProductProblem and its format, with their batch axes rearranged."""
        matrices, own = rearrange(self.matrices), self.format
        return matrices, own and own.with_arrays(*map(rearrange, own.arrays))

    def transpose(self) -> "_Side":
        return self._replace(matrices=self.matrices.transpose())


@contextlib.contextmanager
def _sums(
    builder: Builder,
    shape: Shape,
    natural: DType,
    epilogue: Trace | None,
    operands: Sequence[Operand],
    factor: View | None = None,
) -> Iterator[View]:
    """Where the products go. An epilogue is a map, as its operands are not in the sorted order."""
    refuse_complex(operands)
    results = [builder.result(shape, dtype) for dtype in result_dtypes(epilogue, None, natural)]
    builder.structure = epilogue.structure if epilogue else None
    if not (epilogue or factor):
        yield results[0]
        return
    operands, sums = (
        broadcast_operands(operands, results[0]),
        builder.temporary(shape, natural.widened),
    )
    graph = typed_epilogue(epilogue, sums.dtype, operands, results)
    yield sums
    graph, operands = after_scaling(graph, sums.dtype, operands, only_views([factor]))
    builder.map(graph, [sums, *operands], results)


@dataclass(frozen=True)
class GatherMM(Op, name="gather_mm"):
    sorted_indices: bool
    epilogue: Trace | None = None

    array_count, promoted = 4, 2
    autocast = Autocast.LOWER_PRECISION

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        a, b, lhs, rhs, sorted_indices, epilogue, operands = given
        options = bool(sorted_indices), traced_epilogue(cls.name, epilogue, operands)
        return [a, b, optional(lhs), optional(rhs), *operands], options, None

    def lower(self, builder: Builder, arrays: Sequence[Any], operands: Sequence[Operand]) -> None:
        a, b, lhs_indices, rhs_indices = arrays
        if not (lhs_indices or rhs_indices):  # as in MLX, this is matmul, and so may be complex
            Matmul(self.epilogue).lower(builder, (a, b), operands)
            return
        check_factors(a, b)
        left = _side(builder, "lhs_indices", a if a.rank > 1 else a.insert_axis(0), lhs_indices)
        right = _side(builder, "rhs_indices", b if b.rank > 1 else b.insert_axis(1), rhs_indices)
        shape = (*_common_batch(left, right), *rows_and_columns(a.shape, b.shape))
        natural = checks.float_result(builder, (a, b))
        with _sums(builder, shape, natural, self.epilogue, operands) as out:
            if out.size == 0 or a.shape[-1] == 0:
                builder.clear(out)
                return
            out = out if b.rank > 1 else out.insert_axis(-1)
            out = out if a.rank > 1 else out.insert_axis(-2)
            tokens, experts = left, right
            if out.shape[-2] > out.shape[-1]:
                tokens, experts, out = right.transpose(), left.transpose(), out.transpose()
            _lower_gathered(builder, tokens, experts, out, self.sorted_indices)

    def returns_tuple(self) -> bool:
        return gives_tuple(self.epilogue)

    def shapes(self, arrays: Shapes, operands: Shapes, broadcast: Broadcast) -> list[Sizes]:
        a, b, *indices = arrays
        return [(*broadcast(*picked_batches(a, b, indices)), *rows_and_columns(a, b))]

    def equation(self, arrays: Shapes, operands: Shapes, rank: int) -> Equation:
        batch, m, n = product_labels(arrays[0], arrays[1], rank)
        (of_a, of_b, *of_indices), result = batch_labels(batch, arrays[2:]), [*batch, *m, *n]
        factors = [*of_a, *m, None], [*of_b, None, *n]
        return Equation([*factors, *of_indices, *[result] * len(operands)], result)


@dataclass(frozen=True)
class GatherQMM(QuantizedProduct, name="gather_qmm"):
    """Its last array is the global scales."""

    sorted_indices: bool
    epilogue: Trace | None = None
    mode: str = "affine"
    allow_int8: bool = False

    array_count = 7

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        (
            x,
            w,
            scales,
            *others,
            transpose,
            sorted_indices,
            epilogue,
            operands,
            precision,
            of_format,
        ) = given
        (biases, _, _, global_scale), name = others, cls.name
        group_size, bits, mode = parse_format(name, *of_format)
        check_extras(name, mode, biases is not None, global_scale)
        traced = traced_epilogue(name, epilogue, operands)
        allow_int8 = checks.allows(name, precision, "int8")
        options = bool(transpose), bool(sorted_indices), traced, mode, allow_int8
        return [x, w, scales, *map(optional, others), *operands], (group_size, bits, *options), None

    def lower(self, builder: Builder, arrays: Sequence[Any], operands: Sequence[Operand]) -> None:
        x, (lhs_indices, rhs_indices, global_scale, *_) = arrays[0], (*arrays[4:], None)
        weights = self.checked_weights(*arrays[:4])
        natural = checks.float_result(builder, (x, *weights.floats))
        tokens = _side(builder, "lhs_indices", x if x.rank > 1 else x.insert_axis(0), lhs_indices)
        experts = _side(builder, "rhs_indices", weights.words, rhs_indices)
        factor = global_scale and _picked_scales(builder, global_scale, experts, min(x.rank, 2))
        if not (lhs_indices or rhs_indices):
            options = self.transpose, self.epilogue, self.mode, self.allow_int8
            op = QuantizedMatmul(self.group_size, self.bits, *options)
            op.lower_product(builder, x, weights, natural, operands, factor)
            return
        columns = self.columns(weights.factors[0].shape)
        shape = (*_common_batch(tokens, experts), *x.shape[-2:-1], columns)
        with _sums(builder, shape, natural, self.epilogue, operands, factor) as out:
            if out.size == 0 or x.shape[-1] == 0:
                builder.clear(out)
                return
            if not x.dtype.is_float:
                tokens = tokens._replace(matrices=builder.copied(tokens.matrices, natural.widened))
            matrices, b_format = self.as_factor(builder, weights, natural.widened)
            experts = experts._replace(
                matrices=matrices, format=b_format, allow_int8=self.allow_int8
            )
            out = out if x.rank > 1 else out.insert_axis(-2)
            _lower_gathered(builder, tokens, experts, out, self.sorted_indices)

    def returns_tuple(self) -> bool:
        return gives_tuple(self.epilogue)


def _picked_scales(builder: Builder, scales: View, experts: _Side, rank: int) -> View:
    """What each product is multiplied by, with so many more axes, of size 1."""
    batch = experts.matrices.shape[:-2]
    refuse_complex([scales])
    if scales.size != 1 and scales.shape != batch:
        raise ValueError(
            f"global_scale has shape {scales.shape}, but needs {batch}: one for each matrix of w"
        )
    scales = scales.with_axes([]) if scales.size == 1 else scales
    factors = builder.temporary(scales.shape, DType.float32)
    write(builder, [(factors, read(scales).to(factors.dtype) / GLOBAL_RANGE)])
    if experts.indices and factors.rank and experts.indices.size:
        flat = builder.flattened(experts.indices, experts.indices.rank)
        factors = _taken(builder, experts.what, factors.insert_axis(-1).insert_axis(-1), flat)
    shape = (*(experts.picked_shape if factors.rank else ()), *[1] * rank)
    return View.contiguous(factors.slot, factors.dtype, shape)


@dataclass(frozen=True)
class SegmentedMM(Op, name="segmented_mm"):
    array_count, promoted = 3, 2
    autocast = Autocast.LOWER_PRECISION

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        return [*given], (), None

    def lower(self, builder: Builder, arrays: Sequence[View], operands: Sequence[Operand]) -> None:
        a, b, segments = arrays
        if a.rank != 2 or b.rank != 2:
            raise ValueError(f"got shapes {a.shape} and {b.shape}, but each must have two axes")
        check_factors(a, b)
        _check_integers("segments", segments)
        if segments.shape[-1:] != (2,):
            raise ValueError(
                f"segments has shape {segments.shape}, but its last axis must be 2: "
                "a start and an end"
            )
        batch = segments.shape[:-1]
        out = builder.result((*batch, a.shape[0], b.shape[1]), checks.float_result(builder, (a, b)))
        if out.size == 0 or a.shape[1] == 0:
            builder.clear(out)
            return
        bounds, out = (builder.flattened(view, len(batch)) for view in (segments, out))
        builder.problems.append(_over_segments(a, b, out, Segments("k", bounds)))

    def shapes(self, arrays: Shapes, operands: Shapes, broadcast: Broadcast) -> list[Sizes]:
        a, b, segments = arrays
        return [(*segments[:-1], a[0], b[1])]

    def equation(self, arrays: Shapes, operands: Shapes, rank: int) -> Equation:
        batch = range(rank - 2)
        return Equation([["m", None], [None, "n"], [*batch, None]], [*batch, "m", "n"])


def _check_integers(what: str, view: View) -> None:
    if view.size and not view.dtype.is_integer:  # NumPy reads an empty list as float64
        raise ValueError(f"{what} is {view.dtype}, but must hold integers")


def _side(builder: Builder, what: str, matrices: View, indices: View | None) -> _Side:
    if indices:
        _check_integers(what, indices)
        if indices.size and 0 in matrices.shape[:-2]:
            raise ValueError(
                f"{what} has shape {indices.shape}, but its operand, of shape {matrices.shape}, "
                "has no matrix to pick"
            )
    return _Side(matrices, indices, f"{builder.name}: {what}")


def _common_batch(left: _Side, right: _Side) -> Shape:
    return checks.broadcast_shape(
        "the shapes of the indices (or of the batch, for an operand that has none)",
        [left.picked_shape, right.picked_shape],
    )


def _lower_batched(builder: Builder, tokens: _Side, experts: _Side, out: View) -> None:
    def over_batch(view: View) -> View:
        return view.broadcast_to((*out.shape[:-2], *view.shape[-2:]))

    indices, matrices = tokens.indices, tokens.matrices
    assert indices is not None
    flat = builder.flattened(indices, indices.rank)
    taken = _taken(builder, tokens.what, matrices, flat, _float_for(matrices, out))
    rows = View.contiguous(taken.slot, taken.dtype, (*indices.shape, *matrices.shape[-2:]))
    b, b_format = experts.as_factor(over_batch)
    product = replace(
        _product(over_batch(rows), b, out), b_format=b_format, allow_int8=experts.allow_int8
    )
    builder.problems.append(with_batches_merged(product))


def _lower_gathered(
    builder: Builder, tokens: _Side, experts: _Side, out: View, sorted_indices: bool
) -> None:
    if not experts.indices:
        _lower_batched(builder, tokens, experts, out)
        return
    batch, (unit, columns) = out.shape[:-2], out.shape[-2:]
    weights, b_format = experts.as_factor(lambda view: builder.flattened(view, view.rank - 2))
    # Broadcasting may repeat sorted indices out of order.
    in_order = sorted_indices and not tokens.indices and experts.indices.size == math.prod(batch)
    indices = builder.flattened(experts.indices.broadcast_to(batch), len(batch))
    sort = lower_groups(builder, experts.what, indices, weights.shape[0], in_order)

    rows = _rows_in_order(builder, tokens, out, sort.order)
    segments = Segments("m", sort.groups.bounds, unit, sort.groups)
    in_place = out.flattened(len(batch) + 1) if in_order else None
    products = in_place or builder.temporary((rows.shape[0], columns), out.dtype)
    product = _over_segments(rows, weights, products, segments)
    builder.problems.append(replace(product, b_format=b_format, allow_int8=experts.allow_int8))

    if sort.places:
        source = View.contiguous(products.slot, out.dtype, (indices.size, unit, columns))
        target = builder.flattened(out, len(batch))  # a result's batch needs no copy
        builder.problems.append(TakeProblem(experts.what, source, sort.places, target))
    elif not in_place:
        source = View.contiguous(products.slot, out.dtype, out.shape)
        builder.copy(source, out)


def lower_groups(
    builder: Builder, what: str, indices: View, count: int, in_order: bool = False
) -> GroupProblem:
    ranges = count if count <= _MAX_DENSE_GROUPS * indices.size else indices.size
    bounds = builder.temporary((ranges, 2), DType.int64)
    if in_order:
        groups = Groups(count, indices, bounds, builder.temporary((2,), DType.bool))
        problem = GroupProblem(what, indices, groups, None, None)
    else:
        keys, order, places = (builder.temporary(indices.shape, DType.int64) for _ in range(3))
        problem = GroupProblem(what, indices, Groups(count, keys, bounds, None), order, places)
    builder.problems.append(problem)
    return problem


def _rows_in_order(builder: Builder, tokens: _Side, out: View, order: View | None) -> View:
    """The tokens' matrices, one below the other."""
    matrices, batch = tokens.matrices, out.shape[:-2]
    if tokens.indices:
        assert order is not None
        as_matrices = tokens.indices.broadcast_to(batch).insert_axis(-1).insert_axis(-1)
        indices = builder.flattened(_taken(builder, tokens.what, as_matrices, order), 3)
        what = f"{tokens.what}, once sorted by the other indices,"  # as an error counts positions
        matrices = _taken(builder, what, matrices, indices, _float_for(matrices, out))
    else:
        matrices = matrices.broadcast_to((*batch, *matrices.shape[-2:]))
        matrices = _taken(builder, tokens.what, matrices, order) if order else matrices
    return builder.flattened(matrices, matrices.rank - 1)


def _float_for(tokens: View, out: View) -> DType:
    """Picked tokens are floats, so that a bad index can read as NaN."""
    return tokens.dtype if tokens.dtype.is_float else out.dtype.widened


def _taken(
    builder: Builder, what: str, source: View, indices: View, dtype: DType | None = None
) -> View:
    out = builder.temporary((*indices.shape, *source.shape[-2:]), (dtype or source.dtype).as_result)
    source = source.flattened(source.rank - 2) or source
    builder.problems.append(TakeProblem(what, source, indices, out))
    return out


def _over_segments(a: View, b: View, out: View, segments: Segments) -> ProductProblem:
    """The two arrays that have the segments' axis are given without the batch's."""
    count = segments.groups.count if segments.groups else segments.bounds.shape[0]
    a, b, out = (view.broadcast_to((count, *view.shape[-2:])) for view in (a, b, out))
    return _product(a, b, out, segments)


def _product(a: View, b: View, out: View, segments: Segments | None = None) -> ProductProblem:
    is_double = DType.float64 in (a.dtype, b.dtype, out.dtype)
    accumulator = DType.float64 if is_double else DType.float32
    rounding = conversion(accumulator, out.dtype)
    return ProductProblem(a, b, out, accumulator, rounding, (), schedule=segments)
