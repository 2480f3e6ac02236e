"""GEMM on the CPU: out = epilogue(a @ b).

An item is a work tile of the result. For each *chunk* of K, the loader stages the tile's part of
`b` into panels that stay in L2. Then each *micro-panel* of `a`, which is `mr` rows, is multiplied
by all of those in registers, while the next rows are prefetched. The sums wait in scratch memory,
so a half result is rounded only once. For a dot instruction, both factors are staged as words
of two or four elements along K.

Dead blocks are neither staged nor multiplied. K is always summed in the same order, so the bits
do not depend on the work tiles. Bound by the FMA units; staging `b` adds about 24 / rows.
"""

from collections.abc import Sequence
from typing import Any

from steelkit._backends.cpu.panels import padded, runs_down_columns
from steelkit._backends.cpu.products.chunks import Chunk
from steelkit._backends.cpu.products.gemm_tiles import Tiling
from steelkit._backends.cpu.products.rounded_chunks import RoundedChunk
from steelkit._backends.cpu.products.work_tiles import Traits, WorkTile
from steelkit._backends.cpu.runtime.interrupts import checkpoint
from steelkit._backends.cpu.runtime.launch import kernel
from steelkit._backends.simd.control import loop, when
from steelkit._backends.simd.memory import scratch
from steelkit._backends.simd.values import (
    Value,
    larger,
    smaller,
    where,
)

_TRANSPOSED_PANEL_ROWS = 64  # a few cache lines from each column of `a`


@kernel
def gemm(
    item: Value,
    grid: Sequence[Value],
    shape: Sequence[Value],
    chunk_k: Value | None,
    arguments: Sequence[Any],
    *,
    traits: Traits,
    tiling: Tiling,
) -> None:
    """Without a `chunk_k`, each work tile chooses one for its own K."""
    work = WorkTile(item, grid, shape, arguments, traits)
    if chunk_k is None:
        chunk_k = tiling.chunk_k(larger(work.k, 1), traits.k_alignment)
    row_length = padded(tiling.max_columns + traits.width, traits.dtype)
    sums = scratch(traits.dtype, tiling.max_rows, row_length)
    # A panel of `a` is the micro-panels that are staged, and prefetched, together.
    panel_rows = max(tiling.mr, traits.width if tiling.rounding else 0)
    if runs_down_columns(work.a):
        panel_rows = min(_TRANSPOSED_PANEL_ROWS, traits.block_size or _TRANSPOSED_PANEL_ROWS)

    # An empty range of K still has a chunk, which stores its zeros.
    for start in loop(0, larger(work.k, 1), chunk_k):
        with when(start > 0):
            checkpoint()
        chunk = (RoundedChunk if tiling.rounding else Chunk)(
            work, tiling, start, chunk_k, panel_rows
        )
        for top in loop(0, work.rows, panel_rows):
            height = smaller(panel_rows, work.rows - top)
            live = chunk.live_blocks(top)
            micro_panel = chunk.panel_of_a(top, height, live)
            for row in loop(0, height, tiling.mr):
                chunk.look_ahead(top, row, sums)
                # With one chunk no sums have to wait, so the same cached rows are used throughout.
                row_sums = sums[where(chunk.is_only, 0, top + row) :]
                target, is_stored = chunk.target_of_rows(top + row, row_sums)
                chunk.multiply_rows(top, micro_panel(row), live, row_sums, target)
                with when(chunk.is_last & ~is_stored):
                    work.finish_rows(top + row, smaller(tiling.mr, height - row), row_sums)
