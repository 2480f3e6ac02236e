"""Random user functions. Each can be traced, and can be estimated without steelkit's tracer."""

import operator
from typing import NamedTuple

import numpy as np
import torch
from support.numerics import HALVES, INTEGERS, epsilon, is_float
from support.references import APPROXIMATION_ERROR

import steelkit as sk
from fuzz.estimates import Estimate, cast, exact, magnitude, open_where, through, traced

MATH_EPSILONS = 8  # the 6 ulps of `sk.math`, and the reference's own
BOOL, FLOAT32 = np.dtype(np.bool), np.dtype(np.float32)


class Operation(NamedTuple):
    function: object
    takes: str  # "real" (it makes a float of an integer), "float", "number", "integer" or "bool"
    arity: int = 1
    reference: object = None  # by default the function itself
    epsilons: float = 0
    more_error: object = None  # from the arguments' Estimates, where `through` falls short


def _erf(x):
    return torch.erf(torch.from_numpy(np.array(x, np.float64, order="C"))).numpy().astype(x.dtype)


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _gated(gate):
    return lambda x: np.where(x == -np.inf, 0, x * gate(x))


def _gelu_gate(x):
    return (1 + _erf(x / np.sqrt(x.dtype.type(2)))) / 2


def _gelu_tanh_gate(x):
    return _sigmoid(np.sqrt(x.dtype.type(8) / np.pi) * (x + 0.044715 * x**3))


def cube(x):
    return x**3


def _pole_at_zero(*arguments):
    return open_where(abs(arguments[-1].value) <= arguments[-1].error, 0)


def _jumps(x, y):
    quotient = through(np.floor_divide, [x, y], x.dtype)
    return open_where(quotient.error > 0, _pole_at_zero(y))


def _turns(*arguments):
    """For a function that is not monotonic, and whose slopes are under 1.2."""
    return 1.2 * sum(x.error for x in arguments)


def _cancels(*arguments):
    """For a function that is only as accurate as its last argument is large."""
    x = arguments[-1]
    return _turns(x) + MATH_EPSILONS * epsilon(x.dtype) * (magnitude(x.value) + 1)


def _math(name, reference=None, more_error=None, arity=1):
    reference = reference or getattr(np, name)
    return Operation(getattr(sk.math, name), "real", arity, reference, MATH_EPSILONS, more_error)


ARITHMETIC = [
    *(Operation(f, "number", 2, epsilons=1) for f in (operator.add, operator.sub, operator.mul)),
    Operation(operator.truediv, "real", 2, epsilons=2, more_error=_pole_at_zero),
    Operation(sk.math.maximum, "number", 2, np.maximum),
    Operation(sk.math.minimum, "number", 2, np.minimum),
    Operation(operator.neg, "number"),
    Operation(abs, "number"),
    Operation(np.square, "number", epsilons=1),
    Operation(sk.math.floor, "number", 1, lambda x: np.floor(x) if is_float(x.dtype) else x),
    Operation(sk.math.relu, "number", 1, lambda x: np.maximum(x, 0)),
]
MATH = [
    *map(_math, ("exp", "exp2", "expm1", "log", "log1p", "sqrt", "tanh")),
    _math("sin", more_error=_turns),
    _math("cos", more_error=_turns),
    _math("rsqrt", lambda x: 1 / np.sqrt(x), _pole_at_zero),
    _math("erf", _erf),
    _math("sigmoid", _sigmoid),
    _math("silu", _gated(_sigmoid), _cancels),
    _math("gelu", _gated(_gelu_gate), _cancels),
    _math("gelu_tanh", _gated(_gelu_tanh_gate), _cancels),
    _math("softplus", lambda x: np.logaddexp(x, 0)),
    _math("logaddexp", more_error=_cancels, arity=2),
    Operation(np.hypot, "real", 2, epsilons=MATH_EPSILONS, more_error=_turns),
    Operation(operator.mod, "float", 2, epsilons=1, more_error=_jumps),
    Operation(cube, "float", epsilons=2),
]
ON_INTEGERS = [
    Operation(function, "integer", 2)
    for function in (
        *(operator.floordiv, operator.mod, operator.lshift, operator.rshift),
        *(operator.and_, operator.or_, operator.xor),
    )
] + [Operation(operator.invert, "integer")]
COMPARISONS = [
    *(Operation(f, "number", 2) for f in (operator.lt, operator.le, operator.gt, operator.ge)),
    *(Operation(f, "integer", 2) for f in (operator.eq, operator.ne)),
]
LOGIC = [Operation(f, "bool", 2) for f in (operator.and_, operator.or_, operator.xor)]


