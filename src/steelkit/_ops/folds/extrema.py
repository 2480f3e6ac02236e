"""argmax, argmin and minmax: reductions with a carry of two parts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from steelkit._ir.view import Iota, Operand, View
from steelkit._ops.folds import monoids
from steelkit._ops.folds.reductions import (
    Axes,
    Reduce,
    Reduction,
    axes_option,
    check_has_elements,
    reduced_axes,
)
from steelkit._ops.op import Parsed
from steelkit._runtime.builder import Builder, refuse_complex


@dataclass(frozen=True)
class Extremum(Reduction):
    axes: Axes
    keepdims: bool

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        a, axis, keepdims = given
        return [a], (axes_option(cls.name, axis), bool(keepdims)), None


class MinMax(Extremum, name="minmax"):
    def lower(self, builder: Builder, arrays: Sequence[View], operands: Sequence[Operand]) -> None:
        check_has_elements(builder, self.axes, arrays[0].shape)
        Reduce(monoids.both_extrema(arrays[0].dtype), self.axes, self.keepdims).lower(
            builder, (), arrays
        )


class ArgExtremum(Extremum):
    is_greatest: ClassVar[bool]

    def lower(self, builder: Builder, arrays: Sequence[View], operands: Sequence[Operand]) -> None:
        [a] = arrays
        refuse_complex(arrays)
        check_has_elements(builder, self.axes, a.shape)
        places = Iota.along(a.shape, reduced_axes(builder, self.axes, a.shape))
        stored = builder.library.index_dtype()
        if places.dtype.bits > stored.bits:
            raise ValueError(f"the places in shape {a.shape} do not fit {stored}; reduce fewer")
        monoid = monoids.place_of_extremum(a.dtype, self.is_greatest, places.dtype, stored)
        Reduce(monoid, self.axes, self.keepdims).lower(builder, (), [a, places])


class ArgMax(ArgExtremum, name="argmax"):
    is_greatest = True


class ArgMin(ArgExtremum, name="argmin"):
    is_greatest = False
