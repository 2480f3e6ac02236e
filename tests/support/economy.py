"""A pytest plugin, loaded before NumPy and PyTorch are, that stops workers from wasting cores."""

import gc
import os

SETTINGS = {
    # Threads that spin after each call take the core of another worker.
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_WAIT_POLICY": "passive",
    # Triton compiles a sixth faster if malloc keeps what is freed. This reaches new processes only.
    "GLIBC_TUNABLES": (
        "glibc.malloc.tcache_count=4000:glibc.malloc.hugetlb=1:"
        "glibc.malloc.trim_threshold=0x40000000:glibc.malloc.mmap_threshold=0x1000000"
    ),
}

for name, value in SETTINGS.items():
    os.environ.setdefault(name, value)


def pytest_collection_finish():
    gc.freeze()  # or each full collection goes through all that was imported


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report what was frozen as leaked
