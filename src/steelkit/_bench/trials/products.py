"""Trials of dense, fused and masked products. Sizes are (*batch, m, n, k)."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import steelkit as sk
from steelkit._bench.arenas import Arena
from steelkit._bench.contenders import Contender, Formula, is_torch
from steelkit._bench.cuda_arena import CudaArena
from steelkit._bench.trials import Trial, in_float64, label
from steelkit._integers import ceil_div
from steelkit._ir.dtypes import DType


def multiply(module: Any, a: Any, b: Any, *unused: Any) -> Any:
    return a @ b


def _matrices(arena: Arena, dtype: DType, sizes: Sequence[int], layout: str) -> list[Any]:
    """`layout` has a letter for each operand: n for row-major, t for transposed."""
    *batch, m, n, k = sizes

    def matrix(rows: int, columns: int, letter: str) -> Any:
        if letter == "n":
            return arena.normal(dtype, *batch, rows, columns)
        return arena.normal(dtype, *batch, columns, rows).mT

    return [matrix(m, k, layout[0]), matrix(k, n, layout[1])]


def product(arena: Arena, dtype: DType, sizes: Sequence[int], layout: str = "nt") -> Trial:
    *batch, m, n, k = sizes
    return Trial(
        label(f"matmul {layout}", dtype, *sizes),
        lambda: _matrices(arena, dtype, sizes, layout),
        sk.matmul,
        arena.vendors(multiply, "cuBLAS", dtype),
        in_float64(arena, multiply),
        traffic=math.prod(batch) * (m * k + k * n + m * n) * dtype.itemsize,
        flops=2 * math.prod(sizes),
    )


def byte_product(arena: Arena, sizes: Sequence[int]) -> Trial:
    """Of int8 matrices, against PyTorch's one product that sums them in int32."""
    peer = arena.libraries["PyTorch"](lambda torch, a, b: torch._int_mm(a, b))
    peak = (DType.bfloat16, 2) if isinstance(arena, CudaArena) else (DType.float32, 4)
    return product(arena, DType.int8, sizes)._replace(peers={"torch._int_mm": peer}, peak=peak)


