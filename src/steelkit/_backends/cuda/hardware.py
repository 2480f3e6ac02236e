"""All that a planner may know about a GPU."""

import functools
from dataclasses import dataclass

from steelkit._backends.cuda import driver, versions

MAX_TMA_RANK = 5
WORD_BYTES = 4  # a register
VECTOR_BYTES = 16  # the widest load of one thread, and the alignment that TMA asks for
SECTOR_BYTES = 32  # the least that moves between the caches
LINE_BYTES = 128  # a cache line
WARP_THREADS = 32
WARPGROUP_ROWS = 64  # of one wgmma instruction
BARRIER_BYTES = 1024  # of a program's shared memory that planners leave for barriers
FLOAT8_CAPABILITY = 89  # the first with its conversions and its tensor cores
MAX_THREADS = 1024  # of a program
REGISTER_FILE = 1 << 16  # the registers of all a program's threads


@dataclass(frozen=True)
class Hardware:
    capability: int  # 80 for sm_80
    sm_count: int
    shared_bytes: int  # the shared memory that one program may take
    has_gluon: bool = False  # whether the kernels in `sm90` can run
    longest_tile_side: int = 256  # for the tensor cores; lowered if a kernel turns out not to fit

    @property
    def has_tma(self) -> bool:
        """Whether the tensor memory accelerator is there to copy blocks to shared memory."""
        return self.capability >= 90

    @property
    def starts_kernels_early(self) -> bool:
        """Whether it has programmatic dependent launch."""
        return self.capability >= 90

    @property
    def has_float8(self) -> bool:
        return self.capability >= FLOAT8_CAPABILITY

    @property
    def has_clusters(self) -> bool:
        """They are asked for by editing PTX, so only where the kernels in `sm90` can run."""
        return self.has_gluon

    @property
    def has_fast_tf32(self) -> bool:
        """Whether three TF32 products beat one in float32. On consumer chips they do not."""
        return self.capability in (80, 90, 100, 103)

    @property
    def tensor_memory_columns(self) -> int:
        """Where Blackwell's data-centre chips keep accumulators. Other chips use none."""
        return 576 if self.capability == 107 else 512


@functools.cache
def describe(ordinal: int) -> Hardware:
    name, _, capability, sm_count, shared_bytes = driver.properties(ordinal)
    if capability < 80:
        raise ValueError(
            f"the GPU is a {name}, but steelkit needs an NVIDIA GPU of compute capability 8.0 "
            "or more; move the arrays to the CPU"
        )
    return Hardware(capability, sm_count, shared_bytes, capability == 90 and versions.knows_gluon())
