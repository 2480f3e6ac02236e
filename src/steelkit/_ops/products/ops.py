"""matmul, addmm and block_masked_mm, as ProductProblems."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from steelkit._integers import ceil_div
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.symbols import cast
from steelkit._ir.expr.trace import Trace, trace
from steelkit._ir.problems import BlockMasks, ProductProblem
from steelkit._ir.view import AnyOperand, Operand, Shape, View, only_views
from steelkit._ops import checks
from steelkit._ops.products.complexes import state_complex_product
from steelkit._ops.products.epilogues import broadcast_operands, traced_epilogue, typed_epilogue
from steelkit._ops.products.matrices import check_factors, with_batches_merged
from steelkit._runtime.builder import Builder, has_complex, refuse_complex
from steelkit._runtime.program import call, optional

BLOCK_SIZES = (32, 64, 128)
_NO_OPERANDS, _FULL = (), "full"
_DEFAULT_OPTIONS: tuple[Hashable, ...] = (None, False, None)


def matmul(
    a: Any,
    b: Any,
    epilogue: Callable[..., Any] | None,
    operands: Any,
    precision: str,
    dtype: Any,
    out: Any,
) -> Any:
    if epilogue is None and operands is _NO_OPERANDS and precision is _FULL and dtype is None:
        options = _DEFAULT_OPTIONS  # checking them would add a third to a small call
    else:
        options = _options("matmul", epilogue, operands, precision, dtype)
    return call("matmul", state_product, (a, b), operands, options, out)


def block_masked_mm(
    a: Any,
    b: Any,
    block_size: Any,
    masks: Sequence[Any],
    epilogue: Callable[..., Any] | None,
    operands: Any,
    precision: str,
    dtype: Any,
    out: Any,
) -> Any:
    name = "block_masked_mm"
    options = _options(name, epilogue, operands, precision, dtype)
    options += (checks.integer(name, "block_size", block_size),)
    return call(name, state_product, (a, b, *map(optional, masks)), operands, options, out)


def _options(
    name: str, epilogue: Callable[..., Any] | None, operands: Any, precision: str, dtype: Any
) -> tuple[Hashable, ...]:
    traced = traced_epilogue(name, epilogue, operands)
    return traced, _allows_tf32(name, precision), checks.optional_dtype(name, dtype)


def addmm(
    c: Any, a: Any, b: Any, alpha: Any, beta: Any, precision: str, dtype: Any, out: Any
) -> Any:
    alpha, beta = checks.number("addmm", "alpha", alpha), checks.number("addmm", "beta", beta)
    options = (beta != 0, _allows_tf32("addmm", precision), checks.optional_dtype("addmm", dtype))
    return call("addmm", state_addmm, (a, b), (c, alpha, beta), options, out)


def _allows_tf32(name: str, precision: str) -> bool:
    if not isinstance(precision, str) or precision not in ("full", "tf32"):
        raise ValueError(f'{name}: precision must be "full" or "tf32", got {precision!r}')
    return precision == "tf32"


def state_addmm(
    builder: Builder,
    arrays: Sequence[View],
    operands: Sequence[Operand],
    reads_c: bool,
    allow_tf32: bool,
    dtype: DType | None,
) -> None:
    c, alpha, beta = operands
    checks.broadcast("c", c, _Shapes(*arrays).result, "the shape of a @ b")
    accumulator = checks.inexact_result(builder, arrays).widened
    addend = c.dtype if c.dtype.is_complex else accumulator.parts[0]
    if complexes := [view for view in only_views(operands) if view.dtype.is_complex]:
        dtype = dtype or checks.inexact_result(builder, [*arrays, *complexes])

    def scale_and_add(product: Any, alpha: Any, beta: Any, c: Any) -> Any:
        return alpha * product + beta * cast(c, addend)

    if reads_c:
        epilogue, operands = trace(scale_and_add, (None,) * 4), [alpha, beta, c]
    else:
        epilogue, operands = trace(lambda product, alpha: alpha * product, (None,) * 2), [alpha]
    state_product(builder, arrays, operands, epilogue, allow_tf32, dtype)


class _Shapes:
    """The shapes of a @ b, under NumPy's rules for batches and for 1-D operands."""

    def __init__(self, a: View, b: View) -> None:
        check_factors(a, b)
        self.has_m, self.has_n = a.rank > 1, b.rank > 1
        self.m, self.k = a.shape[-2:] if self.has_m else (1, a.shape[0])
        self.n = b.shape[-1] if self.has_n else 1
        self.batch = checks.broadcast_shape(
            f"in shapes {a.shape} and {b.shape}, the batches", [a.shape[:-2], b.shape[:-2]]
        )
        self.result = self.as_given("mn")

    def as_given(self, axes: str, block_size: int = 1) -> Shape:
        """The shape of an array over `axes` as the user has it: without a vector's missing axis."""
        sizes = (ceil_div(getattr(self, axis), block_size) for axis in axes if self._has(axis))
        return (*self.batch, *sizes)

    def as_matrices(self, axes: str, operand: AnyOperand) -> AnyOperand:
        """An array of the shape `as_given`, with any missing axis put back."""
        for position, axis in zip((-1, -2), reversed(axes), strict=True):
            if not self._has(axis):
                operand = operand.insert_axis(position)  # type: ignore[assignment]
        return operand

    def _has(self, axis: str) -> bool:
        return {"m": self.has_m, "n": self.has_n, "k": True}[axis]


