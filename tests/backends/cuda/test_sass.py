"""ptxas slows a whole kernel down, with no error, if any part of it is short of registers."""

import subprocess

import pytest
from support.backends import swept
from support.cuda_plans import H100, backward_plan_of, bf16, e4m3, f32, plan_of, u32
from triton import knobs

import steelkit as sk
from steelkit._backends.cuda import compiler
from steelkit._backends.cuda.variants import variant_of


def machine_code(launch, folder):
    cubin = folder / "kernel.cubin"
    cubin.write_bytes(compiler.compile_variant(variant_of(launch), H100).binary.cubin)
    return subprocess.check_output([knobs.nvidia.cuobjdump.path, "-sass", cubin], text=True)


def test_a_few_tokens_times_4_bit_weights_do_not_spill(tmp_path):
    """Two programs share an SM, so each has few registers."""
    weights = u32(14336, 512), bf16(14336, 64), bf16(14336, 64)
    launch = plan_of(H100, sk.quantized_matmul, bf16(1, 4096), *weights).launches[1]
    code = machine_code(launch, tmp_path)
    assert "HGMMA" in code
    assert "LDL" not in code


@pytest.mark.sweep
@pytest.mark.parametrize("scales", [[(4096, 32), (32, 32)], [(4096, 1), (1, 4096)]], ids=str)
def test_the_scales_of_float8_do_not_spill(tmp_path, scales):
    """The sums and one part of them leave 40 registers."""
    a, (of_a, of_b) = e4m3(4096, 4096), scales
    [launch] = plan_of(H100, sk.scaled_mm, a, a.T, f32(*of_a), f32(*of_b)).launches
    assert "LDL" not in machine_code(launch, tmp_path)


def test_choosing_a_width_does_not_serialise_the_products(tmp_path):
    [launch] = plan_of(H100, sk.matmul, bf16(1536, 1536), bf16(1536, 1536)).launches
    code = machine_code(launch, tmp_path)
    assert "HGMMA.64x144x16" in code
    assert 8 * code.count("WARPGROUP.DEPBAR") < code.count("HGMMA")


@pytest.mark.parametrize("head_dim", [128, swept(64), swept(256)])
def test_the_careful_path_does_not_slow_the_mainloop(tmp_path, head_dim):
    q = bf16(4, 16, 4096, head_dim)
    [launch] = plan_of(H100, sk.scaled_dot_product_attention, q, q, q).launches
    code = machine_code(launch, tmp_path)

    # Serialised products have a wait each.
    assert 0 < 2 * code.count("WARPGROUP.DEPBAR") < code.count("HGMMA")
    # Once ptxas has given up uniform registers, it copies every address to one before each use.
    assert code.count("R2UR") < 200


def test_attentions_backward_does_not_serialise_its_products(tmp_path):
    """With heads of 128, both passes use nearly every register."""
    q = bf16(4, 16, 4096, 128)
    launches = backward_plan_of(H100, q, q, q, mask="causal").launches
    by_queries, by_keys = (x for x in launches if x.kernel.__name__ == "sm90_attention_gradients")
    assert by_queries.arguments["TRAITS"].holds_rows
    for launch in (by_queries, by_keys):
        code = machine_code(launch, tmp_path)
        assert 0 < 2 * code.count("WARPGROUP.DEPBAR") < code.count("HGMMA")
