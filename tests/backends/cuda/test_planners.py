"""What the planners promise, on each kind of GPU."""

import math
import operator

import pytest
import torch
from attention_variants import packed_documents
from support.cuda_plans import (
    A100,
    GPUS,
    H100,
    RTX_4090,
    backward_plan_of,
    bf16,
    f32,
    flags,
    i8,
    kernel_names,
    plan_of,
    plans_of,
    scratch_bytes,
    u32,
)

import steelkit as sk
from steelkit._backends.cuda import versions
from steelkit._backends.cuda.plan import Descriptor, leaves
from steelkit._backends.cuda.planners.attention.scatters import choose_limbs
from steelkit._backends.cuda.planners.folds.reduction import MAX_ITERATIONS
from steelkit._backends.cuda.variants import variant_of
from steelkit._ir.dtypes import DType

each_gpu = pytest.mark.parametrize("gpu", GPUS.values(), ids=GPUS)
attend = sk.scaled_dot_product_attention

SHAPES = [
    ((1 << 24,), 0),
    ((4096, 4096), 0),
    ((4096, 4096), 1),
    ((4093, 4099), 0),
    ((4093, 4099), 1),
    ((1 << 22, 3), 0),
    ((1 << 22, 3), 1),
    ((3, 1 << 22), 0),
    ((3, 1 << 22), 1),
    ((50, 3000, 101), 1),
]


def descriptors(launch):
    def has_one(argument):
        return any(isinstance(leaf, Descriptor) for _, leaf in leaves(argument))

    return {name for name, argument in launch.arguments.items() if has_one(argument)}


def variants(gpu, function, arrays):
    return {variant_of(each) for x in arrays for each in plan_of(gpu, function, x).launches}


@each_gpu
@pytest.mark.parametrize("function", [sk.sum, sk.cumsum])
@pytest.mark.parametrize(("shape", "axis"), SHAPES, ids=str)
def test_every_shape_fills_the_gpu_with_little_scratch(gpu, function, shape, axis):
    x = f32(*shape)
    plan = plan_of(gpu, function, x, axis)
    assert max(launch.programs for launch in plan.launches) >= 0.9 * gpu.sm_count
    is_unaligned_columns = function is sk.cumsum and axis < len(shape) - 1 and shape[-1] > 100
    assert (
        scratch_bytes(plan) <= (0.02 if is_unaligned_columns and shape[-1] % 4 else 0.01) * x.nbytes
    )


@each_gpu
@pytest.mark.parametrize(("shape", "axis"), SHAPES, ids=str)
def test_no_running_sum_is_long(gpu, shape, axis):
    launches = plan_of(gpu, sk.sum, f32(*shape), axis).launches
    assert len(launches) <= 3
    assert all(launch.arguments["iterations"] <= MAX_ITERATIONS for launch in launches)


@pytest.mark.parametrize(
    ("shape", "axis", "kernel"),
    [
        ((4096, 4096), 1, "sequential_scan"),
        ((1024, 16384), 0, "sequential_scan"),
        ((100,), 0, "sequential_scan"),
        ((1 << 24,), 0, "chained_scan"),
        ((1 << 22, 2), 0, "chained_scan"),
        ((4093, 4099), 0, "chained_scan"),
    ],
    ids=str,
)
def test_a_scan_is_one_pass(shape, axis, kernel):
    clearing = ["elementwise"] if kernel == "chained_scan" else []
    assert kernel_names(plan_of(H100, sk.cumsum, f32(*shape), axis)) == [*clearing, kernel]


def test_an_axis_too_long_for_two_levels_of_carry_is_not_walked():
    rows = f32(1, 1 << 24).expand(1024, -1)
    assert kernel_names(plan_of(H100, sk.cumsum, rows, 1))[-1] == "chained_scan"


