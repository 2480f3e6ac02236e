"""Formats: how the elements of an array stand for the values of a product's operand.

A back end has a loader for each format, which turns the array into tiles of values. An operand with
no format holds its values as they are.
"""

from dataclasses import dataclass, replace
from typing import TypeAlias

from steelkit._ir.view import View

WORD_BITS = 32  # of the uint32 words that hold quantized weights


@dataclass(frozen=True)
class Affine:
    """The array holds uint32 words, and each weight is `scale * code + bias`.

    Along one axis of its matrices the words are a little-endian stream of codes. Each group of
    codes has one scale and one bias. The number of codes along that axis is a multiple of a group.
    """

    bits: int  # of a code: 2, 3, 4, 5, 6 or 8
    group_size: int  # 32, 64 or 128
    along_k: bool  # whether the streams run along K, or else along N
    scales: View  # shaped like the weights, but with groups in place of codes; any float dtype
    biases: View

    @property
    def arrays(self) -> tuple[View, ...]:
        """Those that go with the words. They have the same batch axes."""
        return self.scales, self.biases

    def with_arrays(self, scales: View, biases: View) -> "Affine":
        return replace(self, scales=scales, biases=biases)

    def transpose(self) -> "Affine":
        """The format of the transposed words."""
        scales, biases = self.scales.transpose(), self.biases.transpose()
        return Affine(self.bits, self.group_size, not self.along_k, scales, biases)


Format: TypeAlias = Affine
