"""How the forward kernel finds its way back to the tiles whose sums were not finite.

A non-finite value spoils its column in every row, so all the warps of a team find the same tiles,
and a thread need only look at one of its rows. A warp may note further tiles, whose results will
not change. Bit n % 32 of one word stands for the program's n-th tile.

When all tiles are done, the first team goes through the program's tiles again, and redoes those
that either team has noted. That takes no launch, which would show in a short call.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from steelkit._backends.cuda.portable.attention.unseen import is_finite
from steelkit._backends.cuda.sm90.attention.feed import TEAM_ROWS, TEAMS, tile_drawn_after
from steelkit._backends.cuda.sm90.attention.hints import recomputed
from steelkit._backends.cuda.sm90.attention.softmax import any_in_warp, sum_by_thread
from steelkit._backends.cuda.sm90.barriers import arrive, assembly, make_barriers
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
    """It has a slot for each team's word."""
    return Pipeline((allocate_words(TEAMS),), make_barriers(TEAMS, WARPGROUP_WARPS), ())


@gluon.jit
def noted(spoilt, lap, sums):
    COLUMNS: gl.constexpr = sums.shape[1]
    upper_rows = sums.reshape(WARPGROUP_WARPS, 2, 8, COLUMNS).permute(0, 2, 3, 1).split()[0]
    totals = sum_by_thread(upper_rows.reshape(TEAM_ROWS, COLUMNS // 2))
    return spoilt | (any_in_warp((~is_finite(totals)).to(gl.int32)).to(gl.int32) << (lap & 31))


@gluon.jit
def report_spoilt(work, spoilt, TEAM: gl.constexpr):
    """The team no longer needs the pipelines. Results must land before they are stored again."""
    assembly(_LAND_STORES_IF, (spoilt,))
    set_word(work.report, TEAM, 0, spoilt)
    arrive(work.report.full, TEAM)


@gluon.jit
def redo_spoilt(REDO: gl.constexpr, arguments, work, schedule):
    """The first team's: `reloads = REDO(*arguments, tile's number, team, reloads)` for each.

    It jumps over the careful code once while the second team is still at work. So the instructions
    after that code are in the cache when the program ends, which saves a microsecond.
    """
    reloads = 0
    for team in range(recomputed(TEAMS)):
        wait_for(work.report, team)
        spoilt = word_of(work.report, team, 0)
        if spoilt != 0:
            wait_for(work.report, TEAMS - 1)
            number = gl.program_id(0).to(schedule.tiles.dtype)
            lap = 0
            while number < schedule.tiles:
                if (spoilt >> (lap & 31)) & 1 != 0:
                    reloads = REDO(*arguments, number, team, reloads)
                number = tile_drawn_after(number, schedule)
                lap += 1
