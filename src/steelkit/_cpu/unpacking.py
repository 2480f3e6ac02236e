"""Filling GEMM's panels from quantized weights. Bound by the vector units: see `weights`."""

from steelkit._cpu import tiles
from steelkit._cpu.simd import Lanes, Value, loop, scratch, smaller, vectors
from steelkit._cpu.simd.values import as_index
from steelkit._cpu.streams import PackedStreams
from steelkit._cpu.weights import RUN, Weights, unpack_across
from steelkit._dtypes import DType

_ROWS_AT_ONCE = 8


def unpack(
    panels: tiles.Panels,
    source: Weights,
    size: tuple[Value, Value],
    room: tuple[int, int],
    width: int,
) -> None:
    """Like `tiles.pack`, for `size` rows and columns, which are at most `room`."""
    if source.encoding.along_columns:
        _unpack_columns(panels, source, *size, room[0], width)
    else:
        _unpack_rows(panels, source, *size, room[1], width)


def _unpack_rows(
    panels: tiles.Panels, source: Weights, rows: Value, columns: Value, max_columns: int, width: int
) -> None:
    streams = PackedStreams(source, panels.dtype, width)
    for top in loop(0, rows, _ROWS_AT_ONCE):
        height = smaller(_ROWS_AT_ONCE, rows - top)
        band = streams.starting_at(top, 0).opened(height, 0, columns, (_ROWS_AT_ONCE, max_columns))
        for row in loop(0, height):
            for step in band.steps(0, columns):
                band.prefetch(row + _ROWS_AT_ONCE, step)
                in_order = band.pairs.join(*band.load(row, step))
                for at in (0, width):
                    half = in_order.shuffle(range(at, at + width))
                    panels[top + row, step.position + at].store(half)


def _unpack_columns(
    panels: tiles.Panels, source: Weights, rows: Value, columns: Value, max_rows: int, width: int
) -> None:
    """The words are transposed, since they are several times fewer than the weights."""
    bits, dtype = source.encoding.bits, panels.dtype
    group_size = as_index(1) << source.group_shift
    words = scratch(DType.uint32, max_rows // RUN * bits, width)
    for left, lanes in vectors(0, columns, width):
        panel, count = source[:, left:], width if lanes.valid is None else lanes.valid
        tiles.pack(words, panel.words, source.word_of(rows), count, width)
        for top in loop(0, rows, group_size):
            group = source.group_of(top)
            scales, biases = (
                x[group, 0].load(lanes).to(dtype) for x in (panel.scales, panel.biases)
            )
            for first in loop(top, top + group_size, RUN):
                run = [
                    words[source.word_of(first) + at, 0].load(Lanes(width)) for at in range(bits)
                ]
                for row, vector in enumerate(unpack_across(run, scales, biases)):
                    panels[first + row, left].store(vector)
