"""A Graph as a Triton function, which works on scalars and on tiles alike.

A score_mod must give the same bits in every kernel, or the backward pass would find different
weights for large scores. So attention is compiled without contraction, and the FMAs and
approximations are chosen here. They apply only to steps that depend on the score, because some
kernels compute the other steps separately.
"""

import functools
import hashlib
import linecache
import math
from typing import Any

import triton
import triton.language as tl

from steelkit import _debug
from steelkit._backends.cuda import versions
from steelkit._backends.cuda.plan import Function, carrier_of
from steelkit._backends.cuda.portable import float8, functions
from steelkit._backends.cuda.portable.operands import Table
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.graph import Graph, Node
from steelkit._ir.expr.primitives import ARITHMETIC, FLOATING

# libdevice is within a few ulps over the whole range, which Triton's own exp, log and sin are not.
_TEMPLATES = {name: f"libdevice.{name}({{all}})" for name in FLOATING} | {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "negative": "-{0}",
    "absolute": "tl.abs({0})",
    "maximum": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "invert": "~{0}",
    "quotient": "{0} // {1}",
    "shift_left": "{0} << {1}",
    "shift_right": "{0} >> {1}",
    "divide": "libdevice.div_rn({all})",
    "exp2": "fast_exp2({0})",
    "hypot": "hypot({all})",
    "sqrt": "libdevice.sqrt_rn({all})",
    "where": "tl.where({0}, {1}, {2})",
    "times": "tl.where(({0} == 0) | ({1} == 0), 0, {0} * {1})",
}

# Within 2e-5 in float32, a fiftieth of a half's ulp, and several times cheaper.
_APPROXIMATIONS = {"divide": "{0} / {1}", "exp": f"fast_exp2({{0}} * {math.log2(math.e)})"}

# Only a score's absolute error matters, so it can take the fast tanh; elsewhere 1 + tanh(x) may
# cancel. A divisor that a whole tile shares is inverted once. A subnormal one may count as zero.
_SCORE_APPROXIMATIONS = _APPROXIMATIONS | {"divide": "{0} * (1 / {1})", "tanh": "fast_tanh({0})"}

# An approximate value may pass through these, as none of them turns a small error into a jump.
_CONTINUOUS = {*ARITHMETIC, "divide", "tanh", "times", "where"}

_TYPE_NAMES = {DType.bool: "int1", DType.float8_e4m3fn: "float8e4nv", DType.float8_e5m2: "float8e5"}

# See "Field names" in versions.py.
_BASE, _SHAPE, _STRIDES = map(Table._fields.index, ("base", "shape", "strides"))


def triton_dtype(dtype: DType) -> Any:
    return getattr(tl, _type_name(dtype))


@functools.cache
def triton_function(function: Function, for_gluon: bool = False) -> Any:
    text = _parameters_and_body(function)
    # Triton's cache knows a function that is passed as an argument by its name alone.
    name = f"{'gluon' if for_gluon else 'graph'}_{hashlib.sha256(text.encode()).hexdigest()[:32]}"
    source = f"def {name}{text}"
    _debug.log(_debug.SOURCE, f"generated\n{source}")
    # Triton reads a function's source with `inspect`, which looks in linecache before the disk.
    filename = f"<steelkit {name}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace = {
        **vars(float8),
        **vars(functions),  # with `tl` and `libdevice`
        "__name__": "steelkit_generated",
        "language": versions.gluon("language") if for_gluon else tl,  # each has its own `full`
    }
    exec(compile(source, filename, "exec"), namespace)
    return triton.jit(namespace[name])


