"""Which launches a compiled program gets, and which of them may overlap. No GPU is needed."""

import pytest
from support.backends import swept
from support.cuda_plans import A100, H100, bf16, decoder_plan, f32, program_plan_of, u32

import steelkit as sk
from steelkit._backends.cuda import compiler
from steelkit._backends.cuda.variants import variant_of


def parts_of(plan):
    """The kernels of each launch."""
    kernels = (each.arguments.get("KERNELS", [each.kernel]) for each in plan.launches)
    return [[kernel.__name__ for kernel in parts] for parts in kernels]


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("is_joined", [False, True])
def test_a_layer_of_one_row_is_six_launches(is_joined, is_packed):
    parts = parts_of(decoder_plan(H100, 1, is_joined, is_packed))
    attention = [["gemv", "gemv", "gemv", "fill_ends"], ["attention"], ["merge_pieces"]]
    assert parts[-12:] == 2 * [*attention, ["gemv"], ["gemv"], ["gemv"]]


@pytest.mark.parametrize("count", [1, 32])
def test_the_layers_share_a_sequence_table(count):
    assert parts_of(decoder_plan(H100, count)).count(["list_sequences"]) == 1


def test_a_table_is_made_again_once_its_lengths_have_been_written():
    def twice(q, keys, lengths):
        q = sk.scaled_dot_product_attention(q, keys, keys, key_lengths=lengths)
        lengths += 1
        return sk.scaled_dot_product_attention(q, keys, keys, key_lengths=lengths)

    plan = program_plan_of(H100, twice, bf16(1, 4, 1, 64), bf16(1, 4, 99, 64), u32(1))
    assert parts_of(plan).count(["list_sequences"]) == 2
    assert not any(x.starts_early for x in plan.launches if x.kernel.__name__ == "attention")


def test_a_weight_is_not_loaded_while_it_is_being_written():
    def product(x, w, other):
        return sk.cumsum(x @ other.T, 1) @ sk.cumsum(w, 0).T

    def late(x, w, other):
        made = sk.cumsum(w, 0)
        return sk.cumsum(x @ other.T, 1) @ made.T

    given = bf16(1, 256), bf16(256, 256), bf16(256, 256)
    for function, starts_early in (product, False), (late, True):
        launches = program_plan_of(H100, function, *given).launches
        assert not launches[0].starts_early  # nothing is known of what came before the program
        assert launches[-1].starts_early == starts_early


def test_a_weight_is_never_read_twice():
    def outer(x, w):
        y = x @ w.T
        return y * y.T

    assert parts_of(program_plan_of(H100, outer, bf16(1, 256), bf16(64, 256))) == [
        ["gemv"],
        ["elementwise"],
    ]


@pytest.mark.parametrize(("is_aliased", "launches"), [(False, 1), (True, 2)])
def test_writes_are_side_by_side_unless_they_may_overlap(is_aliased, launches):
    def write(x, y, first, second):
        first[...] = x
        second[...] = y

    whole = f32(100)
    targets = whole[:50], whole[40:90] if is_aliased else whole[50:]
    assert len(program_plan_of(H100, write, f32(50), f32(50), *targets).launches) == launches


def test_products_of_a_few_rows_run_side_by_side():
    def gated(x, gate, up):
        return (x @ gate.T) * (x @ up.T)

    plan = program_plan_of(H100, gated, bf16(32, 1024), *(bf16(2048, 1024) for _ in range(2)))
    assert parts_of(plan) == [["gemm", "gemm"], ["elementwise"]]


@pytest.mark.parametrize(
    ("hardware", "options"),
    [
        (H100, {"width": 256}),
        swept(H100, {"is_packed": True}),
        swept(H100, {"count": 32}),
        swept(A100, {"is_packed": True}),
    ],
)
def test_a_decoder_compiles(hardware, options):
    for variant in {*map(variant_of, decoder_plan(hardware, **options).launches)}:
        compiler.compile_variant(variant, hardware)
