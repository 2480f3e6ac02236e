"""Attention's forward pass for a tile of 64 packed rows: for decoding, and for heads of over 256.

Its warpgroups are the stages of a pipeline, which runs on from one piece of work to the next:

- the *producer* gathers blocks of keys and values row by row, so pages may have any size. If the
  values are the keys' first columns, as in MLA, it copies them only once;
- a *converter* turns float8 blocks into halves;
- the *scorer* multiplies the queries by the keys, and passes the softmax's weights on;
- one or two *adders* multiply those by the values, each for its share of the columns.

Blocks are kept as *slabs* of 64 columns, so a head may be any multiple of that.

Bound by reading the keys and values; with many rows for each, by the tensor cores' operands.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from steelkit._backends.cuda.portable.attention.scores import ScoreFunctions
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels
from steelkit._backends.cuda.sm90.gather_attention.adders import add
from steelkit._backends.cuda.sm90.gather_attention.producers import convert, produce
from steelkit._backends.cuda.sm90.gather_attention.scorer import score
from steelkit._backends.cuda.sm90.gather_attention.work import PIECE_FIELDS, PIPELINES, ROWS, Work
from steelkit._backends.cuda.sm90.pipelines import keep_pipeline, make_pipeline
from steelkit._backends.cuda.sm90.tile_scheduler import make_work_queue
from steelkit._backends.cuda.sm90.traits import (
    SLAB_COLUMNS,
    WARPGROUP_WARPS,
    GatherTraits,
)


@gluon.jit
def sm90_gather_attention(
    q,
    k,
    v,
    block_mask,
    out,
    extras,
    partial,
    layout,
    rules,
    unit,
    order,
    stream,
    TRAITS: GatherTraits,
    FUNCTIONS: ScoreFunctions,
):
    DTYPE: gl.constexpr = q.base.dtype.element_ty
    CONVERTS: gl.constexpr = TRAITS.float8 is not None
    ADDING: gl.constexpr = TRAITS.adders * WARPGROUP_WARPS
    SLABS: gl.constexpr = max(TRAITS.key_slabs, TRAITS.value_slabs)
    halves = _buffers(SLABS, TRAITS.stages, TRAITS.keys, SLAB_COLUMNS, DTYPE)
    blocks = make_pipeline(halves, ADDING, WARPGROUP_WARPS)
    if CONVERTS:
        narrow = _buffers(SLABS, TRAITS.float8_stages, TRAITS.keys, SLAB_COLUMNS, gl.uint8)
        copies = make_pipeline(narrow, WARPGROUP_WARPS, WARPGROUP_WARPS)
    else:
        copies = blocks
    queries = _buffers(TRAITS.key_slabs, TRAITS.query_stages, ROWS, SLAB_COLUMNS, DTYPE)
    factors = gl.allocate_shared_memory(
        gl.float32, [1, ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0])
    )
    shares = (k.base.to(gl.int64) == v.base.to(gl.int64)) & TRAITS.may_share
    work = Work(
        make_work_queue(PIECE_FIELDS, ADDING + (1 + CONVERTS) * WARPGROUP_WARPS, WARPGROUP_WARPS),
        make_pipeline(queries, WARPGROUP_WARPS, WARPGROUP_WARPS),
        copies,
        blocks,
        make_pipeline(
            _buffers(1, 1, ROWS, TRAITS.keys, DTYPE) + (factors,), ADDING, WARPGROUP_WARPS
        ),
        gl.where(shares, 1, 2),
        (q, k, v),
        out,
        extras,
        partial,
        layout,
        rules,
        unit.to(gl.float32),
    )
    if not TRAITS.waits_late:
        follow_earlier_kernels()
    if CONVERTS or TRAITS.adders > 1:
        gl.warp_specialize(
            [
                (score, (work, block_mask, TRAITS, FUNCTIONS)),
                (produce, (work, block_mask, order, stream, TRAITS)),
                (add, (work, block_mask, TRAITS, FUNCTIONS, gl.constexpr(0))),
                (_convert_or_add, (work, block_mask, TRAITS, FUNCTIONS)),
            ],
            worker_num_warps=[4, 4, 4],
            worker_num_regs=TRAITS.registers,
        )
    else:
        gl.warp_specialize(
            [
                (score, (work, block_mask, TRAITS, FUNCTIONS)),
                (produce, (work, block_mask, order, stream, TRAITS)),
                (add, (work, block_mask, TRAITS, FUNCTIONS, gl.constexpr(0))),
            ],
            worker_num_warps=[4, 4],
            worker_num_regs=TRAITS.registers,
        )
    for number in gl.static_range(PIPELINES):
        keep_pipeline(work[number])


@gluon.jit
def _convert_or_add(work, block_mask, TRAITS: GatherTraits, FUNCTIONS: ScoreFunctions):
    if TRAITS.float8 is None:
        add(work, block_mask, TRAITS, FUNCTIONS, 1)
    else:
        convert(work, block_mask, TRAITS)


@gluon.jit
def _buffers(
    COUNT: gl.constexpr,
    STAGES: gl.constexpr,
    HEIGHT: gl.constexpr,
    WIDTH: gl.constexpr,
    DTYPE: gl.constexpr,
):
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for([HEIGHT, WIDTH], DTYPE)
    buffers = ()
    for _ in gl.static_range(COUNT):
        buffers += (gl.allocate_shared_memory(DTYPE, [STAGES, HEIGHT, WIDTH], LAYOUT),)
    return buffers
