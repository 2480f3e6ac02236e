"""Every kernel compiles, and fits, for each kind of GPU. None of this needs one."""

import functools
import inspect
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
import triton.language as tl
from support.backends import swept
from support.cuda_plans import (
    A100,
    B200,
    H100,
    RTX_4090,
    backward_plan_of,
    backward_plans_of,
    bf16,
    e4m3,
    e5m2,
    f16,
    f32,
    f64,
    flags,
    i8,
    plans_of,
    u32,
)
from support.problems import recorded_problems
from triton.compiler import code_generator

import steelkit as sk
from steelkit._backends.cuda import compiler, ptx
from steelkit._backends.cuda.plan import Descriptor
from steelkit._backends.cuda.planners import plan_for
from steelkit._backends.cuda.variants import parameters_of, variant_of
from steelkit._ir.expr.primitives import FLOATING
from steelkit._ir.formats import MODES
from steelkit._ir.problems import RecurrenceProblem, ScanProblem

attend, masked = sk.scaled_dot_product_attention, sk.block_masked_mm


def affine(earlier, later):
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


def gelu_and_residual(product, bias, residual, scale):
    return sk.math.gelu_tanh(product + bias) * scale + residual


def self_attention(x, **options):
    return attend(x, x, x, **options)


def decode(q, keys, **options):
    return attend(q, keys, keys, **options)


def in_pages(tokens, page_size=16, make=bf16, **options):
    pages, lists = make(512, page_size, 8, 128), {"seqused_k": u32(64), "block_table": u32(64, 99)}
    return sk.varlen_attn(bf16(tokens, 32, 128), pages, pages, u32(65), **lists, **options)


def latent(keys):
    return attend(bf16(32, 128, 1, 576), keys, keys[..., :512])


