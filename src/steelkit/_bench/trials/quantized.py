"""Trials of products with quantized weights, against dense ones in the dtype of `x`."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

import steelkit as sk
from steelkit._bench.arenas import Arena
from steelkit._bench.contenders import Contender, is_installed
from steelkit._bench.cuda_arena import CudaArena
from steelkit._bench.trials import Trial, label
from steelkit._ir.dtypes import DType

_GROUP_SIZE = 64
_MAX_ROWS_FOR_MLX = 16  # its CPU kernel takes seconds for more


def packed_product(
    arena: Arena, dtype: DType, sizes: Sequence[int], bits: int = 4, transpose: bool = True
) -> Trial:
    """Sizes are (m, n, k). With `transpose` the weights are (n, k), as in a linear layer."""
    m, n, k = sizes
    lines, length = (n, k) if transpose else (k, n)

    def make_inputs() -> list[Any]:
        return [arena.normal(dtype, m, k), *_weights(arena, dtype, lines, length, bits)]

    def dense(wanted: DType, x: Any, *weights: Any) -> tuple[Any, Any]:
        return arena.cast(x, wanted), _dense_weights(arena, wanted, bits, *weights)

    def product(module: Any, x: Any, w: Any) -> Any:
        return x @ (w.T if transpose else w)

    def on_dense(peer: Contender) -> Contender:
        return peer._replace(convert=lambda *arrays: peer.convert(*dense(dtype, *arrays)))

    options: dict[str, Any] = {"transpose": transpose, "bits": bits}
    vendors = arena.vendors(product, "cuBLAS")
    peers = {f"{dtype.short_name} {name}": on_dense(peer) for name, peer in vendors.items()}
    if isinstance(arena, CudaArena):
        if (dtype, bits, transpose) == (DType.bfloat16, 4, True):
            peers["PyTorch int4"] = _pytorch_int4(arena.module)
    elif is_installed("mlx") and m <= _MAX_ROWS_FOR_MLX:
        peers["MLX"] = _mlx(options)
    return Trial(
        label(f"{bits}-bit matmul" if transpose else f"{bits}-bit matmul nn", dtype, *sizes),
        make_inputs,
        functools.partial(sk.quantized_matmul, **options),
        peers,
        lambda *arrays: product(arena.module, *dense(DType.float64, *arrays)),
        traffic=n * k * bits // 8 + (2 * n * k // _GROUP_SIZE + m * k + m * n) * dtype.itemsize,
        flops=2 * m * n * k,
    )


def quantized_experts(arena: Arena, dtype: DType, sizes: Sequence[int]) -> Trial:
    """Sizes are (experts, tokens, n, k). The tokens are sorted, and spread evenly over the experts.

    The peer is our own `gather_mm`, on the same weights in the dtype of `x`.
    """
    experts, tokens, n, k = sizes
    chosen = (np.arange(tokens) * experts // tokens).astype(np.int32)

    def make_inputs() -> list[Any]:
        x = arena.normal(dtype, tokens, 1, k)
        weights = (
            part.reshape(experts, n, -1) for part in _weights(arena, dtype, experts * n, k, 4)
        )
        return [x, *weights, arena.module.asarray(chosen, device=x.device)]

    def reference(x: Any, *others: Any) -> Any:
        out = arena.module.empty((tokens, 1, n), dtype=arena.module.float64, device=x.device)
        for expert in np.unique(chosen).tolist():
            rows = slice(*np.searchsorted(chosen, [expert, expert + 1]).tolist())
            w = _dense_weights(arena, DType.float64, 4, *(part[expert] for part in others[:3]))
            out[rows, 0] = arena.cast(x[rows, 0], DType.float64) @ w.T
        return out

    dense = Contender(
        lambda x, w, indices: sk.gather_mm(x, w.mT, None, indices, sorted_indices=True),
        lambda x, *others: (x, sk.dequantize(*others[:3]), others[3]),
    )
    weight_bytes = n * k // 2 + 2 * n * k // _GROUP_SIZE * dtype.itemsize
    return Trial(
        label("4-bit gather_qmm", dtype, *sizes),
        make_inputs,
        lambda x, w, scales, biases, indices: sk.gather_qmm(
            x, w, scales, biases, None, indices, sorted_indices=True
        ),
        {f"{dtype.short_name} gather_mm": dense},
        reference,
        traffic=min(experts, tokens) * weight_bytes + tokens * (k + n) * dtype.itemsize,
        flops=2 * tokens * n * k,
    )


def _weights(arena: Arena, dtype: DType, lines: int, length: int, bits: int) -> list[Any]:
    """Words, scales and biases. The codes spread as those of normal weights do."""
    top = 2**bits - 1
    levels = arena.normal(DType.float32, lines, length) * (top / 5) + (top + 1) / 2
    words = _words(arena, arena.cast(levels.clip(0, top), DType.uint8), bits)
    scales = (5 + arena.normal(DType.float32, lines, length // _GROUP_SIZE) / 2) / top
    return [words, arena.cast(scales, dtype), arena.cast(-top / 2 * scales, dtype)]


def _dense_weights(arena: Arena, dtype: DType, bits: int, *quantized: Any) -> Any:
    words, scales, biases = quantized
    weights = arena.cast(_codes(arena, words, bits), dtype.widened).reshape(*scales.shape, -1)
    weights *= scales[..., None]
    weights += biases[..., None]
    return arena.cast(weights.reshape(len(words), -1), dtype)


def _words(arena: Arena, codes: Any, bits: int) -> Any:
    """Eight codes fill the first `bits` bytes of an int64."""
    module, lines = arena.module, len(codes)
    eights: Any = sum(arena.cast(codes[:, i::8], DType.int64) << i * bits for i in range(8))
    octets = eights.view(module.uint8).reshape(lines, -1, 8)[..., :bits]
    return octets.reshape(lines, -1).view(module.uint32)


def _codes(arena: Arena, words: Any, bits: int) -> Any:
    octets = words.view(arena.module.uint8)
    eights = sum(arena.cast(octets[:, i::bits], DType.int64) << i * 8 for i in range(bits))
    codes = [arena.cast(eights >> i * bits & 2**bits - 1, DType.uint8) for i in range(8)]
    return arena.module.stack(codes, -1)


def _pytorch_int4(torch: Any) -> Contender:
    """Its weights are `scale * (code - 8) + zero`, and a byte's high half comes first."""

    def convert(x: Any, words: Any, scales: Any, biases: Any) -> tuple[Any, ...]:
        octets = words.view(torch.uint8)
        inner_tiles = next(count for count in (8, 4, 2) if x.shape[1] % (16 * count) == 0)
        packed = torch._convert_weight_to_int4pack(octets << 4 | octets >> 4, inner_tiles)
        scales_and_zeros = torch.stack([scales.T, (biases + 8 * scales).T], -1).contiguous()
        return x, packed, _GROUP_SIZE, scales_and_zeros

    return Contender(torch._weight_int4pack_mm, convert)


def _mlx(options: dict[str, Any]) -> Contender:
    mx = importlib.import_module("mlx.core")

    def multiply(*arrays: Any) -> Any:
        result = mx.quantized_matmul(*arrays, **options, stream=mx.cpu)
        mx.eval(result)
        return result

    return Contender(multiply, lambda *arrays: [*map(mx.array, arrays)])