@pytest.mark.parametrize("columns", [1, 2, 3, 4, 7, 16, 33, 64, 100, 1001])
@pytest.mark.parametrize("function", [sk.cumsum, sk.logcumsumexp])
def test_no_two_threads_wait_on_one_word(function, columns):
    [_, launch] = plan_of(H100, function, f32(100_000, columns), 0).launches
    assert launch.arguments["RADIX"] * launch.arguments["TILE"].kept >= 32 * launch.warps


@each_gpu
@pytest.mark.parametrize("function", [sk.sum, sk.cumsum, lambda x: sk.matmul(x, x)])
def test_lengths_share_a_handful_of_variants(gpu, function):
    arrays = (f32(length) for length in range(100_000, 130_000, 397))
    assert len(variants(gpu, function, arrays)) <= 9


@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (14336, 4096), (4096, 14336), (3072, 768)])
def test_one_weight_needs_few_kernels(n, k):
    weight, rows = bf16(n, k).T, [*range(1, 70, 4), 2, *range(70, 8193, 61)]
    assert len(variants(H100, lambda x: sk.matmul(x, weight), (bf16(m, k) for m in rows))) <= 8


@each_gpu
def test_a_growing_cache_of_keys_compiles_little(gpu):
    def decode(keys):
        return attend(bf16(1, 32, 1, 128), keys, keys, mask="causal")

    cache = bf16(1, 8, 20_000, 128)
    most = 5 if gpu is H100 else 4  # which loads only a long cache by TMA
    assert len(variants(gpu, decode, (cache[:, :, :n] for n in range(2, 20_000, 97)))) <= most


@pytest.mark.parametrize(("keys", "by_tma"), [(1000, set()), (20_000, {"k", "v"})])
def test_only_a_long_cache_is_worth_its_descriptors(keys, by_tma):
    cache = bf16(1, 8, keys, 128)
    launch = plan_of(H100, attend, bf16(1, 32, 1, 128), cache, cache).launches[0]
    assert descriptors(launch) == by_tma


@pytest.mark.parametrize(
    "call",
    [
        lambda f: sk.reduce(operator.add, f32(9, 9), 0.0, 1, prologue=f),
        lambda f: sk.scan(operator.add, f32(9, 9), 0.0, 1, epilogue=f),
        lambda f: sk.matmul(bf16(256, 256), bf16(256, 256), epilogue=f),
    ],
    ids=["reduce", "scan", "matmul"],
)
def test_a_power_is_not_contracted_where_that_would_spoil_it(call):
    def contracts(function):
        return variant_of(plan_of(H100, call, function).launches[0]).contracts

    assert contracts(lambda x: x * x + x)
    assert contracts(lambda x: x**x) == (versions.VERSION == (3, 6))


def test_a_variant_tells_alignments_and_unit_strides_apart():
    x = f32(8192)
    assert len(variants(H100, sk.cumsum, [x[:4096], x[1:4097], x[::2], x[4:4100]])) == 3


@pytest.mark.parametrize(("stride", "index_type"), [(1 << 20, "i32"), (1 << 30, "i64")])
def test_indices_are_wide_only_where_they_must_be(stride, index_type):
    rows = i8(2 * stride + 64).as_strided((3, 64), (stride, 1))
    [launch] = plan_of(H100, sk.cumsum, rows, 1).launches
    types = {kind for _, kind in leaves(variant_of(launch).signature)}
    assert types & {"i32", "i64"} == {index_type}


@each_gpu
def test_tma_is_for_large_products_on_gpus_that_have_it(gpu):
    large, small = (plan_of(gpu, sk.matmul, bf16(n, n), bf16(n, n).T) for n in (4096, 48))
    assert descriptors(*large.launches) == ({"a", "b", "outputs"} if gpu is H100 else set())
    assert descriptors(*small.launches) == set()


@each_gpu
def test_an_odd_operand_is_copied_only_if_it_is_read_often(gpu):
    weights = bf16(4097, 4097)
    square, skinny = (plan_of(gpu, sk.matmul, bf16(m, 4097), weights.T) for m in (4097, 8))
    assert kernel_names(square)[-2:] == ["elementwise", "gemm"]
    assert scratch_bytes(skinny) < weights.nbytes / 20


