"""Products with a few rows or columns on the CPU, with or without block masks.

The large operand is called `b`; if it is on the left, the problem is transposed. Each element of
it is used so few times that packing would not pay, so it is read in place, in several streams, and
widened or unpacked in registers. Vectors run along its contiguous axis, or that of its codes: K in
`gemv_dot`, N in `gemv_axpy`.

Dead blocks are never read, and the bits do not depend on how the columns are shared out. Bound by
memory bandwidth, so that time follows the live part of `b`; if that is packed, by arithmetic.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from steelkit._cpu import tiles
from steelkit._cpu.panels import padded
from steelkit._cpu.plan import MIN_TASK_WORK, Plan
from steelkit._cpu.products import factoring
from steelkit._cpu.products.factoring import FactoredDots
from steelkit._cpu.products.items import (
    BLOCK_UNIT,
    Flags,
    LiveRanges,
    Product,
    Setting,
    grain,
    splitting,
)
from steelkit._cpu.products.streams import MAX_STEP_VECTORS, Span, Step, Streams, streams_of
from steelkit._cpu.products.weights import Encoding
from steelkit._cpu.simd import (
    Index,
    Lanes,
    Tensor,
    Value,
    constant,
    kernel,
    loop,
    scratch,
    smaller,
    vectors,
    when,
    where,
)
from steelkit._cpu.simd.function import current
from steelkit._cpu.simd.target import Target
from steelkit._cpu.transposes import sum_each
from steelkit._dtypes import DType
from steelkit._integers import ceil_div, round_up
from steelkit._problems import Packing, ProductProblem

MAX_ROWS = 8
_MAX_STREAMS = 4
_CACHED_BYTES = 16384  # of `a`, which stay in L1 beside the streams
_PACKED_CACHED_BYTES = 65536  # L2 can keep up with unpacking, and long chunks start less often
_MIN_DOT_DEPTH = 8  # below this, gathering across columns beats adding across lanes
_DOT_COLUMNS = 128  # the most in an item, without masks
_PACKED_DOT_COLUMNS = 384  # more, since `a` takes longer to prepare and `b` less long to read
_DOT_COLUMN_UNIT = 16
_MIN_DOT_SPLIT = 1 << 14
_AXPY_MAX_COLUMNS = 4096
_AXPY_STREAMS = 8
_AXPY_MIN_SPLIT = 128
_AXPY_CHUNK_DEPTH = 1024


def suits(problem: ProductProblem) -> bool:
    m, n, _ = problem.sizes
    return (m if problem.packing else min(m, n)) <= MAX_ROWS


def add_to(plan: Plan, problem: ProductProblem) -> None:
    if problem.packing is None and problem.sizes[0] > problem.sizes[1]:
        problem = problem.transpose()
    m, n, k = problem.sizes
    k_stride, n_stride = map(abs, problem.b.strides[-2:])
    registers = plan.target.vector_registers
    rows_at_once = ceil_div(m, ceil_div(m, registers // 4))

    if problem.packing:
        by_dots = problem.packing.along_depth
    else:
        by_dots = n == 1 or (k >= _MIN_DOT_DEPTH and k_stride <= n_stride)
    if by_dots:
        columns = problem.masks.block_size if problem.masks else _dot_columns(problem.packing)
        min_depth = _MIN_DOT_SPLIT
    else:
        # Long rows stream best, so K is split before N is.
        columns = round_up(ceil_div(n, ceil_div(n, _AXPY_MAX_COLUMNS)), BLOCK_UNIT)
        min_depth = max(_AXPY_MIN_SPLIT, 2 * MIN_TASK_WORK // n)

    # Items can be cut to a quarter of their columns before they get much slower.
    with splitting(plan, problem, ceil_div(4 * n, columns), min_depth) as splits:
        if not (by_dots and problem.masks):
            # As many items for each core, and no more than that takes: long streams are fastest.
            sharers = ceil_div(plan.target.cores, math.prod(splits.batch_shape))
            share = ceil_div(n, round_up(ceil_div(n, columns), sharers))
            columns = round_up(share, _DOT_COLUMN_UNIT if by_dots else BLOCK_UNIT)
        grid = (*splits.batch_shape, 1, ceil_div(n, columns))
        items = math.prod(grid)
        work = items, grain(plan, problem, items, min(columns, n) * splits.depth)
        arguments = grid, (m, columns), splits.arguments
        constants = {"setting": splits.setting, "rows_at_once": rows_at_once}
        if by_dots:
            streams = min(_MAX_STREAMS, _fitting_streams(plan.target, problem, rows_at_once), n)
            chunk_depth = _chunk_elements(splits.setting) // m // BLOCK_UNIT * BLOCK_UNIT
            launch = gemv_dot(*work, *arguments, chunk_depth, streams=streams, **constants)
        else:
            launch = gemv_axpy(*work, *arguments, **constants)
        plan.launches.append(launch)


def _fitting_streams(target: Target, problem: ProductProblem, rows: int) -> int:
    """Each stream has registers for its sums, and more as the comments say."""
    registers, packing = target.vector_registers, problem.packing
    if packing is None:
        return registers * 3 // 4 // (rows + 2)  # a pair to be widened in
    if factoring.pays(target, packing.bits, problem.accumulator, rows):
        return (registers - 3) // (2 * rows + 1)  # a step's sums, and its codes
    return (registers - 2) // (rows + 3)  # its scale, its bias and its weights


def _dot_columns(packing: Packing | Encoding | None) -> int:
    return _PACKED_DOT_COLUMNS if packing else _DOT_COLUMNS


def _chunk_elements(setting: Setting) -> int:
    return (_PACKED_CACHED_BYTES if setting.encoding else _CACHED_BYTES) // setting.dtype.itemsize


def _fill_with_zeros(matrix: Tensor, rows: Index, columns: Value, width: int) -> None:
    for row in loop(0, rows):
        for column in loop(0, columns, width):
            matrix[row, column].store(constant(0, matrix.dtype, width))


def _rows_of_a(product: Product, rows_at_once: int) -> Iterator[tuple[Value, Tensor]]:
    """Each row and its number. The last is repeated to fill a group."""
    for row in loop(0, round_up(product.rows, rows_at_once)):
        yield row, product.a[smaller(row, product.rows - 1)]


@kernel
def gemv_dot(
    item: Value,
    grid: Sequence[Value],
    rectangle: Sequence[Value],
    arguments: Sequence[Any],
    chunk_depth: Value,
    *,
    setting: Setting,
    rows_at_once: int,
    streams: int,
) -> None:
    """Each output is a dot product along a contiguous column of `b`."""
    product = Product(item, grid, rectangle, arguments, setting)
    with product.unless_empty():
        _multiply_by_dots(product, chunk_depth, setting, rows_at_once, streams)


def _multiply_by_dots(
    product: Product, chunk_depth: Value, setting: Setting, rows_at_once: int, streams: int
) -> None:
    dtype, width, block_size, _, encoding, _ = setting
    b, max_depth = streams_of(product.b.T, dtype, width), _chunk_elements(setting)
    max_rows = round_up(MAX_ROWS, rows_at_once)
    max_columns = (block_size or _dot_columns(encoding)) + width
    packed_a = scratch(dtype, max_rows, padded(max_depth, dtype))
    # The lanes of each dot product are added last.
    dots = scratch(dtype, max_rows, padded(max_columns * width, dtype))
    all_rows = round_up(product.rows, rows_at_once)
    _fill_with_zeros(dots, all_rows, round_up(product.columns + 1, width) * width, width)
    # Each stream takes a run of neighbouring columns, which are often neighbours in memory.
    # The last runs overlap those before, and a column that is met twice is counted once.
    run = ceil_div(product.columns, streams)
    firsts = [smaller(stream * run, product.columns - run) for stream in range(streams)]
    origins = [b.from_row(first) for first in firsts]
    # What a stream reads next is further along its column, unless chunks or masks cut that up.
    next_line = 1 if block_size else (product.depth > chunk_depth).to(DType.int64)

    def flags(k: Index) -> Flags:
        return product.a_flags(0, k) + product.b_flags(k, 0)

    def pack_a(chunk: Index, live: LiveRanges) -> None:
        for row, source in _rows_of_a(product, rows_at_once):
            for start, stop in live:
                for k, lanes in vectors(start, stop, 2 * width):
                    values = flags(start).scale(source[k].load(lanes).to(dtype))
                    for half, vector in enumerate(b.pairs.split(*tiles.zeroed([values], lanes))):
                        packed_a[row, k - chunk + half * width].store(vector)

    def steps(lines: Sequence[Streams], live: LiveRanges, max_vectors: int) -> Iterator[Step]:
        ahead = [line.ahead(next_line, 1 - next_line) for line in lines]
        for start, stop in live:
            for step in b.steps(start, stop, max_vectors):
                for line in ahead:
                    line.prefetch(0, step)
                yield step

    def add_step(tile: tiles.Tile, a: Tensor, lines: Sequence[Streams], step: Step) -> None:
        by_line = (line.load(0, step) for line in lines)
        for number, right in enumerate(zip(*by_line, strict=True)):
            k = step.position + number * width
            left = (a[i, k].load(Lanes(width)) for i in range(rows_at_once))
            tiles.add_outer_product(tile, left, right)
            if encoding:
                tiles.fence(tile)

    def tiles_of(span: Span) -> Iterator[tuple[tiles.Tile, Value, Sequence[Streams]]]:
        """Each tile, with its first row and its lines. Once filled, it is added to the dots."""
        for offset in loop(0, run):
            lines = [origin.from_row(offset) for origin in origins]
            opened = b.opened(lines, 1, span, (1, max_depth))
            columns = [
                where(first + offset < stream * run, product.columns, first + offset)
                for stream, first in enumerate(firsts)
            ]
            for top in loop(0, product.rows, rows_at_once):
                tile = tiles.zero_tile(rows_at_once, streams, dtype, width)
                yield tile, top, opened
                for i, cells in enumerate(tile):
                    for column, cell in zip(columns, cells, strict=True):
                        place = dots[top + i, column * width]
                        place.store(place.load(Lanes(width)) + cell.value)

    def add_chunk(span: Span, live: LiveRanges) -> None:
        pack_a(span[0], live)
        for tile, top, lines in tiles_of(span):
            for step in steps(lines, live, MAX_STEP_VECTORS):
                add_step(tile, packed_a[top:, -span[0] :], lines, step)

    def add_factored_chunk(span: Span, live: LiveRanges, factored: FactoredDots) -> None:
        is_safe = factoring.is_safe(product.a, product.rows, span, dtype, width)
        with when(is_safe):
            for row, source in _rows_of_a(product, rows_at_once):
                factored.pack(row, source)
        with when(~is_safe):
            pack_a(span[0], live)
        for tile, top, lines in tiles_of(span):
            with when(is_safe):
                for step in steps(lines, live, MAX_STEP_VECTORS):
                    factored.add_step(tile, lines, step)
            with when(~is_safe):  # rare, so its steps are short and quick to compile
                for step in steps(lines, live, 2):
                    add_step(tile, packed_a[top:, -span[0] :], lines, step)

    with when(product.out_flags(0, 0).is_live):
        for chunk in loop(0, product.depth, chunk_depth):
            span = chunk, smaller(chunk + chunk_depth, product.depth)
            live = LiveRanges(span, max_depth, block_size, flags, product.only_selects)
            if encoding and factoring.pays(current().target, encoding.bits, dtype, rows_at_once):
                factored = FactoredDots(encoding, dtype, width, span, max_depth)
                add_factored_chunk(span, live, factored)
            else:
                add_chunk(span, live)

    sums = scratch(dtype, max_columns)
    for row in loop(0, product.rows):
        for left in loop(0, product.columns, width):
            square = [dots[row, (left + j) * width].load(Lanes(width)) for j in range(width)]
            sums[left].store(sum_each(square))
        product.finish_row(row, sums)


@kernel
def gemv_axpy(
    item: Value,
    grid: Sequence[Value],
    rectangle: Sequence[Value],
    arguments: Sequence[Any],
    *,
    setting: Setting,
    rows_at_once: int,
) -> None:
    """The outputs gather multiples of the contiguous rows of `b`, several rows at a time."""
    product = Product(item, grid, rectangle, arguments, setting)
    with product.unless_empty():
        _multiply_by_rows(product, setting, rows_at_once)


def _multiply_by_rows(product: Product, setting: Setting, rows_at_once: int) -> None:
    dtype, width, block_size, *_ = setting
    b, max_rows = streams_of(product.b, dtype, width), round_up(MAX_ROWS, rows_at_once)
    row_length = padded(_AXPY_MAX_COLUMNS, dtype)
    sums, totals = (scratch(dtype, max_rows, row_length) for _ in range(2))
    packed_a = scratch(dtype, max_rows, padded(_AXPY_CHUNK_DEPTH, dtype))
    columns = round_up(product.columns, 2 * width)
    _fill_with_zeros(totals, product.rows, columns, width)
    # Half the registers hold sums.
    step_vectors = 4 if 8 * rows_at_once <= current().target.vector_registers else 2

    def add_rows(
        a: Tensor, lines: Streams, first: Value, count: Value, live: LiveRanges, sums: Tensor
    ) -> None:
        for start, stop in live:
            flags = product.a_flags(0, first) + product.b_flags(first, start)
            for step in b.steps(start, stop, step_vectors):
                tile = tiles.zero_tile(rows_at_once, step.lanes.width // width, dtype, width)
                for k in loop(0, count):
                    lines.prefetch(k + _AXPY_STREAMS, step, level=2)
                    right = [flags.scale(half) for half in lines.load(k, step)]
                    left = (a[i, k].load() for i in range(rows_at_once))
                    tiles.add_outer_product(tile, left, right)
                for place, cell in tiles.cells(tile, sums[:, step.position :]):
                    place.store(place.load(Lanes(width)) + cell.value)

    def add_block(first: Value, stop: Value) -> None:
        def flags(column: Value) -> Flags:
            return product.b_flags(first, column) + product.out_flags(0, column)

        live = LiveRanges(
            (0, product.columns), _AXPY_MAX_COLUMNS, block_size, flags, product.only_selects
        )
        for row, source in _rows_of_a(product, rows_at_once):
            for k, lanes in vectors(first, stop, width):
                packed_a[row, k - first].store(source[k].load(lanes))
        for k in loop(first, stop, _AXPY_STREAMS):
            count, room = smaller(_AXPY_STREAMS, stop - k), (_AXPY_STREAMS, _AXPY_MAX_COLUMNS)
            [lines] = b.opened([b.from_row(k)], count, (0, product.columns), room)
            for top in loop(0, product.rows, rows_at_once):
                add_rows(packed_a[top:, k - first :], lines, k, count, live, sums[top:])

    block_depth = block_size or _AXPY_CHUNK_DEPTH
    for chunk in loop(0, product.depth, _AXPY_CHUNK_DEPTH):
        _fill_with_zeros(sums, round_up(product.rows, rows_at_once), columns, width)
        for first in loop(chunk, smaller(chunk + _AXPY_CHUNK_DEPTH, product.depth), block_depth):
            with when(product.a_flags(0, first).is_live):
                add_block(first, smaller(first + block_depth, product.depth))
        for row in loop(0, product.rows):
            for column in loop(0, columns, 2 * width):
                halves = [sums[row, column + at].load(Lanes(width)) for at in (0, width)]
                total = totals[row, column]
                total.store(total.load(Lanes(2 * width)) + b.pairs.join(*halves))

    for row in loop(0, product.rows):
        product.finish_row(row, totals[row])
