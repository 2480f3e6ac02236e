"""Quantized weights as the left operand of a team's products, straight from its registers.

The tensor cores want a thread to hold two neighbours out of every eight columns. Instead it reads a
quarter of a step's words, in one piece and with one scale, and pairs each code of a word's low half
with that of the high half. A weight then costs two instructions and no shuffle. The sum does not
care for the order of the depth, as long as `shuffle_depth` gives the other operand the same.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from steelkit._cuda.hopper import rings
from steelkit._cuda.hopper.stores import accumulator_layout
from steelkit._cuda.kernels.matrices import load_block
from steelkit._cuda.kernels.operands import (
    Positions,
    along,
    at,
    below,
    digits,
    locate,
    store,
    unravel,
)
from steelkit._cuda.kernels.overlap import follow_earlier_kernels
from steelkit._cuda.kernels.products import ProductTile

QUARTERS = gl.constexpr(4)  # the threads that share a row
_ROWS = gl.constexpr(64)
_SLICE = gl.constexpr(64)  # of the depth: one is unpacked while the one before it is multiplied
_STEPS_AHEAD = gl.constexpr(4)  # whose factors are loaded together


class Factors(NamedTuple):
    scales: Any  # Strided over the batch, the rows and the groups
    biases: Any
    groups: Any  # in a row


@triton.jit
def shuffle_depth(
    source, out, batch_shape, steps, BITS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr
):
    """Copy a step of some rows, with zeros past their end."""
    follow_earlier_kernels()
    program = tl.program_id(0).to(steps.dtype)
    matrix, down, step = digits(program, (tl.cdiv(source.rows, ROWS), steps))
    batch = unravel(matrix, batch_shape)
    block = load_block(source, batch, down * ROWS, step * DEPTH, ROWS, DEPTH, False)
    PAIRS: tl.constexpr = 16 // BITS  # in a word
    by_half = block.reshape(ROWS, QUARTERS, DEPTH // (QUARTERS * 2 * PAIRS), 2, PAIRS)
    rows = below(along(down * ROWS, ROWS, 0), source.rows)
    groups = (Positions(batch, True), rows, at(along(step * DEPTH, DEPTH, 1)))
    store(out, groups, by_half.permute(0, 2, 4, 1, 3).reshape(ROWS, DEPTH))


@gluon.jit
def add_unpacked(
    sums,
    ring,
    first,
    steps,
    factors,
    tile,
    rows,
    LAYER: gl.constexpr,
    TILE: ProductTile,
    PROGRAMS: gl.constexpr,
):
    """All of a layer's products, in a matrix of so many `rows`."""
    QUARTERED: gl.constexpr = gl.SliceLayout(2, _quarters_layout(TILE.k * TILE.bits // 32))
    row = gl.minimum(tile.row + gl.arange(0, _ROWS, gl.SliceLayout(1, QUARTERED)), rows - 1)
    quarter = gl.arange(0, QUARTERS, gl.SliceLayout(0, QUARTERED))
    depth = first_depth(tile, steps, TILE) + quarter[None, :] * (TILE.k // QUARTERS)
    pending = _load_factors(factors, tile.batch, row, depth, TILE)
    for start in range(0, steps, _STEPS_AHEAD):
        queues = [_queue(halves) for halves in pending]
        depth += _STEPS_AHEAD * TILE.k
        pending = _load_factors(factors, tile.batch, row, depth, TILE)
        # Triton 3.6 takes a value that only bounds an inner loop for unused, so not from `first`.
        for done in range(start, gl.minimum(start + _STEPS_AHEAD, steps)):
            scale, bias = [_twice(queue.to(gl.int16))[:, :, None] for queue in queues]
            queues = [queue >> 16 for queue in queues]
            sums = _add_step(sums, ring, first + done, scale, bias, LAYER, TILE)
            rings.release(ring, first + done, True, PROGRAMS)
    return sums


@gluon.jit
def _add_step(sums, ring, step, scale, bias, LAYER: gl.constexpr, TILE: ProductTile):
    WORDS: gl.constexpr = TILE.k * TILE.bits // 32
    rings.wait_for(ring, step)
    words = rings.block_of(ring, step, 1 + LAYER, False).load(_words_layout(WORDS))
    words = words.to(gl.int32, bitcast=True).reshape(_ROWS, QUARTERS, WORDS // QUARTERS)
    slices = _slices(words, TILE.k // _SLICE)
    other = rings.block_of(ring, step, 0, False)
    for number in gl.static_range(len(slices)):
        weights = _weights(slices[number], scale, bias, TILE.bits, other.dtype, sums.shape[1])
        block = other.slice(number * _SLICE, _SLICE, 1).permute((1, 0))
        pending = hopper.warpgroup_mma(weights, block, sums, is_async=True)
        # With a product under way at a loop's end, ptxas would make all wait for each other.
        sums = hopper.warpgroup_mma_wait(0 if number == len(slices) - 1 else 1, (pending,))
    return sums


@gluon.jit
def first_depth(tile, steps, TILE: ProductTile):
    """The last batch axis counts the splits."""
    return tile.batch[len(tile.batch) - 1] * steps * TILE.k


@gluon.jit
def _load_factors(factors, batch, row, depth, TILE: ProductTile):
    """The scales and the biases of a few steps. They share a sector, which L1 would not keep."""
    scales, biases = (), ()
    for step in gl.static_range(_STEPS_AHEAD):
        group = gl.minimum((depth + step * TILE.k) // TILE.group_size, factors.groups - 1)
        groups = (Positions(batch, True), at(row[:, None]), at(group))
        scales = scales + (gl.load(locate(factors.scales, groups)),)
        biases = biases + (gl.load(locate(factors.biases, groups)),)
    return scales, biases


@gluon.jit
def _queue(halves):
    """Four halves in an int64, the first lowest."""
    CODE: gl.constexpr = "mov.b64 $0, {$1, $2, $3, $4};"
    return gl.inline_asm_elementwise(CODE, "=l,h,h,h,h", halves, gl.int64, True, 1)


@gluon.jit
def _twice(half):
    return gl.inline_asm_elementwise("mov.b32 $0, {$1, $1};", "=r,h", [half], gl.int32, True, 1)


@gluon.jit
def _slices(words, COUNT: gl.constexpr):
    if COUNT == 1:
        return (words,)
    else:
        halves = words.reshape(_ROWS, QUARTERS, 2, words.shape[2] // 2).permute(0, 1, 3, 2).split()
        return _slices(halves[0], COUNT // 2) + _slices(halves[1], COUNT // 2)


@gluon.jit
def _weights(words, scale, bias, BITS: gl.constexpr, HALF: gl.constexpr, COLUMNS: gl.constexpr):
    factors = [gl.convert_layout(x, words.type.layout, assert_trivial=True) for x in (scale, bias)]
    lows, highs = _pairs(words, factors[0], factors[1], BITS, HALF, 0, 1)
    by_quarter = gl.join(lows, highs).reshape(_ROWS, QUARTERS, _SLICE // (2 * QUARTERS), 2)
    weights = by_quarter.permute(0, 2, 1, 3).reshape(_ROWS, _SLICE).to(HALF, bitcast=True)
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, accumulator_layout(COLUMNS), 2)
    return gl.convert_layout(weights, OPERAND, assert_trivial=True)


@gluon.jit
def _pairs(
    words,
    scale,
    bias,
    BITS: gl.constexpr,
    HALF: gl.constexpr,
    FIRST: gl.constexpr,
    STEP: gl.constexpr,
):
    """Every STEP-th weight of each word's low half, and of its high half, along new axes."""
    if STEP * BITS < 16:
        evens = _pairs(words, scale, bias, BITS, HALF, FIRST, 2 * STEP)
        odds = _pairs(words, scale, bias, BITS, HALF, FIRST + STEP, 2 * STEP)
        return gl.join(evens[0], odds[0]), gl.join(evens[1], odds[1])
    else:
        CODE: gl.constexpr = _pair_assembly(BITS, FIRST * BITS, HALF.is_bf16())
        return gl.inline_asm_elementwise(
            CODE, "=h,=h,r,r,r", [words, scale, bias], (gl.int16, gl.int16), False, 1
        )


@gluon.constexpr_function
def _pair_assembly(bits, shift, is_bfloat16):
    """A code is put in the mantissa of a power of two whose last bit counts ones, 128 or 1024."""
    pair, power = ("bf16x2", 0x43004300) if is_bfloat16 else ("f16x2", 0x64006400)
    and_or = 0xEA
    if is_bfloat16 and bits == 8:  # the top bit does not fit, and makes 256 of another 128
        exact = f"""
            lop3.b32 top, codes, 0x00800080, power, {and_or};
            lop3.b32 codes, codes, 0x007F007F, power, {and_or};
            mov.b32 power, 0x43804380;
            sub.{pair} codes, codes, power;
            add.{pair} codes, codes, top;"""
    else:
        exact = f"""
            lop3.b32 codes, codes, {((1 << bits) - 1) * 0x10001}, power, {and_or};
            sub.{pair} codes, codes, power;"""
    return f"""{{
        .reg .b32 codes, top, power;
        mov.b32 power, {power};
        shr.u32 codes, $2, {shift};{exact}
        fma.rn.{pair} codes, codes, $3, $4;
        mov.b32 {{$0, $1}}, codes;
    }}"""


@gluon.constexpr_function
def _words_layout(words):
    """Rows are held as in an accumulator."""
    own = words // QUARTERS.value
    registers = [[0, 1 << bit] for bit in range(own.bit_length() - 1)] + [[8, 0]]
    lanes = [[0, own], [0, 2 * own], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(
        registers, lanes, [[16, 0], [32, 0]], [], [_ROWS.value, words]
    )


@gluon.constexpr_function
def _quarters_layout(words):
    own = words // QUARTERS.value
    registers = [[0, 0, 1 << bit] for bit in range(own.bit_length() - 1)] + [[8, 0, 0]]
    lanes = [[0, 1, 0], [0, 2, 0], [1, 0, 0], [2, 0, 0], [4, 0, 0]]
    shape = [_ROWS.value, QUARTERS.value, own]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0, 0], [32, 0, 0]], [], shape)
