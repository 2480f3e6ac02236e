"""Formats: how the elements of an array stand for the values of a product's operand.

A back end has a loader for each format, which turns the array into tiles of values. An operand with
no format holds its values as they are.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

from steelkit._ir.view import View

WORD_BITS = 32  # of the uint32 words that hold quantized weights
RUN = 32  # so many codes of any size fill whole words

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by code. A fourth bit is the sign.


class Encoding(NamedTuple):
    """A weight is `scale * code + bias`. Each group of codes has one scale, and any one bias."""

    codes: Literal["unsigned", "e2m1", "e4m3"]  # the number that a code's bits stand for
    bits: int
    group_size: int
    # With "float", scales and biases have any float dtype. Otherwise scales are uint8, and there
    # are no biases. An "e8m0" is 2^(byte - 127), but NaN for 255.
    scales: Literal["float", "e8m0", "e4m3"]

    @property
    def is_affine(self) -> bool:
        return self.scales == "float"


MODES = {  # MLX's, with their default bits and group sizes
    "affine": Encoding("unsigned", 4, 64, "float"),
    "mxfp4": Encoding("e2m1", 4, 32, "e8m0"),
    "mxfp8": Encoding("e4m3", 8, 32, "e8m0"),
    "nvfp4": Encoding("e2m1", 4, 16, "e4m3"),
}


@dataclass(frozen=True)
class Packed:
    """The array holds uint32 words, which along one axis are a little-endian stream of codes.

    The group size is a power of two from 16 to 256. The stream has whole groups and whole runs.
    """

    encoding: Encoding
    along_k: bool  # whether the streams run along K, or else along N
    # The scales and any biases. They are shaped like the weights, with groups in place of codes.
    arrays: tuple[View, ...]

    def with_arrays(self, *arrays: View) -> "Packed":
        return replace(self, arrays=arrays)

    def transpose(self) -> "Packed":
        """The format of the transposed words."""
        return Packed(self.encoding, not self.along_k, tuple(x.transpose() for x in self.arrays))


Format: TypeAlias = Packed