def test_rows_that_split_sectors_are_copied_only_for_tiles_bound_by_their_loads():
    x, y = bf16(5000, 5000), bf16(5000, 5000).T
    assert kernel_names(plan_of(H100, sk.matmul, x, y)) == ["sm90_gemm"]
    assert kernel_names(plan_of(H100, sk.matmul, x[:256], y)) == ["elementwise", "sm90_gemm"]


@pytest.mark.parametrize(
    ("masks", "cluster_m", "cluster_n"),
    [([], 2, 1), (["lhs"], 1, 2), (["rhs"], 2, 1), (["out"], 1, 1), (["lhs", "rhs"], 1, 1)],
)
def test_programs_form_clusters_only_if_they_take_the_same_steps(masks, cluster_m, cluster_n):
    x, options = bf16(8192, 8192), {f"mask_{name}": flags(64, 64) for name in masks}
    traits = (
        plan_of(H100, sk.block_masked_mm, x, x, 128, **options).launches[-1].arguments["TRAITS"]
    )
    assert (traits.cluster_m, traits.cluster_n) == (cluster_m, cluster_n)


@each_gpu
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1 << 24), (64, 64, 1 << 18), (16, 256, 1 << 16)])
def test_a_long_k_is_split_to_fill_the_gpu(gpu, m, n, k):
    plan = plan_of(gpu, sk.matmul, bf16(m, k), bf16(k, n))
    assert plan.launches[0].programs >= 0.9 * gpu.sm_count
    assert kernel_names(plan)[-1] == "reduce"


def test_a_batch_of_vectors_reads_its_shared_matrix_once():
    plan = plan_of(H100, sk.matmul, f32(2048, 2048), f32(100, 2048, 1))
    assert "gemm" in kernel_names(plan)


@pytest.mark.parametrize(
    ("gpu", "k", "precision", "expected"),
    [
        (A100, 512, "full", "tf32x3"),
        (H100, 8, "full", "ieee"),
        (RTX_4090, 512, "full", "ieee"),
        (RTX_4090, 512, "tf32", "tf32"),
    ],
)
def test_float32_is_coarse_only_on_request(gpu, k, precision, expected):
    plan = plan_of(gpu, sk.matmul, f32(64, k), f32(k, 64), precision=precision)
    assert plan.launches[0].arguments["ARITHMETIC"].precision == expected


@each_gpu
@pytest.mark.parametrize("block", [32, 64, 128])
@pytest.mark.parametrize("masks", [["lhs"], ["rhs"], ["out"], ["lhs", "rhs"]], ids="+".join)
def test_a_masked_tile_spans_no_blocks_that_a_mask_tells_apart(gpu, block, masks):
    x, blocks = bf16(2048, 2048), 2048 // block
    options = {f"mask_{name}": flags(blocks, blocks) for name in masks}
    lists, product = plan_of(gpu, sk.block_masked_mm, x, x, block, **options).launches
    tile = product.arguments["TILE"]
    *_, row_lists, column_lists = lists.arguments["list_shape"]
    assert tile.k <= block
    assert tile.m <= block or row_lists == 1
    assert tile.n <= block or column_lists == 1
    assert lists.programs == (blocks if masks in (["lhs"], ["rhs"]) else blocks**2)


@each_gpu
def test_decoding_folds_the_heads_and_splits_the_keys(gpu):
    keys = bf16(1, 8, 32768, 128)
    plan = plan_of(gpu, attend, bf16(1, 32, 1, 128), keys, keys)
    assert kernel_names(plan) == ["attention", "merge_splits"]
    assert plan.launches[0].arguments["layout"].packs == 8
    assert plan.launches[0].programs >= 0.9 * gpu.sm_count


