"""The cases for a GPU."""

from collections.abc import Sequence
from typing import Any

from steelkit._bench.cases.groups import (
    BF16,
    F16,
    F32,
    F64,
    FLOAT_MODES,
    LAYOUTS,
    cube,
    fold_groups,
    group,
    row_groups,
    shape_groups,
)
from steelkit._bench.contenders import is_installed
from steelkit._bench.decoder import LLAMA_1B, LLAMA_8B
from steelkit._bench.trials import (
    accelerated,
    folded,
    models,
    recurrent,
    serving,
    training,
    variants,
)
from steelkit._bench.trials.attention import decoding, prefill
from steelkit._bench.trials.experts import sorted_experts
from steelkit._bench.trials.folds import small_sum
from steelkit._bench.trials.products import (
    fused_product,
    masked_product,
    product,
    scaled_product,
)
from steelkit._bench.trials.quantized import packed_product, quantized_experts
from steelkit._bench.trials.variants import ALIBI, RELATIVE, SOFTCAP
from steelkit._ir.dtypes import DType

_MLP_UP = (16384, 3072, 768)
_TRANSFORMER_PRODUCTS = [_MLP_UP, (16384, 768, 3072), (8192, 14336, 4096), (8192, 4096, 14336)]
_DELTA_SHAPES = (1, 8192, 32, 128), (4, 8192, 32, 128), (3, 2001, 20, 96)


def _prefills(*shapes: Sequence[int]) -> list[tuple[Any, ...]]:
    return [(BF16, shape, causal) for shape in shapes for causal in (True, False)]


