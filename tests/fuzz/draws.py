"""The parts of a call: sizes, dtypes, values and layouts."""

import math
from typing import NamedTuple

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st
from ml_dtypes import bfloat16, finfo
from support import layouts
from support.numerics import DTYPES, FLOATS, is_float, sample

PRIMES = [17, 23, 37, 61, 67, 97, 131, 251, 263, 509, 1031, 4099, 16411, 65539]
TILE_EDGES = [(1 << power) + side for power in range(5, 19) for side in (-1, 0, 1)]
WHOLE_TILES = [32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 4096]
SMALL = [1, 2, 3, 1, 4, 5, 7, 8, 1, 13, 15, 16, 0]

COMMON_FLOATS = [np.float32, bfloat16, *FLOATS]
ANY_DTYPE = [*COMMON_FLOATS, *DTYPES]


class Call(NamedTuple):
    name: str
    arguments: tuple
    options: dict
    expected: object  # an Estimate, a tuple of them, or the type of an exception
    takes_out: bool = False

    def __str__(self):
        options = [f"{name}={_spelled(value)}" for name, value in self.options.items()]
        return f"sk.{self.name}({', '.join([*map(_spelled, self.arguments), *options])})"


def _spelled(value):
    if type(value) is tuple:
        return f"({', '.join(map(_spelled, value))})"
    if isinstance(value, np.ndarray):
        return f"<{value.dtype.str} {value.dtype.name} {value.shape}, strides {value.strides}>"
    return value.__name__ if isinstance(value, type) else str(value)


class Draws:
    """Draws several calls of one *form*, so that a compiled kernel serves them all.

    What `choose` gives is drawn for the first call, and repeated for the others: so no `choose` may
    depend on what `vary` gave. That is drawn anew.
    """

    def __init__(self, backend, data, for_gradients=False):
        self.backend, self._draw, self.for_gradients = backend, data.draw, for_gradients
        # Not 0, or each run would begin with the same call, the simplest.
        assume(seed := data.draw(st.integers(0, 1 << 32)))
        self.rng = np.random.default_rng(seed)
        self._form, self._chosen = [], 0

    def start_call(self):
        self._chosen = 0

    def choose(self, choices):
        if self._chosen == len(self._form):
            self._form.append(self._draw(st.integers(0, len(choices) - 1)))
        self._chosen += 1
        return choices[self._form[self._chosen - 1]]

    def vary(self, choices):
        return choices[self._draw(st.integers(0, len(choices) - 1))]

    def chance(self, one_in=2):
        return self.choose([False] * (one_in - 1) + [True])

    def dtype(self):
        return self.choose(COMMON_FLOATS * 4 * self.for_gradients + ANY_DTYPE)

    def sizes(self, count, volume, longest=math.inf):
        """Whose product is at most about `volume`, and most often far less."""
        volume >>= 6 if self.backend.name == "interpreter" else 3 * self.for_gradients
        room, sizes = volume >> self.choose([4, 0, 2, 4, 6, 6, 8]), []
        for _ in range(count):
            kind = self.choose([PRIMES, TILE_EDGES, WHOLE_TILES, SMALL, range(17, 300)])
            size = self.choose([size for size in kind if size <= min(room, longest)] or SMALL)
            room //= max(size, 1)
            # A kernel may be compiled for a small size, or for a large one's alignment.
            more = self.vary([0, 16, 32, 64, 128]) if size > 16 else 0
            sizes.insert(self.choose(range(len(sizes) + 1)), size + more * (more <= size))
        return sizes

    def batch(self, most_axes=2):
        rank = self.choose([0, *range(most_axes + 1)])
        return tuple(self.choose([2, 3, 1, 2, 3, 1, 2, 3, 1, 0]) for _ in range(rank))

    def broadcastable(self, shape, least_rank=0):
        dropped = min(self.choose([0, 0, 0, 1, 2]), len(shape) - least_rank)
        return tuple(self.choose([size, size, 1]) for size in shape[dropped:])

    def array(self, shape, dtype, flavours=None):
        """Perhaps broadcast along some axes."""
        is_broadcast = self.chance(8)
        stored = tuple(1 if is_broadcast and self.chance() else size for size in shape)
        flavour = self.vary(flavours or ANY_VALUES)
        if np.dtype(dtype).kind == "c":
            values = flavour(self, (*stored, 2), np.float32).view(dtype)[..., 0]
        else:
            values = flavour(self, stored, dtype)
        return np.broadcast_to(values, shape) if is_broadcast else values

    def laid_out(self, x):
        """A copy in another layout, which is still broadcast where `x` is."""
        layout = self.choose(self._layouts())
        if layout is layouts.byte_swapped and x.dtype == bfloat16:  # NumPy cannot convert those
            layout = layouts.odd_address
        if 0 not in x.strides or x.size == 0:
            return layout(x)
        stored = x[tuple(slice(None) if stride else slice(1) for stride in x.strides)]
        return np.broadcast_to(layout(stored), x.shape)

    def in_layouts(self, call):
        def laid_out(x):
            if type(x) is tuple:
                return tuple(map(laid_out, x))
            return self.laid_out(x) if isinstance(x, np.ndarray) else x

        options = {name: laid_out(value) for name, value in call.options.items()}
        return call._replace(arguments=laid_out(call.arguments), options=options)

    def _layouts(self):
        usual = [layouts.contiguous] * 6 + [layouts.transposed] * 3
        usual += [layouts.column_major, layouts.padded, layouts.stepped, layouts.shifted]
        if self.backend.name in ("cupy", "mlx", "dlpack"):
            return [*usual, layouts.flipped, layouts.flipped]
        return usual + layouts.NUMPY_ONLY * (self.backend.library == "numpy")


