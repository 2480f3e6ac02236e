"""Programs that run in processes of their own."""

import os
import subprocess
import sys
import textwrap

PRELUDE = "import numpy as np, steelkit as sk\n"
SUM = "assert sk.sum(np.arange(5.0)) == 10"

# Large enough to be shared among threads.
THREADED_CALLS = """
def check(convert=np.asarray):
    x = convert(np.ones((1500, 500), np.float32))
    q = x[None, None, :, :64]
    assert (np.asarray(sk.matmul(x.T, x)) == 1500).all()
    assert (np.asarray(sk.cumsum(x, 0))[-1] == 1500).all()
    assert np.asarray(sk.sum(x)) == 750000
    assert np.allclose(np.asarray(sk.scaled_dot_product_attention(q, q, q)), 1)
"""


class Python:
    """Runs programs that share one cache, which starts empty."""

    def __init__(self, cache):
        self.cache = cache

    def start(self, *parts, **variables):
        environment = {k: v for k, v in os.environ.items() if not k.startswith("STEELKIT_")}
        environment |= {"PYTHONPATH": os.pathsep.join(sys.path)}
        environment |= {"STEELKIT_CACHE_DIR": str(self.cache), **variables}
        source = PRELUDE + "\n".join(map(textwrap.dedent, parts))
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, "-c", source], env=environment, **pipes)

    def finish(self, process, status=0):
        """What the process wrote to its standard output and its standard error."""
        try:
            output, errors = process.communicate(timeout=120)
        finally:
            process.kill()
        assert process.returncode == status, errors
        return output, errors

    def run(self, *parts, status=0, **variables):
        return self.finish(self.start(*parts, **variables), status)

    def events(self, *parts):
        """The kinds of line that a program prints at the first debug level."""
        _, errors = self.run(*parts, STEELKIT_DEBUG="1")
        return {line.split()[1] for line in errors.splitlines() if line.startswith("steelkit: ")}

    def entries(self):
        return sorted(self.cache.iterdir())
