"""Weights of every kind, and products to try them on."""

import numpy as np
from support import draw_machine, pick, scattered, values

import qkernels as qk


def random_sizes(rng):
    while True:
        m = pick(rng, [1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 16, 17, 25, 31, 50, 70, 133, 300])
        k = pick(rng, [1, 3, 8, 13, 32, 35, 64, 96, 200, 256, 264, 520, 1030, 2100])
        n = pick(rng, [1, 3, 15, 16, 17, 32, 48, 64, 65, 112, 128, 144, 250, 272, 600])
        if m * k * n <= 2e6:
            return m, k, n


def codes_that_are_not_integers(rng, shape):
    if rng.random() < 0.4:
        return {"codes": rng.standard_normal(shape).astype(pick(rng, [np.float16, "bfloat16"])), "zero_point": 0}
    bits = pick(rng, [2, 3, 4, 4, 4, 4])
    entries = pick(rng, [1 << bits, 1 << bits, 3])
    # Integer engines can multiply the last two kinds.
    codebook = pick(
        rng, [rng.standard_normal(entries), rng.integers(-127, 128, entries), rng.integers(-12, 13, entries) / 2]
    )
    return {"codes": rng.integers(0, entries, shape, np.uint8), "zero_point": 0, "bits": bits, "codebook": codebook}


def random_weights(rng, k, n, batch=(), single_sum=False):
    """Arguments for pack_weights."""
    bits, dtype = pick(rng, [2, 3, 4, 4, 4, 5, 6, 7, 8, 8, 8]), pick(rng, [np.int8, np.uint8])
    low = -(1 << bits - 1) if dtype == np.int8 else 0
    codes = rng.integers(low, low + (1 << bits), (*batch, k, n)).astype(dtype)
    if rng.random() < 0.2:
        codes[...] = pick(rng, [low, low + (1 << bits) - 1])
    group_size = pick(rng, [None, None, 1, 5, 8, 16, 24, 32, 32, 32, 100, 128, 400])
    groups = -(-k // (group_size or k))

    def shape(may_group=True):
        return pick(rng, [(), (n,), (*batch, 1, n), *[(*batch, groups, n), (groups, n)] * may_group])

    zero_point = pick(
        rng, [0, values(rng, shape(), dtype), rng.integers(low, low + (1 << bits), shape()), codes.flat[0]]
    )
    scale = (rng.standard_normal(shape(not single_sum)) / 50).astype(pick(rng, [np.float32, np.float16]))
    kind = {"codes": codes, "zero_point": zero_point, "bits": bits}
    if not single_sum and rng.random() < 0.35:
        kind = codes_that_are_not_integers(rng, codes.shape)
    return kind | {
        "scale": None if rng.random() < (0.5 if single_sum else 0.1) else scale,
        "offset": rng.standard_normal(shape()).astype(np.float32) if rng.random() < 0.25 and not single_sum else None,
        "group_size": group_size,
    }


def random_problem(rng, single_sum=False):
    m, k, n = random_sizes(rng)
    batch = pick(rng, [(), (), (), (), (2,), (3, 1), (1, 2)]) if m * k * n < 3e5 else ()
    parts = random_weights(rng, k, n, batch, single_sum)
    leading = pick(rng, [(m,), (m,), (m,), (), (2, m)] if m * k * n < 3e5 else [(m,)])
    packed = qk.pack_weights(**parts | {"codes": scattered(rng, parts["codes"])})
    draw_machine(rng)
    return (*leading, k), parts, packed
