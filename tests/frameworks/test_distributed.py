"""DTensors, in gloo processes that each run all the tests of `on_ranks/`."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.backends import swept

LIMIT = 280  # seconds, just short of pytest's own, so that the ranks are stopped and heard


@pytest.mark.parametrize("meshes", ["3,2x2", swept("2")])
def test_on_meshes(tmp_path, meshes):
    """One after another, so that they share PyTorch's import and their kernels."""
    command = [sys.executable, Path(__file__).with_name("ranks.py"), meshes, tmp_path]
    with subprocess.Popen(command, start_new_session=True) as launcher:
        try:
            launcher.wait(LIMIT)
        except BaseException:
            os.killpg(launcher.pid, signal.SIGKILL)
            raise
        finally:
            for log in sorted(tmp_path.glob("*.log")):
                print(f"{log.stem}:\n{log.read_text()}")
    assert launcher.returncode == 0


def test_plain_tensors_do_not_load_dtensor():
    program = (
        "import sys, torch, steelkit as sk\n"
        "sk.sum(torch.ones(2, requires_grad=True)).backward()\n"
        "sys.exit('torch.distributed.tensor' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
