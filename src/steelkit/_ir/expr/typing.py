"""From a Trace and the types of its arguments to a Graph.

Halves are widened to float32 on the way in. Python numbers are *weak*, as in NumPy 2: they take
the type of what they meet. Other values promote as in PyTorch. An integer constant that does not
fit that type is refused; with a run-time one, the result is the exact one, wrapped. Where integers
must become floats, they take the call's *default float*: its widest, and at least float32.

A complex value is two nodes, so a Graph takes and gives its real and imaginary parts.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from steelkit._ir.dtypes import DType, complex_of
from steelkit._ir.expr import complexes, lowerings
from steelkit._ir.expr.evaluate import convert
from steelkit._ir.expr.graph import Graph, Node
from steelkit._ir.expr.primitives import ALONG_ROWS, BITWISE, COMPARISONS, FLOATING, PRIMITIVES
from steelkit._ir.expr.trace import Trace, trace
from steelkit._ir.view import Operand, Scalar, View

_ON_BOOLS = {"maximum": "or", "multiply": "and", "minimum": "and"}
_DIVISIONS = {
    "floor_divide": (lowerings.integer_floor_divide, lowerings.float_floor_divide),
    "remainder": (lowerings.integer_remainder, lowerings.float_remainder),
    "truncated_remainder": (
        lowerings.integer_truncated_remainder,
        lowerings.float_truncated_remainder,
    ),
}
_SHIFTS = {"left_shift": lowerings.left_shift, "right_shift": lowerings.right_shift}
_EXTREMA = ("maximum", "minimum")
# Where wrapping an argument differs from wrapping the result.
_BY_VALUE = {*_EXTREMA, "power", *_DIVISIONS, *_SHIFTS}
_MAX_MULTIPLIED_FLOAT_POWER = 4  # each multiplication adds half an ulp
_COMPLEX_POWERS = range(-64, 65)
MAX_NODES = 30_000  # counting each time that one is made; an integer `**` makes hundreds


class Type(NamedTuple):
    dtype: DType
    weak: bool = False  # of a Python number, or of an array that JAX made from one


class Term(NamedTuple):
    """A node of the graph being built."""

    position: int
    type: Type


class Pair(NamedTuple):
    """The parts of a complex value: two Terms of one type, or those of a Python constant."""

    real: Any
    imag: Any

    @property
    def type(self) -> Type:
        return _as_complex(_type_of_value(self.real))


def type_of(operand: Operand) -> Type:
    return Type(
        operand.dtype,
        weak=isinstance(operand, Scalar) or (isinstance(operand, View) and operand.is_weak),
    )


def default_float(types: Sequence[Type]) -> DType:
    return DType.float64 if Type(DType.float64) in map(_component, types) else DType.float32


def _component(kind: Type) -> Type:
    return Type(kind.dtype.component, kind.weak)


def _as_complex(part: Type, least_float: DType = DType.float32) -> Type:
    return Type(complex_of(least_float if part.weak else part.dtype), part.weak)


def _category(dtype: DType) -> int:
    return 2 if dtype.is_float else int(dtype.is_integer)


def promote(first: Type, second: Type) -> Type:
    if first.dtype.is_complex or second.dtype.is_complex:
        return _as_complex(promote(_component(first), _component(second)))
    lower, higher = sorted((first, second), key=lambda t: (_category(t.dtype), not t.weak))
    if higher.weak and not lower.weak:
        return Type(DType.float32 if higher.dtype.is_float else higher.dtype)
    if lower.weak or _category(lower.dtype) < _category(higher.dtype):
        return higher
    narrow, wide = sorted((first.dtype, second.dtype), key=lambda dtype: dtype.bits)
    if narrow.is_signed == wide.is_signed or (wide.is_signed and wide.bits > narrow.bits):
        return Type(wide)
    if DType.uint64 in (narrow, wide):
        raise TypeError(f"no integer holds both {narrow} and {wide}; convert one with sk.math.cast")
    return Type(DType[f"int{2 * wide.bits}"])


def promote_all(types: Sequence[Type], least_float: DType) -> Type:
    """Where only a weak float makes the result one, that is `least_float`."""
    if any(kind.dtype.is_complex for kind in types):
        return _as_complex(promote_all([*map(_component, types)], least_float), least_float)
    kind = functools.reduce(promote, types)
    return Type(least_float) if kind == Type(DType.float32) and kind not in types else kind


class GraphBuilder:
    """Builds one Graph: declare `inputs`, `call` traces on them, and `finish`.

    The default float is `least_float`, unless an input is wider. In a *trial* the inputs' types
    may yet be widened, so nothing is refused for being too narrow.
    """

    def __init__(self, least_float: DType = DType.float32, is_trial: bool = False) -> None:
        self._float, self._is_trial = least_float, is_trial
        self._nodes: list[Node] = []
        self._positions: dict[str, int] = {}
        self._added = 0
        self.row_length: Term | None = None  # which is set if the function may reduce

    def inputs(self, types: Sequence[Type]) -> list[Any]:
        numbers = itertools.count()
        self._float = default_float([Type(self._float), *types])

        def declare(kind: Type) -> Term | Pair:
            if kind.dtype.is_complex:
                return Pair(declare(_component(kind)), declare(_component(kind)))
            return self._add(Node("input", kind.dtype, value=next(numbers)), kind.weak)

        terms = [*map(declare, types)]
        return [term if isinstance(term, Pair) else self._widen(term) for term in terms]

    def call(self, function: Trace, arguments: Sequence[Term]) -> list[Any]:
        """The function's results: Terms, Pairs, or Python numbers where it returned those."""
        return function.replay(arguments, self._apply)

    def finish(self, results: Sequence[Any], dtypes: Sequence[DType]) -> Graph:
        """The graph that gives `results`, cast to `dtypes`."""
        pairs = zip(results, dtypes, strict=True)
        outputs = [term.position for pair in pairs for term in self._cast_parts(*pair)]
        return Graph(tuple(self._nodes), ()).giving(outputs)

    def _add(self, node: Node, weak: bool = False) -> Term:
        self._added += 1
        if self._added > MAX_NODES:
            raise ValueError(
                f"a traced function may expand to at most {MAX_NODES:,} primitives; use fewer "
                "integer powers, divisions and complex operations, which take many each"
            )
        position = self._positions.setdefault(str(node), len(self._nodes))
        if position == len(self._nodes):
            self._nodes.append(node)
        return Term(position, Type(node.dtype, weak))

    def _cast(self, value: Any, dtype: DType, weak: bool = False) -> Term:
        if isinstance(value, Pair):
            value = self._as_real(value, dtype)
        if not isinstance(value, Term):
            return self._add(Node("constant", dtype, value=convert(value, dtype)), weak)
        if value.type.dtype is dtype:
            return Term(value.position, Type(dtype, weak))
        return self._add(Node("cast", dtype, (value.position,)), weak)

    def _cast_parts(self, value: Any, dtype: DType, weak: bool = False) -> Sequence[Term]:
        if not dtype.is_complex:
            return [self._cast(value, dtype, weak)]
        parts = value if isinstance(value, Pair) else (value, 0)
        return Pair(*(self._cast(part, dtype.component, weak) for part in parts))

    def _pair(self, real: Any, imag: Any) -> Pair:
        """A constant is not rounded until it meets a type."""
        if not (isinstance(real, Term) or isinstance(imag, Term)):
            return Pair(real, imag)
        kind = self.common_type([real, imag, 0.0])
        return Pair(self._cast(real, *kind), self._cast(imag, *kind))

    def _as_real(self, value: Pair, dtype: DType) -> Any:
        if dtype is DType.bool:
            return self._apply("not_equal", value, 0)
        imag = self._nodes[self._cast(value.imag, _type_of_value(value.imag).dtype).position]
        if imag != Node("constant", imag.dtype):
            raise ValueError(
                f"a complex value would lose its imaginary part as {dtype}; take x.real or "
                f"abs(x), or make the result {value.type.dtype}"
            )
        return value.real

    def _widen(self, term: Term) -> Term:
        dtype, weak = term.type
        return self._cast(term, DType.int64 if weak and dtype.is_integer else dtype.widened, weak)

    def _apply(self, op: str, *arguments: Any) -> Any:
        if op == "cast":
            parts = self._cast_parts(*arguments)
            return parts if isinstance(parts, Pair) else self._widen(*parts)
        if op == "complex":
            return self._pair(*arguments)
        if op == "lookup":
            return self._look_up(*arguments)
        if op.startswith("row_"):
            return self._along_row(op, *arguments)
        if op == "where":
            return self._where(self._cast(arguments[0], DType.bool), arguments[1:])
        if any(isinstance(argument, Pair) for argument in arguments):
            return self._apply_to_complex(op, arguments)
        if op in ("real", "conjugate"):
            return arguments[0]
        if op == "imag":
            return self._cast(0, *self.common_type(arguments))
        if op == "angle":
            return self._apply("atan2", 0, *arguments)
        if op in COMPARISONS:
            return self._compare(op, *arguments)
        kind = self.common_type(arguments)
        if op in ("floor", "rint") and not kind.dtype.is_float:
            return arguments[0]
        if op == "floating" or op in FLOATING:
            kind = self.common_type([*arguments, 0.0])
        if op == "floating":
            return self._cast(arguments[0], *kind)
        if kind.dtype is DType.bool and op not in BITWISE:
            return self._apply_to_bools(op, kind, arguments)
        if kind.dtype.is_float and (op in BITWISE or op in _SHIFTS):
            raise TypeError(
                f"the bitwise operation `{op}` takes integers or bools, not {kind.dtype}; "
                "put comparisons in parentheses, as in (x > 0) & (x < 1)"
            )
        if op in _BY_VALUE and kind.dtype.bits < 64 and _meets_weak_integer(kind, arguments):
            if op in _EXTREMA:
                return self._extremum(op, kind, arguments)
            widened = (self._cast(argument, DType.int64) for argument in arguments)
            return self._cast(self._apply(op, *widened), *kind)
        if op in _DIVISIONS:
            return self._lower(_DIVISIONS[op][kind.dtype.is_float], kind, arguments)
        if op in _SHIFTS:
            return self._lower(_SHIFTS[op], kind, arguments, kind.dtype.bits)
        if op == "power":
            return self._power(kind, *arguments)
        return self._primitive(op, kind, arguments)

    def _along_row(self, op: str, value: Any) -> Any:
        """Integers are added in 64 bits. A number is no longer weak once it is reduced."""
        if self.row_length is None:
            raise TypeError(
                "sk.math's sum, mean, max, min and logsumexp reduce along a row, so only the "
                "function of sk.rowwise can call them, or a recurrence's step with row_axis="
            )
        if op in ("row_mean", "row_centre"):
            total = self._along_row("row_sum" if op == "row_mean" else "row_pivot", value)
            return self._apply("divide", total, self.row_length)
        dtype, weak = self.common_type([value])
        if dtype.is_complex and ALONG_ROWS[op] != "add":
            raise TypeError("complex values have no max or min along a row; take x.real or abs(x)")
        if weak and dtype.is_inexact:
            dtype = complex_of(self._float) if dtype.is_complex else self._float
        if ALONG_ROWS[op] == "add" and not dtype.is_inexact and dtype is not DType.uint64:
            dtype = DType.int64
        carried = DType.uint8 if dtype is DType.bool else dtype
        found = [
            self._add(Node(op, x.type.dtype, (x.position,)))
            for x in self._cast_parts(value, carried)
        ]
        return Pair(*found) if dtype.is_complex else self._cast(found[0], dtype)

    def common_type(self, values: Sequence[Any]) -> Type:
        """The type that Terms and Python numbers promote to."""
        return promote_all([*map(_type_of_value, values)], self._float)

    def _where(self, condition: Term, branches: Sequence[Any]) -> Any:
        kind = self.common_type(branches)
        if not kind.dtype.is_complex:
            return self._primitive("where", kind, branches, condition)
        by_part = zip(*(self._cast_parts(branch, *kind) for branch in branches), strict=True)
        return Pair(*(self._where(condition, parts) for parts in by_part))

    def _apply_to_complex(self, op: str, arguments: Sequence[Any]) -> Any:
        dtype, weak = self.common_type(arguments)
        rule, arguments = _complex_rule(op, arguments)
        values = [
            self._cast_parts(x, dtype if isinstance(x, Pair) else dtype.component)
            for x in arguments
        ]
        traced = trace(
            lambda *symbols: rule(*(complexes.Complex(*parts) for parts in symbols)),
            tuple(map(len, values)),
        )
        results = self.call(traced, [part for value in values for part in value])
        if traced.structure is None:
            return results[0]
        return self._cast_parts(Pair(*results), dtype, weak)

    def _extremum(self, op: str, kind: Type, arguments: Sequence[Any]) -> Term:
        """With a weak integer. Only that one, which a whole tile shares, takes 64 bits."""
        strong, weak = sorted(arguments, key=lambda term: term.type.weak)
        lowest, highest = kind.dtype.limits
        nearest = self._apply("minimum", self._apply("maximum", weak, lowest), highest)
        excess = self._apply("subtract", self._apply(op, weak, nearest), nearest)
        return self._primitive("add", kind, [self._primitive(op, kind, [strong, nearest]), excess])

    def _look_up(self, array: Term, *indices: Any) -> Term:
        position = array.position
        if self._nodes[position].op == "cast":  # of halves: only the element is to be widened
            [position] = self._nodes[position].arguments
        places = [self._index(position, axis, index).position for axis, index in enumerate(indices)]
        element = Node("lookup", self._nodes[position].dtype, (position, *places))
        return self._widen(self._add(element))

    def _index(self, array: int, axis: int, index: Any) -> Term:
        dtype = _type_of_value(index).dtype
        if not dtype.is_integer:
            raise TypeError(
                f"an operand's index must be an integer, not {dtype}; divide with // rather than "
                "/, or write sk.math.cast(index, np.int32)"
            )
        kind = Type(
            dtype if dtype is DType.uint64 else promote(Type(dtype), Type(DType.int32)).dtype
        )
        size = self._add(Node("size", DType.int32, (array,), axis))
        return self._cast(self._lower(lowerings.index_in_range, kind, [index, size]), DType.int32)

    def _apply_to_bools(self, op: str, kind: Type, arguments: Sequence[Any]) -> Any:
        if op in _ON_BOOLS:
            return self._primitive(_ON_BOOLS[op], kind, arguments)
        if op == "absolute":
            return arguments[0]
        if op == "add" or self._is_trial:
            return self._apply(op, *(self._cast(x, DType.int64, kind.weak) for x in arguments))
        raise TypeError(f"`{op}` is not defined on bools; use ^ or ~, or sk.math.cast them first")

    def _compare(self, op: str, *arguments: Any) -> Term:
        """Integers are compared by value, even with a weak one that does not fit their type."""
        dtypes = [term.type.dtype for term in arguments if isinstance(term, Term)]
        if DType.uint64 in dtypes and any(dtype.is_signed for dtype in dtypes):
            return self._compare_across_signs(op, *arguments)
        if all(dtype.is_integer for dtype in dtypes):  # as a float32, 10**9 + 1 would equal 1e9
            arguments = tuple(int(x) if type(x) is float and x % 1 == 0 else x for x in arguments)
        kind = self.common_type(arguments)
        if kind.dtype.is_integer:
            if any(_overflows(argument, kind.dtype) for argument in arguments):
                # Every value of the type is on the same side of that number as 0 is.
                numbers = (0 if isinstance(argument, Term) else argument for argument in arguments)
                return self._cast(bool(PRIMITIVES[op](*map(float, numbers))), DType.bool)
            kind = functools.reduce(promote, map(Type, dtypes), Type(kind.dtype))
        positions = tuple(self._cast(argument, kind.dtype).position for argument in arguments)
        return self._add(Node(op, DType.bool, positions))

    def _compare_across_signs(self, op: str, *arguments: Term) -> Term:
        """No type holds both, but a negative number compares with any uint64 as -1 does with 0."""
        [signed] = (term for term in arguments if term.type.dtype.is_signed)
        if_negative = bool(PRIMITIVES[op](*(-(term is signed) for term in arguments)))
        unsigned = self._compare(op, *(self._cast(term, DType.uint64) for term in arguments))
        is_negative = self._compare("less", signed, 0)
        return self._primitive("where", Type(DType.bool), [if_negative, unsigned], is_negative)

    def _power(self, kind: Type, base: Any, exponent: Any) -> Term:
        if not isinstance(exponent, Term) and exponent >= 1 and exponent % 1 == 0:
            limit = _MAX_MULTIPLIED_FLOAT_POWER if kind.dtype.is_float else kind.dtype.bits
            if exponent <= limit:
                return self._lower(lowerings.whole_power, kind, [base], int(exponent))
        if not kind.dtype.is_float:
            return self._lower(lowerings.integer_power, kind, [base, exponent], kind.dtype.bits)
        if not isinstance(exponent, Term) and exponent == 0.5:
            return self._primitive("sqrt", kind, [base])
        return self._primitive("pow", kind, [base, exponent])

    def _lower(
        self, lowering: Callable[..., Any], kind: Type, arguments: Sequence[Any], *constants: int
    ) -> Term:
        traced = trace(lambda *symbols: lowering(*symbols, *constants), (None,) * len(arguments))
        [result] = self.call(traced, self._unify(kind, arguments))
        return self._cast(result, *kind)

    def _primitive(self, op: str, kind: Type, arguments: Sequence[Any], *leading: Term) -> Term:
        positions = tuple(term.position for term in (*leading, *self._unify(kind, arguments)))
        return self._add(Node(op, kind.dtype, positions), kind.weak)

    def _unify(self, kind: Type, arguments: Sequence[Any]) -> list[Term]:
        for argument in arguments:
            if _overflows(argument, kind.dtype) and not self._is_trial:
                raise ValueError(
                    f"the constant {argument} does not fit {kind.dtype}; "
                    "widen the other value with sk.math.cast"
                )
        return [self._cast(argument, *kind) for argument in arguments]


