"""ptxas slows a whole kernel down, with no error, if any part of it is short of registers."""

import subprocess

import pytest
from support.backends import swept
from support.cuda_plans import H100, bf16, plan_of
from triton import knobs

import steelkit as sk
from steelkit._backends.cuda import compiler
from steelkit._backends.cuda.variants import variant_of


@pytest.mark.parametrize("head_dim", [128, swept(64), swept(256)])
def test_the_careful_path_does_not_slow_the_mainloop(tmp_path, head_dim):
    q = bf16(4, 16, 4096, head_dim)
    [launch] = plan_of(H100, sk.scaled_dot_product_attention, q, q, q).launches
    cubin = tmp_path / "kernel.cubin"
    cubin.write_bytes(compiler.compile_variant(variant_of(launch), H100).binary.cubin)
    code = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-sass", cubin], text=True)

    # Serialised products have a wait each.
    assert 0 < 2 * code.count("WARPGROUP.DEPBAR") < code.count("HGMMA")
    # Once ptxas has given up uniform registers, it copies every address to one before each use.
    assert code.count("R2UR") < 200