def _parameters_and_body(function: Function) -> str:
    graph = function.graph
    exact = _exact_nodes(function)
    approximations = _SCORE_APPROXIMATIONS if function.gives_half_scores else _APPROXIMATIONS
    parameters = ", ".join(f"x{number}" for number in range(function.arity))
    lines = [f"({parameters}):"]
    for position, node in enumerate(graph.nodes):
        is_coarse = position not in exact and node.dtype is DType.float32
        expression = _contracted(function, node) or _expression(
            graph, node, approximations if is_coarse else {}
        )
        lines.append(f"    v{position} = {expression}")
    results = "".join(f"v{output}, " for output in graph.outputs)
    return "\n".join([*lines, f"    return ({results})", ""])


def _exact_nodes(function: Function) -> set[int]:
    """A node may be approximate only if it leads, by continuous steps, to nothing but halves."""
    graph = function.graph
    if not function.gives_half_scores:
        fine = tuple(x for at, x in enumerate(graph.outputs) if at not in function.coarse)
        return _needed_exactly(graph, graph.outputs, fine)
    # The other outputs are derivatives. They must not change how the score itself is computed.
    score, own = graph.outputs[:1], _ancestors(graph, graph.outputs[:1])
    exact = _needed_exactly(graph, score, ()) | _needed_exactly(graph, graph.outputs, ()) - own
    return exact | {at for at, read in enumerate(graph.sources) if function.product not in read}


def _needed_exactly(graph: Graph, outputs: tuple[int, ...], fine: tuple[int, ...]) -> set[int]:
    """`fine` are the outputs that keep the precision of their own dtypes."""
    exact = {x for x in fine if not graph.nodes[x].dtype.is_half}
    for position in sorted(_ancestors(graph, outputs), reverse=True):
        node = graph.nodes[position]
        is_final_rounding = node.op == "cast" and node.dtype.is_half and position in outputs
        if position in exact or not (node.op in _CONTINUOUS or is_final_rounding):
            exact.update(node.arguments)
    return exact


def _ancestors(graph: Graph, outputs: tuple[int, ...]) -> set[int]:
    """The nodes on which the outputs depend, and the outputs themselves."""
    found = set(outputs)
    for position in reversed(range(len(graph.nodes))):
        if position in found:
            found.update(graph.nodes[position].arguments)
    return found


def _contracted(function: Function, node: Node) -> str | None:
    """An FMA, if this is a score_mod's sum or difference, and one term multiplies the score."""
    graph = function.graph
    if node.op not in ("add", "subtract") or node.dtype not in (DType.float32, DType.float64):
        return None
    terms = list(zip(("", "-1.0 * " if node.op == "subtract" else ""), node.arguments, strict=True))
    for (sign, term), (other_sign, other) in (terms, terms[::-1]):
        if graph.nodes[term].op == "multiply" and function.product in graph.sources[term]:
            x, y = graph.nodes[term].arguments
            return f"fused_multiply_add({sign}v{x}, v{y}, {other_sign}v{other})"
    return None


def _expression(graph: Graph, node: Node, approximations: dict[str, str]) -> str:
    arguments = [f"v{argument}" for argument in node.arguments]
    if node.op == "input":
        return f"x{int(node.value)}"
    if node.op == "constant":
        return _constant(node.value, node.dtype)
    if node.op == "size":
        return f"{arguments[0]}[{_SHAPE}][{int(node.value)}].to(tl.int32)"
    if node.op == "lookup":
        array, *indices = arguments
        steps = [f"{index} * {array}[{_STRIDES}][{axis}]" for axis, index in enumerate(indices)]
        return f"tl.load({' + '.join([f'{array}[{_BASE}]', *steps])})"
    if node.op == "cast" and (wide := _before_bfloat16(graph, node)) is not None:
        return f"rounded_to_bfloat16(v{wide})"
    if node.op == "cast":
        return _cast(arguments[0], graph.nodes[node.arguments[0]].dtype, node.dtype)
    if node.op == "reinterpret":
        return f"{arguments[0]}.to(tl.{carrier_of(node.dtype)}, bitcast=True)"
    if node.op == "negative" and node.dtype.is_float:
        return versions.FLOAT_NEGATIVE.format(*arguments)
    template = approximations.get(node.op, _TEMPLATES[node.op])
    is_fast_division = approximations and node.op == "divide"
    if is_fast_division and _is_one_plus_exponential(graph, node.arguments[1]):
        template = "fast_divide({0}, {1})"
    if node.op == "quotient" and _is_widened_int32(graph, node.arguments[0]):
        template = "narrow_quotient({0}, {1})"
    # libdevice does not broadcast a scalar against a tile.
    broadcast = f"*tl.broadcast({', '.join(arguments)})" if len(arguments) == 2 else arguments[0]
    return template.format(*arguments, all=broadcast)


