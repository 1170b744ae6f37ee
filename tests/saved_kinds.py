"""Every kind of weights, as arguments for pack_weights. The files `data/kinds_version*` hold them.

Those files were written once and must never be written again: version 1 by commit 01ac087. To add the files of a new
format version, run `python tests/saved_kinds.py tests/data/kinds_versionN`.
"""

import math
import pickle
import sys
from pathlib import Path

import numpy as np

import qkernels as qk


def pattern(shape, low, count, dtype):
    """Values from `low` on, in a scrambled order that depends on no random generator."""
    return (np.arange(math.prod(shape)).reshape(shape) * 37 % count + low).astype(dtype)


def reals(*shape):
    """Most are not exact in float16."""
    return pattern(shape, -20, 53, np.float32) / np.float32(7)


KINDS = {
    "int8, no scale": {"codes": pattern((5, 3), -128, 256, np.int8)},
    "uint8, per tensor": {"codes": pattern((9, 2), 0, 256, np.uint8), "scale": 0.1, "zero_point": 200},
    "int8, per column": {
        "codes": pattern((3, 17), -128, 256, np.int8),
        "scale": reals(17),
        "zero_point": pattern((17,), -128, 256, np.int8),
    },
    "int4, odd K, float16 scales": {
        "codes": pattern((11, 3), -8, 16, np.int8),
        "scale": pattern((3, 3), -4, 11, np.float16),
        "zero_point": -3,
        "bits": 4,
        "group_size": 4,
    },
    "uint4, offsets": {
        "codes": pattern((16, 2), 0, 16, np.uint8),
        "scale": reals(2, 2),
        "zero_point": pattern((2, 2), 0, 16, np.uint8),
        "offset": reals(2, 1),
        "bits": 4,
        "group_size": 8,
    },
    "uint4, no scale": {"codes": pattern((2, 2), 0, 16, np.uint8), "offset": 0.5, "bits": 4},
    "int4, batches": {
        "codes": pattern((2, 3, 5, 2), -8, 16, np.int8),
        "scale": reals(2, 1, 2, 2),
        "zero_point": pattern((2, 2), -8, 16, np.int8),
        "offset": reals(3, 1, 2),
        "bits": 4,
        "group_size": 3,
    },
    "uint8, batches, group_index": {
        "codes": pattern((2, 7, 3), 0, 256, np.uint8),
        "scale": reals(2, 3, 3),
        "zero_point": pattern((2, 3, 3), 0, 256, np.uint8),
        "group_size": 3,
        "group_index": np.array([1, 0, 2, 0, 1, 1, 0]),
    },
    "no rows": {"codes": np.zeros((0, 3), np.int8), "scale": 1.0, "bits": 4, "group_size": 32},
    "no columns": {"codes": np.zeros((3, 0), np.uint8)},
    "no matrices": {"codes": np.zeros((0, 2, 2), np.int8), "scale": 2.0},
}


def packed_kinds():
    return {name: qk.pack_weights(**parts) for name, parts in KINDS.items()}


if __name__ == "__main__":
    stem = Path(sys.argv[1])
    qk.save(stem.with_suffix(".safetensors"), packed_kinds())
    stem.with_suffix(".pickle").write_bytes(pickle.dumps(packed_kinds()))