def state_product(
    builder: Builder,
    arrays: Sequence[Any],
    operands: Sequence[Operand],
    epilogue: Trace | None,
    allow_tf32: bool,
    dtype: DType | None,
    block_size: int = 64,
) -> None:
    a, b, *masks = arrays
    shapes = _Shapes(a, b)
    natural = checks.inexact_result(builder, (a, b))
    masks = _block_masks(shapes, block_size, masks or [None] * 3)
    out = builder.result(shapes.result, dtype or natural)
    operands = broadcast_operands(operands, out)
    given = [a, b, out, *masks, *operands]
    if any(masks):
        refuse_complex(given)
    graph = typed_epilogue(epilogue, natural.widened, operands, out)
    if out.size == 0 or shapes.k == 0:
        builder.map(graph.given([0.0] * len(natural.parts)), operands, [out])
        return

    problem = ProductProblem(
        a=shapes.as_matrices("mk", a.broadcast_to(shapes.as_given("mk"))),
        b=shapes.as_matrices("kn", b.broadcast_to(shapes.as_given("kn"))),
        out=shapes.as_matrices("mn", out),
        accumulator=natural.parts[0].widened,
        epilogue=graph,
        operands=tuple(shapes.as_matrices("mn", operand) for operand in operands),
        schedule=BlockMasks(block_size, *masks) if any(masks) else None,
        allow_tf32=allow_tf32,
    )
    if has_complex(given):
        state_complex_product(builder, with_batches_merged(problem))
    else:
        builder.problems.append(with_batches_merged(problem))


def _block_masks(
    shapes: _Shapes, block_size: int, masks: Sequence[View | None]
) -> list[View | None]:
    if block_size not in BLOCK_SIZES:
        raise ValueError(f"block_size must be 32, 64 or 128, got {block_size}")

    def blocks(what: str, axes: str, mask: View) -> View:
        sizes = " x ".join(str(getattr(shapes, axis)) for axis in axes)
        meaning = f"the blocks of size {block_size} in {sizes} matrices, partial ones included"
        full = checks.broadcast(what, mask, shapes.as_given(axes, block_size), meaning)
        return shapes.as_matrices(axes, full)

    roles = (("mask_out", "mn"), ("mask_lhs", "mk"), ("mask_rhs", "kn"))
    return [mask and blocks(*role, mask) for role, mask in zip(roles, masks, strict=True)]
