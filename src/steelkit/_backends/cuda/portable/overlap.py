"""Programmatic dependent launch: from sm_90 on, a kernel can start before earlier ones end."""

import triton
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from steelkit._backends.cuda.portable import architecture


@triton.jit
def follow_earlier_kernels():
    """Wait until they have ended. Every kernel must call this before it touches global memory.

    That includes loads and prefetches of temporaries, whose memory an earlier kernel may still use.
    The only exception is what its Launch says that it `reads_early`.
    """
    if architecture.has_capability(90):
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def issue_loads():
    """ptxas puts off a load until its use, but moves none past a wait. A second wait is free."""
    follow_earlier_kernels()
