"""Programmatic dependent launch: from sm_90 on, a kernel can start before earlier ones end."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def follow_earlier_kernels():
    """Wait until they have ended. Every kernel must call this before it touches global memory.

    That includes loads and prefetches of temporaries, whose memory an earlier kernel may still use.
    """
    if _can_overlap():
        gdc_wait()
        gdc_launch_dependents()


@tl.core.builtin
def _can_overlap(_semantic=None):
    return tl.constexpr(int(_semantic.builder.options.arch.removeprefix("sm")) >= 90)
