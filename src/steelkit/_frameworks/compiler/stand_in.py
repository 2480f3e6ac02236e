"""The arrays that a compiled function sees. What is done to them goes to their Tracer."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from steelkit._frameworks import dispatch
from steelkit._frameworks.compiler.trees import are_same, is_array, leaves_of, map_leaves
from steelkit._ir.dtypes import DType, parse_dtype
from steelkit._ir.expr.symbols import as_symbols
from steelkit._ir.library import Library
from steelkit._ir.view import Shape
from steelkit._ops import checks
from steelkit._ops.indexing import Take, WrittenRows
from steelkit._ops.op import Call
from steelkit._ops.products.ops import Matmul
from steelkit._ops.rows.ops import Map

_NUMBERS = (bool, int, float, complex)

_NO_VALUES = (
    "compile: a stand-in has no values yet, so it cannot steer `if`, become a number, go to "
    "another library's functions, or index a captured array; use steelkit's functions, such as "
    "sk.math.where, and pass an array that is indexed or written as an argument"
)
LOST_WRITE = (
    "compile: a write would be lost, as it goes to a copy that `reshape` had to make; write to the "
    "array itself, or make that contiguous"
)


class Tracer(ABC):
    """It gives a meaning to the `value` of its stand-ins."""

    library: Library

    @abstractmethod
    def stand_in(self, array: Any) -> "StandIn":
        """For an array that the function captured, or a list of numbers."""

    @abstractmethod
    def call(self, call: Call) -> Any:
        """It gives stand-ins, even if it is on none."""

    @abstractmethod
    def subscript(self, x: "StandIn", key: tuple[Any, ...]) -> "StandIn":
        """NumPy's basic indexing. The key has one Ellipsis."""

    @abstractmethod
    def reshape(self, x: "StandIn", shape: Shape) -> "StandIn": ...

    @abstractmethod
    def permute(self, x: "StandIn", order: Shape) -> "StandIn": ...

    @abstractmethod
    def assign(self, x: "StandIn", y: "StandIn", rows: "StandIn | None" = None) -> None:
        """`x[...] = y` or `x[rows] = y`, where `y` has x's dtype, and the rows are WrittenRows."""

    @abstractmethod
    def draw_seed(self, first: Any, *others: Any) -> Any: ...

    def before_write(self, x: "StandIn") -> "StandIn":
        """Its values, for an operator whose result then takes their place."""
        return x

    def own(self, x: Any) -> "StandIn":
        if not isinstance(x, StandIn):
            return self.stand_in(x)
        if x.tracer is not self:
            _refuse_kept()
        return x


def _tracer_of(x: "StandIn") -> Tracer:
    if x.tracer is not dispatch.thread.tracer:
        _refuse_kept()
    return x.tracer  # type: ignore[no-any-return]


def _refuse_kept() -> NoReturn:
    raise TypeError(
        "compile: a stand-in is used outside the call that it belongs to, or on another thread; "
        "return it from the compiled function, in a tuple, list or dict"
    )


def run_user_code(function: Callable[..., Any], given: Any) -> Any:
    """`given` is the arguments and the keywords, with copies of the caller's lists and dicts."""
    before = map_leaves(_unchanged, given)
    found = function(*given[0], **given[1])
    for leaf in leaves_of(found):
        fields = () if is_array(leaf) else getattr(leaf, "__dict__", {}).values()
        if any(isinstance(x, StandIn) for x in fields):
            raise TypeError(
                f"compile: the function returned arrays in a {type(leaf).__name__}; return them in "
                "tuples, lists and dicts"
            )
    if not are_same(given, before):
        raise TypeError(
            "compile: the function changed a list or dict among its arguments, which its caller "
            "would not see; return the new arrays, or write into the old ones with x[...] = y"
        )
    return found