def _complex_rule(op: str, arguments: Sequence[Any]) -> tuple[Callable[..., Any], Sequence[Any]]:
    """The rule for an operation, and the arguments that it takes."""
    if op in complexes.RULES:
        return complexes.RULES[op], arguments
    if op == "power" and (exponent := arguments[1]) in _COMPLEX_POWERS:
        return functools.partial(complexes.whole_power, exponent=int(exponent)), arguments[:1]
    raise TypeError(
        f"`{op}` is not defined on these complex values; use + - * /, ** with a constant whole "
        "number up to 64, == !=, abs, x.real, x.imag, x.conj(), np.angle, or sk.math's where, "
        "maximum, minimum, exp, expm1, log and sqrt"
    )


def _type_of_value(value: Any) -> Type:
    if isinstance(value, Term | Pair):
        return value.type
    if isinstance(value, float):
        return Type(DType.float64, weak=True)
    return Type(DType.bool if isinstance(value, bool) else DType.int64, weak=True)


def _meets_weak_integer(kind: Type, values: Sequence[Any]) -> bool:
    """Whether a value is only known at run time, and may turn out not to fit an integer `kind`."""
    weak = Type(DType.int64, weak=True)
    return kind.dtype.is_integer and any(isinstance(x, Term) and x.type == weak for x in values)


def _overflows(value: Any, dtype: DType) -> bool:
    lowest, highest = dtype.limits
    return dtype.is_integer and isinstance(value, int) and not lowest <= value <= highest


def result_types(
    function: Trace,
    inputs: Sequence[Type],
    least_float: DType = DType.float32,
    is_trial: bool = False,
) -> list[Type]:
    builder = GraphBuilder(least_float, is_trial)
    return [builder.common_type([x]) for x in builder.call(function, builder.inputs(inputs))]


def specialise(
    function: Trace,
    inputs: Sequence[Type],
    outputs: Sequence[DType],
    least_float: DType = DType.float32,
) -> Graph:
    """The Graph of a function that takes `inputs`, with its results cast to `outputs`."""
    builder = GraphBuilder(least_float)
    return builder.finish(builder.call(function, builder.inputs(inputs)), outputs)
