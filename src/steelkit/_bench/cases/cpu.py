"""The cases for a CPU."""

import sys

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
from steelkit._bench.decoder import LLAMA_1B, SMOLLM2
from steelkit._bench.trials import (
    accelerated,
    folded,
    frameworks,
    from_memory,
    mlx_lm,
    models,
    recurrent,
    serving,
    training,
    variants,
)
from steelkit._bench.trials.attention import decoding, prefill
from steelkit._bench.trials.experts import sorted_experts
from steelkit._bench.trials.folds import along_axis, tiny_call
from steelkit._bench.trials.products import (
    byte_product,
    fused_product,
    half_weights,
    masked_product,
    product,
    tiny_product,
)
from steelkit._bench.trials.quantized import packed_product, rounded_product
from steelkit._bench.trials.settings import beside_busy_process, between_torch_ops, new_process
from steelkit._bench.trials.variants import ALIBI, RELATIVE, SOFTCAP
from steelkit._ir.dtypes import DType

_WEIGHTS = (4096, 4096)
_SKINNY = [(16, *_WEIGHTS), (128, *_WEIGHTS), (4096, 64, 4096), (2048, 2048, 64), (64, 64, 16384)]
_CROWDED = [
    (product, F32, cube(128), "nn"),
    (product, F32, cube(1024), "nn"),
    (along_axis, F32, (1024, 1024), "sum", 1),
    (prefill, F32, (1, 8, 1024, 64), True),
]
_NARROW = [((1 << 22, 3), 0), ((1 << 22, 3), 1)]
_QUANTIZED = [(4096, 14336), (4093, 14272)]
_HAS_TORCH = is_installed("torch")
_KERNELS = ("sum", "cumsum", "GEMV", "GEMM", "attention", "attention variant")

_LAYERS = [(m, 4096, k) for k in (4096, 14336) for m in (16, 64, 512)] + [(2048, *_WEIGHTS)]
_RAGGED = (F32, (16, 16, 1024), 8, 64), (F32, (129, 5, 100), 7, 80)

_WITH_TORCH = [
    *group(
        "recurrent",
        "Gated delta rule",
        recurrent.gated_delta,
        *((F32, x, y) for x in ((1, 1024, 16, 128), (3, 333, 5, 80)) for y in (False, True)),
    ),
    *group("recurrent", "Mamba, both passes", recurrent.mamba, (F32, (2, 1024, 256, 16))),
    *group("gemm", "Layers, bfloat16", product, *((BF16, sizes) for sizes in _LAYERS)),
    *group("gemm", "Layers, int8", byte_product, *((x,) for x in [(1, *_WEIGHTS), *_LAYERS])),
    *row_groups(F32, "Maps and rows", [(512, 768), (2048, 4096), (150, 50257)]),
    *group("folded", "linear_cross_entropy", folded.vocabulary_loss, (F32, (1024, 49152, 576))),
    *group(
        "training",
        "Attention, both passes",
        training.attention,
        *((F32, shape, True) for shape in ((1, 8, 1024, 64), (1, 7, 1111, 80))),
        (F32, (1, 4, 1024, 128), False),
    ),
    *group("serving", "Ragged", serving.ragged, *_RAGGED),
    *group("serving", "Ragged, both passes", serving.ragged_training, *_RAGGED),
    *group("training", "Dropout, both passes", serving.dropout_training, (F32, (1, 8, 1024, 64))),
    *group("training", "Variants, both passes", training.variant, (F32, (1, 8, 1024, 64), ALIBI)),
    *group(
        "training",
        "Recurrence, both passes",
        training.recurrence,
        *((F32, shape) for shape in ((4, 1024, 256), (3, 1111, 250))),
    ),
    *group("training", "Layer, both passes", training.layer, (F32, (1024, 1024, 1024))),
]

_MODELS = [(sizes, bits) for sizes in (SMOLLM2, LLAMA_1B) for bits in (None, 8, 4)]
_SMOL_WORK = [("a prompt",), ("decoding",), ("decoding", 4), ("training on 1x1024",)]
_ENCODERS = [
    *((accelerated.MINILM, *sizes) for sizes in ((1, 13), (32, 128))),
    *((accelerated.BERT, *sizes) for sizes in ((1, 27), (8, 128))),
    *((accelerated.VIT, batch) for batch in (1, 4)),
    (accelerated.WHISPER, 1),
]
_ACCELERATED = [
    *group(
        "model",
        "Accelerated: SmolLM2",
        accelerated.language,
        *((accelerated.SMOLLM2, *work) for work in _SMOL_WORK),
    ),
    *group(
        "model",
        "Accelerated: encoders",
        accelerated.encoder,
        *((name, dtype, *sizes) for dtype in (F32, BF16) for name, *sizes in _ENCODERS),
    ),
    *group(
        "model",
        "Accelerated: layers",
        accelerated.layer,
        *((name, F32, 1, 512, False) for name in accelerated.LAYERS),
        ("Qwen3-Next's gated delta", F32, 1, 512, True),
        ("Qwen3-MoE's experts", BF16, 1, 512, False),
    ),
]

_MLX_LM = [
    *group("model", "mlx-lm", mlx_lm.prompt, (SMOLLM2, 4, 128)),
    *group("model", "mlx-lm", mlx_lm.decoding, (SMOLLM2, 4, 128)),
]
_ARRAYS = [x for x in frameworks.KINDS if is_installed(frameworks.KINDS[x])]

