"""Filling GEMM's panels from quantized weights. Bound by the vector units: see `weights`."""

from steelkit._backends.cpu.panels import Panels, stage
from steelkit._backends.cpu.products.streams import PackedStreams
from steelkit._backends.cpu.products.weights import RUN, Weights, unpack_across
from steelkit._backends.cpu.simd import Lanes, Value, loop, scratch, smaller, vectors
from steelkit._backends.cpu.simd.target import CACHE_LINE_BYTES
from steelkit._integers import ceil_div
from steelkit._ir.dtypes import DType

_ROWS_AT_ONCE = 8
_VECTORS_AT_ONCE = 4
_WORDS_IN_LINE = CACHE_LINE_BYTES // DType.uint32.itemsize


def unpack(
    panels: Panels,
    source: Weights,
    size: tuple[Value, Value],
    room: tuple[int, int],
    width: int,
) -> None:
    """Like `panels.stage`, for `size` rows and columns, which are at most `room`."""
    if source.encoding.along_columns:
        _unpack_columns(panels, source, *size, room[0], width)
    else:
        _unpack_rows(panels, source, *size, room[1], width)


def _unpack_rows(
    panels: Panels, source: Weights, rows: Value, columns: Value, max_columns: int, width: int
) -> None:
    streams, room = PackedStreams(source, panels.dtype, width), (_ROWS_AT_ONCE, max_columns)
    for top in loop(0, rows, _ROWS_AT_ONCE):
        height = smaller(_ROWS_AT_ONCE, rows - top)
        [band] = streams.opened([streams.from_row(top)], height, (0, columns), room)
        for row in loop(0, height):
            for step in band.steps(0, columns, _VECTORS_AT_ONCE):
                band.prefetch(row + _ROWS_AT_ONCE, step)
                loaded = [*band.load(row, step)]
                for number in range(len(loaded)):
                    pair, start = loaded[number & -2 :][:2], number % 2 * width
                    vector = band.pairs.join(*pair).shuffle(range(start, start + width))
                    panels[top + row, step.position + number * width].store(vector)


def _unpack_columns(
    panels: Panels, source: Weights, rows: Value, columns: Value, max_rows: int, width: int
) -> None:
    """The words are transposed, since they are several times fewer than the weights."""
    encoding, dtype = source.encoding, panels.dtype
    bits, groups, runs = encoding.bits, encoding.group_of(rows), encoding.group_size // RUN
    words = scratch(DType.uint32, max_rows // RUN * bits, width)
    for left, lanes in vectors(0, columns, width):
        panel, count = source[:, left:], width if lanes.valid is None else lanes.valid
        stage(words, panel.words, groups * encoding.words_in_group, count, width)
        for group in loop(0, groups):
            factors = [x[group, 0].load(lanes).to(dtype) for x in (panel.scales, panel.biases)]
            for run in loop(group * runs, (group + 1) * runs):
                _prefetch(panel[:, width:], run, width)
                codes = [words[run * bits + at, 0].load(Lanes(width)) for at in range(bits)]
                for row, vector in enumerate(unpack_across(codes, *factors)):
                    panels[run * RUN + row, left].store(vector)


def _prefetch(panel: Weights, run: Value, width: int) -> None:
    """Ask for a share of a panel's cache lines: over all its runs, for about all of them."""
    count = ceil_div(panel.encoding.bits * width, _WORDS_IN_LINE)
    for line in (run * count + number for number in range(count)):
        panel.words[line // width * _WORDS_IN_LINE, line % width].prefetch()
    for factors in (panel.scales, panel.biases):
        factors[0, run % width].prefetch()
