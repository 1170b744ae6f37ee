"""Arguments of every wrong kind."""

import numpy as np
from support import pick

import qkernels as qk

CODES = np.ones((3, 3), np.int8)
WEIGHTS = [qk.pack_weights(CODES, 0.5), qk.pack_weights(CODES, np.ones((2, 3)), group_size=2)]


def junk(rng, depth=0):
    kind = rng.integers(5 if depth < 2 else 3)
    if kind == 0:
        numbers = [
            0,
            1,
            -1,
            2,
            3,
            4,
            8,
            127,
            2**31,
            -(2**63),
            10**400,
            0.5,
            1e300,
            np.nan,
            True,
            1j,
            np.int8(-2),
            np.float32(2),
        ]
        return pick(rng, numbers)
    if kind == 1:
        return pick(
            rng,
            [None, "", "add", "clip", "rescale", "int4", "int8", b"ab", {}, {1}, object(), ..., np.int8, *WEIGHTS, len],
        )
    if kind == 2:
        shape = pick(
            rng,
            [(), (0,), (1,), (2,), (3,), (2, 3), (2, 1), (1, 3), (3, 3), (0, 3), (3, 0), (2, 2), (2, 1, 3), (1,) * 64],
        )
        dtype = pick(rng, ["i1", "u1", "f4", "f2", "f8", ">i4", "u8", "?", "c8", "U1", "M8[s]", "O", "g", "i1,i1"])
        return np.full(shape, pick(rng, [0, 1, 1, 2]), "i1").astype(dtype)
    parts = [junk(rng, depth + 1) for _ in range(rng.integers(4))]
    return parts if kind == 3 else [(pick(rng, ["add", "clip", "rescale", "shl", "exp"]), *parts)]
