"""What needs a process of its own: imports, the environment, the cache on disk, and fork."""

import itertools
import os
import subprocess
import sys
import textwrap

import pytest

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


@pytest.fixture
def python(tmp_path):
    return Python(tmp_path / "not" / "yet" / "made")


@pytest.fixture
def warm_python():
    """For tests that are not about compiling: with the cache that the whole suite shares."""
    return Python(os.environ["STEELKIT_CACHE_DIR"])


def test_no_framework_is_loaded_and_llvm_only_on_demand(python):
    program = f"""
        import sys
        assert "llvmlite" not in sys.modules
        {SUM}
        print(*{{"torch", "triton", "jax", "mlx", "cupy", "ml_dtypes"}} & set(sys.modules), end="")
    """
    assert python.run(program) == ("", "")


def test_a_second_process_loads_what_the_first_compiled(python):
    assert python.events(SUM) == {"plan", "compile"}
    assert python.events(SUM) == {"plan", "load"}


def test_closures_from_one_factory_are_told_apart_across_processes(python):
    program = """
        def factory(operation):
            return lambda x, y: operation(x, y)
        print(sk.reduce(factory({}), [1, 2, 3], 0))
    """
    for operation, want in [("np.add", "6"), ("np.maximum", "3"), ("np.add", "6")]:
        assert python.run(program.format(operation))[0].strip() == want


