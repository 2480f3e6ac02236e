"""A description of a CPU: all that planners and the compiler know about it."""

import functools
from dataclasses import dataclass

import llvmlite.binding as llvm

from steelkit import _threads
from steelkit._ir.dtypes import DType

CACHE_LINE_BYTES = 64
PREFETCH_BYTES = 1024  # how far ahead each of a few streams asks, to cover the latency of memory


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str  # in LLVM's notation: "+avx2,-avx512f"
    cores: int  # to cut enough tasks for; never used where the cut could change a result

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @functools.cached_property
    def vector_bytes(self) -> int:
        return 64 if self._has("avx512bw") else 32 if self._has("avx2") else 16

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and self.vector_bytes < 64 else 32

    @property
    def l2_bytes(self) -> int:
        """A lower bound. It depends on the instruction set alone, since it affects the bits."""
        return 1 << 20 if self.vector_bytes == 64 else 1 << 19

    @property
    def has_fma(self) -> bool:
        return self._has("fma") or not self.is_x86

    @property
    def converts_float16(self) -> bool:
        return self._has("f16c") or not self.is_x86

    @property
    def vector_constraint(self) -> str:
        """How inline assembly asks for any vector register."""
        return "v" if self.is_x86 else "w"

    @property
    def spin_hint(self) -> tuple[str, list[int]]:
        """The intrinsic, and its arguments, that tells the core it is in a waiting loop."""
        # Arm's own hint, `yield`, takes no time on most cores. A barrier takes as long as `pause`.
        return ("llvm.x86.sse2.pause", []) if self.is_x86 else ("llvm.aarch64.isb", [15])

    @property
    def permute_intrinsic(self) -> str | None:
        """The variable permute of float32 lanes, if there is one. It reads an index's low bits."""
        names = {64: "llvm.x86.avx512.permvar.sf.512", 32: "llvm.x86.avx2.permps"}
        return names.get(self.vector_bytes)

    def dot_intrinsic(self, left: DType, right: DType) -> str | None:
        """For vectors of these dtypes, if there is one."""
        bits = 8 * self.vector_bytes
        if left is right is DType.bfloat16 and self._has("avx512bf16"):
            return "llvm.x86.avx512bf16.dpbf16ps.512"
        if left is right is DType.int16 and self.is_x86:
            names = {512: "avx512.pmaddw.d.512", 256: "avx2.pmadd.wd", 128: "sse2.pmadd.wd"}
            return f"llvm.x86.{names[bits]}"
        has_vnni = self._has("avx512vnni" if bits == 512 else "avxvnni")
        if {left, right} == {DType.int8, DType.uint8} and has_vnni:
            return f"llvm.x86.avx512.vpdpbusd.{bits}"
        return None

    def prefers_dot(self, left: DType, right: DType) -> bool:
        """A Zen issues bfloat16 dots as fast as FMAs. Intel's have not been timed."""
        is_fast = left is not DType.bfloat16 or self.cpu.startswith("znver")
        return is_fast and self.dot_intrinsic(left, right) is not None

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize

    def _has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


@functools.cache
def host() -> Target:
    features = llvm.get_host_cpu_features().flatten()
    return Target(
        llvm.get_process_triple(), llvm.get_host_cpu_name(), features, _threads.usable_cores()
    )