CASES = [
    *group("model", "Decoding a model", models.decoding, *_MODELS),
    *group("model", "A model's prompt", models.prompt, *((*model, 512) for model in _MODELS)),
    *group(
        "model",
        "Batch invariance",
        models.invariant,
        *((models.decoding, SMOLLM2, bits) for bits in (None, 4)),
        *((models.prompt, SMOLLM2, bits, 512) for bits in (None, 4)),
    ),
    *(_ACCELERATED if is_installed("transformers") else []),
    *group(
        "gemm",
        "GEMM, float32",
        product,
        *((F32, cube(1024), layout) for layout in LAYOUTS),
        *((F32, cube(side), "nn") for side in (64, 100, 128, 256, 512, 2048)),
        (F32, (509, 515, 521), "tt"),
        (F32, (1531, 1543, 1549), "nt"),
        quick=1,
    ),
    *group(
        "gemm",
        "GEMM, float64",
        product,
        *((F64, cube(1024), layout) for layout in LAYOUTS),
        *((F64, cube(side), "nn") for side in (64, 256, 2048)),
        (F64, (509, 515, 521), "nt"),
    ),
    *group(
        "gemm",
        "GEMM, skinny and batched",
        product,
        *((F32, sizes, "nt") for sizes in _SKINNY),
        (F32, (128, *_WEIGHTS), "nn"),
        *((F32, (batch, *cube(side)), "nn") for batch, side in ((4096, 16), (256, 64), (16, 256))),
    ),
    *group(
        "gemm",
        "GEMM, halves",
        product,
        *((dtype, sizes, "nn") for dtype in (BF16, F16) for sizes in (cube(512), (509, 515, 521))),
    ),
    *group(
        "gemm",
        "GEMM + GELU",
        fused_product,
        *((F32, sizes, "bias + GELU") for sizes in (cube(1024), (1021, 1031, 1027))),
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
        (F32, cube(2048), "nn", 64, 0.25),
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
        *((F32, sizes, "nn", 64, 1) for sizes in (cube(2048), (4096, 1, 4096))),
    ),
    *group(
        "quantized",
        "4-bit weights, one row",
        packed_product,
        *((F32, (1, *sizes)) for sizes in _QUANTIZED),
        quick=1,
    ),
    *group(
        "quantized",
        "4-bit weights, few rows",
        packed_product,
        *((F32, (m, *_QUANTIZED[0])) for m in (4, 16)),
    ),
    *group(
        "quantized",
        "4-bit weights, many rows",
        packed_product,
        *((F32, (m, *sizes)) for m, sizes in zip((256, 251), _QUANTIZED, strict=True)),
    ),
    *group(
        "quantized",
        "Weights from memory",
        from_memory(packed_product),
        *((F32, (m, *_WEIGHTS), bits) for bits in (4, 8) for m in (1, 2, 4)),
        *((F32, (1, *_WEIGHTS), mode) for mode in FLOAT_MODES),
    ),
    *group(
        "quantized",
        "Rounded to 8 bits",
        rounded_product,
        *(((m, *_WEIGHTS), bits) for bits in (4, 8) for m in (1, 4, 16, 512)),
        *(((m, *_QUANTIZED[0]), bits) for bits in (4, 8) for m in (1, 64)),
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
    *group("attention", "Causal as a function", variants.against_causal, (F32, (1, 8, 1024, 64))),
    *group(
        "attention",
        "Ten times the length",
        variants.against_tenths,
        *((F32, (1, 8, length, 64), variants.window(256)) for length in (10240, 40960)),
    ),
    *group(
        "serving",
        "Pages of 16",
        serving.paged_decoding,
        *((dtype, *cache, 16) for dtype in (F32, BF16) for cache in ((1, 8192), (16, 20011))),
    ),
    *group("serving", "MLA", serving.latent_decoding, *((F32, 4, x, 4096) for x in (128, 16))),
    *fold_groups(4096, (4, 1024, 256), [DType.int8, F16], _NARROW),
    *group(
        "folded", "matmul_reduce", folded.row_maxima, (F32, cube(1024)), (F32, (4001, 5003, 96))
    ),
    *group("folded", "Nearest centres", folded.nearest_centres, (F32, (100_000, 1024, 64))),
    *group(
        "recurrent", "A second-order filter", recurrent.biquad, (F32, 64, 48000), (F64, 64, 48000)
    ),
    *group("recurrent", "An HMM of 8 states", recurrent.hidden_markov, (F32, 64, 4096)),
    *group("scan", "cumprod", along_axis, *((F32, (4096, 4096), "cumprod", x) for x in (1, 0))),
    *group(
        "gemm",
        "Between PyTorch's ops",
        between_torch_ops,
        *((F32, sizes) for sizes in (cube(256), cube(1024), (128, 1536, 576)) if _HAS_TORCH),
    ),
    *(_WITH_TORCH + shape_groups(F32) if _HAS_TORCH else ()),
    *group("host", "16 elements", tiny_call, *((F32, 16, x) for x in ("sum", "max", "cumsum"))),
    *group("host", "16 elements", tiny_product, (F32, cube(4))),
    *(_MLX_LM if is_installed("mlx_lm") and sys.platform == "linux" else ()),
    *group("scan", "Other arrays", frameworks.cumsum, *((x, (4096, 4096)) for x in _ARRAYS)),
    *group("host", "Other arrays", frameworks.small_sum, *((x, 16) for x in _ARRAYS)),
    *group("host", "Compiled calls", models.overhead, (1,), (48,)),
    *group("host", "Beside a busy process", beside_busy_process, *_CROWDED),
    *group(
        "host",
        "In a new process",
        new_process,
        ("import", True),
        *((kernel, is_cached) for is_cached in (False, True) for kernel in _KERNELS),
    ),
]