DAMAGES = [
    lambda entry: entry[: len(entry) // 2],
    lambda entry: b"",
    lambda entry: entry[:-99] + bytes([entry[-99] ^ 1]) + entry[-98:],
]


def test_a_damaged_entry_is_rebuilt(python):
    calls = SUM, "assert sk.max(np.arange(5.0)) == 4"
    python.run(*calls)
    assert len(python.entries()) >= len(DAMAGES)
    for entry, damage in zip(python.entries(), itertools.cycle(DAMAGES)):
        entry.write_bytes(damage(entry.read_bytes()))
    assert python.events(*calls) == {"plan", "compile"}
    assert python.events(*calls) == {"plan", "load"}


def test_an_entry_under_the_name_of_another_is_not_trusted(python):
    both = SUM, "assert sk.max(np.arange(5.0)) == 4"
    python.run(*both)
    contents = [entry.read_bytes() for entry in python.entries()]
    for entry, content in zip(python.entries(), contents[1:] + contents[:1], strict=True):
        entry.write_bytes(content)
    assert python.events(*both) == {"plan", "compile"}


def test_several_processes_fill_one_empty_cache(python):
    for process in [python.start(THREADED_CALLS, "check()") for _ in range(4)]:
        assert python.finish(process) == ("", "")
    assert all(entry.is_file() for entry in python.entries())
    assert python.events(THREADED_CALLS, "check()") == {"plan", "load"}


def test_eight_threads_on_a_cold_cache(python):
    program = """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        start = threading.Barrier(8)
        with ThreadPoolExecutor(8) as pool:
            print(len(list(pool.map(lambda _: (start.wait(), check()), range(8)))), end="")
    """
    assert python.run(THREADED_CALLS, program, STEELKIT_NUM_THREADS="3") == ("8", "")


def test_an_unwritable_cache_warns_once_and_still_computes(python, tmp_path):
    (tmp_path / "not").write_text("a file where a folder is needed")
    _, errors = python.run(SUM, "assert sk.max(np.arange(5.0)) == 4")
    assert errors.count("RuntimeWarning") == 1
    assert "STEELKIT_CACHE_DIR" in errors


def test_the_cache_may_be_deleted_at_any_time(python):
    delete = f"import shutil; shutil.rmtree({str(python.cache)!r})"
    assert python.run(SUM, delete, SUM, "assert sk.max(np.arange(5.0)) == 4") == ("", "")


FORK = """
    import os, signal
    def in_child(work):
        if (child := os.fork()) == 0:
            signal.alarm(60)
            work()
            os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
"""


def test_threaded_calls_before_and_after_a_fork(python):
    program = """
        check()
        print(in_child(check), in_child(lambda: sk.cummin(np.ones((999, 999)), 0)))
        check()
    """
    output, _ = python.run(THREADED_CALLS, FORK, program, STEELKIT_NUM_THREADS="3")
    assert output.split() == ["0", "0"]


def test_a_fork_after_pytorch_has_started_its_threads(warm_python):
    program = """
        import torch
        torch.set_num_threads(2)
        torch.ones(1 << 20).exp()
        check(torch.from_numpy)
        print(in_child(lambda: check(torch.from_numpy)))
    """
    output, _ = warm_python.run(THREADED_CALLS, FORK, program, STEELKIT_NUM_THREADS="2")
    assert output.split() == ["0"]


@pytest.mark.skipif(sys.platform != "linux", reason="PyTorch's builds for Linux have OpenMP")
def test_tensors_use_pytorchs_threads_if_it_has_about_as_many(warm_python):
    program = """
        import threading, torch
        for theirs in (4, 2, 1):
            torch.set_num_threads(theirs)
            check(torch.from_numpy)
            print(sum(thread.name == "steelkit" for thread in threading.enumerate()))
    """
    output, _ = warm_python.run(THREADED_CALLS, program, STEELKIT_NUM_THREADS="4")
    assert output.split() == ["0", "0", "3"]


def test_a_fork_while_another_thread_compiles_and_computes(python):
    program = f"""
        import threading
        {SUM}
        busy = threading.Thread(target=lambda: [check() for _ in range(10)])
        busy.start()
        print(*(in_child(check) for _ in range(3)))
        busy.join()
    """
    output, _ = python.run(THREADED_CALLS, FORK, program, STEELKIT_NUM_THREADS="2")
    assert output.split() == ["0", "0", "0"]


def test_the_process_may_end_while_a_daemon_computes(warm_python):
    program = """
        import threading, time
        check()
        threading.Thread(target=lambda: [*iter(check, 0)], daemon=True).start()
        time.sleep(0.05)
    """
    assert warm_python.run(THREADED_CALLS, program, STEELKIT_NUM_THREADS="2") == ("", "")


@pytest.mark.skipif(sys.platform != "linux", reason="Linux fills the highest gap first")
def test_a_kernel_loads_when_free_pages_are_gigabytes_apart(warm_python):
    program = """
        import ctypes, mmap
        libc, page = ctypes.CDLL(None), mmap.PAGESIZE
        libc.mmap.restype = ctypes.c_void_p

        def reserve(size):
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANON
            return libc.mmap(None, ctypes.c_size_t(size), 0, flags, -1, ctypes.c_long(0))

        start = reserve(64 << 30)
        while reserve(page) > start:
            pass
        for offset in range(4 << 30, 64 << 30, 4 << 30):
            libc.munmap(ctypes.c_void_p(start + offset), ctypes.c_size_t(page))
        assert np.isclose(sk.logsumexp(np.zeros(3, np.float32)), np.log(3))
    """
    warm_python.run(SUM, program)


def test_debug_level_two_adds_the_source(python):
    _, brief = python.run(SUM, STEELKIT_DEBUG="1")
    _, full = python.run(SUM, STEELKIT_DEBUG="2", STEELKIT_CACHE_DIR=f"{python.cache}-other")
    assert all(line.startswith("steelkit: ") for line in brief.splitlines())
    assert "fadd" in full
    assert "fadd" not in brief


def test_the_number_of_threads_comes_from_the_environment(python):
    program = "print(sk.get_num_threads()); sk.set_num_threads(2); print(sk.get_num_threads())"
    assert python.run(program, STEELKIT_NUM_THREADS="5")[0].split() == ["5", "2"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's affinity and list of threads")
def test_a_process_with_one_core_starts_no_threads(warm_python):
    program = """
        import os
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        before = len(os.listdir("/proc/self/task"))
        check()
        print(sk.get_num_threads(), len(os.listdir("/proc/self/task")) - before)
    """
    assert warm_python.run(THREADED_CALLS, program)[0].split() == ["1", "0"]


@pytest.mark.parametrize(
    ("variable", "value"),
    [("STEELKIT_NUM_THREADS", "0"), ("STEELKIT_NUM_THREADS", "many"), ("STEELKIT_DEBUG", "yes")],
)
def test_a_bad_setting_is_refused_by_name(warm_python, variable, value):
    _, errors = warm_python.run(SUM, "sk.get_num_threads()", status=1, **{variable: value})
    message = errors.splitlines()[-1]
    assert message.startswith("ValueError")
    assert variable in message
    assert value in message
