"""Plans for the attention that `sm90_gather_attention` takes, and its tile rules."""

from steelkit._backends.cuda.hardware import BARRIER_BYTES, WARPGROUP_ROWS, Hardware
from steelkit._backends.cuda.plan import Launch, Plan
from steelkit._backends.cuda.planners.attention import arguments as shared
from steelkit._backends.cuda.planners.attention import merges, sequences
from steelkit._backends.cuda.planners.attention.arguments import ROW_AXES
from steelkit._backends.cuda.planners.attention.block_mask import plan_block_mask
from steelkit._backends.cuda.planners.attention.sequences import Selection
from steelkit._backends.cuda.planners.attention.sm90_forward import MAX_HEAD_DIM
from steelkit._backends.cuda.planners.operands import dtype_names, is_vectorised, strided
from steelkit._backends.cuda.sm90.traits import SLAB_COLUMNS, GatherTraits, start_registers
from steelkit._integers import ceil_div
from steelkit._ir.problems import AttentionProblem

_ROWS, _KEYS, _SLAB = WARPGROUP_ROWS, 64, SLAB_COLUMNS.value
_SLABS_OF_ADDER, _MOST_ADDERS = 4, 2
_MOST_SLABS = 9  # shared memory holds that many of the queries, and two blocks
_NARROW_SLABS = 2  # up to so many, latency bounds a program, and two share an SM
_LEAST_WAVES = 3  # of equal tiles; fewer are better streamed
_MOST_IDLE_SHARE = 1 / 16  # of the SMs, for the sake of pieces that end where tiles do
_MOST_START_REGISTERS = 128


def can_take(problem: AttentionProblem, selection: Selection, hardware: Hardware) -> bool:
    q, k, v = inputs = problem.q, problem.k, problem.v
    is_wide = max(q.shape[3], v.shape[3]) > MAX_HEAD_DIM
    return (
        hardware.has_gluon
        and (is_wide or selection.is_streamed)
        and q.dtype.is_half
        and k.dtype is v.dtype
        and (k.dtype is q.dtype or (k.dtype.is_float8 and not is_wide))
        and all(x.shape[3] % _SLAB == 0 and is_vectorised(x) for x in (*inputs, problem.out))
        and v.shape[3] <= _MOST_ADDERS * _SLABS_OF_ADDER * _SLAB
        and q.shape[3] <= _MOST_SLABS * _SLAB
    )


def _traits(problem: AttentionProblem, hardware: Hardware) -> tuple[GatherTraits, int]:
    """With the number of programs that share an SM."""
    k, v, float8 = problem.k, problem.v, problem.k.dtype if problem.k.dtype.is_float8 else None
    key_slabs, value_slabs = (int(x.shape[3]) // _SLAB for x in (k, v))
    slabs, half_bytes = max(key_slabs, value_slabs), problem.q.dtype.itemsize
    residents = query_stages = 2 if slabs <= _NARROW_SLABS else 1
    # The weights, and the queries. Keys and values take the slots in turn, so those come in pairs.
    fixed = _ROWS * (_KEYS + query_stages * key_slabs * _SLAB) * half_bytes
    room = hardware.shared_bytes // residents - 2 * BARRIER_BYTES - fixed
    pairs_of_bytes = room // (2 * _KEYS * slabs * _SLAB)
    adders = ceil_div(value_slabs, _SLABS_OF_ADDER)
    # Sums, weights and 32 more. With fewer, ptxas serialises the products.
    of_adder = (ceil_div(value_slabs, adders) * _SLAB + _KEYS // 2) // 2 + 32
    of_producer, of_converter = (48, 72) if residents == 1 else (24 if float8 else 32, 40)
    traits = GatherTraits(
        _KEYS,
        key_slabs,
        value_slabs,
        query_stages,
        stages=2 if float8 else 2 * (pairs_of_bytes // half_bytes),
        float8=float8,
        float8_stages=2 * (pairs_of_bytes - half_bytes) if float8 else 0,
        adders=adders,
        registers=(of_producer, *[of_adder] * adders, *[of_converter] * bool(float8)),
        may_share=not float8 and value_slabs <= key_slabs and k.strides == v.strides,
    )
    return traits, residents


def _in_whole_tiles(shares: int, tiles: int) -> int:
    """Equal tiles have the fewest pieces if each has a whole number of shares."""
    idle = shares % tiles
    return shares - idle if idle <= shares * _MOST_IDLE_SHARE else shares


def plan_attention(plan: Plan, problem: AttentionProblem, selection: Selection) -> None:
    from steelkit._backends.cuda.sm90.gather_attention.kernel import sm90_gather_attention

    heads, sm_count = problem.q.shape[1], plan.hardware.sm_count
    # A larger group is several packs, whose programs read the same keys at the same time.
    group = int(problem.group)
    packed_heads = next(x for x in range(min(group, _ROWS), 0, -1) if group % x == 0)
    packs, usual_rows = heads // packed_heads, selection.usual_queries * packed_heads
    in_l2 = ceil_div(shared.heads_in_l2(problem), packed_heads)
    order = sequences.tile_order(problem, selection, packs, packed_heads, _ROWS, in_l2)
    is_even = not shared.hides_keys(problem) or problem.q.shape[2] <= _ROWS
    has_few_tiles = order.tiles < (_LEAST_WAVES if is_even else 1) * sm_count
    is_streamed = selection.is_streamed or (problem.sequences is None and has_few_tiles)
    (traits, residents), stream, partial = _traits(problem, plan.hardware), None, None
    if selection.is_streamed and shared.may_wait_late(problem):
        traits = traits._replace(waits_late=True)
        selection = selection._replace(least_share_keys=traits.keys)
    if is_streamed:
        shares = residents * sm_count // packs
        if problem.sequences is None:
            shares = _in_whole_tiles(shares, order.tiles // packs)
            problem, selection = sequences.as_listed(problem), selection._replace(start_keys=0)
        stream = sequences.stream_of(selection, shares, traits.keys)
    layout = sequences.plan_layout(plan, problem, selection, packed_heads, _ROWS, traits.keys)
    if stream:
        partial = merges.slots_for(plan, problem, layout, stream, _ROWS)

    arguments = {
        **{name: strided(getattr(problem, name), ROW_AXES, 1) for name in ("q", "k", "v", "out")},
        "block_mask": plan_block_mask(plan, problem, layout, packed_heads, _ROWS, traits.keys),
        "extras": shared.extras(problem, layout),
        "partial": partial,
        "layout": layout,
        "rules": shared.rules(problem),
        "unit": shared.unit(problem),
        "order": order,
        "stream": stream,
        "TRAITS": traits,
        "FUNCTIONS": shared.functions(problem),
    }
    sizes = "x".join(str(int(x.shape[3])) for x in (problem.k, problem.v))
    plan.launches.append(
        Launch(
            sm90_gather_attention,
            f"{dtype_names([problem.q, problem.k])}_{sizes}",
            stream.shares * packs if stream else order.tiles,
            arguments,
            registers=min(
                start_registers(residents, 1 + len(traits.registers)), _MOST_START_REGISTERS
            ),
            contracts=False,
            reads_early=shared.slots_of(layout) if traits.waits_late else (),
        )
    )
    if stream and partial:
        merges.plan_merge_of_pieces(plan, problem, partial, layout, stream, _ROWS, usual_rows)
