"""Reading a stream two vectors at a time, in the order of lanes that is cheapest to widen.

A 32-bit word holds two bfloat16, which a shift and a mask turn into float32. That gives a vector of
the even elements and one of the odd, in half the instructions that keeping their order takes.
"""

from steelkit._backends.cpu.tiles import zeroed
from steelkit._backends.simd.control import Lanes
from steelkit._backends.simd.dots import elements_of
from steelkit._backends.simd.memory import Place, Tensor
from steelkit._backends.simd.values import Value
from steelkit._ir.dtypes import DType


class Pairs:
    def __init__(self, dtype: DType, width: int, alternates: bool) -> None:
        self._dtype, self._width, self._alternates = dtype, width, alternates
        lanes = [*range(2 * width)]
        self._order = lanes[::2] + lanes[1::2] if self._alternates else lanes

    @staticmethod
    def of(stream: Tensor, dtype: DType, width: int) -> "Pairs":
        return Pairs(dtype, width, (stream.dtype, dtype) == (DType.bfloat16, DType.float32))

    def load(self, place: Place, lanes: Lanes) -> list[Value]:
        """Two vectors, with zeros in the lanes that do not exist."""
        [loaded] = zeroed([place.load(lanes)], lanes)
        if not self._alternates:
            return self.split(loaded.to(self._dtype))
        return elements_of(loaded, DType.bfloat16)

    def split(self, both: Value) -> list[Value]:
        """Other elements, in the order of the stream's."""
        return [both.shuffle(self._order[at : at + self._width]) for at in (0, self._width)]

    def join(self, first: Value, second: Value) -> Value:
        """The inverse of `split`."""
        return first.shuffle([*map(self._order.index, range(2 * self._width))], second)
