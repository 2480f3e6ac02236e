"""Trials of products with 4-bit weights, against dense ones in the dtype of `x`."""

import importlib
from collections.abc import Sequence
from typing import Any

import steelkit as sk
from steelkit._bench.arenas import Arena
from steelkit._bench.contenders import Contender, is_installed
from steelkit._bench.cuda_arena import CudaArena
from steelkit._bench.trials import Trial, label
from steelkit._dtypes import DType

_GROUP_SIZE = 64
_MAX_ROWS_FOR_MLX = 16  # its CPU kernel takes seconds for more


def four_bits(arena: Arena, dtype: DType, sizes: Sequence[int]) -> Trial:
    """Sizes are (m, n, k), and the weights are (n, k), as in a linear layer."""
    m, n, k = sizes
    groups = k // _GROUP_SIZE

    def make_inputs() -> list[Any]:
        """Codes spread as those of normal weights do."""
        codes = arena.cast((arena.normal(DType.float32, n, k) * 3 + 8).clip(0, 15), DType.uint8)
        words = (codes[:, ::2] | codes[:, 1::2] << 4).view(arena.module.uint32)
        scales = 1 / 3 + arena.normal(DType.float32, n, groups) / 30
        by_group = arena.cast(scales, dtype), arena.cast(-7.5 * scales, dtype)
        return [arena.normal(dtype, m, k), words, *by_group]

    def dense(wanted: DType, x: Any, *weights: Any) -> tuple[Any, Any]:
        return arena.cast(x, wanted), _dequantized(arena, wanted, *weights)

    def on_dense(peer: Contender) -> Contender:
        return peer._replace(convert=lambda *arrays: peer.convert(*dense(dtype, *arrays)))

    def reference(*arrays: Any) -> Any:
        return _linear(arena.module, *dense(DType.float64, *arrays))

    vendors = arena.vendors(_linear, "cuBLAS")
    peers = {f"{dtype.short_name} {name}": on_dense(peer) for name, peer in vendors.items()}
    if isinstance(arena, CudaArena):
        peers["PyTorch int4"] = _pytorch_int4(arena.module)
    elif is_installed("mlx") and m <= _MAX_ROWS_FOR_MLX:
        peers["MLX"] = _mlx()
    return Trial(
        label("4-bit matmul", dtype, *sizes),
        make_inputs,
        sk.quantized_matmul,
        peers,
        reference,
        traffic=n * k // 2 + (2 * n * groups + m * k + m * n) * dtype.itemsize,
        flops=2 * m * n * k,
    )


def _linear(module: Any, x: Any, w: Any) -> Any:
    return x @ w.T


def _dequantized(arena: Arena, dtype: DType, words: Any, scales: Any, biases: Any) -> Any:
    octets = words.view(arena.module.uint8)
    codes = arena.module.stack([octets & 15, octets >> 4], -1).reshape(*scales.shape, _GROUP_SIZE)
    weights = arena.cast(codes, dtype.widened)
    weights *= scales[..., None]
    weights += biases[..., None]
    return arena.cast(weights.reshape(len(words), -1), dtype)


def _pytorch_int4(torch: Any) -> Contender:
    """Its weights are `scale * (code - 8) + zero`, and a byte's high half comes first."""

    def convert(x: Any, words: Any, scales: Any, biases: Any) -> tuple[Any, ...]:
        octets = words.view(torch.uint8)
        inner_tiles = next(count for count in (8, 4, 2) if x.shape[1] % (16 * count) == 0)
        packed = torch._convert_weight_to_int4pack(octets << 4 | octets >> 4, inner_tiles)
        scales_and_zeros = torch.stack([scales.T, (biases + 8 * scales).T], -1).contiguous()
        return x, packed, _GROUP_SIZE, scales_and_zeros

    return Contender(torch._weight_int4pack_mm, convert)


def _mlx() -> Contender:
    mx = importlib.import_module("mlx.core")

    def multiply(*arrays: Any) -> Any:
        result = mx.quantized_matmul(*arrays, stream=mx.cpu)
        mx.eval(result)
        return result

    return Contender(multiply, lambda *arrays: [*map(mx.array, arrays)])
