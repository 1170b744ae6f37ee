"""A short, seeded run of fuzzing.py, in a process whose memory can be capped."""

import sys
from pathlib import Path

import pytest
from support import EFFORT, SEED, output_of


@pytest.mark.skipif(sys.platform != "linux", reason="it reads its memory from /proc")
@pytest.mark.parametrize("kind", ["saved_file", "gguf_tensor", "gguf_file", "checkpoint"])
def test_damaged_input_is_refused_or_usable(kind):
    for package in ("gguf", "safetensors"):
        pytest.importorskip(package)
    cases = max(int(300 * EFFORT), 100)
    accepted = int(output_of(Path(__file__).with_name("fuzzing.py"), kind, cases, SEED).split()[0])
    assert 0 < accepted < cases
