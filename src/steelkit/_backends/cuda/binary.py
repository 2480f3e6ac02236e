"""A compiled kernel, with all that is needed to launch it."""

import json
import zlib
from dataclasses import dataclass
from typing import NamedTuple, Self


class DescriptorLayout(NamedTuple):
    """How a kernel expects TMA to lay a Descriptor's blocks in shared memory."""

    box: tuple[int, ...]  # the sizes of one copy
    swizzle: int  # as `cuda.h` numbers them


@dataclass(frozen=True)
class Binary:
    name: str
    cubin: bytes
    shared_bytes: int
    warps: int  # with those that the kernel itself adds to its Launch's
    descriptor_layouts: tuple[DescriptorLayout, ...]  # in the order of the parameters
    starts_early: bool  # it waits for the kernel before it, so may start while that still runs

    def to_bytes(self) -> bytes:
        """A line of JSON, and then the cubin, of which most is information for profilers."""
        heading = {name: value for name, value in vars(self).items() if name != "cubin"}
        return json.dumps(heading).encode() + b"\n" + zlib.compress(self.cubin)

    @classmethod
    def from_bytes(cls, entry: bytes) -> Self:
        line, _, compressed = entry.partition(b"\n")
        heading = json.loads(line)
        heading["descriptor_layouts"] = tuple(
            DescriptorLayout(tuple(box), swizzle) for box, swizzle in heading["descriptor_layouts"]
        )
        return cls(cubin=zlib.decompress(compressed), **heading)
