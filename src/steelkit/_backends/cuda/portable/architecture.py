"""The GPU that a kernel is being compiled for. Triton's own query asks about the current device."""

import triton.language as tl


@tl.core.builtin
def has_capability(least, _semantic=None):
    return tl.constexpr(int(_semantic.builder.options.arch.removeprefix("sm")) >= least.value)
