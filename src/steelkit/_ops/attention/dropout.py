"""Dropout's arguments, and its draw: a function of the seed and of b, h, i and j.

A draw is the product of two odd hashes, one of the query and one of the key. For one query, or one
key, the draws are then as independent as the other side's hashes are. Yet a tile needs only a hash
for each row and column, and one multiplication for each score.
"""

import functools
from collections.abc import Sequence
from typing import Any

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.evaluate import evaluate
from steelkit._ir.expr.symbols import Symbol, cast
from steelkit._ir.expr.trace import Indexed, Trace, trace
from steelkit._ir.expr.typing import specialise
from steelkit._ir.problems import Dropout
from steelkit._ir.view import Operand, Scalar, View
from steelkit._ops import checks
from steelkit._ops.attention.score_functions import MASK_TAKES, Traces, input_types

_GOLDEN_RATIO = 0x9E3779B9  # times 2^32; it spreads consecutive numbers over all the bits


def parse(name: str, dropout_p: Any, seed: Any) -> tuple[float, tuple[Any, ...]]:
    """The probability; and the seed, if one is needed. It follows the user's operands."""
    dropout_p = checks.real(name, "dropout_p", dropout_p)
    if dropout_p == 0:
        return 0.0, ()
    if not 0 < dropout_p <= 1:
        raise ValueError(f"{name}: dropout_p must be from 0 to 1, got {dropout_p}")
    if seed is None:
        raise ValueError(
            f"{name}: dropout needs seed=, an integer or an array of one; only for PyTorch's "
            "tensors is it drawn from a generator"
        )
    if checks.is_array(seed):
        return dropout_p, (seed,)
    seed = checks.integer(name, "seed", seed)
    if not -(1 << 63) <= seed < 1 << 64:
        raise ValueError(f"{name}: seed must fit 64 bits, got {seed}")
    return dropout_p, (seed - (1 << 64) if seed >= 1 << 63 else seed,)


def lower(probability: float, functions: Traces | None, operands: Sequence[Operand]) -> Dropout:
    function = functions and functions.draw
    if function is None:
        *others, seed = operands
        if isinstance(seed, View) and (seed.size != 1 or not seed.dtype.is_integer):
            raise ValueError(
                f"seed must be an integer or an array of one, got shape {seed.shape} and dtype "
                f"{seed.dtype}"
            )
        function = traced(len(others), seed.rank if isinstance(seed, View) else None)
    return Dropout(specialise(function, input_types(operands), [DType.int32]), probability)


def dropout_factors(probability: float, seed: int, positions: Sequence[Any]) -> Any:
    """What the weights at these b, h, i and j are multiplied by, found with NumPy."""
    dropout = lower(probability, None, [Scalar(0, DType.int64)])
    [draws] = evaluate(dropout.draw, [*positions, seed])
    return (draws >= dropout.threshold) * dropout.gain


@functools.cache
def traced(operands_before: int, seed_rank: int | None) -> Trace:
    """The draw, as a function of a mask's arguments. A seed that is a number has no rank."""

    def draw(*arguments: Any) -> Any:
        seed = arguments[-1][(0,) * seed_rank] if seed_rank else arguments[-1]
        return _draw(arguments[: len(MASK_TAKES)], cast(seed, DType.int64))

    others = (None,) * (len(MASK_TAKES) + operands_before)
    return trace(draw, (*others, None if seed_rank is None else Indexed(seed_rank)))


def _draw(positions: Sequence[Symbol], seed: Symbol) -> Any:
    b, h, i, j = (cast(position, DType.uint32) * _GOLDEN_RATIO for position in positions)
    sequence = _scrambled(cast(seed, DType.uint32) + b) ^ cast(seed >> 32, DType.uint32)
    query = _scrambled(_scrambled(~sequence + h) ^ i)
    return (query | 1) * (_scrambled(sequence + j) | 1)


def _scrambled(bits: Any) -> Any:
    """MurmurHash3's finaliser, in which each bit flips each other one half of the time."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)
