"""`python ranks.py 3,2x2 DIRECTORY [pytest's options]` runs `on_ranks/` on such meshes.

The ranks meet through a file in the directory, where each leaves its log, and talk over loopback.
"""

import datetime
import gc
import math
import multiprocessing
import os
import sys
from pathlib import Path

os.environ.update(
    GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    OMP_NUM_THREADS="1",
    PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
    STEELKIT_NUM_THREADS="1",
)

# Loaded before the fork, so that the ranks do not each pay for it.
import pytest
import torch._dynamo
import torch.distributed as dist
import torch.distributed.tensor.debug
import torch.distributed.tensor.experimental  # noqa: F401
from torch.distributed.device_mesh import init_device_mesh

from steelkit._backends.simd import compiler

TESTS = sorted(Path(__file__).parent.glob("on_ranks/[!_]*.py"))
PATIENCE = datetime.timedelta(seconds=120)  # with a rank that is compiling on a busy machine


def run_rank(rank, shape, prefix, options):
    log = os.open(f"{prefix}-rank-{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    dist.init_process_group("gloo", f"file://{prefix}", PATIENCE, math.prod(shape), rank)
    made = init_device_mesh("cpu", shape)

    class Fixtures:
        @pytest.fixture
        def mesh(self):
            return made

    # After a failure the ranks may be out of step, so they stop at the first.
    fixed = ["-xq", "--noconftest", "-p", "no:cacheprovider", "-p", "on_ranks", "-W", "ignore"]
    status = pytest.main([*fixed, *options, *TESTS], [Fixtures()])
    if status == pytest.ExitCode.OK:
        dist.barrier()
        dist.destroy_process_group()
    sys.exit(status)


def passes(mesh, directory, options):
    shape = tuple(map(int, mesh.split("x")))
    arguments = shape, Path(directory, f"mesh-{mesh}").resolve(), options
    start = multiprocessing.get_context("fork").Process
    ranks = [start(target=run_rank, args=(rank, *arguments)) for rank in range(math.prod(shape))]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    return not any(rank.exitcode for rank in ranks)


if __name__ == "__main__":
    gc.freeze()  # or each rank's collections go through, and so copy, all that is loaded
    # One rank compiles a kernel, and the others then find it in the cache.
    compiler.lock = multiprocessing.get_context("fork").RLock()
    meshes, directory, *options = sys.argv[1:]
    sys.exit(not all(passes(mesh, directory, options) for mesh in meshes.split(",")))
