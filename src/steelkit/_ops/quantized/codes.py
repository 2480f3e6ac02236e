"""The bit stream of quantized weights, and its groups, as maps along an array's last axis.

A *period* is the fewest codes that fill whole words. A map takes one strided View for each code
and each word of a period, so that every shift is a constant.
"""

import functools
import math
import operator

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.expressions import Expression, apply, parameters, to_graph
from steelkit._ir.formats import WORD_BITS
from steelkit._ir.view import View
from steelkit._runtime.builder import Builder


def pack(builder: Builder, codes: View, words: View, bits: int) -> None:
    code_count, word_count = _period(bits)
    values = [code.to(DType.uint32) for code in parameters([codes.dtype] * code_count)]
    pieces: list[list[Expression]] = [[] for _ in range(word_count)]
    for number, code in enumerate(values):
        word, shift = divmod(number * bits, WORD_BITS)
        pieces[word].append(apply("shift_left", code, shift))
        if shift + bits > WORD_BITS:
            pieces[word + 1].append(apply("shift_right", code, WORD_BITS - shift))
    function = to_graph([functools.reduce(operator.or_, parts) for parts in pieces])
    builder.map(function, _by_place(codes, code_count), _by_place(words, word_count))


def unpacked(builder: Builder, words: View, bits: int) -> View:
    """The codes, as a new array with a byte for each."""
    code_count, word_count = _period(bits)
    codes = builder.temporary((*words.shape[:-1], words.shape[-1] * WORD_BITS // bits), DType.uint8)
    values, results = parameters([DType.uint32] * word_count), []
    for number in range(code_count):
        word, shift = divmod(number * bits, WORD_BITS)
        code = apply("shift_right", values[word], shift)
        if shift + bits > WORD_BITS:
            code |= apply("shift_left", values[word + 1], WORD_BITS - shift)
        results.append((code & ((1 << bits) - 1)).to(codes.dtype))
    builder.map(to_graph(results), _by_place(words, word_count), _by_place(codes, code_count))
    return codes


def _period(bits: int) -> tuple[int, int]:
    """Its numbers of codes and of words."""
    length = math.lcm(bits, WORD_BITS)
    return length // bits, length // WORD_BITS


def _by_place(view: View, count: int) -> list[View]:
    """The first element of each period, then the second of each, and so on."""
    periods = view.in_groups(count)
    return [periods.narrow(-1, place, 1) for place in range(count)]