def _before_bfloat16(graph: Graph, cast: Node) -> int | None:
    """The float32 that this widens again, after a rounding. Fused calls leave such pairs."""
    rounding = graph.nodes[cast.arguments[0]]
    if rounding.op != "cast" or rounding.dtype is not DType.bfloat16:
        return None
    [wide] = rounding.arguments
    return wide if graph.nodes[wide].dtype is cast.dtype is DType.float32 else None


def _is_one_plus_exponential(graph: Graph, position: int) -> bool:
    """The denominators of sigmoid, silu and gelu_tanh have this form."""
    node = graph.nodes[position]
    terms = [graph.nodes[argument] for argument in node.arguments]
    has_one = any(term.op == "constant" and term.value == 1 for term in terms)
    return node.op == "add" and has_one and any(term.op in ("exp", "exp2") for term in terms)


def _is_widened_int32(graph: Graph, position: int) -> bool:
    """A position is widened like this when it meets a Python int operand."""
    node = graph.nodes[position]
    is_widened = node.op == "cast" and node.dtype is DType.int64
    return is_widened and graph.nodes[node.arguments[0]].dtype is DType.int32


def _constant(value: float, dtype: DType) -> str:
    if dtype.is_float8:
        return _constant(dtype.numpy.type(value).view("u1"), carrier_of(dtype))
    if dtype.is_storage_only:
        return _cast(_constant(value, DType.float32), DType.float32, dtype)
    if not dtype.is_float:
        return f"language.full((), {int(value)}, tl.{_type_name(dtype)})"
    if value == 0 and math.copysign(1, value) < 0:  # tl.full drops the sign of a zero
        sign_bit = _constant(1 << (dtype.bits - 1), DType[f"uint{dtype.bits}"])
        return f"{sign_bit}.to(tl.{dtype}, bitcast=True)"
    literal = repr(float(value)) if math.isfinite(value) else f"float('{float(value)}')"
    return f"language.full((), {literal}, tl.{dtype})"


def _cast(value: str, source: DType, target: DType) -> str:
    if source.is_float8:
        return _cast(f"from_float8({value}, tl.{_type_name(source)})", DType.float16, target)
    if target.is_float8:
        wide = value if source is DType.float64 else f"{value}.to(tl.float32)"
        return f"to_float8({wide}, tl.{_type_name(target)})"
    if source.is_storage_only and target is not DType.float32:
        return _cast(f"{value}.to(tl.float32)", DType.float32, target)
    if target.is_storage_only and not source.is_float:
        return f"{value}.to(tl.float32).to(tl.{target})"
    if not (source.is_float and target.is_integer):
        return f"{value}.to(tl.{_type_name(target)})"
    # Out of range, a conversion is undefined. Unlike `highest`, the power of two above it is exact.
    lowest, highest = target.limits
    truncated = f"tl.maximum({value}, {_constant(lowest, source)}).to(tl.{target})"
    too_high = f"{value} >= {_constant(highest + 1, source)}"
    saturated = f"tl.where({too_high}, {_constant(highest, target)}, {truncated})"
    return f"tl.where({value} == {value}, {saturated}, {_constant(0, target)})"


def _type_name(dtype: DType) -> str:
    return _TYPE_NAMES.get(dtype, dtype.name)
