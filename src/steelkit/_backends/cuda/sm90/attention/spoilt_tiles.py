"""How the forward kernel finds its way back to the tiles whose sums were not finite.

A warp notes them in one word, where bit n % 32 stands for the program's n-th tile. When all tiles
are done, the first team goes through the program's tiles again, and redoes those that either team
has noted. That takes no launch, which would show in a short call.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from steelkit._backends.cuda.sm90.attention.feed import TEAMS, tile_drawn_after
from steelkit._backends.cuda.sm90.barriers import arrive, assembly, make_barriers
from steelkit._backends.cuda.sm90.layouts import one_to_a_thread
from steelkit._backends.cuda.sm90.pipelines import (
    Pipeline,
    allocate_words,
    set_word,
    wait_for,
    word_of,
)
from steelkit._backends.cuda.sm90.traits import WARPGROUP_WARPS

_STORES_LAND = gl.constexpr("cp.async.bulk.wait_group 0;")


@gluon.jit
def make_report():
    """In which the second team tells the first of its spoilt tiles."""
    return Pipeline((allocate_words(1),), make_barriers(1, WARPGROUP_WARPS), ())


@gluon.jit
def noted(spoilt, lap, is_spoilt):
    return spoilt | (is_spoilt.to(gl.int32) << (lap & 31))


@gluon.jit
def report_spoilt(work, spoilt):
    """The second team's last act, after which the rings are free."""
    set_word(work.report, 0, 0, _of_team(spoilt))
    arrive(work.report.full, 0)


@gluon.jit
def redo_spoilt(REDO: gl.constexpr, arguments, work, schedule, spoilt):
    """The first team's: `reloads = REDO(*arguments, tile's number, team, reloads)` for each."""
    first = _of_team(spoilt)
    wait_for(work.report, 0)
    second = word_of(work.report, 0, 0)
    if (first | second) != 0:
        number = gl.program_id(0).to(schedule.tiles.dtype)
        lap = 0
        reloads = 0
        while number < schedule.tiles:
            for team in range(TEAMS):
                if (gl.where(team == 0, first, second) >> (lap & 31)) & 1 != 0:
                    reloads = REDO(*arguments, number, team, reloads)
            number = tile_drawn_after(number, schedule)
            lap += 1


@gluon.jit
def _of_team(spoilt):
    """The bits of all its warps. Their first results must land before they are stored again."""
    # Triton takes a scalar to be the same in every warp, and must not learn where these come from.
    thread = gl.arange(0, WARPGROUP_WARPS * 32, one_to_a_thread(WARPGROUP_WARPS))
    COPY: gl.constexpr = "mov.b32 $0, $1;"
    by_thread = gl.inline_asm_elementwise(COPY, "=r,r,r", [spoilt, thread], gl.int32, False, 1)
    bits = gl.reduce(by_thread, 0, _either)
    if bits != 0:
        assembly(_STORES_LAND, ())
    return bits


@gluon.jit
def _either(x, y):
    return x | y
