"""The parts of a careful path, which `portable.attention.unseen` describes, for one warpgroup.

The warpgroup loads its blocks itself, one at a time, into the first slot of each buffer. It does
the arithmetic of the fast path in the same order, so rows that need no care keep their bits.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from steelkit._backends.cuda.portable.attention.unseen import (
    finite_part,
    is_finite,
    reaches_infinity,
    with_infinity,
)
from steelkit._backends.cuda.sm90.attention.blocks import copy_block
from steelkit._backends.cuda.sm90.attention.producers import CONSUMER_ROWS
from steelkit._backends.cuda.sm90.attention.softmax import any_in_warp, as_factor, sum_by_thread
from steelkit._backends.cuda.sm90.barriers import wait
from steelkit._backends.cuda.sm90.hints import recomputed
from steelkit._backends.cuda.sm90.layouts import accumulator_layout, halves
from steelkit._backends.cuda.sm90.pipelines import (
    as_matrix,
    slot_bytes,
)
from steelkit._backends.cuda.sm90.traits import WARPGROUP_THREADS, WARPGROUP_WARPS
from steelkit._backends.cuda.versions import reinterpret, warpgroup_barrier

_warpgroup_barrier, _reinterpret = warpgroup_barrier(), reinterpret()

_CHUNK = gl.constexpr(WARPGROUP_THREADS * 16)  # halves that the consumer rewrites at once
_COUNTED_COLUMNS = gl.constexpr(64)
_IN_VECTORS = gl.constexpr(gl.BlockedLayout([8], [32], [WARPGROUP_WARPS.value], [0]))
_IN_WORDS = gl.constexpr(gl.BlockedLayout([4], [32], [WARPGROUP_WARPS.value], [0]))
_UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def needs_redo_in_warp(sums, rows_left):
    """Rows past the end do not count. Finite sums that overflow together only cost time."""
    totals = sum_by_thread(sums)
    row = gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, totals.type.layout))[:, None]
    return any_in_warp(((row < rows_left) & ~is_finite(totals)).to(gl.int32))


@gluon.jit
def reload(work, reloads, descriptors, places, buffers):
    """Loads a block into the first slot of each buffer, and counts one more of `reloads`."""
    barrier = work.reloads.memory.index(0)
    _warpgroup_barrier()
    hopper.mbarrier.expect(barrier, slot_bytes(buffers))
    for which in gl.static_range(len(descriptors)):
        copy_block(descriptors[which], places[which], barrier, buffers[which].index(0))
    wait(work.reloads, 0, reloads & 1)
    return reloads + 1


@gluon.jit
def first_block(buffer, TRANSPOSED: gl.constexpr, SLOT: gl.constexpr = 0):
    # With a constant slot, the products' descriptors would be hoisted out of the loops. ptxas then
    # runs out of uniform registers and stops using them in the whole kernel, which costs 7%.
    block = as_matrix(buffer.index(recomputed(SLOT)))
    return block.permute((1, 0)) if TRANSPOSED else block


@gluon.jit
def product(rows, block):
    COLUMNS: gl.constexpr = block.shape[1]
    unused = gl.zeros((CONSUMER_ROWS, COLUMNS), gl.float32, accumulator_layout(COLUMNS))
    return hopper.warpgroup_mma(rows, block, unused, use_acc=False)


@gluon.jit
def add_finite(factor, seen, buffer, sums, TRANSPOSED: gl.constexpr, RESTORES: gl.constexpr):
    """sums + factor @ the buffer's first block, whose non-finite elements count as zeros.

    If it RESTORES them, they still reach the rows that see them, by way of the second slot.
    """
    if gl.min(gl.min(seen.to(gl.int32), 1), 0) == 0:
        chunks = _in_chunks(buffer)
        COUNT: gl.constexpr = chunks.shape[0] // buffer.shape[0]
        if RESTORES:
            left = as_factor(seen.to(gl.float32), _COUNTED_COLUMNS, gl.float16)
            marks = _reinterpret(buffer, gl.float16, buffer.shape, buffer.layout)
            for side in range(2):
                sign = gl.cast(1 - 2 * side, gl.float32)
                _warpgroup_barrier()
                for chunk in range(COUNT):
                    is_marked = reaches_infinity(chunks.index(chunk).load(_IN_VECTORS), sign)
                    mark = gl.where(is_marked, 1.0, 0.0).to(gl.float16)
                    chunks.index(COUNT + chunk).store(mark.to(buffer.dtype, bitcast=True))
                _publish()
                sums = _restore(sums, left, first_block(marks, TRANSPOSED, 1), sign)
        keep_finite_parts((buffer.index(0),))
    return hopper.warpgroup_mma(factor, first_block(buffer, TRANSPOSED), sums)


@gluon.jit
def has_non_finite(blocks):
    """Whether any element of these blocks of halves in shared memory is.

    One more in an exponent that is all ones carries into the sign. Each word has two.
    """
    DTYPE: gl.constexpr = blocks[0].dtype
    ONES: gl.constexpr = 0x00010001 << DTYPE.fp_mantissa_width
    carries = gl.zeros((blocks[0].numel // 2,), gl.uint32, _IN_WORDS)
    for number in gl.static_range(len(blocks)):
        words = _reinterpret(blocks[number], gl.uint32, carries.shape, _UNSWIZZLED).load(_IN_WORDS)
        carries |= (words & (0x80008000 - ONES)) + ONES
    return gl.max(carries & 0x80008000, 0) != 0


@gluon.jit
def keep_finite_parts(blocks):
    for number in gl.static_range(len(blocks)):
        chunks = _in_chunks(blocks[number])
        for chunk in range(chunks.shape[0]):
            chunks.index(chunk).store(finite_part(chunks.index(chunk).load(_IN_VECTORS)))
    _publish()


@gluon.jit
def _restore(sums, seen, marks, sign):
    """A slice at a time, so that the counts fit in the registers beside the sums."""
    COLUMNS: gl.constexpr = sums.shape[1]
    if COLUMNS > _COUNTED_COLUMNS:
        HALF: gl.constexpr = COLUMNS // 2
        left, right = halves(sums)
        left = _restore(left, seen, marks.slice(0, HALF, 1), sign)
        right = _restore(right, seen, marks.slice(HALF, HALF, 1), sign)
        whole = gl.join(left, right).permute(0, 2, 1).reshape(sums.shape[0], COLUMNS)
        return gl.convert_layout(whole, sums.type.layout, assert_trivial=True)
    else:
        counts = gl.convert_layout(product(seen, marks), sums.type.layout, assert_trivial=True)
        return with_infinity(sums, counts, sign)


@gluon.jit
def _in_chunks(buffer):
    """Every slot is swizzled alike, so the order of the elements does not matter."""
    return _reinterpret(buffer, buffer.dtype, [buffer.numel // _CHUNK, _CHUNK], _UNSWIZZLED)


@gluon.jit
def _publish():
    """Makes the consumer's stores to shared memory visible to the tensor cores."""
    hopper.fence_async_shared()
    _warpgroup_barrier()
