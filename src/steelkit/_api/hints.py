"""The types in public signatures. They tell a result's kind without importing its library.

In `f(a: ArrayLike[Kind]) -> Kind`, a framework's array sets Kind through a method that gives its
plain array type, so that a Parameter gives a Tensor. NumPy's arrays and lists leave Kind at its
default, an ndarray that claims neither their dtype nor their shape.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, SupportsIndex, TypeAlias

import numpy as np

from steelkit._ir.expr.symbols import Symbol

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from typing_extensions import TypeVar

    Kind = TypeVar("Kind", covariant=True, default=NDArray[Any])
else:  # `typing` has defaults from Python 3.13 on
    from typing import TypeVar

    Kind = TypeVar("Kind", covariant=True)


class TorchOrMlxArray(Protocol[Kind]):
    def rsqrt(self) -> Kind: ...


class JaxArray(Protocol[Kind]):
    def addressable_data(self, index: int) -> Kind: ...


Number: TypeAlias = float | np.generic
Numbers: TypeAlias = Number | np.ndarray | list[Any] | Sequence[float] | Sequence[Sequence[float]]

ArrayLike: TypeAlias = TorchOrMlxArray[Kind] | JaxArray[Kind] | Numbers
ArrayLikes: TypeAlias = ArrayLike[Kind] | tuple[ArrayLike[Kind], ...]
Out: TypeAlias = TorchOrMlxArray[Kind] | np.ndarray

Axes: TypeAlias = SupportsIndex | Sequence[SupportsIndex] | None
DTypeLike: TypeAlias = Any  # a name, or a dtype of any of the libraries
Precision: TypeAlias = Literal["full", "tf32"]
FloatMode: TypeAlias = Literal["mxfp4", "mxfp8", "nvfp4"]
Mode: TypeAlias = Literal["affine"] | FloatMode

Identity: TypeAlias = Number | tuple[Number, ...]
Value: TypeAlias = Symbol | Number | np.ndarray | list[Any]  # what `sk.math` takes
Function: TypeAlias = Callable[..., Any]  # of traced values
GivesValue: TypeAlias = Callable[..., Value]
GivesTuple: TypeAlias = Callable[..., tuple[Any, ...]]
