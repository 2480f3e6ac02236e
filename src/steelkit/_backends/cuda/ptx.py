"""Reading a kernel's PTX, and editing it for features of sm_90 that Gluon 3.6 lacks.

Inline assembly cannot take a block of shared memory or a descriptor. So a kernel leaves a *mark*, a
comment, beside the instruction that Triton writes, and `amend` edits that instruction.
"""

import re

import triton

_MARK = "// steelkit:"
BARRIER_ADDRESS = f"mov.u32 $0, 0; {_MARK} barrier"  # of the one that was just initialised
MULTICAST_BEGINS, MULTICAST_ENDS = f"{_MARK} multicast", f"{_MARK} end"
CLUSTER_WITH_MAILBOXES = f"{_MARK} cluster"  # and the numbers of programs, and of MAILBOXES
MAILBOXES = "steelkit_mailboxes"  # 64-bit words of shared memory
ADDING_STORES = f"{_MARK} add"  # all the TMA stores of the kernel
PRODUCT_WIDTHS = f"{_MARK} widths"  # and a register that picks one, and then the widths

_INIT_AND_ADDRESS = re.compile(
    rf"(mbarrier\.init\S* \[(%r\d+)\](?:(?!mbarrier\.).)*?mov\.u32 %r\d+), 0; {_MARK} barrier",
    re.DOTALL,
)
_CLUSTER = re.compile(rf"{CLUSTER_WITH_MAILBOXES} (\d+) (\d+)")
_MULTICAST = re.compile(f"{MULTICAST_BEGINS}(.*?){MULTICAST_ENDS}", re.DOTALL)
_TMA_LOAD = re.compile(r"(cp\.async\.bulk\.tensor\.\dd)\.shared::\w+(\.global\S*::bytes) ([^;]*);")
_TMA_STORE = re.compile(r"cp(\.async\.bulk\.tensor\.\dd\.global\.shared::cta)(\S*bulk_group)")
_PRODUCTS = re.compile(
    rf"{PRODUCT_WIDTHS} (%r\d+)([ \d]+)(.*?wgmma\.commit_group[^;]*;)", re.DOTALL
)
_PRODUCT = re.compile(r"(wgmma\.mma_async\S*\.m64n)\d+(k16\.f32\S*) {([^}]*)}")
_DEBUG_LABEL = re.compile(r"\$L__tmp\d+:")
_DESCRIPTOR = re.compile(r"\.param \.align \d+ \.b8 (\w+)\[128\]")
_PREFETCH = """{{
    .reg .pred first;
    .reg .u32 thread;
    .reg .u64 address;
    mov.u32 thread, %tid.x;
    setp.eq.u32 first, thread, 0;
    cvta.param.u64 address, {};
    @first prefetch.tensormap [address];
}}
"""
_BODY = "\n{\n"
_BOTH_PROGRAMS = 0b11


def amend(ptx: str) -> str:
    """Raises if Triton has not written what a mark expects."""
    amended = _PRODUCTS.sub(_by_width, _multicast(_INIT_AND_ADDRESS.sub(r"\1, \2;", ptx)))
    for size, boxes in _CLUSTER.findall(amended):
        declared = f".shared .align 8 .b64 {MAILBOXES}[{boxes}];\n"
        amended = _in_clusters(_CLUSTER.sub("", amended), size, declared)
    if ADDING_STORES in amended and _TMA_STORE.search(amended):
        amended = _TMA_STORE.sub(r"cp.reduce\1.add\2", amended.replace(ADDING_STORES, ""))
    if _MARK in amended:
        raise unknown_output("wrote PTX")
    return _prefetch_descriptors(amended)


def with_early_trigger(ptx: str) -> str:
    heading, entry, rest = ptx.partition(".entry")
    return heading + entry + rest.replace(_BODY, f"{_BODY}griddepcontrol.launch_dependents;\n", 1)


def count_parameters(ptx: str) -> int:
    return ptx.partition(".entry")[2].partition(")")[0].count(".param")


def waits_for_earlier_kernels(ptx: str) -> bool:
    return "griddepcontrol.wait" in ptx


def unknown_output(what: str) -> RuntimeError:
    return RuntimeError(
        f"Triton {triton.__version__} {what} that steelkit does not know; turn off Triton's "
        "instrumentation, or install a version from 3.6 to 3.9"
    )


def _prefetch_descriptors(ptx: str) -> str:
    """They are parameters, so they may be read while the kernel before still runs."""
    heading, entry, rest = ptx.partition(".entry")
    prefetches = "".join(map(_PREFETCH.format, _DESCRIPTOR.findall(rest.partition(_BODY)[0])))
    return heading + entry + rest.replace(_BODY, _BODY + prefetches, 1)


def _multicast(ptx: str) -> str:
    """The marked loads go to both programs, and the kernel is launched in clusters of two."""

    def to_both(marked: re.Match[str]) -> str:
        load = rf"\1.shared::cluster\2.multicast::cluster \3, {_BOTH_PROGRAMS};"
        loads, count = _TMA_LOAD.subn(load, marked[1])
        return loads if count else marked[0]

    ptx, count = _MULTICAST.subn(to_both, ptx)
    return _in_clusters(ptx, 2) if count else ptx


def _in_clusters(ptx: str, size: int | str, declared: str = "") -> str:
    heading, entry, rest = ptx.partition(".entry")
    return heading + entry + rest.replace(_BODY, f"\n.reqnctapercluster {size}{_BODY}{declared}", 1)


def _by_width(marked: re.Match[str]) -> str:
    """A wgmma's width is in its opcode. So the marked ones are repeated for each, in a switch."""
    register, widths, code = marked[1], [*map(int, marked[2].split())], marked[3]
    if not _PRODUCT.search(code):
        return marked[0]
    plain = _DEBUG_LABEL.sub("", code)

    def case(width: int) -> str:
        def narrowed(product: re.Match[str]) -> str:
            sums = ",".join(product[3].split(",")[: width // 2])  # a thread has one for two columns
            return f"{product[1]}{width}{product[2]} {{{sums}}}"

        return f"width{width}:{_PRODUCT.sub(narrowed, plain)}\nbra.uni done;\n"

    targets = ", ".join(f"width{width}" for width in widths)
    switch = f"cases: .branchtargets {targets};\nbrx.idx.uni {register}, cases;\n"
    labels = "\n".join(_DEBUG_LABEL.findall(code))
    return f"{{\n{switch}{''.join(map(case, widths))}done:\n}}\n{labels}"
