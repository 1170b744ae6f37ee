"""The checksums of files and pickles. They find accidental damage, and are no defence against forgery."""

import json
import zlib
from collections.abc import Iterator
from typing import Any

from qkernels.formats._blocks import Source, byte_blocks


class Checksum:
    """A CRC-32 of a description, as canonical JSON, and then of the bytes of some arrays."""

    def __init__(self, description: Any) -> None:
        text = json.dumps(description, sort_keys=True, separators=(",", ":"))
        self._crc = zlib.crc32(text.encode())

    def adding(self, array: Source) -> Iterator[memoryview]:
        """Adds an array's bytes as it passes them on, so that a writer need produce them only once."""
        for block in byte_blocks(array):
            self._crc = zlib.crc32(block, self._crc)
            yield block

    def add(self, array: Source) -> None:
        for _ in self.adding(array):
            pass

    def text(self) -> str:
        """Always eight characters, so room for it can be reserved."""
        return f"{self._crc:08x}"
