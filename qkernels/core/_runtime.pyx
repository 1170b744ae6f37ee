"""The chosen back end, the tuning, the thread count and tracing. The C core is linked into this module alone."""

import functools
import operator
import os
import platform
import sys
from contextlib import contextmanager
from contextvars import ContextVar

from cpython.contextvars cimport get_value
from libc.stdint cimport uint32_t, uint64_t, uintptr_t

from qkernels.core._c cimport (QK_FEATURE_COUNT, QK_MAX_THREADS, QK_PATH_COUNT, qk_backends, qk_cpu_features,
                               qk_cpu_report, qk_enter_default_mode, qk_feature_names, qk_fused_loops, qk_named_loop,
                               qk_path_names, qk_read_cpu, qk_restore_mode, qk_the_core, qk_tune, qk_tuning)

from qkernels.core._cores import usable_cores
from qkernels.core._records import CpuInfo, TraceRecord

cdef extern from *:
    """
    /* threadpoolctl tells this library from others of the same file name by an exported symbol. */
    Py_EXPORTED_SYMBOL const char qkernels_thread_pool = 1;
    """

MOST_THREADS = QK_MAX_THREADS

core = qk_the_core

cdef qk_cpu_report this_cpu = qk_read_cpu()
cdef uint32_t features = qk_cpu_features(&this_cpu)
cdef qk_tuning measured_tuning = qk_tune(&this_cpu)
cdef const qk_tuning *tuning = &measured_tuning
cdef dict tunings_for_tests = {}  # they must outlive any call or plan that points to them
cdef const qk_backend *backend
cdef int threads
cdef uint32_t tuning_number = 0
cdef object listeners = ContextVar("qkernels.trace")
cdef tuple standing_listeners = ()
cdef bint was_ever_traced = False


cdef void read_runtime(qk_runtime *to) noexcept:
    to[0] = qk_runtime(backend=backend, tuning=tuning, threads=threads, paths=NULL)


cdef uint32_t settings_version() noexcept:
    """Differs between any two settings under which a call would be planned differently."""
    return (backend - qk_backends) | threads << 6 | tuning_number << 16


cdef tuple current_listeners():
    """The functions that want this call's TraceRecord, and the names of the paths that it took."""
    return get_value(listeners, standing_listeners)


cdef bint is_tracing() except -1:
    return was_ever_traced and len(current_listeners()) > 0


cdef dict names_of_loops(const qk_fused_loops *loops):
    """From each loop's address."""
    cdef const qk_named_loop *row = loops.all if loops else NULL
    names = {}
    while row and row.name:
        names[<uintptr_t>row.loop] = row.name.decode()
        row += 1
    return names


@functools.cache
def _loop_names(uintptr_t address):
    cdef const qk_backend *its = <const qk_backend *>address
    return names_of_loops(its.loops[0]) | names_of_loops(its.loops[1])


def fused_loops():
    """For tests: the names of the fused loops of the back end in use."""
    return set(_loop_names(<uintptr_t>backend).values())


cdef int report(tuple fields, const qk_backend *used, uint32_t paths, qk_fused_loop *loop) except -1:
    record = TraceRecord(*fields)
    names = {qk_path_names[path].decode() for path in range(QK_PATH_COUNT) if paths >> path & 1}
    if loop:
        names.add(_loop_names(<uintptr_t>used)[<uintptr_t>loop])
    for listener in current_listeners():
        listener(record, names)
    return 0


cdef dict runnable(uint32_t present):
    cdef int row = 0
    rows = {}
    while qk_backends[row].name:
        if not qk_backends[row].features & ~present:
            rows.setdefault(qk_backends[row].name.decode(), row)
        row += 1
    return rows


def backends_for(**registers):
    """The back ends that a CPU could run if it reported these registers; the others read as 0."""
    cdef qk_cpu_report cpu = dict.fromkeys(<dict>this_cpu, 0) | registers
    return list(runnable(qk_cpu_features(&cpu)))


def tuning_for(**registers):
    """The tuning record of a CPU that reported these registers and cache sizes. Without any, of this one."""
    cdef qk_cpu_report cpu = dict.fromkeys(<dict>this_cpu, 0) | registers if registers else this_cpu
    return qk_tune(&cpu)


def set_tuning(**changes):
    """For tests: changes fields of this CPU's record, so that small arrays take the ways that large ones do."""
    global tuning, tuning_number
    cdef qk_tuning changed = <dict>measured_tuning | changes
    key = tuple(sorted(changes.items()))
    if key not in tunings_for_tests:
        tunings_for_tests[key] = len(tunings_for_tests) + 1, (<char *>&changed)[:sizeof(changed)]
    tuning_number, record = tunings_for_tests[key]
    tuning = <const qk_tuning *><const char *>record


def cpuinfo():
    """The architecture, the CPU features that the OS lets us use, and the number of usable cores.

    >>> qk.cpuinfo().cores >= 1
    True
    """
    names = [qk_feature_names[bit].decode() for bit in range(QK_FEATURE_COUNT) if features >> bit & 1]
    return CpuInfo(platform.machine(), tuple(names), usable_cores())


