"""Seeded random graphs. The reference runs the same program one step at a time, on whole NumPy arrays."""

import numpy as np
import reference as ref
from support import assert_same, broadcast_part, cases, draw_machine, pick, scattered, values

import qkernels as qk

TYPES = [np.float32, np.float32, np.float16, np.int8, np.uint8, np.int16, np.int32, np.bool_]
BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "lt": np.less,
    "ge": np.greater_equal,
}
UNARY = {"neg": np.negative, "abs": np.abs, "square": np.square, "sqrt": np.sqrt}
VIEWS = [
    lambda x: x[::-1],
    lambda x: x[..., ::-1],
    lambda x: x[..., :1],
    lambda x: x.T.reshape(x.shape),
    lambda x: x.reshape(x.shape[::-1]).T,
]


def saturated(x, dtype):
    return ref.lanes(ref.store(np.trunc(x) if x.dtype.kind == "f" and np.dtype(dtype).kind in "iu" else x, dtype))


def random_step(rng, count):
    """A function of the earlier values for tracing, and one for their lanes."""
    a, b, c = (int(max(rng.integers(count), rng.integers(count))) for _ in range(3))
    kind = pick(rng, ["binary"] * 5 + ["constant", "unary", "where", "whole", "astype", "view"])
    if kind in ("binary", "constant"):
        name, constant = pick(rng, list(BINARY)), pick(rng, [3, -2, 0.3])
        second = (lambda v: v[b]) if kind == "binary" else (lambda v: constant)
        return lambda v: BINARY[name](v[a], second(v)), lambda v: ref.chain(v[a], [(name, second(v))])
    if kind == "unary":
        name = pick(rng, list(UNARY))
        return lambda v: UNARY[name](v[a]), lambda v: ref.chain(v[a], [name])
    if kind == "where":

        def select(v):
            has_floats = "f" in (v[b].dtype.kind, v[c].dtype.kind)
            return np.where(v[a] != 0, *(x.astype(np.float32) if has_floats else x for x in (v[b], v[c])))

        return lambda v: np.where(v[a], v[b], v[c]), select
    if kind == "astype":
        dtype = pick(rng, TYPES)
        return lambda v: v[a].astype(dtype), lambda v: saturated(v[a], dtype)
    function = pick(rng, [np.floor, np.ceil, np.trunc] if kind == "whole" else VIEWS)
    return (lambda v: function(v[a]),) * 2


def test_random_graphs_match_the_reference(backend):
    for index, rng in cases(250, "graphs"):
        shape = tuple(pick(rng, [1, 2, 6, 12, 70, 130]) for _ in range(rng.integers(1, 3))) + pick(rng, [(), (4,)])
        shapes = [pick(rng, [shape, shape, broadcast_part(rng, shape) or (1,)]) for _ in range(rng.integers(1, 5))]
        inputs = [values(rng, its, pick(rng, TYPES)) for its in shapes]
        steps = [random_step(rng, len(inputs) + i) for i in range(pick(rng, [1, 2, 5, 12, 40]))]
        chosen = [-1, *rng.integers(len(inputs) + len(steps), size=rng.integers(3))]

        def run(side, *given, steps=steps, chosen=chosen):
            known = list(given)
            for step in steps:
                known.append(step[side](known))
            return tuple(known[i] for i in chosen)

        with np.errstate(all="ignore"):
            wanted = run(1, *map(ref.lanes, inputs))
        fused = qk.fuse(run)
        draw_machine(rng)
        arrays = [pick(rng, [x, scattered(rng, x)]) for x in inputs]
        outs = tuple(scattered(rng, np.zeros(x.shape, np.float32 if x.dtype.kind == "f" else np.int32)) for x in wanted)
        for out in (None, None, outs, outs):
            for got, want in zip(fused(0, *arrays, out=out), wanted, strict=True):
                with np.errstate(all="ignore"):
                    assert_same(got, ref.store(want, got.dtype), f"case {index}")


def test_a_thousand_operations_with_many_live_values_are_one_pass(backend):
    def wide(x):
        terms = [x * (i + 0.5) for i in range(500)]
        return sum(reversed(terms))

    x = np.random.default_rng(0).standard_normal(70_001, np.float32)
    with qk.trace() as calls:
        got = qk.fuse(wide)(x)
    assert_same(got, wide(x))
    assert len(calls) == 1


def test_more_arrays_than_a_pass_can_hold():
    def moving_sums(x):
        return tuple(
            sum(x[i : i + 50] for i in range(start, start + count))
            for start, count in [(0, 200), *((i, 1) for i in range(130))]
        )

    x = np.arange(300, dtype=np.int32)
    for got, want in zip(qk.fuse(moving_sums)(x), moving_sums(x), strict=True):
        assert_same(got, want)
