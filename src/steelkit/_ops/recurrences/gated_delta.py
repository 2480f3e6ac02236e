"""gated_delta_update: a recurrence whose rows are those of each head's state."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.arrays import read
from steelkit._ir.expr.expressions import Expression, apply, constant, where
from steelkit._ir.problems import DeltaRule
from steelkit._ir.view import View, only_views
from steelkit._ops.op import Broadcast, Equation, Op, Parsed, Shapes, Sizes, optional
from steelkit._ops.recurrences.lowering import emit_recurrence, state_leaves
from steelkit._ops.recurrences.sequences import lower_sequences
from steelkit._ops.tape.tape import write
from steelkit._runtime.builder import Builder, refuse_complex

# Of a Problem: the sequence, the key head, the head within its group, a value's column, time, and a
# key's column.
_AXES = "bkgvtd"
_LABELS = "btkd", "btkd", "bthv", "bthd", "bth", "bt"  # of q, k, v, gamma, beta and the mask


@dataclass(frozen=True)
class GatedDelta(Op, name="gated_delta_update"):
    """Its arrays are q, k, v, gamma, beta, the initial state, the mask and cu_seqlens."""

    log_gamma: bool

    array_count, promoted = 8, 3

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        q, k, v, gamma, *others, log_gamma = given
        return [q, k, v, gamma, *[optional(x) for x in others]], (bool(log_gamma),), None

    def returns_tuple(self) -> bool:
        return True

    def lower(self, builder: Builder, arrays: Sequence[Any], operands: Sequence[Any]) -> None:
        refuse_complex(arrays)
        q, k, v, gamma, beta, initial, mask, bounds = arrays
        count = _checked_count(*arrays)
        (_, steps, key_heads, size), (*_, heads, value_size) = q.shape, v.shape
        floats = [x.dtype for x in only_views(arrays[:6])]
        dtype = DType.float64 if DType.float64 in floats else DType.float32
        out = builder.result(v.shape, v.dtype.as_result)
        final = builder.result((count, heads, value_size, size), dtype)
        builder.structure = 2
        shape = count, key_heads, heads // key_heads if heads else 0, value_size, steps, size

        def arranged(view: View, labels: str) -> View:
            """`h` stands for the key head and the head within its group."""
            axes = dict(zip(labels, view.axes(), strict=True))
            if "h" in axes:
                axes["g"], axes["k"] = (
                    (shape[2], axes["h"][1]),
                    (key_heads, shape[2] * axes["h"][1]),
                )
            return view.with_axes([axes.get(label, (1, 0)) for label in _AXES])

        if self.log_gamma:  # once, and not again for each of a value's columns
            logarithms, gamma = gamma, builder.temporary_like(gamma, dtype)
            write(builder, [(gamma, apply("exp", read(logarithms).to(dtype)))])
        named = zip((q, k, v, gamma, beta, mask), _LABELS, strict=True)
        inputs = tuple(x and arranged(x, labels[: x.rank]) for x, labels in named)
        new, result = _step(dtype, *inputs)

        start = read(arranged(initial, "bhvd")).to(dtype) if initial else constant(0, dtype)
        sequences = list[View]()
        if bounds and steps:
            is_good, *sequences = (arranged(x, "b") for x in lower_sequences(builder, bounds, out))
            start = where(read(is_good), start, float("nan"))
        rule = DeltaRule(inputs, arranged(out, "bthv"))
        stores = [(arranged(final, "bhvd"), new)], [(arranged(out, "bthv"), result.to(out.dtype))]
        emit_recurrence(builder, shape, [start], *stores, sequences=sequences, delta_rule=rule)

    def shapes(self, arrays: Shapes, operands: Shapes, broadcast: Broadcast) -> list[Sizes]:
        (batch, *_, size), _, v, *_, bounds = arrays
        return [v, (batch if bounds is None else bounds[0] - 1, *v[2:], size)]

    def equation(self, arrays: Shapes, operands: Shapes, rank: int) -> Equation:
        """In q and k, one element along h serves a group of heads."""
        b = "b" if arrays[-1] is None else None
        keys, values, state = (b, None, "h", None), (b, None, "h", "v"), (b, "h", "v", None)
        inputs = [keys, keys, values, keys[: len(arrays[3])], keys[:3], state, keys[:2], ()]
        return Equation(inputs, values, others=[state])


def _step(dtype: DType, *inputs: Any) -> tuple[Expression, Expression]:
    """The new state and the output."""
    [state], (*_, gamma, _, mask) = state_leaves([dtype]), inputs
    q, k, update, decay, beta = (x and read(x).to(dtype) for x in inputs[:5])
    if beta is not None and gamma.shape[-1] == 1:  # the decay then leaves the sum
        update = beta * (update - decay * apply("row_sum", state * k))
    elif beta is not None:
        update = beta * (update - apply("row_sum", state * (decay * k)))
    new = state * decay + update * k
    result = apply("row_sum", new * q)
    if mask is None:
        return new, result
    is_kept = read(mask).to(DType.bool)
    return where(is_kept, new, state), where(is_kept, result, 0)


def _checked_count(q: View, k: View, v: View, gamma: View, *others: View | None) -> int:
    """Of the sequences."""
    beta, initial, mask, bounds = others
    is_valid = q.rank == v.rank == 4 and q.shape == k.shape and q.shape[:2] == v.shape[:2]
    if not is_valid or not q.shape[2] or v.shape[2] % q.shape[2]:
        raise ValueError(
            f"got q {q.shape}, k {k.shape} and v {v.shape}, but needs (B, T, Hk, Dk) for q and k, "
            "and (B, T, Hv, Dv) for v, where Hv is a multiple of Hk"
        )
    (count, steps, heads, value_size), size = v.shape, q.shape[3]
    if not all(view.dtype.is_float for view in (q, k, v)):
        raise ValueError(f"got dtypes {q.dtype}, {k.dtype} and {v.dtype}, but needs floats")
    if bounds:
        if count != 1 or bounds.rank != 1 or not bounds.size or not bounds.dtype.is_integer:
            raise ValueError(
                f"got a batch of {count} and cu_seqlens of shape {bounds.shape} and dtype "
                f"{bounds.dtype}, but packed sequences need a batch of 1, and integers that say "
                "where each starts and where the last ends"
            )
        count = bounds.size - 1
    tokens = v.shape[0], steps, heads
    wanted: list[tuple[str, View | None, list[Sizes]]] = [
        ("gamma", gamma, [tokens, (*tokens, size)]),
        ("beta", beta, [tokens]),
        ("initial_state", initial, [(count, heads, value_size, size)]),
        ("mask", mask, [tokens[:2]]),
    ]
    for what, view, shapes in wanted:
        if view and view.shape not in shapes:
            raise ValueError(
                f"{what} has shape {view.shape}, but needs {' or '.join(map(str, shapes))}"
            )
    if mask and mask.dtype.is_float:
        raise ValueError(f"mask has dtype {mask.dtype}, but must be bool, and true for real tokens")
    return count