@pytest.mark.parametrize(
    ("gpu", "tokens", "page_size", "kernels"),
    [
        (H100, 64, 1, ["sm90_gather_attention"]),
        (H100, 2111, 16, ["sm90_gather_attention", "sm90_attention"]),
        (H100, 2111, 5, ["sm90_gather_attention", "attention"]),
        (A100, 2111, 16, ["attention", "attention"]),
    ],
)
def test_a_ragged_batch_streams_its_short_sequences(gpu, tokens, page_size, kernels):
    q, pages = bf16(tokens, 32, 128), bf16(512, page_size, 8, 128)
    plan = plan_of(
        gpu, sk.varlen_attn, q, pages, pages, i8(65), seqused_k=i8(64), block_table=i8(64, 9)
    )
    launches = [launch for launch in plan.launches if "attention" in launch.name]
    assert [launch.kernel.__name__ for launch in launches] == kernels
    assert launches[0].arguments["stream"]
    assert launches[0].programs >= 0.9 * gpu.sm_count


@each_gpu
@pytest.mark.parametrize(
    ("mask", "batches", "queries"),
    [
        (flags(4096), 1, 1),
        (flags(4096, 4096), 1, 4096),
        (flags(2, 1, 1, 4096), 2, 1),
        (lambda b, h, i, j: j <= i, 1, 4096),
        (lambda b, h, i, j: j <= 100 * h, 16, 1),
    ],
)
def test_prefill_needs_a_byte_for_each_tile_of_the_mask(gpu, mask, batches, queries):
    x = bf16(2, 16, 4096, 128)
    plan = plan_of(gpu, attend, x, x, x, mask=mask)
    tile = plan.launches[-1].arguments["TILE"]
    span_bytes, links = 8, 2 * 16 * 4096 // tile.rows
    counter_bytes = 8 * (1 + links) * gpu.has_gluon
    rows_of_tiles = batches * math.ceil(queries / tile.rows)
    assert scratch_bytes(plan) == rows_of_tiles * (4096 // tile.keys + span_bytes) + counter_bytes


def test_new_lengths_need_a_handful_of_variants():
    variants = set()
    for length in (*range(1, 300, 7), *range(300, 70_000, 997)):
        x, documents = bf16(2, 8, length, 128), torch.empty(2, length, dtype=torch.int32)
        plan = plan_of(H100, attend, x, x, x, **packed_documents(documents))
        variants |= {variant_of(each) for each in plan.launches if "attention" in each.name}
    assert len(variants) <= 6


def test_a_large_product_never_takes_a_tile_that_l2_cannot_feed():
    for side in range(2560, 8192, 8):
        plan = plan_of(H100, sk.matmul, bf16(side, 4096), bf16(4096, side))
        tile = plan.launches[-1].arguments["TILE"]
        assert min(tile.m, tile.n) >= 128, side


@pytest.mark.parametrize("side", range(1024, 6000, 248))
def test_the_last_wave_of_a_square_product_is_not_nearly_empty(side):
    launch = plan_of(H100, sk.matmul, bf16(side, side), bf16(side, side)).launches[-1]
    waves = math.ceil(launch.arguments["schedule"].tiles / H100.sm_count)
    width = launch.arguments["width"]
    area = launch.arguments["TILE"].m * getattr(width, "value", width)
    assert launch.kernel.__name__ == "sm90_gemm"
    assert side**2 >= 0.7 * waves * H100.sm_count * area


def test_a_residual_comes_by_tma_and_a_bias_does_not():
    x, weights, operands = bf16(8192, 768), bf16(768, 3072), (bf16(3072), bf16(8192, 3072))
    plan = plan_of(
        H100, sk.matmul, x, weights, epilogue=lambda x, y, z: x + y + z, operands=operands
    )
    kinds = [isinstance(operand, Descriptor) for operand in plan.launches[0].arguments["operands"]]
    assert kinds == [False, True]


@pytest.mark.parametrize(
    ("shape", "options", "kernels"),
    [
        ((4, 16, 4001, 128), {}, ["sm90_attention"]),
        ((4, 16, 4001, 128), {"mask": "causal"}, ["elementwise", "sm90_attention"]),
        (
            (4, 16, 4001, 128),
            {"mask": flags(4001)},
            ["elementwise", "classify_tiles", "sm90_attention"],
        ),
        ((4, 16, 4001, 128), {"scale": -1.0}, ["sm90_attention"]),
        ((4, 16, 4001, 128), {"score_mod": lambda s, b, h, i, j: -s}, ["sm90_attention"]),
        ((1, 1, 4001, 128), {}, ["attention", "merge_splits"]),
    ],
)
def test_which_attention_the_gluon_kernel_takes(shape, options, kernels):
    x = bf16(*shape)
    plan = plan_of(H100, attend, x, x, x, **options)
    assert kernel_names(plan) == kernels
    assert (
        scratch_bytes(plan) <= 10 * x.nbytes * ("merge_splits" in kernels) + x.nbytes // 1000 + 64
    )


def backward_passes(plan):
    return [launch for launch in plan.launches if "gradients" in launch.name]


@pytest.mark.parametrize(
    ("x", "wanted", "kernels"),
    [
        (bf16(4, 16, 4001, 128), "qkv", ["sm90_attention_gradients"] * 2),
        (bf16(4, 4001, 16, 64).transpose(1, 2), "q", ["sm90_attention_gradients"]),
        (bf16(4, 16, 128, 4001).mT, "k", ["sm90_attention_gradients"]),
        (bf16(4, 16, 4001, 256), "qkv", ["attention_gradients"] * 2),
        (bf16(4, 16, 4001, 60), "v", ["attention_gradients"]),
        (f32(4, 16, 4001, 64), "q", ["attention_gradients"]),
    ],
)
def test_which_backward_passes_the_gluon_kernel_takes(x, wanted, kernels):
    plan = backward_plan_of(H100, x, x, x, wanted, mask="causal")
    assert [launch.kernel.__name__ for launch in backward_passes(plan)] == kernels


@each_gpu
def test_the_backward_pass_needs_no_memory_but_its_counters_and_marks(gpu):
    q, keys = bf16(1, 32, 32768, 128), bf16(1, 8, 32768, 128)
    marks = (32 + 8) * 32768 // 16 * gpu.has_gluon
    assert scratch_bytes(backward_plan_of(gpu, q, keys, keys, mask="causal")) <= 16 + marks


@each_gpu
def test_one_key_head_keeps_every_sm_busy(gpu):
    q, keys = bf16(1, 32, 2048, 128), bf16(1, 1, 2048, 128)
    plan = backward_plan_of(gpu, q, keys, keys, "kv", mask="causal")
    assert kernel_names(plan)[-2:] == ["reduce", "reduce"]
    assert backward_passes(plan)[0].programs >= gpu.sm_count


def test_new_lengths_need_a_handful_of_backward_variants():
    found = set()
    for length in (*range(1, 300, 23), *range(300, 70_000, 4999)):
        x = bf16(2, 8, length, 128)
        found |= {*map(variant_of, backward_passes(backward_plan_of(H100, x, x, x, mask="causal")))}
    assert len(found) <= 8


@pytest.mark.parametrize(
    ("score_mod", "by_distance"),
    [
        (lambda s, b, h, i, j, table: s + table[h, abs(j - i) // 8] * j, True),
        (lambda s, b, h, i, j, table: s + table[j % 2, j - i], False),
        (lambda s, b, h, i, j, table: s + table[h, 0] * (j - i), False),
    ],
)
def test_a_scatter_sums_diagonals_only_if_its_indices_allow(score_mod, by_distance):
    x, table = bf16(1, 2, 256, 64), f32(2, 99).requires_grad_()
    plan = backward_plan_of(H100, x, x, x, "", score_mod=score_mod, operands=(table,))
    [read] = backward_passes(plan)[0].arguments["READS"]
    assert read.by_distance == by_distance


def test_the_gradient_of_a_whole_mask_takes_one_limb():
    x, mask = bf16(4, 8, 4096, 64), f32(8, 4096, 4096).requires_grad_()
    plan = backward_plan_of(H100, x, x, x, "", mask=mask)
    assert scratch_bytes(plan) <= 3.01 * mask.nbytes


@pytest.mark.parametrize(("dtype", "precision"), [(DType.float32, 24), (DType.float64, 53)])
def test_limbs_neither_overflow_nor_lose_an_ulp(dtype, precision):
    for terms in (1 << bits for bits in range(60)):
        count, bits = choose_limbs(terms, dtype)
        assert terms * (2 ** (bits + 1) - 1) < 2**63
        assert terms * 2.0 ** (-count * bits) <= 2.0**-precision


def test_more_programs_than_a_grid_holds_are_refused():
    """Cut to 32 bits, their number would be 1, and the other results would never be written."""
    x = bf16(1, 1, 1, 1).expand((1 << 32) + 1, 1, 1, 1)
    with pytest.raises(ValueError, match="would need 4294967297 programs"):
        plan_of(H100, attend, x, x, x)


def test_a_newer_triton_than_is_known_gets_the_portable_kernels(monkeypatch):
    monkeypatch.setattr(versions, "VERSION", (99, 0))
    with pytest.warns(UserWarning, match="untested with Triton"):
        assert not versions.knows_gluon.__wrapped__()


@each_gpu
@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize("m", [1, 50, 1000])
def test_quantized_weights_are_never_copied(gpu, bits, m):
    x, words, scales = bf16(m, 8192), u32(28600, 256 * bits), bf16(28600, 128)
    plan = plan_of(gpu, sk.quantized_matmul, x, words, scales, scales, bits=bits)
    assert ("sm90_gemm" in kernel_names(plan)) == gpu.has_gluon
    assert scratch_bytes(plan) <= x.nbytes + words.nbytes / 8


@each_gpu
def test_sorted_tokens_are_multiplied_in_place(gpu):
    tokens, experts = bf16(16384, 1, 2048), bf16(32, 2048, 2048).mT
    plans = plans_of(gpu, sk.gather_mm, tokens, experts, None, i8(16384), sorted_indices=True)
    product = "sm90_gemm" if gpu.has_gluon else "gemm"
    names = [["clear_bounds", "find_bounds"], ["list_segments", product, "poison"]]
    assert [*map(kernel_names, plans)] == names
    assert sum(map(scratch_bytes, plans)) < 8 << 10


@each_gpu
@pytest.mark.parametrize("side", [3, 4])
def test_unused_experts_take_no_programs_or_scratch(gpu, side):
    plans = plans_of(gpu, sk.gather_mm, f32(300, 1, side), f32(10**6, side, side), None, u32(300))
    assert max(launch.programs for plan in plans for launch in plan.launches) < 400
    assert sum(map(scratch_bytes, plans)) < 32 << 10


@each_gpu
@pytest.mark.parametrize(("tokens", "count"), [(2, 8), (8, 128), (4096, 32)])
def test_quantized_experts_fill_the_gpu_and_are_never_copied(gpu, tokens, count):
    x, words, scales = bf16(tokens, 1, 4096), u32(count, 1024, 512), bf16(count, 1024, 64)
    arguments = x, words, scales, scales, None, i8(tokens)
    *_, plan = plans_of(gpu, sk.gather_qmm, *arguments, sorted_indices=True)
    [product] = [launch for launch in plan.launches if "gemm" in launch.name]
    assert product.name.startswith("sm90_gemm") == gpu.has_gluon
    assert product.programs >= 0.9 * gpu.sm_count
    assert scratch_bytes(plan) <= x.nbytes + words.nbytes / 16


def test_the_keys_of_many_tokens_are_compared_side_by_side():
    """One program would take a tenth as long as the product."""
    tokens, experts = bf16(16384, 1, 2048), bf16(32, 2048, 2048).mT
    plan, _ = plans_of(H100, sk.gather_mm, tokens, experts, None, i8(16384), sorted_indices=True)
    assert plan.launches[-1].programs >= 32
