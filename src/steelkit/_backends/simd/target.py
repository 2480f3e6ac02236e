"""A description of a CPU: all that planners and the compiler know about it."""

import ctypes
import functools
from dataclasses import dataclass

import llvmlite.binding as llvm

from steelkit import _threads
from steelkit._ir.dtypes import DType

CACHE_LINE_BYTES = 64
PREFETCH_BYTES = 1024  # how far ahead each of a few streams asks, to cover the latency of memory

# The feature that a dot instruction needs, and its intrinsic. By an x86 vector's bytes; 0 is Arm.
_DOTS = {
    64: {
        "bf16 bf16": ("avx512bf16", "x86.avx512bf16.dpbf16ps.512"),
        "i8 u8": ("avx512vnni", "x86.avx512.vpdpbusd.512"),
        "i8 u8 narrow": ("", "x86.avx512.pmaddubs.w.512"),
        "i16 i16": ("", "x86.avx512.pmaddw.d.512"),
    },
    32: {
        "i8 u8": ("avxvnni", "x86.avx512.vpdpbusd.256"),
        "i8 u8 narrow": ("", "x86.avx2.pmadd.ub.sw"),
        "i16 i16": ("", "x86.avx2.pmadd.wd"),
    },
    16: {"i16 i16": ("", "x86.sse2.pmadd.wd")},
    0: {
        "bf16 bf16": ("bf16", "aarch64.neon.bfdot.v4f32.v8bf16"),
        "i8 i8": ("dotprod", "aarch64.neon.sdot.v4i32.v16i8"),
        "u8 u8": ("dotprod", "aarch64.neon.udot.v4i32.v16i8"),
        "i8 u8": ("i8mm", "aarch64.neon.usdot.v4i32.v16i8"),
    },
}
_HWCAPS = {"dotprod": (16, 20), "i8mm": (26, 13), "bf16": (26, 14)}  # Linux's word and bit for each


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

    @property
    def byte_permute_intrinsic(self) -> str | None:
        """The variable permute of bytes within each 128 bits, if there is one."""
        names = {64: "llvm.x86.avx512.pshuf.b.512", 32: "llvm.x86.avx2.pshuf.b"}
        return names.get(self.vector_bytes) if self.is_x86 else "llvm.aarch64.neon.tbl1.v16i8"

    def dot_intrinsic(self, left: DType, right: DType, is_narrow: bool) -> str | None:
        """For a `Dot`, if there is one."""
        factors = " ".join(sorted(x.short_name for x in (left, right))) + " narrow" * is_narrow
        feature, name = _DOTS[self.vector_bytes if self.is_x86 else 0].get(factors, ("", ""))
        return f"llvm.{name}" if name and (not feature or self._has(feature)) else None

    def prefers_dot(self, left: DType, right: DType, is_narrow: bool) -> bool:
        """Zen and Neoverse cores issue bfloat16 dots as fast as FMAs. Others are untimed."""
        is_fast = left is not DType.bfloat16 or self.cpu.startswith(("znver", "neoverse"))
        return is_fast and self.dot_intrinsic(left, right, is_narrow) is not None

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize

    def _has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


@functools.cache
def host() -> Target:
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    if not triple.startswith("x86_64"):
        features |= _arm_dots(triple)
    return Target(triple, llvm.get_host_cpu_name(), features.flatten(), _threads.usable_cores())


def _arm_dots(triple: str) -> dict[str, bool]:
    """LLVM does not report these."""
    if "apple" in triple:
        return {"dotprod": True}
    read = ctypes.CDLL(None).getauxval
    return {name: bool(read(word) >> bit & 1) for name, (word, bit) in _HWCAPS.items()}
