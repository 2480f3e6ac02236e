"""What a process loads, and what it takes from its environment."""

import sys

import pytest
from support.processes import SUM, THREADED_CALLS


def test_no_framework_is_loaded_and_llvm_only_on_demand(python):
    program = f"""
        import sys
        assert "llvmlite" not in sys.modules
        {SUM}
        print(*{{"torch", "triton", "jax", "mlx", "cupy", "ml_dtypes"}} & set(sys.modules), end="")
    """
    assert python.run(program) == ("", "")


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
