"""Cases that nobody tuned for: shapes, layouts and dtypes drawn from a seed, for every family."""

import functools
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

from steelkit._bench.arenas import Arena, CpuArena
from steelkit._bench.cases.groups import BF16, F16, F32, F64, LAYOUTS, Case
from steelkit._bench.contenders import as_tensors, is_installed
from steelkit._bench.trials import Trial, attention, experts, folds, products, quantized, training
from steelkit._ir.dtypes import DType

_USUAL_SIZES = (10, 12, 24, 49, 96, 100, 196, 384, 768, 1000, 3072, 50257, 100000)
_FLOATS = (*[F32] * 6, BF16, BF16, F16, F64)
_INTEGERS = (DType.uint8, DType.int32, DType.int64)
_EXACT_FOLDS = ("sum", "max", "cumsum", "cummax")  # which integers have too

Build = Callable[[Arena], Trial]


class _Draws(random.Random):
    def size(self, most: int) -> int:
        """Tiny, a power of two, one that models have, or any."""
        while True:
            sizes = self.randint(1, 17), 1 << self.randint(1, 14), self.choice(_USUAL_SIZES)
            if (size := self.choice([*sizes, round(2 ** self.uniform(1, 17))])) <= most:
                return size

    def shape(self, rank: int, least_bits: int, most_bits: int) -> list[int]:
        """Of from `2**least_bits` to `2**most_bits` elements."""
        while True:
            shape = [self.size(1 << most_bits) for _ in range(rank)]
            if least_bits <= math.log2(math.prod(shape)) <= most_bits:
                return shape

    def product_sizes(self, batch_rank: int = 0) -> list[int]:
        while True:
            *batch, m, n, k = sizes = self.shape(batch_rank + 3, 10, 29)
            if math.prod(batch) * max(m * n, m * k, n * k) <= 1 << 23:
                return sizes


def _fold(draws: _Draws, names: Sequence[str], trains: bool = False) -> Build:
    name, shape = draws.choice(names), draws.shape(draws.randint(1, 4), 8, 22)
    dtype = draws.choice(_FLOATS + _INTEGERS * (name in _EXACT_FOLDS and not trains))
    axis = draws.choice([*range(len(shape)), len(shape) - 1])
    layout = draws.choice("RRRRTPS" if len(shape) > 2 else "RRRRTS" if len(shape) > 1 else "R")

    def formula(module: Any, x: Any) -> Any:
        return folds.FORMULAS[name](module, x, axis)

    def build(arena: Arena) -> Trial:
        trial = _laid_out(arena, folds.along_axis(arena, dtype, shape, name, axis), layout)
        return training.of_formula(arena, trial, 1, formula) if trains else trial

    return build


def _laid_out(arena: Arena, trial: Trial, layout: str) -> Trial:
    """R is row-major. T has its last two axes swapped in memory, and P has axis 1 innermost.

    S is a slice of longer rows.
    """
    module = arena.module

    def make_inputs() -> list[Any]:
        [x] = trial.make_inputs()
        if layout == "S":
            return [module.concat([x, x], axis=-1)[..., : x.shape[-1]]]
        axis = {"R": -1, "T": -2, "P": 1}[layout]
        moved = module.moveaxis(x, axis, -1)
        return [module.moveaxis(moved.reshape(-1).reshape(moved.shape), -1, axis)]

    return trial._replace(label=f"{trial.label} {layout}", make_inputs=make_inputs)


def _product(draws: _Draws, trains: bool = False) -> Build:
    arguments = draws.choice(_FLOATS), draws.product_sizes(draws.choice([0, 0, 1, 2]))
    layout = draws.choice([*LAYOUTS, "nn", "nt"])

    def build(arena: Arena) -> Trial:
        trial = products.product(arena, *arguments, layout)
        return training.of_formula(arena, trial, 2, products.multiply) if trains else trial

    return build


def _masked(draws: _Draws) -> Build:
    sizes, block = draws.product_sizes(), draws.choice([32, 64, 128])
    arguments = draws.choice([F32, F32, BF16]), sizes, draws.choice(LAYOUTS), block
    live = draws.choice([0.1, 0.25, 0.5])
    return lambda arena: products.masked_product(arena, *arguments, live)


def _quantized(draws: _Draws) -> Build:
    sizes = draws.size(512), max(draws.size(8192), 8), 64 * draws.size(64)
    arguments = draws.choice([F32, BF16]), sizes, draws.choice([4, 4, 4, 8, 2, 3, 6])
    return lambda arena: quantized.packed_product(arena, *arguments)


def _experts(draws: _Draws) -> Build:
    sizes = draws.size(32), draws.size(64), 8 * draws.size(64), 8 * draws.size(64)
    arguments = draws.choice([F32, BF16]), sizes, draws.random() < 0.5
    return lambda arena: experts.sorted_experts(arena, *arguments)


def _attention(draws: _Draws, trains: bool = False) -> Build:
    dtype, head_dim = draws.choice([F32, F32, BF16]), draws.choice([32, 64, 64, 80, 96, 128, 128])
    if not trains and draws.random() < 0.4:
        shape, group = (draws.size(8), draws.size(16), draws.size(4096), head_dim), draws.size(8)
        return lambda arena: attention.decoding(arena, dtype, shape, group)
    least = 2 if trains else 1  # with one key, dq is all 0, and no error is small beside that
    shape = draws.size(4), draws.size(12), max(draws.size(600), least), head_dim
    trial, causal = training.attention if trains else attention.prefill, draws.random() < 0.5
    return lambda arena: trial(arena, dtype, shape, causal)


_REDUCTIONS = ("sum", "sum", "max", "prod", "logsumexp", "softmax", "softmax")
_SCANS = ("cumsum", "cumsum", "cumprod", "cummax", "logcumsumexp")
_KINDS: list[tuple[str, Callable[[_Draws], Build]]] = [
    *[("gemm", _product)] * 5,
    ("masked", _masked),
    ("quantized", _quantized),
    ("experts", _experts),
    *[("attention", _attention)] * 2,
    *[("scan", functools.partial(_fold, names=_SCANS))] * 3,
    *[("reduce", functools.partial(_fold, names=_REDUCTIONS))] * 5,
    *[("training", functools.partial(_fold, names=_REDUCTIONS + _SCANS, trains=True))] * 2,
    *(("training", functools.partial(kind, trains=True)) for kind in (_product, _attention)),
]


def drawn_cases(count: int, seed: int, families: Sequence[str]) -> list[Case]:
    """A case depends only on the seed, the families and its number."""
    has_torch = is_installed("torch")
    kinds = [x for x in _KINDS if x[0] in families and (has_torch or x[0] != "training")]

    def case(number: int) -> Case:
        draws = _Draws(f"{seed} {number}")
        family, kind = draws.choice(kinds)
        build = kind(draws)
        return Case(family, family, _on_tensors(build) if has_torch else build, is_quick=True)

    return [*map(case, range(count if kinds else 0))]


def _on_tensors(build: Build) -> Build:
    """They cost steelkit more than NumPy's arrays do, and so are the harder case."""

    def with_tensors(arena: Arena) -> Trial:
        trial = build(arena)
        return trial._replace(convert=as_tensors) if isinstance(arena, CpuArena) else trial

    return with_tensors
