"""What `cpuinfo` and `trace` return."""

from typing import NamedTuple


class CpuInfo(NamedTuple):
    architecture: str
    features: tuple[str, ...]
    cores: int


class TraceRecord(NamedTuple):
    """One call. `dtypes` and `shapes` list the operands, then the result."""

    op: str
    backend: str
    kernel: str
    dtypes: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    threads: int
    copied_bytes: int
    seconds: float
    reason: str
    """Empty, or why an input was copied or a slower kernel ran."""
