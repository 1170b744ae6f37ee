"""Test inputs: values biased to the extremes, in every kind of layout, between pages that must not be touched."""

import ctypes
import mmap
import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager

import ml_dtypes
import numpy as np
from reference import is_float, limits

import qkernels as qk
from qkernels.core._runtime import paths_taken, set_tuning

bf16, int4, uint4 = ml_dtypes.bfloat16, ml_dtypes.int4, ml_dtypes.uint4
FLOATS = [np.float32, np.float16, bf16]
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32]
TYPES = [*FLOATS, *INTEGERS, np.bool_]
SPECIAL = [0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -2.5, 127.5, -128.5, 255.5, 65504, 65520, 6e-8, 1e-39, -1e-45, 2.0**31]
SPECIAL += [-(2.0**31), 3e9, -3e9, 2.0**32, 5e6, -2e7, 3.4e38, np.inf, -np.inf, np.nan]

# Multiplies the number of random cases: below 1 under emulation, far above for a long run.
EFFORT = float(os.environ.get("QKERNELS_TEST_EFFORT", "1"))
SEED = int(os.environ.get("QKERNELS_TEST_SEED", "0"))


def cases(count, family):
    """Generators that each depend on their index alone, so that a failure can be replayed."""
    for index in range(max(1, int(count * EFFORT))):
        yield index, np.random.default_rng([SEED, index, *family.encode()])


def pick(rng, options):
    return options[rng.integers(len(options))]


# Machines on which small arrays are streamed, prefetched, cut into many blocks and shared among threads.
SMALL_MACHINE = {"l1_bytes": 4096, "l2_bytes": 8192, "l3_bytes": 2048, "shortest_streamed_bytes": 64}
SMALL_MACHINE |= {"block_rows": 8, "strip_columns": 16, "lowered_bytes": 4096}
EAGER_THREADS = {"thread_nanoseconds": 5, "task_nanoseconds": 20}
TUNINGS = [{}, {}, SMALL_MACHINE, EAGER_THREADS, SMALL_MACHINE | EAGER_THREADS | {"relay_bytes": 128}]


def draw_machine(rng):
    qk.set_num_threads(pick(rng, [1, 1, 2, 5]))
    set_tuning(**pick(rng, TUNINGS))


def values(rng, shape, dtype):
    if dtype == np.bool_:
        return np.asarray(rng.random(shape) < 0.5)
    rare = rng.random(shape) < pick(rng, [0, 0.02, 0.3])
    if is_float(dtype):
        with np.errstate(all="ignore"):
            usual = rng.standard_normal(shape) * pick(rng, [1, 50, 1e5])
            return np.where(rare, rng.choice(SPECIAL, shape), usual).astype(dtype)
    low, high = limits(np.int32 if np.dtype(dtype).itemsize > 2 else dtype)
    low, reach = max(low, limits(dtype)[0]), pick(rng, [4, 40, 50000, 2**31])
    usual = rng.integers(max(low, -reach), min(high, reach), shape, endpoint=True)
    return np.where(rare, rng.choice([low, low + 1, 0, 1, high - 1, high], shape), usual).astype(dtype)


def guarded_bytes(count, at_end=True):
    """Bytes that end, or start, at a page whose use crashes the process."""
    page, count = mmap.PAGESIZE, int(count)
    inner = -(-count // page) * page
    mapping = mmap.mmap(-1, inner + 2 * page)
    block = np.frombuffer(mapping, np.uint8)
    block[:] = 0xA5
    for start in (0, page + inner) if os.name == "posix" else ():
        assert LIBC.mprotect(ctypes.c_void_p(block.ctypes.data + start), ctypes.c_size_t(page), 0) == 0
    start = page + inner - count if at_end else page
    return np.frombuffer(mapping, np.uint8, count, start)


LIBC = ctypes.CDLL(None) if os.name == "posix" else None


def guarded(x):
    x = np.asarray(x)
    copy = np.ndarray(x.shape, x.dtype, guarded_bytes(x.nbytes))
    copy[...] = x
    return copy


def scattered(rng, x):
    """The same values in a random layout: permuted, stepped, reversed, padded, unaligned or byte-swapped."""
    x = np.asarray(x)
    plain = rng.random() < 0.35
    order = range(x.ndim) if plain or rng.random() < 0.5 else rng.permutation(x.ndim)
    strides, reach = [0] * x.ndim, x.itemsize
    for axis in reversed(order):
        step = 1 if plain else pick(rng, [1, 1, 1, 1, -1, 2, -2, 3] if reach < 4 * x.nbytes else [1, -1])
        strides[axis] = reach * step + (not plain and rng.random() < 0.03) * np.sign(step)
        reach = abs(strides[axis]) * max(x.shape[axis], 1) + (0 if plain else pick(rng, [0, 0, 0, 2]) * x.itemsize)
    spans = [stride * max(length - 1, 0) for stride, length in zip(strides, x.shape, strict=True)]
    before, skew = -sum(min(span, 0) for span in spans), pick(rng, [0, 0, 0, 1, 16])
    memory = guarded_bytes(skew + sum(map(abs, spans)) + x.itemsize, rng.random() < 0.6)
    swaps = not plain and x.dtype.kind in "iuf" and rng.random() < 0.1
    view = np.ndarray(x.shape, x.dtype.newbyteorder() if swaps else x.dtype, memory, skew + before, strides)
    view[...] = x
    return view


def random_shape(rng):
    lengths = [1, 2, 3, 3, 4, 5, 7, 8, 16, 17, 31, 32, 33, 49, 64, 65, 100, 130, 257, 600, 1024, 4100]
    most = pick(rng, [100, 3000, 3000, 20000, 70000])
    while True:
        shape = tuple(pick(rng, lengths) for _ in range(pick(rng, [0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 5])))
        if np.prod(shape, dtype=float) <= most:
            return (0, *shape) if rng.random() < 0.01 else shape


def broadcast_part(rng, shape):
    if rng.random() < 0.5:
        return shape
    return tuple(length if rng.random() < 0.5 else 1 for length in shape)[pick(rng, [0, 0, 1, 2]) :]


def assert_same(got, want, note="", signed_zeros=True):
    """Bit for bit, but for NaN payloads."""
    got, want = np.asarray(got), np.asarray(want)
    assert (got.dtype.name, got.shape) == (want.dtype.name, want.shape), note
    with np.errstate(invalid="ignore"):
        got, want = got.astype(np.float64), want.astype(np.float64)
    same = (got == want) & ((np.signbit(got) == np.signbit(want)) | (not signed_zeros)) | np.isnan(got) & np.isnan(want)
    assert same.all(), f"{note}: at {np.argwhere(~same)[:3].tolist()}, {got[~same][:3]} should be {want[~same][:3]}"


class OnlyDlpack:
    def __init__(self, x):
        self.x = x

    def __dlpack__(self, **options):
        return self.x.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.x.__dlpack_device__()


@contextmanager
def taking(*paths, without=()):
    """The calls in the block must take these kernels, fused loops or ways through the driver."""
    with paths_taken() as taken:
        yield
    assert set(paths) <= taken and not set(without) & taken, taken


def run_python(code, prelude="", before="", **environment):
    program = "\n".join([before, "import numpy as np, qkernels as qk", prelude, textwrap.dedent(code)])
    command = [sys.executable, "-P", "-c", program]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)


def assert_runs(*arguments, **keywords):
    done = run_python(*arguments, **keywords)
    assert done.returncode == 0, done.stderr
    return done


def output_of(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout
