"""The shapes that are measured. Odd sizes stand beside round ones, to keep the tuning honest."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from steelkit._bench.arenas import Arena
from steelkit._bench.contenders import is_installed
from steelkit._bench.trials import Trial, training, variants
from steelkit._bench.trials.attention import decoding, prefill
from steelkit._bench.trials.experts import sorted_experts
from steelkit._bench.trials.folds import along_axis, recurrence, small_sum, tiny_call
from steelkit._bench.trials.products import (
    fused_product,
    half_weights,
    masked_product,
    product,
    tiny_product,
)
from steelkit._bench.trials.quantized import packed_product
from steelkit._bench.trials.settings import beside_busy_process, between_torch_ops, new_process
from steelkit._bench.trials.variants import ALIBI, RELATIVE, SOFTCAP
from steelkit._dtypes import DType

BF16, F16, F32, F64 = DType.bfloat16, DType.float16, DType.float32, DType.float64
LAYOUTS = ("nt", "nn", "tn", "tt")


class Case(NamedTuple):
    family: str
    group: str
    build: Callable[[Arena], Trial]
    is_quick: bool


def group(
    family: str, name: str, trial: Callable[..., Trial], *cases: Sequence[Any], quick: int = 0
) -> list[Case]:
    """Each case is a trial's arguments. The first few are `quick`."""

    def case(number: int, arguments: Sequence[Any]) -> Case:
        return Case(family, name, lambda arena: trial(arena, *arguments), number < quick)

    return [case(*numbered) for numbered in enumerate(cases)]


def _cube(side: int) -> tuple[int, int, int]:
    return side, side, side


def _axes(rows: int, columns: int) -> list[tuple[tuple[int, ...], int]]:
    """Along rows, down columns, over all, and over a middle axis."""
    square = rows, columns
    return [(square, 1), (square, 0), ((rows * columns,), 0), ((64, rows, columns // 64), 1)]


def _streaming(
    side: int, steps: tuple[int, int, int], dtypes: Sequence[DType], narrow: Sequence[Any]
) -> list[Case]:
    square, odd, axes = (side, side), (side - 3, side + 5), _axes(side, side)

    def calls(name: str, places: Sequence[Any], dtype: DType = F32) -> list[tuple[Any, ...]]:
        return [(dtype, shape, name, axis) for shape, axis in places]

    awkward = [(odd, 1), (odd, 0), *narrow]
    # Each of these has as many bytes as the float32 input.
    others = [call for x in dtypes for call in calls("sum", _axes(side, side * 4 // x.itemsize), x)]
    rows = [(square, 1)]
    return [
        *group("scan", "cumsum", along_axis, *calls("cumsum", axes), quick=2),
        *group("scan", "cumsum, odd and narrow", along_axis, *calls("cumsum", awkward)),
        *group("scan", "cummax", along_axis, *calls("cummax", axes[:3])),
        *group("scan", "logcumsumexp", along_axis, *calls("logcumsumexp", axes[:2])),
        *group("scan", "Linear recurrence", recurrence, (F32, steps)),
        *group("reduce", "sum, max", along_axis, *calls("sum", axes), *calls("max", axes), quick=2),
        *group("reduce", "sum, odd and narrow", along_axis, *calls("sum", awkward)),
        *group("reduce", "sum, other dtypes", along_axis, *others),
        *group(
            "reduce",
            "softmax, logsumexp",
            along_axis,
            *calls("softmax", rows),
            *calls("logsumexp", rows),
        ),
    ]


_WEIGHTS = (4096, 4096)
_SKINNY = [(16, *_WEIGHTS), (128, *_WEIGHTS), (4096, 64, 4096), (2048, 2048, 64), (64, 64, 16384)]
_CROWDED = [
    (product, F32, _cube(128), "nn"),
    (product, F32, _cube(1024), "nn"),
    (along_axis, F32, (1024, 1024), "sum", 1),
    (prefill, F32, (1, 8, 1024, 64), True),
]
_NARROW_ON_CPU = [((1 << 22, 3), 0), ((1 << 22, 3), 1)]
_QUANTIZED_ON_CPU = [(4096, 14336), (4093, 14272)]
_HAS_TORCH = is_installed("torch")
_KERNELS = ("sum", "cumsum", "GEMV", "GEMM", "attention", "attention variant")

_TRAINING_ON_CPU = [
    *group(
        "training",
        "Attention, both passes",
        training.attention,
        *((F32, shape, True) for shape in ((1, 8, 1024, 64), (1, 7, 1111, 80))),
        (F32, (1, 4, 1024, 128), False),
    ),
    *group("training", "Variants, both passes", training.variant, (F32, (1, 8, 1024, 64), ALIBI)),
    *group(
        "training",
        "Recurrence, both passes",
        training.recurrence,
        *((F32, shape) for shape in ((4, 1024, 256), (3, 1111, 250))),
    ),
    *group("training", "Layer, both passes", training.layer, (F32, (1024, 1024, 1024))),
]

_CPU = [
    *group(
        "gemm",
        "GEMM, float32",
        product,
        *((F32, _cube(1024), layout) for layout in LAYOUTS),
        *((F32, _cube(side), "nn") for side in (64, 100, 128, 256, 512, 2048)),
        (F32, (509, 515, 521), "tt"),
        (F32, (1531, 1543, 1549), "nt"),
        quick=1,
    ),
    *group(
        "gemm",
        "GEMM, float64",
        product,
        *((F64, _cube(1024), layout) for layout in LAYOUTS),
        *((F64, _cube(side), "nn") for side in (64, 256, 2048)),
        (F64, (509, 515, 521), "nt"),
    ),
    *group(
        "gemm",
        "GEMM, skinny and batched",
        product,
        *((F32, sizes, "nt") for sizes in _SKINNY),
        (F32, (128, *_WEIGHTS), "nn"),
        *((F32, (batch, *_cube(side)), "nn") for batch, side in ((4096, 16), (256, 64), (16, 256))),
    ),
    *group(
        "gemm",
        "GEMM, halves",
        product,
        *((dtype, sizes, "nn") for dtype in (BF16, F16) for sizes in (_cube(512), (509, 515, 521))),
    ),
    *group(
        "gemm",
        "GEMM + GELU",
        fused_product,
        *((F32, sizes, "bias + GELU") for sizes in (_cube(1024), (1021, 1031, 1027))),
        quick=1,
    ),
    *group(
        "gemm",
        "GEMV",
        product,
        *((F32, (1, *sizes), x) for sizes in (_WEIGHTS, (4093, 4101)) for x in ("nt", "nn")),
    ),
    *group(
        "gemm",
        "GEMV, bfloat16 weights",
        half_weights,
        *(((m, *_WEIGHTS), layout) for layout in ("nt", "nn") for m in (1, 2, 4, 8)),
    ),
    *group(
        "masked",
        "Masked GEMM",
        masked_product,
        (F32, _cube(2048), "nn", 64, 0.25),
        (F32, (2039, 2053, 2063), "nt", 64, 0.25),
        quick=1,
    ),
    *group(
        "masked",
        "Masked GEMV",
        masked_product,
        *((F32, (4096, 1, 4096), layout, 64, 0.25) for layout in ("nn", "tn")),
        quick=1,
    ),
    *group(
        "masked",
        "Masked, all live",
        masked_product,
        *((F32, sizes, "nn", 64, 1) for sizes in (_cube(2048), (4096, 1, 4096))),
    ),
    *group(
        "quantized",
        "4-bit weights, one row",
        packed_product,
        *((F32, (1, *sizes)) for sizes in _QUANTIZED_ON_CPU),
        quick=1,
    ),
    *group(
        "quantized",
        "4-bit weights, few rows",
        packed_product,
        *((F32, (m, *_QUANTIZED_ON_CPU[0])) for m in (4, 16)),
    ),
    *group(
        "quantized",
        "4-bit weights, many rows",
        packed_product,
        *((F32, (m, *sizes)) for m, sizes in zip((256, 251), _QUANTIZED_ON_CPU, strict=True)),
    ),
    *group(
        "experts",
        "Experts",
        sorted_experts,
        *((F32, (8, 256, 1024, 1024), is_skewed) for is_skewed in (False, True)),
        (F32, (7, 201, 1031, 1021), True),
        (F32, (8, 4, 2048, 2048), True),
        quick=1,
    ),
    *group(
        "attention",
        "Attention",
        prefill,
        *((F32, shape, True) for shape in ((1, 8, 1024, 64), (1, 7, 1111, 80))),
        quick=1,
    ),
    *group(
        "attention",
        "Decoding",
        decoding,
        (F32, (1, 8, 4096, 128), 4),
        (F32, (1, 4, 5003, 128), 7),
        quick=1,
    ),
    *group(
        "attention",
        "Attention variants",
        variants.against_pytorch,
        (F32, (1, 8, 1024, 64), variants.alibi_window(256)),
        (F32, (1, 7, 1111, 80), variants.alibi_window(201)),
        (F32, (1, 8, 2048, 64), variants.documents(256)),
        *((F32, (1, 8, 1024, 64), x) for x in (SOFTCAP, RELATIVE)),
    ),
    *group("attention", "Causal as a function", variants.against_band, (F32, (1, 8, 1024, 64))),
    *group(
        "attention",
        "Ten times the length",
        variants.against_tenths,
        *((F32, (1, 8, length, 64), variants.window(256)) for length in (10240, 40960)),
    ),
    *_streaming(4096, (4, 1024, 256), [DType.int8, F16], _NARROW_ON_CPU),
    *group("scan", "cumprod", along_axis, *((F32, (4096, 4096), "cumprod", x) for x in (1, 0))),
    *group(
        "gemm",
        "Between PyTorch's ops",
        between_torch_ops,
        *((F32, sizes) for sizes in (_cube(256), _cube(1024), (128, 1536, 576)) if _HAS_TORCH),
    ),
    *(_TRAINING_ON_CPU if _HAS_TORCH else ()),
    *group("host", "16 elements", tiny_call, *((F32, 16, x) for x in ("sum", "max", "cumsum"))),
    *group("host", "16 elements", tiny_product, (F32, _cube(4))),
    *group("host", "Beside a busy process", beside_busy_process, *_CROWDED),
    *group(
        "host",
        "In a new process",
        new_process,
        ("import", True),
        *((kernel, is_cached) for is_cached in (False, True) for kernel in _KERNELS),
    ),
]

_MLP_UP = (16384, 3072, 768)
_TRANSFORMER_PRODUCTS = [_MLP_UP, (16384, 768, 3072), (8192, 14336, 4096), (8192, 4096, 14336)]


def _prefills(*shapes: Sequence[int]) -> list[tuple[Any, ...]]:
    return [(BF16, shape, causal) for shape in shapes for causal in (True, False)]


_CUDA = [
    *group(
        "gemm",
        "GEMM, large",
        product,
        *((BF16, _cube(4096), layout) for layout in LAYOUTS),
        (BF16, _cube(8192)),
        *((BF16, *pair) for pair in zip(_TRANSFORMER_PRODUCTS, LAYOUTS, strict=True)),
        (BF16, (5000, 4800, 4160)),
        quick=1,
    ),
    *group(
        "gemm",
        "GEMM, small and batched",
        product,
        *((BF16, _cube(side)) for side in (512, 768, 1024, 1280, 1536, 1792, 2048, 2304)),
        *((BF16, (batch, *_cube(side)), "nn") for batch, side in ((512, 64), (64, 256), (32, 512))),
    ),
    *group(
        "gemm",
        "GEMM, few rows",
        product,
        *((BF16, (m, n, 4096)) for n in (14336, 4096) for m in (1, 16, 128)),
    ),
    *group(
        "gemm", "GEMM, unaligned rows", product, *((BF16, _cube(x)) for x in (3000, 4097, 5000))
    ),
    *group("gemm", "GEMM, float32", product, (F32, _cube(4096))),
    *group(
        "gemm",
        "GEMM + epilogue",
        fused_product,
        *((BF16, _MLP_UP, name) for name in ("bias + GELU", "SwiGLU gate", "residual")),
        quick=1,
    ),
    *group(
        "masked",
        "Masked GEMM",
        masked_product,
        *((BF16, _cube(8192), "nt", x, live) for live in (0.25, 0.1, 0.5) for x in (128, 64)),
        quick=1,
    ),
    *group(
        "masked",
        "Masked GEMV",
        masked_product,
        *((BF16, (16384, 1, 16384), x, 64, live) for live in (0.25, 0.1) for x in ("nn", "tn")),
        quick=1,
    ),
    *group(
        "quantized",
        "4-bit weights, few rows",
        packed_product,
        *((BF16, (m, 28672, 8192)) for m in (1, 16)),
        *((BF16, (m, 28600, 8128)) for m in (1, 13)),
        quick=1,
    ),
    *group(
        "quantized",
        "4-bit weights, many rows",
        packed_product,
        (BF16, (1024, 28672, 8192)),
        (BF16, (1001, 28600, 8128)),
    ),
    *group(
        "quantized",
        "Other packed weights",
        packed_product,
        *((BF16, (1, 28672, 8192), bits) for bits in (2, 3, 5, 6, 8)),
        *((BF16, (1, n, 4096)) for n in (4096, 14336)),
        (BF16, (128, 28672, 8192)),
        (BF16, (1024, 8192, 28672), 4, False),
        (F32, (1, 28672, 8192)),
    ),
    *group(
        "experts",
        "Experts",
        sorted_experts,
        *((BF16, (32, 512, 2048, 2048), is_skewed) for is_skewed in (False, True)),
        (BF16, (30, 501, 2000, 2064), True),
        quick=1,
    ),
    *group(
        "attention",
        "Attention, depth 128",
        prefill,
        *_prefills((4, 16, 4096, 128), (16, 16, 1024, 128), (4, 16, 4001, 128)),
        *_prefills((1, 16, 16384, 128)),
        quick=1,
    ),
    *group("attention", "Attention, depth 64", prefill, *_prefills((4, 32, 4096, 64))),
    *group("attention", "Attention, depth 256", prefill, *_prefills((4, 8, 4096, 256))),
    *group(
        "attention",
        "Decoding",
        decoding,
        *((BF16, (b, 8, keys, 128), 4) for b, keys in ((1, 32768), (1, 131072), (20, 4001))),
        quick=1,
    ),
    *group(
        "attention",
        "Attention variants",
        variants.against_pytorch,
        *((BF16, (4, 16, x, 128), y) for y in (ALIBI, SOFTCAP) for x in (4096, 4001)),
        (BF16, (4, 16, 4096, 128), RELATIVE),
        (BF16, (1, 16, 16384, 128), variants.window(1024)),
        (BF16, (1, 16, 16001, 128), variants.window(1000)),
        (BF16, (1, 16, 16384, 128), variants.documents(2048)),
        (BF16, (4, 16, 4096, 128), variants.documents(1024)),
    ),
    *group(
        "attention",
        "Causal as a function",
        variants.against_band,
        *((BF16, (4, 16, length, 128)) for length in (4096, 4001, 512)),
    ),
    *group(
        "attention",
        "Ten times the length",
        variants.against_tenths,
        (BF16, (1, 16, 163840, 128), variants.window(256)),
    ),
    *_streaming(
        8192,
        (8, 4096, 2048),
        [DType.int8, F16, DType.int32, F64],
        [((1 << 22, 2), 0), ((1 << 23, 3), 1)],
    ),
    *group(
        "training",
        "Attention, both passes",
        training.attention,
        *_prefills((4, 16, 4096, 128)),
        *((BF16, x, True) for x in ((4, 16, 4001, 128), (16, 16, 1024, 128), (4, 32, 4096, 64))),
    ),
    *group(
        "training",
        "Variants, both passes",
        training.variant,
        *((BF16, (4, 16, x, 128), y) for y in (ALIBI, SOFTCAP) for x in (4096, 4001)),
    ),
    *group(
        "training",
        "Recurrence, both passes",
        training.recurrence,
        *((F32, shape) for shape in ((8, 4096, 2048), (7, 4001, 2000))),
    ),
    *group("training", "Layer, both passes", training.layer, (BF16, _MLP_UP)),
    *group("host", "Host time", small_sum, (F32, (64, 64), 1)),
    *group("host", "Host time", product, (F32, _cube(16))),
    *group("host", "Host time", small_sum, (F32, (1 << 20,), 0)),
    *group("host", "Host time", product, (BF16, _cube(512))),
]

CASES = {"cpu": _CPU, "cuda": _CUDA}
