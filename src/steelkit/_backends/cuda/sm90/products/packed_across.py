"""The sm90 loader of affine weights whose codes run across K, as in a layer's backward pass.

A thread needs the same two codes from each of its rows of words, so it loads whole words and shifts
them by its own place. A consumer's rows share their group, whose factors change with K. They come
from a transposed copy, in which those of a pair of weights are one word.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from steelkit._backends.cuda.hardware import WARPGROUP_ROWS
from steelkit._backends.cuda.portable.operands import Positions, at, locate
from steelkit._backends.cuda.portable.products.packed import WORD_BITS
from steelkit._backends.cuda.portable.products.tiles import ProductTile
from steelkit._backends.cuda.sm90 import pipelines
from steelkit._backends.cuda.sm90.products.decoding import weights_of
from steelkit._backends.cuda.sm90.products.producer import first_k
from steelkit._backends.cuda.sm90.traits import GemmTraits

_ROWS = gl.constexpr(WARPGROUP_ROWS)
_SLICE = gl.constexpr(32)  # of K: one is decoded while the one before it is multiplied


@gluon.jit
def _corner(self, row, k):
    return k, row // (WORD_BITS // self.bits)


@gluon.jit
def _mainloop(
    self, sums, shared, job, TILE: ProductTile, TRAITS: GemmTraits, CONSUMER: gl.constexpr
):
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, sums.type.layout, 2)
    SLICES: gl.constexpr = TILE.k // _SLICE
    tile, first, steps, _ = job
    k = first_k(tile, steps, TILE)
    pending = _load_factors(self, tile, k, TILE)
    # Counted from 0 and not from `first`: see "Loop bounds" in versions.py.
    for done in range(steps):
        factors, pending = pending, _load_factors(self, tile, k + (done + 1) * TILE.k, TILE)
        pipelines.wait_for(shared.pipeline, first + done)
        words = pipelines.block_of(shared.pipeline, first + done, 1 + CONSUMER, False)
        other = pipelines.block_of(shared.pipeline, first + done, 0, False)
        for number in gl.static_range(SLICES):
            own = words.slice(number * _SLICE, _SLICE, 0).permute((1, 0))
            weights = _weights(self, own, factors[number], other.dtype)
            weights = gl.convert_layout(weights, OPERAND, assert_trivial=True)
            block = other.slice(number * _SLICE, _SLICE, 1).permute((1, 0))
            product = hopper.warpgroup_mma(weights, block, sums, is_async=True)
            sums = hopper.warpgroup_mma_wait(0 if number == SLICES - 1 else 1, (product,))
        pipelines.release(shared.pipeline, first + done, True, TRAITS.cluster_size)
    return sums


class PackedAcrossLoader(NamedTuple):
    factors: Any  # the scales and the biases, each Strided over the batch, the groups and the pairs
    groups: Any
    k: Any  # a whole number of steps
    codes: Any  # the rest are an Encoding's constants
    bits: Any
    group_size: Any
    scales: Any
    corner: Any = _corner
    mainloop: Any = _mainloop


@gluon.jit
def _load_factors(self, tile, k, TILE: ProductTile):
    """For each slice of a step."""
    group = at(gl.minimum(tile.row // self.group_size, self.groups - 1))
    pairs = gl.minimum(k, self.k - TILE.k) // 2 + gl.arange(0, _SLICE // 2, _PAIRS)
    found = ()
    for first in gl.static_range(0, TILE.k // 2, _SLICE // 2):
        place = (Positions(tile.batch, True), group, at(pairs + first))
        found = found + ([gl.load(locate(factor, place)) for factor in self.factors],)
    return found


@gluon.jit
def _weights(self, words, factors, HALF: gl.constexpr):
    CODES: gl.constexpr = WORD_BITS // self.bits  # in a word
    LAYOUT: gl.constexpr = _layout(CODES)
    loaded = words.load(gl.SliceLayout(1, LAYOUT)).to(gl.uint32, bitcast=True)
    places = gl.arange(0, CODES, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))
    fields = loaded[:, None, :] >> (places * self.bits).to(gl.uint32)[None, :, None]
    evens, odds = fields.reshape(_ROWS, _SLICE // 2, 2).split()
    BY_PAIR: gl.constexpr = gl.SliceLayout(0, evens.type.layout)
    own = [gl.convert_layout(factor, BY_PAIR, assert_trivial=True)[None, :] for factor in factors]
    lows, highs = weights_of(self, evens & 0xFFFF | odds << 16, own, HALF)
    return gl.join(lows, highs).reshape(_ROWS, _SLICE).to(HALF, bitcast=True)


@gluon.constexpr_function
def _layout(codes):
    """That of a left operand, over the words, the codes of a word, and K."""

    def bases(*steps: tuple[int, int]) -> list[list[int]]:
        return [[row // codes, row % codes, k] for row, k in steps]

    registers, warps = bases((0, 1), (8, 0), (0, 8), (0, 16)), bases((16, 0), (32, 0))
    lanes = bases((0, 2), (0, 4), (1, 0), (2, 0), (4, 0))
    shape = [_ROWS.value // codes, codes, _SLICE.value]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], shape)


_PAIRS = gl.constexpr(
    gl.DistributedLinearLayout([[4], [8]], [[1], [2], [0], [0], [0]], [[0], [0]], [], [16])
)
