"""How the forward kernel finds its way back to the tiles whose sums were not finite.

A non-finite value reaches its column in every row, seen or not. So all the warps of a consumer mark
the same tiles, and a thread need only check one of its rows. (A warp may mark further tiles, whose
results will not change.) Bit n % 32 of one word stands for the program's n-th tile.

When all tiles are done, the first consumer goes through the program's tiles again, and redoes those
that either consumer has marked. That needs no launch, which would show in a short call.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from steelkit._backends.cuda.portable.attention.unseen import is_finite
from steelkit._backends.cuda.sm90.attention.producers import (
    CONSUMER_ROWS,
    CONSUMERS,
    first_tile,
    tile_drawn_after,
)
from steelkit._backends.cuda.sm90.attention.softmax import any_in_warp, sum_by_thread
from steelkit._backends.cuda.sm90.barriers import arrive, assembly, make_barriers
from steelkit._backends.cuda.sm90.hints import recomputed
from steelkit._backends.cuda.sm90.pipelines import (
    Pipeline,
    allocate_words,
    set_word,
    wait_for,
    word_of,
)
from steelkit._backends.cuda.sm90.traits import WARPGROUP_WARPS

_LAND_STORES_IF = gl.constexpr("""{
    .reg .pred wanted;
    setp.ne.u32 wanted, $1, 0;
    @wanted cp.async.bulk.wait_group 0;
}""")


@gluon.jit
def make_report():
    """It has a slot for each consumer's word."""
    return Pipeline((allocate_words(CONSUMERS),), make_barriers(CONSUMERS, WARPGROUP_WARPS), ())


@gluon.jit
def mark_if_not_finite(marks, iteration, sums):
    COLUMNS: gl.constexpr = sums.shape[1]
    upper_rows = sums.reshape(WARPGROUP_WARPS, 2, 8, COLUMNS).permute(0, 2, 3, 1).split()[0]
    totals = sum_by_thread(upper_rows.reshape(CONSUMER_ROWS, COLUMNS // 2))
    return marks | (any_in_warp((~is_finite(totals)).to(gl.int32)).to(gl.int32) << (iteration & 31))


@gluon.jit
def report_marks(work, marks, CONSUMER: gl.constexpr):
    """Also frees the pipelines for the redo. Results must land before they are stored again."""
    assembly(_LAND_STORES_IF, (marks,))
    set_word(work.report, CONSUMER, 0, marks)
    arrive(work.report.full, CONSUMER)


@gluon.jit
def redo_marked(REDO: gl.constexpr, arguments, work, schedule):
    """The first consumer calls `REDO(*arguments, tile's number, consumer, reloads)` for each.

    It jumps over the careful code once while the second consumer is still at work. So the
    instructions after that code are cached when the program ends, which saves a microsecond.
    """
    reloads = 0
    for consumer in range(recomputed(CONSUMERS)):
        wait_for(work.report, consumer)
        marks = word_of(work.report, consumer, 0)
        if marks != 0:
            wait_for(work.report, CONSUMERS - 1)
            number, tiles = first_tile(work, schedule)
            iteration = 0
            while number < tiles:
                if (marks >> (iteration & 31)) & 1 != 0:
                    reloads = REDO(*arguments, number, consumer, reloads)
                number = tile_drawn_after(number, schedule)
                iteration += 1
