"""What the driver needs to encode a TMA descriptor, as words of a script."""

from collections.abc import Sequence

from cuda.bindings import driver as cu

from steelkit._backends.cuda import driver
from steelkit._backends.cuda.compiler import DescriptorLayout
from steelkit._backends.cuda.entry import MAP_ARRAYS, MapSettings
from steelkit._backends.cuda.plan import Descriptor, carrier_of

# Drivers up to 13.1 may set a bit in the map of a small array that is right only for a large one.
# CUTLASS and Triton clear it too.
_LAST_FAULTY_DRIVER = 13010
_SMALL_ARRAY_BYTES = 128 << 10
_LARGE_ARRAY_BIT = 1 << 21


def words_of(descriptor: Descriptor, layout: DescriptorLayout) -> list[int]:
    view, (sizes, strides) = descriptor.view, descriptor.axes()
    dtype = f"CU_TENSOR_MAP_DATA_TYPE_{carrier_of(view.dtype).name.upper()}"
    promotion = f"CU_TENSOR_MAP_L2_PROMOTION_L2_{descriptor.fetched_bytes}B"
    is_faulty = driver.call(cu.cuDriverGetVersion) <= _LAST_FAULTY_DRIVER
    needs_repair = is_faulty and view.span_bytes <= _SMALL_ARRAY_BYTES
    words = [
        *MapSettings(
            int(getattr(cu.CUtensorMapDataType, dtype)),
            view.rank,
            layout.swizzle,
            int(getattr(cu.CUtensorMapL2promotion, promotion)),
            ~_LARGE_ARRAY_BIT if needs_repair else -1,
        )
    ]
    box = [*reversed(layout.box)]
    box[1] = box[1] if descriptor.rows is None else descriptor.rows
    stride_bytes = [stride * view.dtype.itemsize for stride in strides[:-1]]
    arrays = sizes[::-1], stride_bytes[::-1], _in_pairs(box), _in_pairs([1] * view.rank)
    for array, length in zip(arrays, MAP_ARRAYS, strict=True):
        words += [*array, *[0] * (length - len(array))]
    return words


def _in_pairs(halves: Sequence[int]) -> list[int]:
    return [low + high * 2**32 for low, high in zip(halves[::2], [*halves[1::2], 0], strict=False)]