class Argument(NamedTuple):
    position: int
    dtype: np.dtype
    is_weak: bool = False

    def __str__(self):
        return f"x{self.position}"

    def compute(self, values):
        return values[self.position]

    def estimate(self, values, approximates):
        value = values[self.position]
        return (value if isinstance(value, Estimate) else exact(value))._replace(dtype=self.dtype)


class Constant(NamedTuple):
    value: float
    is_weak = True
    dtype = property(lambda self: np.asarray(self.value).dtype)

    def __str__(self):
        return str(self.value)

    def compute(self, values):
        return self.value

    def estimate(self, values, approximates):
        return exact(self.value)


class Cast(NamedTuple):
    argument: object
    target: type
    is_weak = False
    dtype = property(lambda self: FLOAT32 if self.target in HALVES else np.dtype(self.target))

    def __str__(self):
        return f"cast({self.argument}, {np.dtype(self.target)})"

    def compute(self, values):
        return sk.math.cast(self.argument.compute(values), self.target)

    def estimate(self, values, approximates):
        return traced(cast(self.argument.estimate(values, approximates), self.target))


class Where(NamedTuple):
    condition: object
    branches: tuple
    dtype: np.dtype
    is_weak = False

    def __str__(self):
        return f"where({self.condition}, {self.branches[0]}, {self.branches[1]})"

    def compute(self, values):
        return sk.math.where(*(x.compute(values) for x in (self.condition, *self.branches)))

    def estimate(self, values, approximates):
        condition = self.condition.estimate(values, approximates)
        x, y = (cast(x.estimate(values, approximates), self.dtype) for x in self.branches)
        error = np.where(condition.value, x.error, y.error) + condition.error
        return Estimate(np.where(condition.value, x.value, y.value), error, self.dtype)


class Applied(NamedTuple):
    operation: Operation
    arguments: tuple
    common: np.dtype  # of the arguments, once promoted
    is_weak = False
    dtype = property(lambda self: BOOL if self.operation in COMPARISONS else self.common)

    def __str__(self):
        return f"{self.operation.function.__name__}({', '.join(map(str, self.arguments))})"

    def compute(self, values):
        return self.operation.function(*(x.compute(values) for x in self.arguments))

    def estimate(self, values, approximates):
        function, takes, _, reference, epsilons, more_error = self.operation
        arguments = [cast(x.estimate(values, approximates), self.common) for x in self.arguments]
        if approximates and takes == "real" and self.common == FLOAT32:
            epsilons += APPROXIMATION_ERROR / epsilon(FLOAT32)
        result = through(reference or function, arguments, self.dtype, epsilons)
        return result._replace(error=result.error + (more_error or _no_more)(*arguments))


def _no_more(*arguments):
    return 0


def common_dtype(expressions, default_float):
    """As in PyTorch, with weak Python numbers. None for uint64 with a signed integer."""
    strong = [x.dtype for x in expressions if not x.is_weak]
    if any(is_float(x.dtype) for x in expressions):
        return np.result_type(*[*filter(is_float, strong)] or [default_float])
    promoted = np.result_type(*strong)
    return None if is_float(promoted) else promoted


