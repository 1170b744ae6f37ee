"""What one core of this machine can move and multiply, and from that the least time that a job could take."""

import ctypes
import functools
import math
import os
import subprocess
import tempfile
import timeit
from pathlib import Path

import numpy as np
from jobs import Binary, Convert, Job, Matmul, QBinary

HERE = Path(__file__).parent
LEVELS = {"L1": 24 << 10, "L2": 512 << 10, "L3": 8 << 20, "memory": 512 << 20}  # bytes that typically fit
WAYS = 5  # in limits.c
MIXES = {"read": (1, 0), "mix_4_1": (4, 1), "mix_2_1": (2, 1), "copy": (1, 1), "mix_1_4": (1, 4), "write": (0, 1)}


@functools.cache
def _loops() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/limits.so"
        flags = ["-O2", "-march=native", "-shared", "-fPIC", f"-I{HERE.parent}/include"]
        subprocess.run([*os.environ.get("CC", "cc").split(), *flags, HERE / "limits.c", "-o", library], check=True)
        return ctypes.CDLL(library)


@functools.cache
def _memory() -> np.ndarray:
    block = np.ones(LEVELS["memory"] + 8192, np.uint8)
    return block[-block.ctypes.data % 4096 :]


@functools.cache
def _rate(kind: str, size: int) -> float:
    loop, repeats = getattr(_loops(), f"{kind}_memory"), max(1, (64 << 20) // size)
    loop.restype = ctypes.c_bool
    calls = [
        functools.partial(loop, _memory().ctypes, ctypes.c_long(size), way, ctypes.c_long(repeats))
        for way in range(WAYS)
    ]
    return size * repeats / min(np.median(timeit.repeat(call, number=1, repeat=5)) for call in calls if call())


def bandwidth(kind: str, size: int) -> float:
    """Bytes per second, read and written together, of one of the MIXES on a working set of about this size."""
    rounded = 2 ** (np.floor(4 * np.log2(np.clip(size, 8192, LEVELS["memory"]))) / 4)
    return _rate(kind, int(rounded) // 4096 * 4096)


@functools.cache
def peak(compute: str) -> float:
    """Products per second. Without an instruction for a type, that of float32."""
    if compute == "int16":
        return max(peak("int8") / 2, peak("f32"))
    loop = getattr(_loops(), f"peak_{compute}", _loops().peak_f32)
    loop.restype, operands = ctypes.c_long, np.random.default_rng(0).uniform(1, 2, 1024).astype(np.float32)
    call = functools.partial(loop, operands.ctypes, ctypes.c_long(2_000_000))
    return call() / np.median(timeit.repeat(call, number=1, repeat=9))


def seconds_to_move(read: int, written: int) -> float:
    """The longest that any bare loop needs for as much of these bytes as its mix of reads and writes can cover."""
    return max(
        min(read / reads if reads else math.inf, written / writes if writes else math.inf)
        * (reads + writes)
        / bandwidth(kind, read + written)
        for kind, (reads, writes) in MIXES.items()
    )


def least_seconds(job: Job, copies: int = 1) -> float | None:
    """The longer of the times to move the bytes and to multiply, measured afresh, since shared machines drift."""
    if not isinstance(job, Job.__value__):
        return None  # for a layer or a model
    _rate.cache_clear()
    peak.cache_clear()

    def seconds_per_copy(read: int, written: int) -> float:
        """Copies that take turns share the caches."""
        return seconds_to_move(copies * read, copies * written) / copies

    if isinstance(job, Matmul):
        rows, parameters = job.x.size // len(job.codes), 0 if job.scale is None else job.scale.size
        weights = job.codes.size * job.bits // 8 + parameters * (2 + (job.zero_point is not None))
        moving = seconds_per_copy(job.x.nbytes + weights, rows * job.codes.shape[1] * job.dtype.itemsize)
        return max(moving, rows * job.codes.size / peak("int8" if job.scale is None else job.compute))
    if isinstance(job, Convert):
        return seconds_per_copy(job.x.nbytes, job.x.size * np.dtype(job.dtype).itemsize)
    inputs = [job.a, job.b, *(step[1] for step in (job.post_ops if isinstance(job, Binary) else ()) if len(step) > 1)]
    itemsize = 1 if isinstance(job, QBinary) else np.dtype(job.dtype).itemsize
    return seconds_per_copy(sum(x.nbytes for x in inputs), np.broadcast(*inputs).size * itemsize)


def summary() -> str:
    rows = [
        f"| {reads} read to {writes} written, GB/s | "
        + " | ".join(f"{bandwidth(kind, size) / 1e9:.0f}" for size in LEVELS.values())
        + " |"
        for kind, (reads, writes) in MIXES.items()
    ]
    header = (
        "| | "
        + " | ".join(f"{size >> 10:,} KiB" for size in LEVELS.values())
        + " |\n"
        + "|---" * (len(LEVELS) + 1)
        + "|"
    )
    peaks = ", ".join(f"{compute} {peak(compute) / 1e9:.0f}" for compute in ("f32", "bf16", "int8"))
    return "\n".join([header, *rows, f"\nPeak products per nanosecond: {peaks}."])


if __name__ == "__main__":
    print(summary())
