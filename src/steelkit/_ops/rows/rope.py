"""Rotary position embeddings: a map that makes a table of angles, and one that rotates by it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.arrays import read
from steelkit._ir.expr.expressions import Expression, apply
from steelkit._ir.view import Iota, Operand, View
from steelkit._ops import checks
from steelkit._ops.op import OMITTED, Broadcast, Equation, Op, Parsed, Shapes, Sizes, optional
from steelkit._ops.tape.tape import write
from steelkit._runtime.builder import Builder, refuse_complex

_WIDE = DType.float64  # in float32, the angle at position 100,000 would be off by 0.01


@dataclass(frozen=True)
class Rope(Op, name="rope"):
    """Its arrays are `a` and the freqs. Its operands are the offset, the scale and the base."""

    dims: int
    traditional: bool

    array_count = 2

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        a, dims, traditional, base, scale, offset, freqs = given
        if (base is None) == (freqs is None):
            raise ValueError(f"{cls.name}: give exactly one of base and freqs")
        base = OMITTED if base is None else checks.real(cls.name, "base", base)
        if isinstance(base, float) and not 0 < base < math.inf:
            raise ValueError(f"{cls.name}: base must be positive and finite, got {base}")
        inputs = [a, optional(freqs), offset, checks.real(cls.name, "scale", scale), base]
        return inputs, (checks.integer(cls.name, "dims", dims), bool(traditional)), None

    def lower(self, builder: Builder, arrays: Sequence[Any], operands: Sequence[Any]) -> None:
        (a, freqs), dims = arrays, self.dims
        refuse_complex([*arrays, *operands])
        self._check(a, freqs, operands[0])
        out = builder.result(a.shape, a.dtype.as_result)
        if out.size == 0:
            return
        angle, shape = self._angles(a, freqs, *operands)
        table = [builder.temporary(shape, a.dtype.widened) for _ in range(2)]
        write(builder, zip(table, (apply("cos", angle), apply("sin", angle)), strict=True))
        (x, y), targets = (read(part).widened() for part in self._pairs(a)), self._pairs(out)
        cos, sin = (read(each.broadcast_to(targets[0].shape)) for each in table)
        write(builder, zip(targets, (x * cos - y * sin, x * sin + y * cos), strict=True))
        if rest := a.shape[-1] - dims:
            builder.copy(a.narrow(-1, dims, rest), out.narrow(-1, dims, rest))

    def _check(self, a: View, freqs: View | None, offset: Operand) -> None:
        if not a.dtype.is_float or a.rank < 2:
            raise ValueError(
                f"a has dtype {a.dtype} and shape {a.shape}, but needs floats, with an axis of "
                "positions and then one of features"
            )
        if self.dims % 2 or not 0 < self.dims <= a.shape[-1]:
            raise ValueError(f"dims must be even, and from 2 to {a.shape[-1]}, got {self.dims}")
        if freqs and freqs.shape != (self.dims // 2,):
            raise ValueError(f"freqs has shape {freqs.shape}, but needs ({self.dims // 2},)")
        shape = offset.shape if isinstance(offset, View) else ()
        fits = shape in ((), (1,)) or (a.rank > 2 and shape == a.shape[:1])
        if not (fits and offset.dtype.is_integer):
            raise ValueError(
                f"offset has dtype {offset.dtype} and shape {shape}, but must be an integer, or "
                f"have one for each member of the batch, which is the first axis of {a.shape}"
            )

    def _angles(
        self, a: View, freqs: View | None, offset: Operand, scale: Operand, base: Operand
    ) -> tuple[Expression, Sizes]:
        """And their shape, which has size 1 where they repeat."""

        def padded(view: View, kept: int) -> View:
            while view.rank < a.rank:
                view = view.insert_axis(view.rank - kept)
            return view

        offset = padded(offset, 0) if isinstance(offset, View) else offset
        freqs = freqs and padded(freqs, 1)
        shapes = [x.shape for x in (offset, freqs) if isinstance(x, View)]
        own = (*[1] * (a.rank - 2), a.shape[-2], self.dims // 2)
        shape = checks.broadcast_shape("the shapes", [own, *shapes])

        def wide(operand: Operand) -> Expression:
            return read(operand.broadcast_to(shape)).to(_WIDE)

        position = (wide(Iota.along(shape, [a.rank - 2])) + wide(offset)) * wide(scale)
        if freqs:
            return position / wide(freqs), shape
        half = wide(Iota.constant(self.dims // 2, shape))
        exponent = -wide(Iota.along(shape, [a.rank - 1])) / half * apply("log", wide(base))
        return position * apply("exp", exponent), shape

    def _pairs(self, view: View) -> list[View]:
        """The first and the second members of the pairs that are rotated."""
        half = self.dims // 2
        if not self.traditional:
            return [view.narrow(-1, start, half) for start in (0, half)]
        axes = [*view.axes()[:-1], (half, 2 * view.strides[-1])]
        return [view.narrow(-1, start, 1).with_axes(axes) for start in (0, 1)]

    def shapes(self, arrays: Shapes, operands: Shapes, broadcast: Broadcast) -> list[Sizes]:
        return [arrays[0]]

    def equation(self, arrays: Shapes, operands: Shapes, rank: int) -> Equation:
        offset = [0] if rank > 2 else [None]
        return Equation([range(rank), [None], offset, (), ()], range(rank), [rank - 2, rank - 1])
