"""Calls from several threads, in child processes, and at exit."""

import pytest
from support.processes import SUM, THREADED_CALLS


def test_eight_threads_on_a_cold_cache(python):
    program = """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        start = threading.Barrier(8)
        with ThreadPoolExecutor(8) as pool:
            print(len(list(pool.map(lambda _: (start.wait(), check()), range(8)))), end="")
    """
    assert python.run(THREADED_CALLS, program, STEELKIT_NUM_THREADS="3") == ("8", "")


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


START_UNDER_LOAD = """
    import multiprocessing, threading
    check()
    threading.Thread(target=lambda: [*iter(check, 0)], daemon=True).start()
    x = np.ones((1500, 500), np.float32)
"""


def test_spawned_workers_while_another_thread_computes(warm_python):
    program = """
        with multiprocessing.get_context("spawn").Pool(2) as pool:
            print(*map(int, pool.map(sk.sum, [x, 2 * x])))
    """
    output, _ = warm_python.run(THREADED_CALLS, START_UNDER_LOAD, program, STEELKIT_NUM_THREADS="2")
    assert output.split() == ["750000", "1500000"]


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.sweep)])
def test_a_data_loaders_workers_while_another_thread_computes(warm_python, method):
    program = f"""
        batches = [number * torch.from_numpy(x) for number in range(6)]
        options = dict(collate_fn=sk.sum, num_workers=2, multiprocessing_context={method!r})
        for total in torch.utils.data.DataLoader(batches, batch_size=None, **options):
            print(int(total), int(sk.sum(batches[1])))
    """
    parts = "import torch; torch.set_num_threads(2)", THREADED_CALLS, START_UNDER_LOAD, program
    output, _ = warm_python.run(*parts, STEELKIT_NUM_THREADS="2")
    assert output.splitlines() == [f"{number * 750000} 750000" for number in range(6)]


def test_the_process_may_end_while_a_daemon_computes(warm_python):
    program = """
        import threading, time
        check()
        threading.Thread(target=lambda: [*iter(check, 0)], daemon=True).start()
        time.sleep(0.05)
    """
    assert warm_python.run(THREADED_CALLS, program, STEELKIT_NUM_THREADS="2") == ("", "")


def test_the_process_may_end_during_a_daemons_first_call(warm_python):
    """Its scratch is new, and with so many threads large enough to go back to the system."""
    program = """
        import threading, time
        class SlowToGo:
            def __del__(self, sleep=time.sleep):
                sleep(0.2)
        a = np.broadcast_to(np.float32(1), (1024, 1 << 22))
        sk.set_num_threads(16)
        threading.Thread(target=lambda: sk.matmul(a, a.T), daemon=True).start()
        while threading.active_count() < 17:
            time.sleep(0.01)
        time.sleep(0.2)
        np.last_to_go = SlowToGo()
    """
    assert warm_python.run(program) == ("", "")
