"""The shapes that are measured. Odd sizes stand beside round ones, to keep the tuning honest."""

from collections.abc import Callable
from typing import Any, NamedTuple

from steelkit._bench import trials
from steelkit._bench.arenas import Arena
from steelkit._bench.trials import Trial
from steelkit._dtypes import DType

BF16, F16, F32, F64 = DType.bfloat16, DType.float16, DType.float32, DType.float64


class Case(NamedTuple):
    family: str
    build: Callable[[Arena], Trial]
    is_quick: bool


def _case(family: str, trial: Callable[..., Trial], *arguments: Any, quick: bool = False) -> Case:
    return Case(family, lambda arena: trial(arena, *arguments), quick)


def _streaming(side: int, recurrence: tuple[int, int, int]) -> list[Case]:
    square, odd, line = (side, side), (side - 3, side + 5), (side * side,)
    cube, tall = (64, side, side // 64), (side * side // 8, 3)
    return [
        _case("scan", trials.along_axis, "cumsum", F32, line, 0),
        _case("scan", trials.along_axis, "cumsum", F32, square, 1, quick=True),
        _case("scan", trials.along_axis, "cumsum", F32, square, 0, quick=True),
        _case("scan", trials.along_axis, "cumsum", F32, odd, 1),
        _case("scan", trials.along_axis, "cumsum", F32, odd, 0),
        _case("scan", trials.along_axis, "cumsum", F32, cube, 1),
        _case("scan", trials.along_axis, "cumsum", F32, tall, 1),
        _case("scan", trials.along_axis, "cummax", F32, square, 1),
        _case("scan", trials.along_axis, "logcumsumexp", F32, square, 1),
        _case("scan", trials.recurrence, F32, *recurrence),
        *(
            _case(
                "reduce",
                trials.along_axis,
                name,
                F32,
                shape,
                axis,
                quick=name == "sum" and shape is square,
            )
            for name in ("sum", "max")
            for shape, axis in ((line, 0), (square, 1), (square, 0), (odd, 1), (odd, 0), (cube, 1))
        ),
        _case("reduce", trials.along_axis, "sum", F32, tall, 0),
        _case("reduce", trials.along_axis, "sum", F32, tall, 1),
        _case("reduce", trials.along_axis, "sum", F16, square, 1),
        _case("reduce", trials.along_axis, "softmax", F32, square, 1),
    ]


CASES = {
    "cpu": [
        _case("gemm", trials.product, F32, 256, 256, 256, "nn"),
        _case("gemm", trials.product, F32, 1024, 1024, 1024, "nn", quick=True),
        _case("gemm", trials.product, F32, 2048, 2048, 2048, "nn"),
        _case("gemm", trials.product, F32, 2048, 2048, 2048, "nt"),
        _case("gemm", trials.product, F32, 2048, 2048, 2048, "tn"),
        _case("gemm", trials.product, F32, 1531, 1543, 1549, "nn"),
        _case("gemm", trials.product, F32, 128, 4096, 4096, "nt"),
        _case("gemm", trials.product, F64, 1024, 1024, 1024, "nn"),
        _case("gemm", trials.product, BF16, 512, 512, 512, "nn"),
        _case("gemm", trials.product_with_gelu, F32, 1024, 1024, 1024, quick=True),
        _case("gemm", trials.product, F32, 1, 4096, 4096, "nt"),
        _case("gemm", trials.product, F32, 1, 4096, 4096, "nn"),
        _case("gemm", trials.product, F32, 16, 4096, 4096, "nt"),
        _case("masked", trials.masked_product, F32, 2048, 2048, 2048, "nn", 64, quick=True),
        _case("masked", trials.masked_product, F32, 2039, 2053, 2063, "nt", 64),
        _case("masked", trials.masked_product, F32, 1, 4096, 4096, "nt", 64, quick=True),
        _case("masked", trials.masked_product, F32, 1, 4096, 4096, "nn", 64),
        _case("attention", trials.causal_attention, F32, 1, 8, 1024, 64, quick=True),
        _case("attention", trials.causal_attention, F32, 1, 7, 1111, 80),
        _case("attention", trials.decoding, F32, 32, 8, 4096, 128, quick=True),
        _case("attention", trials.decoding, F32, 28, 4, 5003, 128),
        *_streaming(4096, recurrence=(4, 1024, 256)),
    ],
    "cuda": [
        _case("gemm", trials.product, BF16, 2048, 2048, 2048, "nt"),
        _case("gemm", trials.product, BF16, 4096, 4096, 4096, "nt", quick=True),
        _case("gemm", trials.product, BF16, 4096, 4096, 4096, "nn"),
        _case("gemm", trials.product, BF16, 4096, 4096, 4096, "tn"),
        _case("gemm", trials.product, BF16, 8192, 8192, 8192, "nt"),
        _case("gemm", trials.product, BF16, 4097, 4097, 4097, "nt"),
        _case("gemm", trials.product, F32, 4096, 4096, 4096, "nt"),
        _case("gemm", trials.product_with_gelu, BF16, 16384, 3072, 768, quick=True),
        _case("gemm", trials.product, BF16, 1, 14336, 4096, "nt"),
        _case("gemm", trials.product, BF16, 16, 14336, 4096, "nt"),
        _case("gemm", trials.product, BF16, 128, 14336, 4096, "nt"),
        _case("masked", trials.masked_product, BF16, 8192, 8192, 8192, "nt", 64, quick=True),
        _case("masked", trials.masked_product, BF16, 8192, 8192, 8192, "nt", 128),
        _case("masked", trials.masked_product, BF16, 1, 16384, 16384, "nt", 64, quick=True),
        _case("masked", trials.masked_product, BF16, 1, 16384, 16384, "nn", 64),
        _case("attention", trials.causal_attention, BF16, 16, 16, 1024, 128),
        _case("attention", trials.causal_attention, BF16, 4, 16, 4096, 128, quick=True),
        _case("attention", trials.causal_attention, BF16, 4, 16, 4001, 128),
        _case("attention", trials.causal_attention, BF16, 1, 16, 16384, 128),
        _case("attention", trials.causal_attention, BF16, 4, 32, 4096, 64),
        _case("attention", trials.decoding, BF16, 32, 8, 32768, 128, quick=True),
        _case("attention", trials.decoding, BF16, 32, 8, 131072, 128),
        *_streaming(8192, recurrence=(8, 4096, 2048)),
    ],
}
