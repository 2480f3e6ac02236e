"""The sm90 loader of quantized weights. A consumer decodes them into the left operand's registers.

The tensor cores want each thread to hold two neighbours out of every eight columns. Instead, a
thread takes a contiguous quarter of a step's words, and pairs each code in the first half of a unit
with the same code in the second half. An affine weight then costs two instructions and no shuffle.
The order of K does not matter, as long as `shuffle_k` gives the other operand the same.

For many tokens that copy can cost more than it saves. So 4 bits can also be decoded in order: a
thread takes one byte of every word, and gets the factors from the threads that loaded them.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from steelkit._backends.cuda.hardware import WARPGROUP_ROWS
from steelkit._backends.cuda.portable import operands
from steelkit._backends.cuda.portable.matrices import load_block
from steelkit._backends.cuda.portable.operands import Positions, along, at, below, locate
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels
from steelkit._backends.cuda.portable.products.packed import (
    WORD_BITS,
    unit_codes,
    unit_words,
    unstack,
)
from steelkit._backends.cuda.portable.products.tiles import ProductTile
from steelkit._backends.cuda.sm90 import pipelines
from steelkit._backends.cuda.sm90.hints import recomputed
from steelkit._backends.cuda.sm90.products.decoding import (
    byte_of_each,
    factors_of,
    halves_of,
    rescaled,
    weights_of,
)
from steelkit._backends.cuda.sm90.products.producer import first_k
from steelkit._backends.cuda.sm90.traits import GemmTraits

QUARTERS = gl.constexpr(4)  # the threads that share a row
_ROWS = gl.constexpr(WARPGROUP_ROWS)
_SLICE = gl.constexpr(64)  # of K: one is decoded while the one before it is multiplied
_STEPS_AHEAD = gl.constexpr(4)  # whose factors are loaded together


@gluon.jit
def _corner(self, row, k):
    return row, k // WORD_BITS * self.bits


@gluon.jit
def _mainloop(
    self, sums, shared, job, TILE: ProductTile, TRAITS: GemmTraits, CONSUMER: gl.constexpr
):
    tile, first, steps, _ = job
    k = first_k(tile, steps, TILE) + _quarter() * (TILE.k // QUARTERS)
    pending = _load_factors(self, tile, shared.sizes, k, TILE)
    for start in range(0, steps, _STEPS_AHEAD):
        queues = [_queue(halves) for halves in pending]
        k += _STEPS_AHEAD * TILE.k
        pending = _load_factors(self, tile, shared.sizes, k, TILE)
        # Counted from 0 and not from `first`: see "Loop bounds" in versions.py.
        for done in range(start, gl.minimum(start + _STEPS_AHEAD, steps)):
            factors = [queue.to(gl.int16) for queue in queues]
            queues = [queue >> 16 for queue in queues]
            sums = _add_step(self, sums, shared.pipeline, first + done, factors, CONSUMER, TILE)
            pipelines.release(shared.pipeline, first + done, True, TRAITS.cluster_size)
    return rescaled(self, sums)


class PackedLoader(NamedTuple):
    factors: Any  # each is Strided over the batch, the rows and the spans
    spans: Any  # in a row
    span: Any  # of K, that has one of each factor. This and the rest are constants.
    is_in_order: Any  # whether K keeps its order
    codes: Any  # these four are an Encoding's
    bits: Any
    group_size: Any
    scales: Any
    corner: Any = _corner
    mainloop: Any = _mainloop


@triton.jit
def shuffle_k(
    source, out, batch_shape, steps, BITS: tl.constexpr, ROWS: tl.constexpr, K: tl.constexpr
):
    """out = source, with each step of K in the order of the decoded weights, and padded with zeros.

    A program copies one step of some rows. Bound by memory bandwidth, or by the time of a launch.
    """
    PAIRS: tl.constexpr = unit_codes(BITS) // 2  # of codes, in a unit
    follow_earlier_kernels()
    program = tl.program_id(0).to(steps.dtype)
    matrix, down, step = operands.digits(program, (tl.cdiv(source.rows, ROWS), steps))
    batch = operands.unravel(matrix, batch_shape)
    block = load_block(source, batch, down * ROWS, step * K, ROWS, K, False)
    by_half = block.reshape(ROWS, QUARTERS, K // (QUARTERS * 2 * PAIRS), 2, PAIRS)
    rows = below(along(down * ROWS, ROWS, 0), source.rows)
    groups = (Positions(batch, True), rows, at(along(step * K, K, 1)))
    operands.store(out, groups, by_half.permute(0, 2, 4, 1, 3).reshape(ROWS, K))


@gluon.jit
def _add_step(self, sums, pipeline, step, factors, CONSUMER: gl.constexpr, TILE: ProductTile):
    SLICES: gl.constexpr = TILE.k // _SLICE
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, sums.type.layout, 2)
    WORDS: gl.constexpr = TILE.k * self.bits // WORD_BITS
    pipelines.wait_for(pipeline, step)
    words = _own_words(self, pipelines.block_of(pipeline, step, 1 + CONSUMER, False), WORDS)
    other = pipelines.block_of(pipeline, step, 0, False)
    for number in gl.static_range(SLICES):
        weights = _slice(self, words, factors, other.dtype, number)
        weights = gl.convert_layout(weights, OPERAND, assert_trivial=True)
        block = other.slice(number * _SLICE, _SLICE, 1).permute((1, 0))
        pending = hopper.warpgroup_mma(weights, block, sums, is_async=True)
        # If a product were still under way at the loop's end, ptxas would serialise all of them.
        sums = hopper.warpgroup_mma_wait(0 if number == SLICES - 1 else 1, (pending,))
    return sums


@gluon.jit
def _load_factors(self, tile, sizes, k, TILE: ProductTile):
    """Each factor of a few steps. They share a sector, which L1 would evict."""
    top = recomputed(tile.row)  # or the rows' addresses would stay in registers
    row = gl.minimum(top + gl.arange(0, _ROWS, gl.SliceLayout(1, _QUARTERED)), sizes.m - 1)
    found = ()
    for number in gl.static_range(len(self.factors)):
        halves = ()
        for step in gl.static_range(_STEPS_AHEAD):
            span = gl.minimum((k + step * TILE.k) // self.span, self.spans - 1)
            groups = (Positions(tile.batch, True), at(row[:, None]), at(span))
            value = gl.load(locate(self.factors[number], groups))
            halves = halves + (value.to(gl.uint16) if value.dtype.is_int() else value,)
        found = found + (halves,)
    return found


@gluon.jit
def _queue(halves):
    """Four halves in an int64, the first lowest."""
    CODE: gl.constexpr = "mov.b64 $0, {$1, $2, $3, $4};"
    return gl.inline_asm_elementwise(CODE, "=l,h,h,h,h", halves, gl.int64, True, 1)


@gluon.jit
def _quarter():
    return gl.arange(0, QUARTERS, gl.SliceLayout(0, _QUARTERED))[None, :]


@gluon.jit
def _own_words(self, block, WORDS: gl.constexpr):
    """A tuple of those that hold a thread's codes. Each is a tensor over the rows and quarters."""
    OWN: gl.constexpr = WORDS // QUARTERS
    if self.is_in_order:
        return _load_words(block, 0)
    elif block.shape[1] == WORDS:
        return _load_words(block, OWN)
    else:
        # A layout can only split by powers of two, so each thread reads the whole row and selects.
        row = _load_words(block, 0)
        words = ()
        for number in gl.static_range(OWN):
            word = row[number]
            for quarter in gl.static_range(1, QUARTERS):
                word = gl.where(_quarter() == quarter, row[quarter * OWN + number], word)
            words = words + (word,)
        return words


