"""Drawn expressions that mean the same on Python's numbers, whatever their types."""

from typing import NamedTuple

from fuzz.operators import ON_SYMBOLS


class Step(NamedTuple):
    text: str
    function: object
    gives_bool: object = lambda x, y: False  # from whether each argument may be one
    takes_bools: bool = True  # as in NumPy, `-`, `//` and `%` take no two bools


def _always(x, y):
    return True


def _if_both(x, y):
    return x and y


STEPS = [
    *[Step("({x} + {y})", lambda m, x, y: x + y)] * 3,
    *[Step("({x} * {y})", lambda m, x, y: x * y, _if_both)] * 2,
    Step("({x} - {y})", lambda m, x, y: x - y, takes_bools=False),
    Step("({x} / (1 + abs({y})))", lambda m, x, y: x / (1 + abs(y))),
    Step("({x} / 3)", lambda m, x, y: x / 3),
    Step("({x} // 3)", lambda m, x, y: x // 3),
    Step("({x} % 3)", lambda m, x, y: x % 3),
    Step("({x} % 2.5)", lambda m, x, y: x % 2.5),
    Step("({x} * 0.1)", lambda m, x, y: x * 0.1),
    Step("({x} > {y})", lambda m, x, y: x > y, _always),
    Step("({x} == {y})", lambda m, x, y: x == y, _always),
    Step("(({x} > 0) + ({x} > {y}))", lambda m, x, y: (x > 0) + (x > y)),
    Step("maximum({x}, {y})", lambda m, x, y: m.maximum(x, y), _if_both),
    Step("minimum({x}, {y})", lambda m, x, y: m.minimum(x, y), _if_both),
    Step("where({x} > 1, {y}, {x})", lambda m, x, y: m.where(x > 1, y, x), _if_both),
    Step("sqrt(abs({x}))", lambda m, x, y: m.sqrt(abs(x))),
    Step("tanh({x})", lambda m, x, y: m.tanh(x)),
]
CONSTANTS = [2, 0.5, 1, 0.99, 0, -2.5, 100]


class Expression(NamedTuple):
    text: str
    compute: object  # from `m` and the function's arguments
    may_be_bool: bool = False

    def then(self, step, other):
        return Expression(
            step.text.format(x=self.text, y=other.text),
            lambda m, values: step.function(m, self.compute(m, values), other.compute(m, values)),
            step.gives_bool(self.may_be_bool, other.may_be_bool),
        )

    def into(self, domain):
        return self.then(Step("enter({x})", lambda m, x, y: domain.enter(m, x)), constant(0))


def argument(position, may_be_bool):
    return Expression(f"x{position}", lambda m, values: values[position], may_be_bool)


def constant(value):
    return Expression(str(value), lambda m, values: value)


def grown(draws, value, arguments):
    for _ in range(draws.choose([1, 0, 1, 2, 3])):
        other = draws.choose(arguments) if draws.chance() else constant(draws.choose(CONSTANTS))
        has_bools = value.may_be_bool and other.may_be_bool
        value = value.then(
            draws.choose([x for x in STEPS if x.takes_bools or not has_bools]), other
        )
    return value


class Function:
    def __init__(self, expressions):
        self._expressions = expressions

    def __str__(self):
        return f"<{', '.join(x.text for x in self._expressions)}>"

    def __call__(self, *values):
        results = self.on(ON_SYMBOLS, values)
        return tuple(results) if len(results) > 1 else results[0]

    def on(self, m, values):
        return [x.compute(m, values) for x in self._expressions]
