"""Drawn chains of calls, views and writes. Each step is done in NumPy as it is drawn.

Values are small integers, so every order of a sum, and every FMA, gives the same bits.
"""

import math
import operator

import numpy as np

import steelkit as sk

_LARGEST = 500  # beyond which a value is folded back, so that a product's sums stay exact
_SIDES = (1, 2, 3, 4, 6, 18, 40)
_OPERATORS = (operator.add, operator.sub, operator.mul, np.maximum)


class Chain:
    """`steps` are functions of the list of all arrays so far, and each appends one to it."""

    def __init__(self, rng, arguments):
        self.rng, self.arrays, self.steps, self.notes = rng, [*arguments], [], []
        self._copies = set()  # made by a reshape, so they must not be written
        self.indices = []  # arrays of them, to be passed after the arguments

    def run(self, arguments, indices):
        arrays = [*arguments]
        for step in self.steps:
            arrays.append(step(arrays, indices))
        return arrays

    def draw_step(self):
        kinds = [self.binary] * 5 + [self.view, self.write] * 3 + [self.product, self.rows] * 2
        self.pick([*kinds, self.unary, self.fold, self.take, self.repeat])()
        if abs(self.arrays[-1]).max(initial=0) > _LARGEST:
            last = len(self.arrays) - 1
            self.add(f"a{last} % 7", lambda a, _: a[last] % 7)

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def operand(self, accepts=lambda x: True):
        """Most often a recent one, which is what fusion joins."""
        fitting = [
            at
            for at, x in enumerate(self.arrays)
            if accepts(x) and abs(x).max(initial=0) <= _LARGEST
        ]
        return fitting[-min(self.rng.geometric(0.5), len(fitting))] if fitting else None

    def add(self, note, step, in_numpy=None, is_view=False):
        result = (in_numpy or step)(self.arrays, self.indices)
        self.notes.append(f"a{len(self.arrays)} = {note}")
        self.arrays.append(result if is_view else np.array(result, order="C"))
        self.steps.append(step)
        self._last = note, step, in_numpy, is_view

    def repeat(self):
        if self.steps and not self._last[-1]:
            self.add(*self._last)

    def unary(self):
        if (x := self.operand()) is None:
            return
        dtype = self.arrays[x].dtype.name
        name, function = self.pick(
            [
                ("relu", lambda x: sk.math.relu(x)),
                ("affine", lambda x: 2 * x - 3),
                ("through integers", lambda x: x.astype(np.int16).astype(dtype)),
                ("where", lambda x: sk.math.where(x > 1, x, -x)),
            ]
        )
        self.add(f"{name}(a{x})", lambda a, _: function(a[x]))

    def binary(self):
        if (x := self.operand()) is None:
            return
        y, function = self.operand(_meets(self.arrays[x].shape)), self.pick(_OPERATORS)
        y = x if y is None else y
        self.add(f"{function.__name__}(a{x}, a{y})", lambda a, _: function(a[x], a[y]))

    def product(self):
        if (x := self.operand(lambda x: x.ndim and x.shape[-1] <= 40)) is None:
            return
        k = self.arrays[x].shape[-1]
        if (y := self.operand(lambda y: y.ndim == 2 and k in y.shape)) is not None:
            turn = (lambda y: y) if len(self.arrays[y]) == k else (lambda y: y.T)
            self.add(f"a{x} @ a{y}", lambda a, _: a[x] @ turn(a[y]))

    def rows(self):
        if (x := self.operand(lambda x: x.ndim)) is None:
            return
        axis, keeps = int(self.rng.integers(self.arrays[x].ndim)), self.pick([False, True])
        if self.pick([False, True]):
            self.add(
                f"a{x} - its max along {axis}",
                lambda a, _: sk.rowwise(lambda x: x - sk.math.max(x), a[x], axis=axis),
                lambda a, _: a[x] - a[x].max(axis, keepdims=True),
            )
            return
        self.add(
            f"row sums of a{x} along {axis}, {keeps}",
            lambda a, _: sk.rowwise(sk.math.sum, a[x], axis=axis, keepdims=keeps),
            lambda a, _: a[x].sum(axis, keepdims=keeps),
        )

    def fold(self):
        if (x := self.operand(lambda x: x.ndim)) is not None:
            name, axis = self.pick(["sum", "min", "cumsum"]), self.pick([0, -1])
            ours, theirs = (getattr(module, name) for module in (sk, np))
            self.add(
                f"{name}(a{x}, {axis})",
                lambda a, _: ours(a[x], axis),
                lambda a, _: theirs(a[x], axis),
            )

    def view(self):
        if (x := self.operand(lambda x: x.ndim)) is None:
            return
        array, kind = self.arrays[x], self.pick(["slice", "reshape", "reshape", "swap"])
        if kind == "slice":
            function = operator.itemgetter(self._key(array.shape))
        elif kind == "swap":
            function = operator.methodcaller("swapaxes", int(self.rng.integers(array.ndim)), -1)
        else:
            function = operator.methodcaller("reshape", self._factors(array.size))
        self.add(f"{function} of a{x}", lambda a, _: function(a[x]), is_view=True)
        if x in self._copies or not np.shares_memory(self.arrays[-1], array):
            self._copies.add(len(self.arrays) - 1)

    def take(self):
        if (x := self.operand(lambda x: x.ndim and x.size < 1000)) is not None:
            at = self._indices(len(self.arrays[x]))
            self.add(f"a{x}[{self.indices[at]}]", lambda a, indices: a[x][indices[at]])

    def write(self):
        x = self.operand(lambda x: x.ndim)
        if x is None or x in self._copies:
            return
        array, kind = self.arrays[x], self.pick(["index", "index", "slice", "in place"])
        at = self._indices(len(array)) if kind == "index" else None
        key = self._key(array.shape) if kind == "slice" else ...
        shape = array[key if at is None else self.indices[at]].shape
        if (y := self.operand(lambda y: _broadcast(y.shape, shape) == shape)) is None:
            return

        def step(a, indices):
            place = key if at is None else indices[at]
            # NumPy's own write by index reads `y` while it writes.
            value = a[y].copy() if isinstance(a[y], np.ndarray) else a[y]
            if kind == "in place":
                a[x] -= value
            else:
                a[x][place] = value
            return a[x]

        place = key if at is None else self.indices[at]
        self.add(f"a{x} after {kind} {place} of a{y}", step, is_view=True)

    def _indices(self, count):
        shape = self.pick([(), (1,), (2,), (3,), (count,), (2, 2)])
        self.indices.append(self.rng.integers(-count, count, shape))
        return len(self.indices) - 1

    def _key(self, shape):
        def part(size):
            start, half = int(self.rng.integers(size)), -(-size // 2)
            slices = [(None,), (None,), (half,), (size - half, None), (start, None, 2)]
            return self.pick([start, slice(None, None, -1), *(slice(*x) for x in slices)])

        return (*map(part, shape), *[None] * self.pick([0, 0, 0, 1]), ...)

    def _factors(self, size):
        factors = []
        for _ in range(self.rng.integers(3)):
            rest = size // math.prod(factors)
            factors.append(self.pick([x for x in _SIDES if rest % x == 0]))
        return (-1, *factors)


def draw_arguments(rng, dtype):
    """Some views of one buffer, which may overlap, and the buffer."""
    m, n = rng.choice(_SIDES, 2)
    buffer, views = rng.integers(-3, 4, 4 * max(m, n) ** 2 + 8).astype(dtype), []
    first, are_apart = int(rng.integers(4)), rng.random() < 0.7
    for shape in [(n, n), (n,), (m, n), (m, n)]:
        view = buffer[first:][: math.prod(shape)]
        views.append(view.reshape(shape) if rng.random() < 0.8 else view.reshape(shape[::-1]).T)
        first += view.size if are_apart else view.size // 2
    return views, buffer


def _broadcast(*shapes):
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        return None


def _meets(shape):
    return lambda y: (both := _broadcast(y.shape, shape)) is not None and math.prod(both) < 5000
