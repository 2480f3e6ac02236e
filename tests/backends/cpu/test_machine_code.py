"""Every kernel, compiled for processors that need not be here, and its inner loops read."""

import re

import llvmlite.binding as llvm
import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.cpu_plans import plan_of_attention_gradients, plans_of, trained

import steelkit as sk
from steelkit._backends.cpu.runtime import entry, workers
from steelkit._backends.cuda.entry import follow_cuda_script
from steelkit._backends.simd import compiler, routines
from steelkit._backends.simd.target import Target
from steelkit._frameworks.signer import sign
from steelkit._runtime.evaluator import evaluate

LINUX = "x86_64-unknown-linux-gnu"
TARGETS = {
    "avx512": Target(LINUX, "skylake-avx512", "+avx512bw,+avx2,+fma,+f16c", 8),
    "avx2": Target(LINUX, "znver3", "+avx2,+fma,+f16c", 8),
    "graviton": Target("aarch64-unknown-linux-musl", "neoverse-v1", "", 8),
    "apple": Target("arm64-apple-darwin23", "apple-m1", "", 8),
}
VECTOR_FMA = re.compile(r"vfn?madd\d+p[sd]|fmla")
VECTOR_SPILL = re.compile(r"(16|32|64)-byte (Folded )?(Spill|Reload)")

X, MASK = np.zeros((600, 640), np.float32), np.empty((10, 10), bool)
HALVES, DOUBLES, HEADS = X.astype(bfloat16), X.astype(np.float64), X.reshape(1, 10, 600, 64)

# Each call, with the vector FMAs in its innermost loop, as a share of the vector registers.
# Streaming kernels have 0, and must not spill anywhere; those that are mostly `exp` have None.
CALLS = {
    "gemm": (lambda: sk.matmul(X, X.T, epilogue=sk.math.gelu_tanh), 3),
    "gemm tn": (lambda: sk.matmul(DOUBLES.T, DOUBLES), 3),
    "gemm of halves": (lambda: sk.matmul(HALVES[:, :600], HALVES), 3),
    "masked gemm": (lambda: sk.block_masked_mm(X, X.T, 64, MASK, MASK, MASK), 3),
    "gemv_dot": (lambda: sk.matmul(X[:8], HALVES.T), 1),
    "gemv_axpy": (lambda: sk.matmul(X[:8, :600], HALVES), 1 / 2),
    "attention": (lambda: sk.scaled_dot_product_attention(HEADS, HEADS, HEADS), 1 / 2),
    "decode": (lambda: sk.scaled_dot_product_attention(HEADS[:, :, :4], HEADS, HEADS), 1 / 2),
    "reduce_rows": (lambda: sk.sum(X.view(np.float16), 1), 0),
    "reduce_columns": (lambda: sk.max(X, 0), 0),
    "scan_rows": (lambda: sk.cumsum(X.reshape(-1, 3), 0), 0),
    "scan_short_rows": (lambda: sk.cummax(X.reshape(-1, 3), 1), 0),
    "raking": (lambda: sk.logcumsumexp(X, 1), None),
    "softmax": (lambda: sk.softmax(X, 1), None),
    "scan_columns": (lambda: sk.cumsum(X, 0), 0),
    "elementwise": (lambda: sk.matmul(X[:, :0], X[:0], epilogue=sk.math.cos), 0),
}


def assembly(source, target):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = compiler.machine(target)
    machine.set_asm_verbosity(True)
    return machine.emit_assembly(compiler.optimise(source.text, target))


def innermost_loops(text):
    """The blocks that end by jumping to their own label."""
    parts = re.split(r"^(\.?LBB\w+):", text, flags=re.MULTILINE)[1:]
    for label, block in zip(parts[::2], parts[1::2], strict=True):
        if jump := re.search(rf"\s{re.escape(label)}$", block, re.MULTILINE):
            yield block[: jump.end()]


@pytest.mark.parametrize("processor", TARGETS)
@pytest.mark.parametrize("name", CALLS)
def test_inner_loops_are_full_of_fmas_and_spill_no_vector(name, processor):
    (call, share), target = CALLS[name], TARGETS[processor]
    launches = [launch for plan in plans_of(call, target) for launch in plan.launches]
    loops = [x for each in launches for x in innermost_loops(assembly(each.emit(target), target))]
    busiest = max(loops, key=lambda loop: len(VECTOR_FMA.findall(loop)))
    assert len(VECTOR_FMA.findall(busiest)) >= (share or 0) * target.vector_registers
    # Other long loops, such as transposes and epilogues, may spill.
    for loop in loops:
        if share == 0 or 4 * len(VECTOR_FMA.findall(loop)) > loop.count("\n"):
            assert not VECTOR_SPILL.search(loop), loop