class Function:
    """Of one expression, or of a tuple of them."""

    def __init__(self, results):
        self.results = results

    def __str__(self):
        return f"<{', '.join(map(str, self.results))}>"

    def __call__(self, *values):
        results = tuple(result.compute(values) for result in self.results)
        return results if len(results) > 1 else results[0]

    @property
    def float_dtypes(self):
        """Of all that it computes."""
        return {x.dtype for x in _all_of(self.results) if is_float(x.dtype) and not x.is_weak}

    def estimate(self, *values, approximates=False):
        return [result.estimate(values, approximates) for result in self.results]


def _all_of(expressions):
    for x in expressions:
        yield x
        match x:
            case Cast(argument):
                yield from _all_of([argument])
            case Where(condition, branches):
                yield from _all_of([condition, *branches])
            case Applied(_, arguments):
                yield from _all_of(arguments)


def arguments_of(values):
    """The Arguments for Estimates, arrays and Python numbers."""
    return [
        Argument(position, np.asarray(x).dtype, is_weak=True)
        if isinstance(x, int | float)
        else Argument(position, FLOAT32 if x.dtype in HALVES else x.dtype)
        for position, x in enumerate(values)
    ]


class Grower:
    """Grows an expression from one argument. Each step may use any argument or earlier step."""

    def __init__(self, draws, arguments, arrays=()):
        """Integers that must become floats take the widest among `arguments` and `arrays`."""
        self._draws, self._values = draws, list(arguments)
        dtypes = [x.dtype for x in [*arguments, *arrays] if not getattr(x, "is_weak", False)]
        self._float = np.dtype(np.float64) if np.float64 in dtypes else FLOAT32

    def expression(self, start, most_steps=5):
        value = start
        for _ in range(self._draws.choose(range(1, most_steps + 1))):
            usual = MATH if is_float(value.dtype) else ON_INTEGERS
            kind = self._draws.choose([ARITHMETIC, ARITHMETIC, usual, usual, None, Cast, Where])
            if kind is Cast:
                value = Cast(value, self._draws.dtype())
            elif kind is Where:
                condition, branches = self.condition(value), self._beside_another(value, "number")
                value = Where(condition, branches, common_dtype(branches, self._float))
            else:
                value = self.applied(self._draws.choose(kind or MATH + ON_INTEGERS), value)
            self._values.append(value)
        return value

    def condition(self, value):
        test = self.applied(self._draws.choose(COMPARISONS), value)
        if not self._draws.chance(3):
            return test
        other = self._draws.choose([x for x in self._values if not x.is_weak])
        return Applied(self._draws.choose(LOGIC), (test, self.condition(other)), BOOL)

    def applied(self, operation, value):
        if operation.arity == 1:
            arguments = (self._taken_as(operation.takes, value),)
        else:
            arguments = self._beside_another(value, operation.takes)
        common = common_dtype(arguments, self._float)
        needs_float = operation.takes == "real" and not is_float(common)
        return Applied(operation, arguments, self._float if needs_float else common)

    def _beside_another(self, value, takes):
        constants = [2, 1, 3, 0, 7, 100] + [0.5, -2.5, 0.1, -np.inf] * (takes != "integer")
        other = self._draws.choose(self._values)
        if self._draws.chance(3):
            other = Constant(self._draws.choose(constants))
        value, other = self._taken_as(takes, value), self._taken_as(takes, other)
        if common_dtype([value, other], self._float) is None:
            other = Cast(other, value.dtype)
        return (other, value) if self._draws.chance() else (value, other)

    def _taken_as(self, takes, value):
        if takes == "float" and not (is_float(value.dtype) or value.is_weak):
            return Cast(value, np.float32)
        if value.dtype == BOOL or (takes == "integer" and is_float(value.dtype)):
            return Cast(value, self._draws.choose([np.int32, *INTEGERS]))
        return value