@gluon.jit
def _load_words(block, APART: gl.constexpr):
    """With an APART of 0, all the threads of a row get all its words."""
    EACH: gl.constexpr = APART if APART > 0 else block.shape[1]
    words = block.load(_words_layout(block.shape[1], APART)).to(gl.uint32, bitcast=True)
    by_word = unstack(words.reshape(_ROWS, block.shape[1] // EACH, EACH))
    return [gl.convert_layout(word, _QUARTERED, assert_trivial=True) for word in by_word]


@gluon.jit
def _slice(self, words, factors, HALF: gl.constexpr, NUMBER: gl.constexpr):
    """The weights of one slice of a step."""
    PAIRS: gl.constexpr = _SLICE // (2 * QUARTERS)
    pairs = _pairs(self, words, factors, HALF, NUMBER * PAIRS, 1, PAIRS)
    weights = halves_of(pairs.reshape(_ROWS, QUARTERS, PAIRS), HALF)
    return weights.permute(0, 2, 1, 3).reshape(_ROWS, _SLICE)


@gluon.jit
def _pairs(
    self,
    words,
    factors,
    HALF: gl.constexpr,
    FIRST: gl.constexpr,
    STEP: gl.constexpr,
    COUNT: gl.constexpr,
):
    """Every STEP-th of a thread's pairs of weights, along new axes."""
    if COUNT > 1:
        evens = _pairs(self, words, factors, HALF, FIRST, 2 * STEP, COUNT // 2)
        odds = _pairs(self, words, factors, HALF, FIRST + STEP, 2 * STEP, COUNT // 2)
        return gl.join(evens, odds)
    elif self.is_in_order:
        CODES: gl.constexpr = unit_codes(self.bits)
        OWN: gl.constexpr = len(words) // QUARTERS
        own = factors_of(self, factors, FIRST % OWN * CODES)
        shared = ()
        for number in gl.static_range(len(own)):
            shared = shared + (_of_quarter(own[number], FIRST // OWN),)
        codes = byte_of_each(words[FIRST], words[FIRST] >> self.bits, _quarter())
        return weights_of(self, codes, 0, shared, HALF)
    else:
        SHIFT: gl.constexpr = FIRST * self.bits % 16
        UNIT: gl.constexpr = unit_words(self.bits)
        own = factors_of(self, factors, 2 * FIRST)
        codes = _abreast(words, UNIT, FIRST * self.bits // 16)
        if SHIFT + self.bits > 16:
            rest = _abreast(words, UNIT, FIRST * self.bits // 16 + 1) << (16 - SHIFT)
            codes = _blend(codes >> SHIFT, rest, (0xFFFF >> SHIFT) * 0x10001)
        return weights_of(self, codes, SHIFT if SHIFT + self.bits <= 16 else 0, own, HALF)


@gluon.jit
def _of_quarter(word, QUARTER: gl.constexpr):
    """The word that another thread of the same row holds."""
    CODE: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 0x1C1F, -1;"  # within each four lanes
    arguments = [word, gl.cast(QUARTER, gl.int32)]
    return gl.inline_asm_elementwise(CODE, "=r,r,r", arguments, word.dtype, True, 1)


@gluon.jit
def _abreast(words, UNIT: gl.constexpr, NUMBER: gl.constexpr):
    """16 bits from the first half of a unit, and above them the same 16 of its second half."""
    FIRST: gl.constexpr = NUMBER // UNIT * 2 * UNIT + NUMBER % UNIT  # in halves of words
    low, high = words[FIRST // 2], words[(FIRST + UNIT) // 2]
    if FIRST % 2 == 0:
        return _blend(low, high, 0xFFFF)
    else:
        return (low >> 16) | (high << 16)


@gluon.jit
def _blend(inside, outside, MASK: gl.constexpr):
    return outside ^ ((inside ^ outside) & MASK)


@gluon.constexpr_function
def _words_layout(words, apart):
    """Rows are held as in an accumulator, and the threads of a row are `apart` words apart."""
    registers = [[0, 1 << bit] for bit in range((apart or words).bit_length() - 1)] + [[8, 0]]
    lanes = [[0, apart], [0, 2 * apart], [1, 0], [2, 0], [4, 0]]
    warps = [[16, 0], [32, 0]]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [_ROWS.value, words])


_QUARTERED = gl.constexpr(_words_layout(QUARTERS.value, 1))