# Flavours of values


def normal(draws, shape, dtype):
    return sample(draws.rng, shape, dtype)


def few_values(draws, shape, dtype):
    """Ties and zeros."""
    lowest = 0 if np.dtype(dtype).kind in "bu" else -2
    return np.asarray(draws.rng.integers(lowest, 3, shape)).astype(dtype)


def scaled(draws, shape, dtype):
    if not is_float(dtype):
        return np.asarray(draws.rng.integers(0, 100, shape)).astype(dtype)
    scale = draws.vary([8, 1 / 64, 1000, float(finfo(dtype).tiny), float(finfo(dtype).max) ** 0.4])
    return np.asarray(draws.rng.standard_normal(shape) * scale).astype(dtype)


def huge_values(dtype):
    """Beside which a logarithm of a count is lost to rounding."""
    info = finfo(dtype)
    return [-min(1e9, float(info.max)), float(info.min), min(1e9, float(info.max)), -1e4]


def far_out(draws, shape, dtype):
    """Close together, and so often equal, but far from zero."""
    x = few_values(draws, shape, dtype)
    if not is_float(dtype):
        return x
    return np.asarray(x.astype(float) + draws.vary(huge_values(dtype))).astype(dtype)


def extremes(dtype):
    if dtype == np.bool:
        return [False, True]
    if not is_float(dtype):
        info = np.iinfo(dtype)
        return [info.min, info.max, 0, 1, info.min + 1, info.max - 1]
    info = finfo(dtype)
    least = info.smallest_subnormal
    return [np.nan, np.inf, -np.inf, 0, -0.0, least, info.max, *huge_values(dtype)[:3]]


def with_extremes(draws, shape, dtype, ordinary=normal):
    """One, a few or many elements are of one or two extremes. The ends are likeliest."""
    x = ordinary(draws, shape, dtype)
    flat, kinds = x.reshape(-1), np.array([draws.vary(extremes(dtype)) for _ in range(2)], dtype)
    if x.size:
        count = draws.vary([1, 1, 3, x.size // 50 + 1, 8 * x.size])
        places = draws.rng.integers(x.size, size=count)
        places[0] = draws.vary([places[0], 0, x.size - 1])
        flat[places] = draws.rng.choice(kinds, count)
    return x


FINITE_VALUES = [normal, normal, few_values, scaled]
ANY_VALUES = [*FINITE_VALUES, with_extremes, with_extremes, far_out]
