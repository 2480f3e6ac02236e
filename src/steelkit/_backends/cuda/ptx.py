"""Reading a kernel's PTX, and editing it for three features of sm_90 that Gluon 3.6 lacks.

Inline assembly cannot take a block of shared memory or a descriptor. So a kernel leaves a *mark*, a
comment, beside the instruction that Triton writes, and `amend` edits that instruction.
"""

import re

import triton

_MARK = "// steelkit:"
BARRIER_ADDRESS = f"mov.u32 $0, 0; {_MARK} barrier"  # of the one that was just initialised
MULTICAST_BEGINS, MULTICAST_ENDS = f"{_MARK} multicast", f"{_MARK} end"
PRODUCT_COLUMNS = f"{_MARK} columns"  # and their number

_INIT_AND_ADDRESS = re.compile(
    rf"(mbarrier\.init\S* \[(%r\d+)\](?:(?!mbarrier\.).)*?mov\.u32 %r\d+), 0; {_MARK} barrier",
    re.DOTALL,
)
_MULTICAST = re.compile(f"{MULTICAST_BEGINS}(.*?){MULTICAST_ENDS}", re.DOTALL)
_TMA_LOAD = re.compile(r"(cp\.async\.bulk\.tensor\.\dd)\.shared::\w+(\.global\S*::bytes) ([^;]*);")
_COLUMNS = re.compile(rf"{PRODUCT_COLUMNS} (\d+)")
_PRODUCT = re.compile(r"(wgmma\.mma_async\S*\.m64n)\d+(k16\.f32\S*) {([^}]*)}")
_BODY = "\n{\n"
_BOTH_PROGRAMS = 0b11


def amend(ptx: str) -> str:
    """Raises if Triton has not written what a mark expects."""
    amended = _narrow_products(_multicast(_INIT_AND_ADDRESS.sub(r"\1, \2;", ptx)))
    if _MARK in amended:
        raise unknown_output("wrote PTX")
    return amended


def count_parameters(ptx: str) -> int:
    return ptx.partition(".entry")[2].partition(")")[0].count(".param")


def waits_for_earlier_kernels(ptx: str) -> bool:
    return "griddepcontrol.wait" in ptx


def unknown_output(what: str) -> RuntimeError:
    return RuntimeError(
        f"Triton {triton.__version__} {what} that steelkit does not know; turn off Triton's "
        "instrumentation, or install a version from 3.6 to 3.9"
    )


def _multicast(ptx: str) -> str:
    """The marked loads go to both programs, and the kernel is launched in clusters of two."""

    def to_both(marked: re.Match[str]) -> str:
        load = rf"\1.shared::cluster\2.multicast::cluster \3, {_BOTH_PROGRAMS};"
        loads, count = _TMA_LOAD.subn(load, marked[1])
        return loads if count else marked[0]

    ptx, count = _MULTICAST.subn(to_both, ptx)
    return ptx.replace(_BODY, f"\n.reqnctapercluster 2{_BODY}", 1) if count else ptx


def _narrow_products(ptx: str) -> str:
    """Make every wgmma compute only its first columns. A thread holds one sum for every two."""
    if not (mark := _COLUMNS.search(ptx)):
        return ptx
    columns = int(mark[1])

    def narrowed(product: re.Match[str]) -> str:
        sums = ",".join(product[3].split(",")[: columns // 2])
        return f"{product[1]}{columns}{product[2]} {{{sums}}}"

    ptx, count = _PRODUCT.subn(narrowed, ptx)
    return _COLUMNS.sub("", ptx) if count else ptx
