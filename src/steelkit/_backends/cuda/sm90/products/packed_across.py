"""The sm90 loader of affine weights whose codes run across K, as in a layer's backward pass.

A thread needs the same two codes from each of its rows of words, so it loads whole words and shifts
them by its own place. A consumer's rows share their group, whose factors change with K. They come
through the pipeline, from a transposed copy in which those of a pair of weights are one word.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from steelkit._backends.cuda.hardware import WARPGROUP_ROWS
from steelkit._backends.cuda.portable.operands import Positions, at, digits, locate
from steelkit._backends.cuda.portable.products.packed import WORD_BITS
from steelkit._backends.cuda.portable.products.tiles import ProductTile
from steelkit._backends.cuda.sm90 import pipelines
from steelkit._backends.cuda.sm90.products import factors
from steelkit._backends.cuda.sm90.products.decoding import byte_of_each, halves_of, weights_of
from steelkit._backends.cuda.sm90.traits import GemmTraits

_ROWS = gl.constexpr(WARPGROUP_ROWS)
_SLICE = gl.constexpr(32)  # of K: one is decoded while the one before it is multiplied
_PAIRS = gl.constexpr(_SLICE.value // 2)


@gluon.jit
def _corner(self, row, k):
    return k, row // (WORD_BITS // self.bits)


@gluon.jit
def _mainloop(
    self, sums, shared, job, TILE: ProductTile, TRAITS: GemmTraits, CONSUMER: gl.constexpr
):
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, sums.type.layout, 2)
    SLICES: gl.constexpr = TILE.k // _SLICE
    _, first, steps, _ = job
    # Counted from 0 and not from `first`: see "Loop bounds" in versions.py.
    for done in range(steps):
        pipelines.wait_for(shared.pipeline, first + done)
        words = pipelines.block_of(shared.pipeline, first + done, 1 + CONSUMER, False)
        other = pipelines.block_of(shared.pipeline, first + done, 0, False)
        for number in gl.static_range(SLICES):
            own = words.slice(number * _SLICE, _SLICE, 0).permute((1, 0))
            scales = _read_factor(shared.pipeline, first + done, 0, CONSUMER * SLICES + number)
            biases = _read_factor(shared.pipeline, first + done, 1, CONSUMER * SLICES + number)
            weights = _weights(self, own, (scales, biases), other.dtype)
            weights = gl.convert_layout(weights, OPERAND, assert_trivial=True)
            block = other.slice(number * _SLICE, _SLICE, 1).permute((1, 0))
            product = hopper.warpgroup_mma(weights, block, sums, is_async=True)
            sums = hopper.warpgroup_mma_wait(0 if number == SLICES - 1 else 1, (product,))
        pipelines.release(shared.pipeline, first + done, True, TRAITS.cluster_size)
    return sums


@gluon.jit
def _locate_factors(self, tile, k, sizes, TILE: ProductTile):
    """For each consumer and slice. Each four pairs that a thread needs are put side by side."""
    consumer, first, thread, own = digits(
        factors.places(TILE.m // _ROWS * TILE.k // 2), (TILE.k // _SLICE, 4, 4)
    )
    group = gl.minimum((tile.row + consumer * _ROWS) // self.group_size, self.groups - 1)
    pairs = gl.minimum(k // 2 + first * _PAIRS + own * 4 + thread, self.pairs - 1)
    place = (Positions(tile.batch, True), at(group), at(pairs))
    return [locate(factor, place) for factor in self.factors]


class PackedAcrossLoader(NamedTuple):
    factors: Any  # the scales and the biases, each Strided over the batch, the groups and the pairs
    groups: Any
    pairs: Any
    codes: Any  # the rest are an Encoding's constants
    bits: Any
    group_size: Any
    scales: Any
    corner: Any = _corner
    mainloop: Any = _mainloop
    locate_factors: Any = _locate_factors


@gluon.jit
def _read_factor(pipeline, step, NUMBER: gl.constexpr, SLICE: gl.constexpr):
    """Those of one slice's pairs."""
    words = factors.words_of(pipeline, step, NUMBER, SLICE * _PAIRS, _PAIRS).load(_BY_THREAD)
    return words.reshape(4, 4).permute(1, 0).reshape(_PAIRS)


@gluon.jit
def _weights(self, words, of_pairs, HALF: gl.constexpr):
    CODES: gl.constexpr = WORD_BITS // self.bits  # in a word
    LAYOUT: gl.constexpr = _layout(CODES)
    loaded = words.load(gl.SliceLayout(1, LAYOUT)).to(gl.uint32, bitcast=True)
    places = gl.arange(0, CODES, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))
    spread, bits = gl.broadcast(loaded[:, None, :], (places * self.bits)[None, :, None])
    evens, odds = spread.reshape(_ROWS, _SLICE // 2, 2).split()
    bit, _ = bits.to(gl.uint32).reshape(_ROWS, _SLICE // 2, 2).split()
    codes = byte_of_each(evens, odds, bit // 8) >> bit % 8
    BY_PAIR: gl.constexpr = gl.SliceLayout(0, evens.type.layout)
    own = [gl.convert_layout(factor, BY_PAIR, assert_trivial=True)[None, :] for factor in of_pairs]
    return halves_of(weights_of(self, codes, 0, own, HALF), HALF).reshape(_ROWS, _SLICE)


@gluon.constexpr_function
def _layout(codes):
    """That of a left operand, over the words, the codes of a word, and K."""

    def bases(*steps: tuple[int, int]) -> list[list[int]]:
        return [[row // codes, row % codes, k] for row, k in steps]

    registers, warps = bases((0, 1), (8, 0), (0, 8), (0, 16)), bases((16, 0), (32, 0))
    lanes = bases((0, 2), (0, 4), (1, 0), (2, 0), (4, 0))
    shape = [_ROWS.value // codes, codes, _SLICE.value]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], shape)


_BY_THREAD = gl.constexpr(
    gl.DistributedLinearLayout([[1], [2]], [[4], [8], [0], [0], [0]], [[0], [0]], [], [16])
)