def scaled_product(arena: Arena, sizes: Sequence[int], scaling: str) -> Trial:
    """Of float8 on a GPU. `scaling` is "tensor", "rows" or "blocks"."""
    (m, n, k), dtype, torch = sizes, DType.float8_e4m3fn, arena.module
    shapes = {"tensor": [(1, 1)] * 2, "rows": [(m, 1), (1, n)]}
    shapes["blocks"] = [(m, k // 128), (k // 128, n // 128)]

    def make_inputs() -> list[Any]:
        scales = [1 + arena.normal(DType.float32, *shape) / 8 for shape in shapes[scaling]]
        if scaling == "blocks":  # cuBLAS takes only these layouts
            scales = [x.T.contiguous().T for x in scales]
        return [*_matrices(arena, dtype, sizes, "nt"), *scales]

    def scaled(matrix: Any, scales: Any) -> Any:
        for axis, size in enumerate(matrix.shape):
            scales = scales.repeat_interleave(size // scales.shape[axis], axis)
        return matrix.double() * scales

    return Trial(
        label(f"scaled_mm by {scaling}", dtype, *sizes),
        make_inputs,
        sk.scaled_mm,
        {"torch._scaled_mm": Contender(lambda *x: torch._scaled_mm(*x, out_dtype=torch.bfloat16))},
        lambda a, b, of_a, of_b: scaled(a, of_a) @ scaled(b, of_b),
        traffic=m * k + k * n + 2 * m * n,
        flops=2 * m * n * k,
        peak=(DType.bfloat16, 2),
    )


def tiny_product(arena: Arena, dtype: DType, sizes: Sequence[int]) -> Trial:
    """Against NumPy's operator, with nothing around it."""
    return product(arena, dtype, sizes, "nn")._replace(peers={"NumPy": Contender(operator.matmul)})


def half_weights(arena: Arena, sizes: Sequence[int], layout: str) -> Trial:
    """float32 rows times bfloat16 weights, against the product of one row and float32 weights."""
    m, n, k = sizes
    trial = product(arena, DType.float32, sizes, layout)

    def make_inputs() -> list[Any]:
        a, b = trial.make_inputs()
        return [a, arena.cast(b, DType.bfloat16)]

    def one_row(peer: Contender) -> Contender:
        return peer._replace(convert=lambda a, b: peer.convert(a[:1], arena.cast(b, DType.float32)))

    return trial._replace(
        label=f"{trial.label}, bf16 weights",
        make_inputs=make_inputs,
        peers={f"{name}'s f32 GEMV": one_row(peer) for name, peer in trial.peers.items()},
        traffic=4 * m * (k + n) + 2 * k * n,
    )


def _gelu(module: Any, a: Any, b: Any, bias: Any) -> Any:
    if is_torch(module):
        return module.nn.functional.gelu(module.addmm(bias, a, b), approximate="tanh")
    x = a @ b + bias
    return x / 2 * (1 + module.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def _gate(module: Any, a: Any, b: Any, up: Any) -> Any:
    x = a @ b
    return (module.nn.functional.silu(x) if is_torch(module) else x / (1 + module.exp(-x))) * up


class _Fusion(NamedTuple):
    epilogue: Callable[..., Any]
    formula: Formula
    operand_rank: int


_FUSIONS = {
    "bias + GELU": _Fusion(lambda x, bias: sk.math.gelu_tanh(x + bias), _gelu, 1),
    "SwiGLU gate": _Fusion(lambda x, up: sk.math.silu(x) * up, _gate, 2),
    "residual": _Fusion(lambda x, old: x + old, lambda module, a, b, old: a @ b + old, 2),
}


def fused_product(arena: Arena, dtype: DType, sizes: Sequence[int], name: str) -> Trial:
    (m, n, k), fusion = sizes, _FUSIONS[name]
    epilogue, operand_shape = sk.op(fusion.epilogue), (m, n)[-fusion.operand_rank :]
    peers = arena.vendors(fusion.formula, "PyTorch")
    if compile_formula := arena.libraries.get("torch.compile"):
        peers["torch.compile"] = compile_formula(fusion.formula)
    if isinstance(arena, CudaArena) and fusion.formula is _gelu:
        fused = arena.module._addmm_activation
        peers["cuBLASLt"] = Contender(lambda a, b, bias: fused(bias, a, b, use_gelu=True))
    return Trial(
        label(f"matmul + {name}", dtype, *sizes),
        lambda: (*_matrices(arena, dtype, sizes, "nt"), arena.normal(dtype, *operand_shape)),
        lambda a, b, operand: sk.matmul(a, b, epilogue=epilogue, operands=(operand,)),
        peers,
        in_float64(arena, fusion.formula),
        traffic=(m * k + k * n + m * n + math.prod(operand_shape)) * dtype.itemsize,
        flops=2 * m * n * k,
    )


def masked_product(
    arena: Arena, dtype: DType, sizes: Sequence[int], layout: str, block: int, live: float
) -> Trial:
    """A random share of the blocks of `a` is `live`. Only those count as work."""
    m, n, k = sizes

    def make_inputs() -> list[Any]:
        scores = arena.normal(DType.float32, ceil_div(m, block), ceil_div(k, block))
        mask = scores <= arena.module.quantile(scores, live)
        return [*_matrices(arena, dtype, sizes, layout), mask]

    def zeroed(a: Any, mask: Any) -> Any:
        return a * mask[np.arange(m) // block][:, np.arange(k) // block]

    peers = {f"dense {name}": peer for name, peer in arena.vendors(multiply, "cuBLAS").items()}
    if isinstance(arena, CudaArena) and n > 1 and not any(size % block for size in sizes):
        from torch.sparse._triton_ops import bsr_dense_mm  # type: ignore[attr-defined, unused-ignore]

        peers["PyTorch BSR"] = Contender(
            bsr_dense_mm,
            lambda a, b, mask: (zeroed(a, mask).to_sparse_bsr((block, block)), b.contiguous()),
        )
    return Trial(
        label(f"{live:.0%} of {block}-blocks {layout}", dtype, *sizes),
        make_inputs,
        lambda a, b, mask: sk.block_masked_mm(a, b, block, mask_lhs=mask),
        peers,
        in_float64(arena, lambda module, a, b, mask: zeroed(a, mask) @ b),
        traffic=(live * m * k + k * n + m * n) * dtype.itemsize,
        flops=live * 2 * m * n * k,
    )
