"""What `cpuinfo` and `trace` return."""

from typing import NamedTuple


class CpuInfo(NamedTuple):
    """What `cpuinfo` returns.

    >>> "no such feature" in qk.cpuinfo().features
    False
    """

    architecture: str
    features: tuple[str, ...]
    cores: int


class TraceRecord(NamedTuple):
    """One call. `dtypes` and `shapes` list the operands, then the result.

    `reason` is empty, or says why an input was copied or a slower kernel ran.

    >>> with qk.trace() as calls:
    ...     _ = qk.reduce("sum", np.ones((4, 3)), axis=0)
    >>> calls[0].shapes
    ((4, 3), (3,))
    """

    op: str
    backend: str
    kernel: str
    dtypes: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    threads: int
    copied_bytes: int
    seconds: float
    reason: str