def packed(make, m, n, k, bits=4, transpose=True):
    lines, length = (n, k) if transpose else (k, n)
    weights = u32(lines, length * bits // 32), *[make(lines, length // 64)] * 2
    return sk.quantized_matmul(make(m, k), *weights, transpose, bits=bits)


def in_mode(make, m, mode, n=4096, k=4096):
    _, bits, group_size, _ = MODES[mode]
    weights = u32(n, k * bits // 32), torch.empty(n, k // group_size, dtype=torch.uint8)
    return sk.quantized_matmul(make(m, k), *weights, mode=mode)


def scaled(m, of_a, of_b, make=e4m3, **options):
    return sk.scaled_mm(make(m, 4096), make(4096, 4096).T, f32(*of_a), f32(*of_b), **options)


def quantized_experts(make, tokens, count, transpose=True):
    weights = u32(count, 2048, 256), *[make(count, 2048, 32)] * 2
    return sk.gather_qmm(make(tokens, 1, 2048), *weights, None, i8(tokens), transpose)


STREAMING = {
    "sum-ragged": lambda: sk.sum(f32(1_000_003)),
    "sum-of-wide-index": lambda: sk.sum(i8(1, 1 << 20).expand(1 << 12, -1)),
    "any-columns": lambda: sk.any(flags(50, 300, 101), 1),
    "softmax": lambda: sk.softmax(bf16(512, 4096), 1),
    "softmax-in-a-cluster": lambda: sk.softmax(bf16(512, 100_000), 1),
    "layer_norm": lambda: sk.layer_norm(bf16(8192, 768), bf16(768), bf16(768), 1e-5),
    "cross_entropy": lambda: sk.cross_entropy(bf16(512, 50_257), i8(512)),
    "reduce-in-order": lambda: sk.reduce(affine, (f32(7, 100_003),) * 2, (1, 0), 1),
    "cumprod": lambda: sk.cumprod(f32(4096, 1001), 1),
    "scan-rows": lambda: sk.cumsum(f16(4096, 1001), 1, reverse=True, inclusive=False),
    "scan-columns": lambda: sk.scan(affine, (f32(512, 16384),) * 2, (1, 0), 0, initial=(1, 0.5)),
    "scan-long": lambda: sk.cumsum(i8(1_000_003)),
    "scan-tall": lambda: sk.cummax(flags(100_000, 3), 0),
    "to-float8": lambda: sk.map(np.add, e4m3(4096, 512), e5m2(1), dtype="float8_e4m3fn"),
    "quantize-nvfp4": lambda: sk.qqmm(f32(4, 512), f32(4, 512)),
    "gemv": lambda: sk.matmul(f32(4096), f32(4096, 4096)),
    "masked-gemv": lambda: masked(f32(4096, 4096), f32(3, 1, 4096).mT, 32, mask_lhs=f16(128, 128)),
    "masked-gemv-transposed": lambda: masked(
        f32(4096), f32(4096, 4096), 64, mask_rhs=flags(64, 64)
    ),
}
TENSOR_CORES = {
    "gemm": lambda: sk.matmul(bf16(4096, 4096), bf16(4096, 4096).T),
    "gemm-epilogue": lambda: sk.matmul(
        bf16(768, 4096).T,
        bf16(768, 4096),
        epilogue=gelu_and_residual,
        operands=(bf16(4096), bf16(4096, 4096), 0.5),
    ),
    "gemm-two-results": lambda: sk.matmul(
        *[bf16(2048, 2048)] * 2, epilogue=lambda y: (y, abs(y)), dtype=(np.float32, None)
    ),
    "gemm-folded": lambda: sk.matmul_reduce(*[bf16(2048, 2048)] * 2, np.maximum, -np.inf),
    "gemm-in-parts": lambda: sk.matmul(f16(1536, 1536), f16(1536, 1536), dtype=np.float32),
    "gemm-int8": lambda: sk.matmul(*[np.empty((2048, 2048), np.int8)] * 2),
    "gemm-uint8": lambda: sk.matmul(*[np.empty((2048, 2048), np.uint8)] * 2),
    "gemm-odd": lambda: sk.matmul(f16(2, 1025, 1025), f16(2, 1025, 1025)),
    "gemm-skinny": lambda: sk.matmul(bf16(4, 8192), bf16(1024, 8192).T),
    "gemm-mixed": lambda: sk.matmul(f32(1024, 1024), bf16(1024, 1024)),
    "gemm-one-wave": lambda: sk.matmul(bf16(1024, 1024), bf16(1024, 1024)),
    "gemm-float64": lambda: sk.matmul(f64(1024, 1024), i8(1024, 1024)),
    "gemm-strided-batch": lambda: sk.matmul(f32(40, 40, 3, 3).permute(3, 2, 1, 0), f32(3, 40, 40)),
    "masked": lambda: masked(bf16(2048, 2048), bf16(2048, 2048), 64, mask_lhs=flags(32, 32)),
    "masked-scaled": lambda: masked(f16(2048, 2048), f16(2048, 2048), 128, mask_out=f32(16, 16)),
    "packed": lambda: packed(bf16, 1, 4096, 4096),
    "packed-many-rows": lambda: packed(f16, 1000, 4096, 4096, bits=5),
    "packed-float32": lambda: packed(f32, 1000, 4096, 4096, bits=6, transpose=False),
    "packed-one-bit": lambda: packed(bf16, 16, 4096, 4096, bits=1),
    "packed-across": lambda: packed(bf16, 1024, 4096, 4096, transpose=False),
    "packed-one-row": lambda: packed(f32, 1, 4096, 4096),
    "mxfp4": lambda: in_mode(bf16, 16, "mxfp4"),
    "mxfp8": lambda: in_mode(bf16, 1000, "mxfp8"),
    "nvfp4": lambda: in_mode(bf16, 2, "nvfp4"),
    "nvfp4-float16": lambda: in_mode(f16, 64, "nvfp4"),
    "float8": lambda: scaled(4096, (1, 1), (1, 1), dtype="float8_e5m2"),
    "float8-rows": lambda: scaled(4096, (4096, 1), (1, 4096)),
    "float8-blocks": lambda: scaled(4096, (4096, 32), (32, 32)),
    "float8-few-rows": lambda: scaled(4, (4, 32), (32, 4096), e5m2),
    "int8-blocks": lambda: scaled(4096, (4096, 32), (32, 32), i8),
    "experts": lambda: sk.gather_mm(bf16(4096, 1, 512), bf16(8, 512, 1024), None, i8(4096)),
    "quantized-experts": lambda: quantized_experts(bf16, 4, 100),
    "quantized-experts-prefill": lambda: quantized_experts(f16, 4096, 8),
    "quantized-experts-float32": lambda: quantized_experts(f32, 512, 8, transpose=False),
    "segments": lambda: sk.segmented_mm(bf16(4096, 1024).T, bf16(4096, 1024), u32(8, 2)),
    "causal": lambda: self_attention(bf16(4, 8, 2048, 128), mask="causal"),
    "window": lambda: self_attention(
        f16(4, 8, 2000, 200), window_size=500, sinks=f32(8), return_lse=True
    ),
    "bias": lambda: self_attention(f16(4, 8, 1000, 64), mask=f32(1000, 1000), return_lse=True),
    "functions": lambda: self_attention(
        bf16(4, 8, 2000, 64),
        mask=lambda b, h, i, j, documents, cap: documents[b, i] == documents[b, j],
        score_mod=lambda s, b, h, i, j, documents, cap: cap * sk.math.tanh(s / cap),
        operands=(i8(4, 2000), 30.0),
    ),
    "decode": lambda: decode(bf16(1, 8, 1, 256), bf16(1, 2, 9999, 256), sinks=f32(8)),
    "shared-key": lambda: attend(
        *[f16(64).expand(1, 1, 40_000, 64)] * 2, f16(1, 1, 40_000, 64), mask=flags(40_000)
    ),
    "attention-float32": lambda: self_attention(f32(1, 8, 1024, 128)),
    "attention-deep": lambda: decode(f64(1, 8, 40, 576), f32(1, 1, 200, 576), mask=flags(200)),
    "ragged": lambda: sk.varlen_attn(*[f16(9000, 8, 64)] * 3, u32(33), dropout_p=0.1, seed=1),
    "paged": lambda: in_pages(2111, mask="causal"),
    "paged-float8": lambda: in_pages(64, 1, e4m3, mask=lambda b, h, i, j: (i - j) % 3 > 0),
    "latent": lambda: latent(bf16(32, 1, 8192, 576)),
}
# The rest are left to --sweep. The RTX 4090 has the A100's instructions and less shared memory.
ON_A100 = ("sum-ragged", "softmax", "scan-rows", "gemv", "gemm", "gemm-odd", "masked", "causal")
ON_A100 += ("packed", "softmax-in-a-cluster", "gemm-folded", "to-float8")
ON_RTX_4090 = ("gemm", "gemm-float64", "masked", "causal")
SLOWEST = ("window", "bias", "functions", "attention-float32", "attention-deep", "gemm-epilogue")
SLOWEST += ("packed-many-rows", "packed-float32", "segments")
SLOWEST += ("mxfp8", "nvfp4-float16", "float8", "float8-few-rows", "int8-blocks", "packed-one-bit")
SLOWEST += ("quantized-experts-prefill", "quantized-experts-float32", "ragged", "paged-float8")


def case(name, gpu, suffix):
    quick = {A100: ON_A100, RTX_4090: ON_RTX_4090, H100: STREAMING | TENSOR_CORES}[gpu]
    marks = [pytest.mark.sweep] * (name in SLOWEST or name not in quick)
    return pytest.param((STREAMING | TENSOR_CORES)[name], gpu, id=f"{name}-{suffix}", marks=marks)


CASES = [
    *(case(name, A100, "A100") for name in STREAMING),
    *(case(name, H100, "H100") for name in STREAMING),
    *(case(x, gpu, f"sm_{gpu.capability}") for x in TENSOR_CORES for gpu in (A100, RTX_4090, H100)),
    *(
        pytest.param(TENSOR_CORES[name], replace(H100, has_gluon=False), id=f"{name}-no-gluon")
        for name in ("gemm", "masked", "causal")
    ),
]


@pytest.fixture(autouse=True)
def no_two_calls_are_mixed_up(monkeypatch):
    """Triton 3.6 names a function after its arguments' leaves, and ignores how they are nested."""
    generator, nestings, names = code_generator.CodeGenerator, {}, []
    mangle, call = code_generator.mangle_fn, generator.call_JitFunction

    def nesting(x):
        return [*map(nesting, x)] if isinstance(x, list | tuple | tl.tuple) else None

    def named(*arguments):
        name = mangle(*arguments)
        module, nested = names.pop()
        assert nestings.setdefault((module, name), nested) == nested, name
        return name

    def checked(self, function, args, kwargs, *rest, **more):
        args = list(args)
        bound = inspect.getcallargs(function.fn, *args, **kwargs)
        names.append((self.module, nesting([bound[name] for name in function.arg_names])))
        return call(self, function, args, kwargs, *rest, **more)

    monkeypatch.setattr(code_generator, "mangle_fn", named)
    monkeypatch.setattr(generator, "call_JitFunction", checked)


compile_once = functools.cache(compiler.compile_variant)


def compiled(launch, gpu):
    variant = variant_of(launch)
    assert " at 0x" not in variant.text, "no other process would find it in the cache"
    return compile_once(variant, gpu)


def kernels_of(call, gpu):
    return [compiled(launch, gpu) for plan in plans_of(gpu, call) for launch in plan.launches]


@pytest.mark.parametrize(("call", "gpu"), CASES)
def test_kernels_compile_and_fit(call, gpu):
    for binary, listings in kernels_of(call, gpu):
        assert binary.shared_bytes <= gpu.shared_bytes
        assert f".target sm_{gpu.capability}" in listings["ptx"]
        assert binary.starts_early == (gpu.capability >= 90)


def test_a_kernel_that_cannot_fit_is_refused():
    with pytest.raises(ValueError, match=r"needs \d+ bytes of shared memory, but the GPU has 1;"):
        kernels_of(lambda: sk.sum(f32(4096)), replace(H100, shared_bytes=1))


@pytest.mark.parametrize("gpu", [H100, swept(RTX_4090)], ids=["H100", "sm_89"])
def test_a_scans_backward_compiles_and_fits(gpu):
    xs = tuple(f32(8, 64, 2048).requires_grad_() for _ in range(2))
    options = {"prologue": lambda a, x: (a, a * x), "epilogue": lambda gain, h: h}
    plans = backward_plans_of(gpu, lambda: sk.scan(affine, xs, (1, 0), 1, **options), xs)
    [launch] = plans[ScanProblem].launches
    assert launch.arguments["STAGES"] > 1
    assert compiled(launch, gpu).binary.shared_bytes <= gpu.shared_bytes


@pytest.mark.parametrize("gpu", [H100, swept(RTX_4090)], ids=["H100", "sm_89"])
@pytest.mark.parametrize("bounds", [u32(9), swept(None)], ids=["packed", "dense"])
def test_both_passes_of_a_recurrence_compile_and_fit(gpu, bounds):
    xs = [*(bf16(1, 999, 4, 8) for _ in range(3)), f32(1, 999, 4), bf16(1, 999, 4)]
    with recorded_problems() as problems:
        out, _ = sk.gated_delta_update(*(x.requires_grad_() for x in xs), cu_seqlens=bounds)
        torch.autograd.grad(out, xs, torch.empty_like(out))
    plans = [plan_for(x, gpu) for x in problems if isinstance(x, RecurrenceProblem)]
    launches = [x for plan in plans for x in plan.launches if "recurrence" in x.name]
    assert len(launches) == 3  # the forward pass, that for the checkpoints, and the backward pass
    for launch in launches:
        assert compiled(launch, gpu).binary.shared_bytes <= gpu.shared_bytes


def delta_launches(gpu, make=bf16, sizes=(1, 32, 128), by_column=False, has_beta=True, **options):
    """Of both passes. `sizes` are the batch, the heads and their size."""
    shape = sizes[0], 999, *sizes[1:]
    xs = [make(*shape), make(*shape), make(*shape), f32(*shape[: 3 + by_column]), make(*shape[:3])]
    xs = [x.requires_grad_() for x in xs[: 4 + has_beta]]
    with recorded_problems() as problems:
        out, _ = sk.gated_delta_update(*xs, *[None] * (not has_beta), **options)
        torch.autograd.grad(out, xs, torch.empty_like(out))
    plans = [plan_for(x, gpu) for x in problems if isinstance(x, RecurrenceProblem)]
    return [
        x for plan in plans for x in plan.launches if x.name.startswith(("delta", "recurrence"))
    ]


DELTA_RULES = {
    "dense": (H100, {}),
    "wide": (H100, {"sizes": (4, 32, 128)}),
    "packed": (H100, {"cu_seqlens": u32(9), "mask": flags(1, 999)}),
    "no-beta": (H100, {"has_beta": False, "make": f16}),
    "vectors": (H100, {"by_column": True}),
    "packed-vectors": (H100, {"by_column": True, "cu_seqlens": u32(9), "mask": flags(1, 999)}),
    "short-heads": (H100, {"sizes": (2, 3, 24)}),
    "long-heads": (H100, {"sizes": (2, 3, 256)}),
    "float32": (H100, {"make": f32}),
    "no-beta-vectors": (H100, {"by_column": True, "has_beta": False, "sizes": (4, 32, 96)}),
    "A100": (A100, {}),
    "B200": (B200, {}),
    "sm_89": (RTX_4090, {"by_column": True}),
}


@pytest.mark.parametrize("name", ["dense", *map(swept, [*DELTA_RULES][1:])])
def test_the_delta_rule_compiles_and_fits_with_no_race(name):
    """See "Shared blocks" in versions.py."""
    gpu, options = DELTA_RULES[name]
    launches = delta_launches(gpu, **options)
    assert len(launches) == 6
    for launch in launches:
        binary, listings = compiled(launch, gpu)
        assert binary.shared_bytes <= gpu.shared_bytes
        described = [x for x in parameters_of(launch) if isinstance(x, Descriptor)]
        assert len(binary.descriptor_layouts) == len(described)
        for loop in listings["ttgir"].split("scf.for")[1:]:
            body = loop.partition("scf.yield")[0]
            assert not (re.search("dot_wait.*pendings = [1-9]", body) and "local_load" in body)


def learned_bias(make):
    return {
        "mask": lambda b, h, i, j, table, documents: documents[i] == documents[j],
        "score_mod": lambda s, b, h, i, j, table, _: sk.math.tanh(s) + table[h, i - j],
        "operands": (make(8, 99).requires_grad_(), i8(2000)),
    }


@pytest.mark.parametrize(
    ("gpu", "x", "options", "passes", "instructions"),
    [
        (H100, bf16(4, 8, 2000, 128), {"mask": "causal"}, [0, -1], ["wgmma", "cp.async.bulk"]),
        swept(H100, f16(4, 8, 2000, 128), learned_bias(f32), [1, 2, -1], ["wgmma", "tanh.approx"]),
        swept(H100, f64(1, 8, 2000, 16), learned_bias(f64), [3], ["global.gpu.relaxed.add.u64"]),
        (A100, bf16(4, 8, 2000, 128), {"mask": "causal"}, [0], ["mma.sync", "cp.async.cg"]),
        swept(RTX_4090, f16(4, 8, 2000, 256), {"mask": flags(2000)}, [1], ["mma.sync"]),
    ],
    ids=["causal-H100", "functions-H100", "float64-H100", "causal-A100", "deep-sm_89"],
)
def test_attentions_backward_compiles_and_fits(gpu, x, options, passes, instructions):
    """The passes are those for dq, for dk and dv, for a Scatter's units, and for its sums.

    Those that redo non-finite tiles come last.
    """
    plan = backward_plan_of(gpu, x, x, x, **options)
    launches = [launch for launch in plan.launches if "gradients" in launch.name]
    launches += [launch for launch in plan.launches if "redo" in launch.name]
    for number in passes:
        binary, listings = compiled(launches[number], gpu)
        assert binary.shared_bytes <= gpu.shared_bytes
        assert all(instruction in listings["ptx"] for instruction in instructions)


@pytest.mark.parametrize("name", ["causal", swept("functions")])
def test_no_barrier_stands_where_the_warps_of_attention_part_ways(name):
    text = kernels_of(TENSOR_CORES[name], H100)[-1].listings["ttgir"]
    branches = re.findall(r"selp\.s32[^\n]*\n[^\n]*\n( +)[^\n]*scf\.if(.*?)\n\1}", text, re.S)
    assert (
        sum("ex2" in body for _, body in branches) == 3
    )  # each consumer's, and the careful path's
    for _, body in branches:
        assert not re.search(r"barrier|memdesc|local_|warp_group_dot", body)


@pytest.mark.parametrize(
    ("call", "gpu", "instructions"),
    [
        (TENSOR_CORES["gemm"], H100, ["m64n256k16", "multicast::cluster", "reqnctapercluster"]),
        (TENSOR_CORES["gemm-in-parts"], H100, ["m64n144k16"]),
        (TENSOR_CORES["gemm"], A100, ["mma.sync", "cp.async.cg"]),
        (TENSOR_CORES["gemm-odd"], A100, ["mma.sync", "cp.async.cg"]),
        (TENSOR_CORES["masked"], H100, ["wgmma.mma_async", "cp.async.bulk.tensor"]),
        (TENSOR_CORES["causal"], H100, ["wgmma.mma_async", "cp.async.bulk.tensor"]),
        swept(TENSOR_CORES["functions"], H100, ["wgmma.mma_async", "tanh.approx"]),
        (STREAMING["sum-ragged"], H100, ["ld.global.v4"]),
        (STREAMING["scan-long"], H100, ["ld.global.v4"]),
        (STREAMING["masked-gemv"], H100, ["ld.global.v4"]),
    ],
)
def test_the_fast_instructions_are_used(call, gpu, instructions):
    texts = [listings["ptx"] for _, listings in kernels_of(call, gpu)]
    assert any(all(instruction in text for instruction in instructions) for text in texts)


@pytest.mark.parametrize(
    "marks",
    [
        ptx.BARRIER_ADDRESS.replace("$0", "%r2"),
        f"{ptx.MULTICAST_BEGINS}\nld.global.b32 %r2, [%rd1];\n{ptx.MULTICAST_ENDS}",
        f"{ptx.PRODUCT_WIDTHS} %r2 128 96\nwgmma.commit_group.sync.aligned;",
    ],
    ids=["barrier", "multicast", "widths"],
)
def test_a_mark_without_its_instruction_is_an_error(marks):
    with pytest.raises(RuntimeError, match="PTX that steelkit does not know"):
        ptx.amend(f".entry kernel()\n{{\n{marks}\n}}\n")


@pytest.mark.parametrize("name", ["gemm", "causal"])
def test_no_barrier_shares_its_memory(name):
    text = kernels_of(TENSOR_CORES[name], H100)[-1].listings["ttgir"]
    barriers = re.findall(r"(%\w+) = ttg.local_alloc [^\n]*x1xi64", text)
    assert barriers
    assert set(barriers) == set(re.findall(r"ttg.local_dealloc (%\w+)", text))


def test_names_say_what_a_kernel_is():
    [(binary, _)] = kernels_of(TENSOR_CORES["gemm"], H100)
    assert re.fullmatch(r"sm90_gemm_nt_bf16_128x256x64_[0-9a-f]{4}", binary.name)


@pytest.mark.parametrize("make", [f32, f64])
def test_every_float_function_compiles(make):
    ufuncs = [function for function in FLOATING.values() if isinstance(function, np.ufunc)]

    def everything(x):
        return sum(ufunc(*[x, x + 1][: ufunc.nin]) for ufunc in ufuncs) + sk.math.gelu(x)

    [(_, listings)] = kernels_of(lambda: sk.reduce(np.add, make(8), 0, epilogue=everything), H100)
    assert ".extern .func" not in listings["ptx"]


@pytest.mark.parametrize(
    ("epilogue", "make", "is_approximate"),
    [
        (lambda x: x / 3, bf16, True),
        (lambda x: x / 3, f32, False),
        (lambda x: sk.math.floor(x / 3), bf16, False),
        (lambda x: sk.math.where(x / 3 < 2, x, 0), bf16, False),
    ],
)
def test_division_is_approximate_only_where_a_half_hides_it(epilogue, make, is_approximate):
    [(_, listings)] = kernels_of(lambda: sk.reduce(np.add, make(8), 0, epilogue=epilogue), H100)
    assert ("div.rn" not in listings["ptx"]) == is_approximate


def experts(make, count, lhs=None, **options):
    matrices = make(2048, 1, 128), make(count, 128, 256)
    return matrices, lambda a, b: sk.gather_mm(a, b, lhs, u32(2048), **options)


EXPERT_CALLS = {
    "sorted": lambda: experts(bf16, 8, sorted_indices=True),
    "sorted-sparse": lambda: experts(f32, 9000, sorted_indices=True),
    "sorted-float64": lambda: experts(f64, 8, sorted_indices=True),
    "shuffled-sparse": lambda: experts(bf16, 9000),
    "few-tokens": lambda: (
        (f32(99, 1, 128), f32(2, 128, 256)),
        lambda a, b: sk.gather_mm(a, b, u32(3), u32(3)),
    ),
    "segments": lambda: (
        (bf16(4096, 512).T, bf16(4096, 512)),
        lambda a, b: sk.segmented_mm(a, b, u32(8, 2)),
    ),
}
EXPERT_CASES = [
    pytest.param(name, gpu, id=f"{name}-sm_{gpu.capability}", marks=marks)
    for name in EXPERT_CALLS
    for gpu in (H100, A100, RTX_4090)
    for marks in [() if (name, gpu) == ("sorted", H100) else pytest.mark.sweep]
]


@pytest.mark.parametrize(("name", "gpu"), EXPERT_CASES)
def test_both_passes_of_experts_compile_and_fit(name, gpu):
    matrices, function = EXPERT_CALLS[name]()
    with recorded_problems() as problems:
        out = function(*(x.requires_grad_() for x in matrices))
        torch.autograd.grad(out, matrices, torch.empty_like(out))
    launches = [launch for x in problems for launch in plan_for(x, gpu).launches]
    assert len(launches) > 5
    for launch in launches:
        assert compiled(launch, gpu).binary.shared_bytes <= gpu.shared_bytes