def _matrices(*lengths: int) -> list[tuple[int, int]]:
    return [((1 << 27) // length, length) for length in lengths]


_RAGGED = (BF16, (32, 64, 4096), 16, 128), (BF16, (257, 10, 500), 12, 64)
_CACHES = (1, 51200), (7, 100_003), (64, 262144), (256, 51200)  # sequences, and all their keys

_MODELS = [(LLAMA_1B, None), (LLAMA_8B, None), (LLAMA_8B, 4), (LLAMA_8B, None, 32)]
_ACCELERATED = [
    *group(
        "model",
        "Accelerated: a language model",
        accelerated.language,
        *((LLAMA_1B, work) for work in ("training on 2x4096", "generate")),
    ),
    *group(
        "model",
        "Accelerated: layers",
        accelerated.layer,
        *((name, BF16, 2, 4096, True) for name in accelerated.LAYERS if name != "Mamba"),
    ),
]

CASES = [
    *group("model", "Decoding a model", models.decoding, *_MODELS),
    *group("model", "A model's prompt", models.prompt, (LLAMA_8B, None, 4096)),
    *(_ACCELERATED if is_installed("transformers") else []),
    *group(
        "gemm",
        "GEMM, large",
        product,
        *((BF16, cube(4096), layout) for layout in LAYOUTS),
        (BF16, cube(8192)),
        *((BF16, *pair) for pair in zip(_TRANSFORMER_PRODUCTS, LAYOUTS, strict=True)),
        (BF16, (5000, 4800, 4160)),
        quick=1,
    ),
    *group(
        "gemm",
        "GEMM, small and batched",
        product,
        *((BF16, cube(side)) for side in (512, 768, 1024, 1280, 1536, 1792, 2048, 2304)),
        (BF16, cube(1536), "nn"),
        *((BF16, (batch, *cube(side)), "nn") for batch, side in ((512, 64), (64, 256), (32, 512))),
    ),
    *group(
        "gemm",
        "GEMM, few rows",
        product,
        *((BF16, (m, n, 4096)) for n in (14336, 4096) for m in (1, 16, 128)),
    ),
    *group("gemm", "GEMM, unaligned rows", product, *((BF16, cube(x)) for x in (3000, 4097, 5000))),
    *group("gemm", "GEMM, float32", product, (F32, cube(4096))),
    *group(
        "gemm",
        "GEMM, float8",
        scaled_product,
        *((cube(side), by) for side in (4096, 8192) for by in ("tensor", "rows", "blocks")),
    ),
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
        *((BF16, cube(8192), "nt", x, live) for live in (0.25, 0.1, 0.5) for x in (128, 64)),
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
        "Small floats",
        packed_product,
        *((BF16, (m, 28672, 8192), mode) for mode in FLOAT_MODES for m in (1, 16)),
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
        "experts",
        "Quantized experts",
        quantized_experts,
        (BF16, (128, 8, 768, 2048)),
        *((BF16, (64, 64 * m, 2048, 2048), kind) for kind in (4, "mxfp4") for m in (1, 8, 512)),
    ),
    *group(
        "attention",
        "Attention, head_dim 128",
        prefill,
        *_prefills((4, 16, 4096, 128), (16, 16, 1024, 128), (4, 16, 4001, 128)),
        *_prefills((1, 16, 16384, 128)),
        quick=1,
    ),
    *group("attention", "Attention, head_dim 64", prefill, *_prefills((4, 32, 4096, 64))),
    *group("attention", "Attention, head_dim 256", prefill, *_prefills((4, 8, 4096, 256))),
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
        variants.against_causal,
        *((BF16, (4, 16, length, 128)) for length in (4096, 4001, 512)),
    ),
    *group(
        "attention",
        "Ten times the length",
        variants.against_tenths,
        (BF16, (1, 16, 163840, 128), variants.window(256)),
    ),
    *group("attention", "Attention, head_dim 512", prefill, (BF16, (1, 16, 4096, 512), True)),
    *group("serving", "Ragged", serving.ragged, *_RAGGED),
    *group("serving", "Ragged, both passes", serving.ragged_training, *_RAGGED),
    *(
        case
        for page in (16, 1)
        for case in group(
            "serving",
            f"Pages of {page}",
            serving.paged_decoding,
            *((BF16, *x, page) for x in _CACHES),
        )
    ),
    *group(
        "serving",
        "Pages of float8",
        serving.paged_decoding,
        *((BF16, *x, 16, DType.float8_e4m3fn) for x in _CACHES),
    ),
    *group(
        "serving", "A chunk beside decoding", serving.chunk_beside_decoding, (BF16, 2048, 63, 8192)
    ),
    *group("serving", "MLA", serving.latent_decoding, *((BF16, 32, x, 8192) for x in (128, 16))),
    *group(
        "training",
        "Dropout, both passes",
        serving.dropout_training,
        *((BF16, x) for x in ((2, 16, 4096, 128), (2, 32, 4096, 64))),
    ),
    *fold_groups(
        8192,
        (8, 4096, 2048),
        [DType.int8, F16, DType.int32, F64],
        [((1 << 22, 2), 0), ((1 << 23, 3), 1)],
    ),
    *row_groups(BF16, "Rows of 1k to 32k", _matrices(1024, 5120, 8192, 32768)),
    *row_groups(BF16, "Rows of 128k and 256k", _matrices(128256, 262144)),
    *group(
        "folded",
        "matmul_reduce",
        folded.row_maxima,
        *((BF16, sizes) for sizes in ((8192, 8192, 4096), (4001, 50264, 768), (16384, 16384, 128))),
        (F32, (8192, 8192, 1024)),
    ),
    *group("folded", "linear_cross_entropy", folded.vocabulary_loss, (BF16, (8192, 128256, 4096))),
    *(
        case
        for name, rule in (
            ("Gated delta rule", recurrent.GATED_DELTA),
            ("The delta rule without beta", recurrent.WITHOUT_BETA),
            ("The delta rule with vector decays", recurrent.KDA),
        )
        for case in group(
            "recurrent",
            name,
            recurrent.gated_delta,
            *((BF16, x, trains, rule) for x in _DELTA_SHAPES for trains in (False, True)),
        )
    ),
    *group(
        "recurrent",
        "The delta rule, decoding",
        recurrent.delta_decoding,
        (BF16, 64, 32, 128),
        (BF16, 99, 20, 96),
    ),
    *group("recurrent", "Mamba, both passes", recurrent.mamba, (F32, (8, 4096, 2048, 16))),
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
    *shape_groups(BF16),
    *group("host", "Host time", small_sum, (F32, (64, 64), 1)),
    *group("host", "Host time", product, (F32, cube(16))),
    *group("host", "Host time", small_sum, (F32, (1 << 20,), 0)),
    *group("host", "Host time", product, (BF16, cube(512))),
    *group("host", "Compiled calls", models.overhead, (1,), (48,)),
]
