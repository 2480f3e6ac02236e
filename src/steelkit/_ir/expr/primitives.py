"""The operations that a Graph can hold. Every back end implements each; nothing else reaches it.

Arguments of a primitive all have one dtype, never a half or a float8, and so has its result, except
as noted. Besides these tables a Graph has five special nodes:

- "input": the argument numbered `value`, in its storage dtype;
- "constant": `value`, exactly representable in the node's dtype;
- "size": the length of axis `value` of an input that is a whole array, as an int32;
- "lookup": an element of such an input, in its storage dtype. The further arguments are an int32
  index for each axis, all in range;
- "cast": the only node that widens a half. Floats round to nearest even, and a float8 saturates
  finite values; a float becomes an integer by truncation, saturating, with NaN as 0; integers wrap;
  nonzero (and NaN) is true.

Each table maps a name to its meaning, as a NumPy function.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

Table: TypeAlias = dict[str, Callable[..., Any]]

# Integers, which wrap, and floats. maximum and minimum pass NaN on.
ARITHMETIC: Table = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "negative": np.negative,
    "absolute": np.absolute,
    "maximum": np.maximum,
    "minimum": np.minimum,
}

# Any dtype; the result is bool.
COMPARISONS: Table = {
    "equal": np.equal,
    "not_equal": np.not_equal,
    "less": np.less,
    "less_equal": np.less_equal,
}

# Integers and bool.
BITWISE: Table = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "invert": np.invert,
}

# Integers. These are only given arguments for which the hardware's answer is defined: a divisor
# other than 0 and -1, and a shift by less than the width.
GUARDED: Table = {
    "quotient": lambda x, y: (x - np.fmod(x, y)) // y,  # rounds toward zero
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,  # keeps the sign of a signed type
}

# Floats. All but divide are named as in C's math library.
FLOATING: Table = {
    "divide": np.divide,
    "sqrt": np.sqrt,
    "cbrt": np.cbrt,
    "hypot": np.hypot,
    "pow": np.power,
    "fmod": np.fmod,
    "copysign": np.copysign,
    "floor": np.floor,
    "rint": np.rint,
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "erfc": np.vectorize(math.erfc, otypes=[float]),
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
}

# Floats, and only in Graphs that steelkit writes itself. "times" is a product in which 0 beats an
# infinity or NaN. "reinterpret" gives the same bits in the node's dtype, even of a float8.
INTERNAL: Table = {
    "times": lambda x, y: np.where((x == 0) | (y == 0), 0, x * y),
    "reinterpret": np.ndarray.view,
}

# Only in a RowProblem's function: the reduction of a value along the row, by this primitive.
# The last two have no derivative. They are for a function that is the same whatever their values.
ALONG_ROWS = {
    "row_sum": "add",
    "row_max": "maximum",
    "row_min": "minimum",
    "row_peak": "maximum",
    "row_pivot": "add",
}

# The first argument of "where" is bool.
PRIMITIVES: Table = (
    ARITHMETIC | COMPARISONS | BITWISE | GUARDED | FLOATING | INTERNAL | {"where": np.where}
)
