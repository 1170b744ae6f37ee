"""Life inside a real process: threads, fork, exit, scarce memory and long runs."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import EFFORT, assert_runs

import qkernels as qk

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, or forks")
NATIVE = "QEMU_CPU" not in os.environ and "san.so" not in os.environ.get("LD_PRELOAD", "")
measures_memory = pytest.mark.skipif(sys.platform != "linux" or not NATIVE, reason="needs the process's true memory")

PRELUDE = """
import os, sys, threading, time
x = np.arange(300_000, dtype=np.float32)
w = qk.pack_weights(np.ones((300, 200), np.int8))
def work():
    assert (qk.binary("add", x, x) == 2 * x).all()
    assert (qk.matmul(np.ones((40, 300), np.uint8), w) == 300).all()
def status(field):
    return int(next(line for line in open("/proc/self/status") if line.startswith(field)).split()[1])
def limit_memory(spare):
    import resource  # which Windows lacks
    resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") * 1024 + spare if spare else -1, -1))
qk.set_num_threads(4)
"""


def run(code, **environment):
    return assert_runs(code, PRELUDE, **environment)


def test_many_callers_while_settings_change():
    x, w = np.arange(200_000, dtype=np.int32), qk.pack_weights(np.ones((200, 300), np.int8))
    done = threading.Event()

    def call(index):
        small = np.full(16, index, (np.int32, np.float32)[index % 2])
        return (
            (qk.binary("add", x, index) == x + index).all()
            and (qk.binary("add", small, small) == 2 * index).all()
            and (qk.matmul(np.full((30, 200), index % 100, np.int8), w) == index % 100 * 200).all()
            and qk.choose_qparams(x, symmetric=True)[0] == np.float32(199_999) / np.float32(127)
        )

    def meddle():
        while not done.wait(0.0005):
            for threads, name in enumerate(qk.backends(), 1):
                qk.set_backend(name)
                qk.set_num_threads(threads * 3)

    with ThreadPoolExecutor(9) as pool:
        pool.submit(meddle)
        try:
            assert all(pool.map(call, range(int(300 * min(EFFORT, 1)))))
        finally:
            done.set()


@pytest.mark.parametrize("call", ["qk.unary('tanh', large, out=large)", "qk.binary('add', too_wide, 1)"])
def test_large_calls_release_the_gil(call):
    run(f"""
        import contextlib
        large, too_wide = np.ones(1 << 22, np.float32), np.full(1 << 22, -(2**40))
        sys.setswitchinterval(1000)
        go, ran = threading.Event(), []
        threading.Thread(target=lambda: go.wait() and ran.append(1)).start()
        go.set()
        for _ in range(200):
            if not ran:
                with contextlib.suppress(OverflowError):
                    {call}
        assert ran
    """)


WATCHING_WORKERS = """
        def threads():
            return set(os.listdir("/proc/self/task"))
        def activity(task):
            return [line for line in open(f"/proc/self/task/{task}/status") if "ctxt" in line or "State" in line]
        def once_asleep(workers):
            for _ in range(100):
                earlier = {task: activity(task) for task in workers}
                time.sleep(0.1)
                if all(activity(task) == lines and "running" not in str(lines) for task, lines in earlier.items()):
                    return earlier
            raise SystemExit("the workers never slept")
