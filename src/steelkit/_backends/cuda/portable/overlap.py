"""From sm_90 on, a kernel's programs are put in place while the one before it is still running."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def follow_earlier_kernels():
    """Every kernel calls this before it touches global memory."""
    if _can_overlap():
        gdc_wait()
        gdc_launch_dependents()


@tl.core.builtin
def _can_overlap(_semantic=None):
    return tl.constexpr(int(_semantic.builder.options.arch.removeprefix("sm")) >= 90)