def backends():
    """The back ends that were built and that this CPU can run, best first.

    >>> qk.backends()[-1]
    'scalar'
    """
    return list(runnable(features))


def get_backend():
    """The name of the back end in use.

    >>> qk.get_backend() in qk.backends()
    True
    """
    return backend.name.decode()


cdef int choose_backend(name, str argument) except -1:
    global backend
    rows = runnable(features)
    if not isinstance(name, str) or name not in rows:
        raise ValueError(f"{argument} is {name!r}; the back ends that can run here are {', '.join(rows)}")
    backend = &qk_backends[<int>rows[name]]
    return 0


def set_backend(name):
    """Use one of `backends()` for later calls, in all threads. QKERNELS_BACKEND sets the first choice.

    >>> qk.set_backend(qk.backends()[0])
    """
    choose_backend(name, "name")


def get_num_threads():
    """The most threads that a call uses, the caller's included.

    >>> qk.get_num_threads() >= 1
    True
    """
    return threads


cdef int choose_threads(count, str argument) except -1:
    global threads
    if not hasattr(count, "__index__"):
        raise TypeError(f"{argument} is {count!r}; it must be an integer")
    if not 1 <= operator.index(count) <= QK_MAX_THREADS:
        raise ValueError(f"{argument} is {count}; it must be from 1 to {QK_MAX_THREADS}")
    threads = count
    return 0


def set_num_threads(n):
    """Let later calls use up to `n` threads. QKERNELS_NUM_THREADS, or else OMP_NUM_THREADS, sets the first choice.

    >>> qk.set_num_threads(qk.cpuinfo().cores)
    """
    choose_threads(n, "n")


@contextmanager
def _listening(listener):
    global was_ever_traced
    was_ever_traced = True
    token = listeners.set((*current_listeners(), listener))
    try:
        yield
    finally:
        listeners.reset(token)


@contextmanager
def paths_taken():
    """For tests: collects the names of the kernels, fused loops and ways through the driver that calls take."""
    taken = set()
    with _listening(lambda record, paths: taken.update({record.kernel}, paths)):
        yield taken


@contextmanager
def trace():
    """Collect a TraceRecord for each call that this thread or task makes in the block.

    QKERNELS_VERBOSE=1 prints the records of all calls.

    >>> with qk.trace() as calls:
    ...     _ = qk.unary("relu", np.int8([-1, 1]))
    >>> calls[0].op, calls[0].dtypes, calls[0].copied_bytes
    ('unary', ('int8', 'int8'), 0)
    """
    calls = []
    with _listening(lambda record, paths: calls.append(record)):
        yield calls


@contextmanager
def one_record(op):
    """Traces the calls in the block as one."""
    records = []
    outer = current_listeners()
    token = listeners.set((lambda record, paths: records.append(record),))
    try:
        yield
    finally:
        listeners.reset(token)
    whole = records[-1]._replace(
        op=op,
        kernel="+".join(dict.fromkeys([record.kernel for record in records])),
        threads=max([record.threads for record in records]),
        copied_bytes=sum([record.copied_bytes for record in records]),
        seconds=sum([record.seconds for record in records]),
        reason="; ".join(dict.fromkeys([record.reason for record in records if record.reason])),
    )
    for listener in outer:
        listener(whole, set())


def is_traced():
    return is_tracing()


def composite(function):
    """For a public function that is built from others and from NumPy: hides those calls from traces, and gives
    NumPy the default float mode too."""
    @functools.wraps(function)
    def call(*args, **keywords):
        token = listeners.set(())
        cdef uint64_t callers_mode = qk_enter_default_mode()
        try:
            return function(*args, **keywords)
        finally:
            qk_restore_mode(callers_mode)
            listeners.reset(token)
    return call


def _print_record(record, paths):
    print("qkernels:", *[f"{field}={value}" for field, value in record._asdict().items()], file=sys.stderr)


cdef int default_threads() except -1:
    """Process pools such as joblib's and Dask's share out the cores through OMP_NUM_THREADS.

    That variable is not ours, so we ignore a value that we cannot read. A list starts with the outermost level.
    """
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    asked = int(outermost) if outermost.isdecimal() else 0
    return min(asked or usable_cores(), QK_MAX_THREADS)


cdef int read_environment() except -1:
    global standing_listeners, was_ever_traced
    choose_backend(os.environ.get("QKERNELS_BACKEND") or backends()[0], "QKERNELS_BACKEND")
    count = os.environ.get("QKERNELS_NUM_THREADS", "").strip() or str(default_threads())
    if not count.isdecimal():
        raise ValueError(f"QKERNELS_NUM_THREADS is {count!r}; it must be an integer from 1 to {QK_MAX_THREADS}")
    choose_threads(int(count), "QKERNELS_NUM_THREADS")
    verbose = os.environ.get("QKERNELS_VERBOSE") or "0"
    if verbose not in ("0", "1"):
        raise ValueError(f"QKERNELS_VERBOSE is {verbose!r}; it must be 0 or 1")
    if verbose == "1":
        standing_listeners, was_ever_traced = (_print_record,), True
    return 0


read_environment()