@pytest.mark.parametrize("processor", TARGETS)
@pytest.mark.parametrize(("rows", "bits"), [(2, 3), (2, 8), (3, 4)])
def test_packed_weights_are_multiplied_in_registers(rows, bits, processor):
    target, scales = TARGETS[processor], X[:, :10]
    words = X.view(np.uint32)[:, : 20 * bits]

    def call():
        return sk.quantized_matmul(X[:rows], words, scales, scales, bits=bits)

    [[launch]] = (plan.launches for plan in plans_of(call, target))
    loops = innermost_loops(assembly(launch.emit(target), target))
    busiest = max(loops, key=lambda loop: len(VECTOR_FMA.findall(loop)))
    assert 5 * len(VECTOR_FMA.findall(busiest)) > busiest.count("\n")
    assert not VECTOR_SPILL.search(busiest), busiest


DOTS = {
    "vpdpbusd": Target(LINUX, "icelake-server", "+avx512vnni,+avx512bw,+avx2,+fma,+f16c", 8),
    "{vex}\tvpdpbusd": Target(LINUX, "alderlake", "+avxvnni,+avx2,+fma,+f16c", 8),
    "vpmaddubsw": TARGETS["avx2"],
    "usdot": Target("aarch64-unknown-linux-musl", "neoverse-v1", "+dotprod,+i8mm", 8),
    "sdot": Target("arm64-apple-darwin23", "apple-m1", "+dotprod", 8),
}


@pytest.mark.parametrize("instruction", DOTS)
@pytest.mark.parametrize(("rows", "precision"), [(1, "full"), (64, "int8")])
def test_codes_meet_a_dot_instruction(instruction, rows, precision):
    target, x = DOTS[instruction], np.empty((rows, 4096), np.float32)
    words, scales = X.view(np.uint32)[:, :512], X[:, :64]
    [plan] = plans_of(
        lambda: sk.quantized_matmul(x, words, scales, scales, precision=precision), target
    )
    loops = innermost_loops(assembly(plan.launches[0].emit(target), target))
    busiest = max(loops, key=lambda loop: loop.count(instruction))
    assert busiest.count(instruction) >= 2 * target.vector_registers
    assert rows == 1 or not VECTOR_SPILL.search(busiest), busiest


@pytest.mark.parametrize("b", [HALVES, HALVES[:, :600].T], ids=["nn", "nt"])
def test_a_zen_multiplies_bfloat16_in_pairs(b):
    target = Target(LINUX, "znver4", "+avx512bf16,+avx512bw,+avx2,+fma,+f16c", 8)
    [plan] = plans_of(lambda: sk.matmul(HALVES[:, :600], b), target)
    loops = innermost_loops(assembly(plan.launches[0].emit(target), target))
    busiest = max(loops, key=lambda loop: loop.count("vdpbf16ps"))
    assert busiest.count("vdpbf16ps") >= 3 * target.vector_registers
    assert not VECTOR_SPILL.search(busiest), busiest


@pytest.mark.parametrize("processor", TARGETS)
def test_the_five_products_of_attentions_backward_pass_spill_no_vector(processor):
    target, heads = TARGETS[processor], trained(1, 10, 600, 80)
    [launch] = plan_of_attention_gradients(target, heads, heads, heads).launches
    loops = innermost_loops(assembly(launch.emit(target), target))
    products = [x for x in loops if 3 * len(VECTOR_FMA.findall(x)) > x.count("\n")]
    assert sum(len(VECTOR_FMA.findall(x)) >= target.vector_registers / 2 for x in products) >= 5
    for loop in products:
        assert not VECTOR_SPILL.search(loop), loop


def test_the_pool_and_the_entries_need_only_posix_and_python():
    target, called = TARGETS["apple"], set()
    names = ("initialise_pool", "retire_pool", "submit_job", "join_team", "work_in_pool")
    entries = entry.follow_script, follow_cuda_script, evaluate, sign
    for routine in [*(getattr(workers, name) for name in names), *entries]:
        text = assembly(routines.emit(routine, target), target)
        called |= set(re.findall(r"\sbl?\s+_(\w+)", text))
    assert {re.match(r"Py|pthread|\w+", name)[0] for name in called} == {
        "Py",
        "clock_gettime",
        "pthread",
        "sched_yield",
    }
