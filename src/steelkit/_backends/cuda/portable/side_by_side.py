"""Several launches as one. Each part takes its own range of the programs.

A kernel that can be a part has `first_program` as its first parameter, and never asks for the
number of programs.
"""

import triton
import triton.language as tl


@triton.jit
def side_by_side(parts, bounds, KERNELS: tl.constexpr):
    """A part is its kernel's other arguments."""
    for each in tl.static_range(len(bounds) - 1):
        if (tl.program_id(0) >= bounds[each]) & (tl.program_id(0) < bounds[each + 1]):
            KERNELS[each](bounds[each], *parts[each])