"""


@linux
def test_the_pool_starts_late_and_then_sleeps():
    run(f"""{WATCHING_WORKERS}
        before = threads()
        qk.binary("add", x[:1000], 1)
        assert threads() == before
        qk.set_num_threads(16)
        work()
        assert 1 <= len(threads() - before) <= 15
        once_asleep(threads() - before)
        work()
    """)


@linux
def test_a_job_wakes_only_the_workers_that_it_has_room_for():
    run(f"""{WATCHING_WORKERS}
        before, large = threads(), np.ones(1 << 22, np.float32)
        qk.set_num_threads(8)
        qk.unary("tanh", large)
        workers = threads() - before
        earlier = once_asleep(workers)
        qk.set_num_threads(3)
        qk.unary("tanh", large)
        later = once_asleep(workers)
        assert (len(workers), sum(earlier[task] != later[task] for task in workers)) == (7, 2)
    """)


@linux
@pytest.mark.skipif("QEMU_CPU" in os.environ, reason="the child can hang on a lock of the emulator's own")
def test_fork_at_any_moment():
    run(f"""
        def churn():
            while True:
                work()
        # Sanitizers have locks of their own, which a busy or starting thread may hold at the fork.
        (work(), time.sleep(1)) if {not NATIVE} else threading.Thread(target=churn, daemon=True).start()
        for _ in range({int(30 * min(EFFORT, 1))}):
            child = os.fork()
            if not child:
                with qk.trace() as calls:
                    work()
                os._exit(calls[0].threads < 2)
            assert os.waitpid(child, 0)[1] == 0
    """)


def test_exit_with_busy_daemon_threads():
    run("""
        def churn():
            while True:
                work()
        for _ in range(3):
            threading.Thread(target=churn, daemon=True).start()
        time.sleep(0.1)
    """)


@measures_memory
def test_small_thread_stacks():
    done = run("""
        def deep():
            work()
            square = x[:90_000].reshape(300, 300)
            steps = [("clip", square[::-1], square[:, :1])] * 32
            qk.binary("add", square, square.T, post_ops=steps, out_scale=x[1:301], axis=0)
            qk.ele_qmul(np.int8(square), np.int8(square).T, np.float16(x[:300]), 1, 1, axis=0)
            qk.matmul(square, qk.quantize_weights(square, bits=4), compute="int8", post_ops=["gelu", ("add", square.T)])
            print("done")
        threading.stack_size(128 << 10)
        thread = threading.Thread(target=deep)
        thread.start()
        thread.join()
    """)
    assert done.stdout == "done\n"


@measures_memory
def test_threads_that_cannot_start():
    run("""
        out = np.empty_like(x)
        limit_memory(1 << 20)  # less than a stack
        with qk.trace() as calls:
            qk.binary("add", x, x, out=out)
        limit_memory(0)
        assert calls[0].threads == 1 and (out == 2 * x).all()
        work()
    """)


@measures_memory
def test_failed_allocations():
    run("""
        rows, long = np.ones((500, 50_000), np.float32), qk.pack_weights(np.ones((50_000, 16), np.int8))
        out = np.full((500, 16), 7, np.float32)
        counts = sys.getrefcount(rows), sys.getrefcount(out)
        limit_memory(1 << 20)
        calls = [lambda: qk.matmul(rows, long, out=out), lambda: qk.reorder(rows)]
        for call in [*calls, lambda: qk.reorder(rows[::-1], out=rows)] * 100:
            try:
                call()
                raise SystemExit("it found memory")
            except MemoryError:
                pass
        limit_memory(0)
        assert (out == 7).all() and counts == (sys.getrefcount(rows), sys.getrefcount(out))
        assert (qk.matmul(rows, long) == 50_000).all()
    """)


@measures_memory
def test_no_full_size_temporaries():
    run("""
        qk.set_num_threads(1)
        a, codes, out = np.ones((2048, 4096)), np.ones((4096, 2048), np.int8), np.ones((2048, 4096), np.int8)
        wide, scales, packed = codes.astype(">i8").T, np.ones((2048, 128)), qk.pack_weights(codes, bits=4)
        rows, product = np.ones((64, 4096), np.float32), np.ones((64, 2048), np.float32)
        def grows(call):
            open("/proc/self/clear_refs", "w").write("5")
            before = status("VmHWM") - status("RssFile")
            call()
            return status("VmHWM") - status("RssFile") - before
        assert grows(lambda: qk.binary("add", a[::-1], wide, post_ops=[("mul", codes.T)] * 32, out=out)) < 1024
        steps = [("add", np.ones((8, 1, 4096), np.int8))] * 32
        cube = (8, 256, 4096)
        assert grows(lambda: qk.unary("sqrt", a.reshape(cube), post_ops=steps, out=out.reshape(cube))) < 1024
        assert grows(lambda: qk.quantize(a, scales, group_size=32, out=out)) < 1024
        assert grows(lambda: qk.ele_qmul(out, codes.T, a[:, :1], a[:1], 1, out=out)) < 1024
        assert grows(lambda: qk.choose_qparams(a, axis=1)) < 1024
        assert grows(lambda: qk.matmul(rows, packed, post_ops=["relu"], out=product)) < 4096
    """)


@measures_memory
def test_no_public_function_leaks(tmp_path):
    run(f"""
        sys.path.insert(0, {str(Path(__file__).parents[1])!r})
        os.chdir({str(tmp_path)!r})
        import leaks
        leaks.check(lambda: status("RssAnon"))
    """)