def mapped(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """`sk.map`, but Python's numbers are constants."""

    def on_symbols(*symbols: Any) -> Any:
        remaining = [*symbols]
        values = [x if type(x) in _NUMBERS else remaining.pop(0) for x in arguments]
        return function(*as_symbols(values))

    arrays = [x for x in arguments if type(x) not in _NUMBERS]
    return dispatch.call(Map, (on_symbols, arrays, None, None, True))


def _operated(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    result = mapped(function, arguments)
    for x in leaves_of(result):
        x.is_scalar = x.ndim == 0 and x.tracer.library.has_scalars
    return result


def _in_place(operate: Callable[[Any, Any], Any], x: "StandIn", other: Any) -> Any:
    old = _tracer_of(x).before_write(x)
    return _updated(x, operate(old, old if other is x else other))


def _operators(function: Callable[[Any, Any], Any]) -> tuple[Callable[..., Any], ...]:
    """The forward, the reflected and the in-place one."""

    def forward(self: "StandIn", other: Any) -> Any:
        return _operated(function, (self, other))

    def reflected(self: "StandIn", other: Any) -> Any:
        return _operated(function, (other, self))

    def in_place(self: "StandIn", other: Any) -> Any:
        return _in_place(forward, self, other)

    return forward, reflected, in_place


def _updated(x: "StandIn", result: "StandIn") -> "StandIn":
    if x.is_scalar or not x.tracer.library.is_mutable:
        return result
    if _rank(parse_dtype(result.dtype)) > _rank(parse_dtype(x.dtype)):
        raise TypeError(
            f"compile: an operator gives {result.dtype}, which cannot go back into {x.dtype} in "
            "place; write x = x + y for x += y"
        )
    x[...] = result
    return x


def _rank(dtype: DType) -> int:
    return dtype.is_integer + 2 * dtype.is_inexact + dtype.is_complex


def _unary(function: Callable[[Any], Any]) -> Callable[["StandIn"], Any]:
    return lambda self: _operated(function, (self,))


def _unchanged(x: Any) -> Any:
    return x


def _second(_: Any, y: Any) -> Any:
    return y


class StandIn:
    """An array of a compiled function. It has a shape and a dtype, but no values to read."""

    is_scalar = False  # as NumPy's, for which `x += y` makes a new one

    def __init__(self, tracer: Tracer, value: Any, shape: Shape, dtype: Any) -> None:
        self.tracer, self.value, self.shape, self.dtype = tracer, value, shape, dtype

    def __repr__(self) -> str:
        return f"StandIn(shape={self.shape}, dtype={self.dtype})"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("compile: an array with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["StandIn"]:
        return iter([self[at] for at in range(len(self))])

    # Views.

    def reshape(self, *shape: Any) -> "StandIn":
        given = shape[0] if len(shape) == 1 and isinstance(shape[0], (tuple, list)) else shape
        return _tracer_of(self).reshape(self, tuple(given))

    def swapaxes(self, first: int, second: int) -> "StandIn":
        order = [*range(self.ndim)]
        for axis in (first, second):
            if not -self.ndim <= axis < self.ndim:
                raise np.exceptions.AxisError(axis, self.ndim, f"swapaxes of shape {self.shape}")
        order[first], order[second] = order[second], order[first]
        return _tracer_of(self).permute(self, tuple(order))

    @property
    def T(self) -> "StandIn":
        return _tracer_of(self).permute(self, tuple(range(self.ndim))[::-1])

    @property
    def mT(self) -> "StandIn":
        return self.swapaxes(-1, -2)

    def astype(self, dtype: Any) -> "StandIn":
        """Always a copy, as in NumPy."""
        return dispatch.call(Map, (_unchanged, [self], dtype, None, True))  # type: ignore[no-any-return]

    def __copy__(self, *_: Any) -> "StandIn":
        return self.astype(self.dtype)

    __deepcopy__ = __copy__

    # Indexing.

    def __getitem__(self, key: Any) -> "StandIn":
        indices, basic = _split_key(key)
        x = _tracer_of(self).subscript(self, basic)
        x = x if indices is None else dispatch.call(Take, (x, indices))
        has_ellipsis = any(part is Ellipsis for part in leaves_of(key))
        if x.tracer.library.has_scalars and x.ndim == 0 and not has_ellipsis:
            x = x.astype(x.dtype)  # NumPy copies an element, so `x[0], x[1] = x[1], x[0]` swaps
            x.is_scalar = True
        return x

    def __setitem__(self, key: Any, y: Any) -> None:
        tracer, (indices, basic) = _tracer_of(self), _split_key(key)
        if not tracer.library.is_mutable:
            raise ValueError(
                f"compile: {tracer.library.name} arrays cannot be written in place; make the new "
                "array with sk.math.where, and return it"
            )
        x, rows = tracer.subscript(self, basic), None
        shape = x.shape
        if indices is not None:
            if not shape:
                raise ValueError(f"{WrittenRows.name}: x has no axis to index")
            rows = dispatch.call(WrittenRows, (indices, shape[0]))
            shape = (*rows.shape, *shape[1:])
        if not is_array(y):  # a number or a list, which a call puts beside one of its arrays
            beside = x if rows is None else rows.reshape(*rows.shape, *[1] * (x.ndim - 1))
            y = [y] if isinstance(y, complex) else y  # alone, it would get the indices' precision
            y = dispatch.call(Map, (_second, [beside, y], x.dtype, None, True))
        y = tracer.own(y)
        while y.ndim > len(shape) and y.shape[0] == 1:
            y = y[0]
        pairs = zip(y.shape[::-1], shape[::-1], strict=False)
        if y.ndim > len(shape) or any(size != 1 and size != wanted for size, wanted in pairs):
            raise ValueError(f"compile: an array of shape {y.shape} cannot be written to {shape}")
        # The copy also keeps the write from changing y. Fusion removes it where it cannot.
        tracer.assign(x, y.astype(x.dtype), rows)

    # Operators.

    __add__, __radd__, __iadd__ = _operators(operator.add)
    __sub__, __rsub__, __isub__ = _operators(operator.sub)
    __mul__, __rmul__, __imul__ = _operators(operator.mul)
    __truediv__, __rtruediv__, __itruediv__ = _operators(operator.truediv)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(operator.floordiv)
    __mod__, __rmod__, __imod__ = _operators(operator.mod)
    __pow__, __rpow__, __ipow__ = _operators(operator.pow)
    __lshift__, __rlshift__, __ilshift__ = _operators(operator.lshift)
    __rshift__, __rrshift__, __irshift__ = _operators(operator.rshift)
    __and__, __rand__, __iand__ = _operators(operator.and_)
    __or__, __ror__, __ior__ = _operators(operator.or_)
    __xor__, __rxor__, __ixor__ = _operators(operator.xor)
    __lt__, __gt__, _ = _operators(operator.lt)
    __le__, __ge__, _ = _operators(operator.le)
    __eq__, _, _ = _operators(operator.eq)
    __ne__, _, _ = _operators(operator.ne)
    __neg__, __pos__ = _unary(operator.neg), _unary(operator.pos)
    __abs__, __invert__ = _unary(operator.abs), _unary(operator.invert)
    del _

    def __matmul__(self, other: Any) -> Any:
        return _matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return _matmul(other, self)

    def __imatmul__(self, other: Any) -> Any:
        return _in_place(_matmul, self, other)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """NumPy's operators come here too. `captured += x` has an `out`."""
        [out] = options.pop("out", [None])[:1]
        if method != "__call__" or options:
            self._refuse_reading()
        result = _matmul(*inputs) if ufunc is np.matmul else _operated(ufunc, inputs)
        if out is None:
            return result
        _updated(_tracer_of(self).own(out), result)
        return out

    # What a stand-in cannot do.

    def _refuse_reading(self, *_: Any, **__: Any) -> NoReturn:
        _tracer_of(self)
        raise TypeError(_NO_VALUES)

    __bool__ = __int__ = __float__ = __complex__ = __index__ = __array__ = _refuse_reading
    item = tolist = _refuse_reading

    def __mlx_array__(self) -> NoReturn:
        """Without it, MLX would find `w == x` false."""
        raise TypeError(
            "compile: MLX's own functions and operators cannot take a stand-in; pass the other "
            "array as an argument, or use steelkit's functions"
        )

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"a stand-in of sk.compile has no `{name}`; it has a shape, a dtype, views, operators "
            "and `astype`, and goes into steelkit's functions, as in sk.sum(x)"
        )

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        """PyTorch's operators turn a TypeError into NotImplemented, and Python then asks ours."""
        name = getattr(function, "__name__", "")
        if name.startswith("__i") or (name.endswith("_") and not name.startswith("_")):
            raise ValueError("compile: to change a tensor in place, pass it as an argument")
        raise TypeError(_NO_VALUES)

    __hash__ = None  # type: ignore[assignment]


def _matmul(a: Any, b: Any) -> Any:
    return dispatch.call(Matmul, (a, b, None, (), "full", None, None))


def _split_key(key: Any) -> tuple[Any, tuple[Any, ...]]:
    """Any array of indices for the first axis, and the basic key that comes before taking them."""
    parts = key if isinstance(key, tuple) else (key,)
    indices = None
    if parts and not isinstance(parts[0], slice) and checks.is_array(parts[0]):
        indices, parts = parts[0], (slice(None), *parts[1:])
    for part in parts:
        is_integer = isinstance(part, (int, np.integer)) and not isinstance(part, bool)
        is_basic = part is None or part is Ellipsis or isinstance(part, slice)
        if not (is_basic or is_integer):
            raise IndexError(
                f"compile: a stand-in cannot be indexed by a {type(part).__name__} there; use "
                "integers, slices, None and ..., and an array only for the first axis"
            )
    return indices, parts if any(part is Ellipsis for part in parts) else (*parts, Ellipsis)
