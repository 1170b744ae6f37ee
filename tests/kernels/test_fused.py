"""Random calls rarely hit one particular fused loop, so these tests reach each of them, and assert that they have."""

import itertools

import numpy as np
import pytest
import reference as ref
from support import EFFORT, FLOATS, assert_same, guarded, values

import qkernels as qk
from qkernels.core._runtime import fused_loops, paths_taken

TYPES = [*FLOATS, np.int8, np.uint8, np.int32]
NARROW_TYPES = [np.int8, np.uint8, np.int16, np.uint16, np.bool_]
ACTIVATIONS = ["exp", "tanh", "sigmoid", "silu", "gelu", "gelu_tanh"]
LENGTH = 333
# Each step with the type of its operand; None stands for that of the input.
CHAINS = [
    *(
        [(name, dtype)]
        for name in ("add", "sub", "mul", "div", "min", "max", *ref.COMPARISONS)
        for dtype in (np.float32, None)
    ),
    [("sub", np.float32), ("mul", np.float32)],
    [("mul", np.float32), ("mul", np.float32)],
    [("mul", np.float32), ("mul", np.int8)],
    [("mul", np.float32), ("mul", np.float32), ("add", np.int32)],
    [("mul", np.float32), ("add", np.float32)],
    [("mul", np.float32), ("add", None)],
    [("mul", np.float32), ("add", None), "relu"],
    [("add", None), "relu"],
    [("add", None), ("add", None)],
    ["relu"],
    [],
]


def candidate_chains(rng):
    """Short chains, as (input, steps, dtype, store), among which every fused loop should be."""
    for source, chain, target, shape in itertools.product(TYPES, CHAINS, TYPES, [(), (LENGTH,)]):
        stores = [(None, 0)]
        if np.dtype(target).itemsize == 1:
            stores += [(None, 3), (0.37, 0), (0.25, 3), (0.37, values(rng, LENGTH, target).astype(np.int32))]
        steps = [step if step == "relu" else (step[0], values(rng, shape, step[1] or source)) for step in chain]
        yield from ((values(rng, LENGTH, source), steps, target, store) for store in stores)
    for dtype, name, shape in itertools.product(
        NARROW_TYPES, ["add", "sub", "min", "max", "and", "or", "xor", *ref.COMPARISONS], [(), LENGTH]
    ):
        target = np.bool_ if name in ref.COMPARISONS else dtype
        yield values(rng, LENGTH, dtype), [(name, values(rng, shape, dtype))], target, (None, 0)
        yield values(rng, LENGTH, dtype), [], dtype, (None, 0)
    for dtype, target in itertools.product([np.int8, np.uint8], [np.int8, np.uint8, np.int32]):
        yield values(rng, LENGTH, dtype), [("mul", -77), ("shl", 3)], target, (None, 0)
    yield values(rng, LENGTH, np.int8), [], np.int16, (None, 0)
    yield values(rng, LENGTH, np.uint8), [("sub", 3)], np.int16, (None, 0)
    yield values(rng, LENGTH, np.int32), [("mul", values(rng, LENGTH, np.int32)), ("shl", 3)], np.int32, (None, 0)
    for rounding, (target, zero) in itertools.product(
        ["single", "double", "double_up"], [(np.int8, 0), (np.int8, 3), (np.uint8, 3)]
    ):
        yield values(rng, LENGTH, np.int32), [("rescale", 1500000000, 40, rounding)], target, (None, zero)


def test_every_fused_loop_equals_the_reference(backend):
    rng, reached = np.random.default_rng(0), set()
    for x, steps, target, (scale, zero_point) in candidate_chains(rng):
        store = {"out_scale": scale, "out_zero_point": zero_point, "out_dtype": target}
        with paths_taken() as taken:
            got = qk.unary(("clip", None, None), guarded(x), post_ops=steps, **store)
        if not taken <= reached or rng.random() < EFFORT:
            assert_same(got, ref.store(ref.chain(ref.lanes(x), steps), target, scale, zero_point), taken, False)
        reached |= taken
    with paths_taken() as taken:
        for dtype in [*FLOATS, np.int8]:
            condition, a, b = (values(rng, LENGTH, its) for its in (np.bool_, dtype, dtype))
            assert_same(qk.select(condition, a, b), np.where(condition, a, b))
        for dtype, name in itertools.product(FLOATS, ACTIVATIONS):
            x = rng.uniform(-9, 9, LENGTH).astype(dtype)
            want = ref.FUNCTIONS[name](x.astype(np.float64))
            np.testing.assert_allclose(ref.lanes(qk.unary(name, x)), want, 5e-7 if dtype == np.float32 else 2**-8, 5e-7)
        x, other = rng.uniform(-4, 4, (2, LENGTH)).astype(np.float32)
        for name in ("gelu", "gelu_tanh"):
            assert_same(qk.binary("add", x, other, post_ops=[name]), qk.unary(name, x + other))
        assert_same(qk.unary("silu", x, post_ops=[("mul", other)]), qk.unary("silu", x) * other)
        x = values(rng, LENGTH, np.float32)
        for rounding, code_range in itertools.product(ref.ROUNDINGS, [None, (-127, 127), (-32, 31)]):
            rule = {"rounding": rounding, "code_range": code_range}
            assert_same(qk.quantize(guarded(x), 0.37, **rule), ref.store(x, np.int8, 0.37, **rule))
        for dtype in ref.SMALL_FLOATS:
            codes = ref.store(x, dtype, 0.37)
            assert_same(qk.quantize(guarded(x), 0.37, out_dtype=dtype), codes)
            assert_same(qk.dequantize(guarded(codes), 0.37), ref.load(codes, 0.37))
    assert fused_loops() - reached - taken == set()
    assert fused_loops() or backend == "scalar"


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16, np.bool_])
def test_narrow_lanes(backend, dtype):
    rng = np.random.default_rng(0)
    for name in ("add", "sub", "min", "max", "and", "or", "xor", *ref.COMPARISONS):
        for shape, steps in itertools.product([(), (3, 1), (3, 1111)], [[], ["relu", ("min", 1)], [("add", 1)]]):
            a, b = values(rng, (3, 1111), dtype), values(rng, shape, dtype)
            got = qk.binary(name, a, b, post_ops=steps)
            assert_same(got, ref.store(ref.chain(ref.lanes(a), [(name, b), *steps]), got.dtype), name)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_multiplying_and_shifting_by_channel(backend, dtype):
    rng = np.random.default_rng(0)
    x, factors = values(rng, (300, 64), dtype), values(rng, 64, dtype)
    for most, target in itertools.product([3, 15, 17, 40], [dtype, np.int32]):
        shift = ("shl", rng.integers(0, most, 64, np.int8, endpoint=True))
        want = ref.store(ref.chain(ref.lanes(x), [("mul", factors), shift]), target)
        assert_same(qk.binary("mul", x, factors, post_ops=[shift], out_dtype=target), want)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_a_table_for_each_row(matmul_backend, dtype):
    rng = np.random.default_rng(0)
    for shape, small in [((3, 11, 1500), (11, 1)), ((19, 3001), (19, 1)), ((5000, 7), (7,)), ((9, 2000), ())]:
        x, factors, shifts = guarded(values(rng, shape, dtype)), values(rng, small, np.float32), values(rng, (), dtype)
        steps = [("add", shifts), *["abs", ("sub", 20.5)] * 4]
        want = ref.store(ref.chain(ref.lanes(x), [("mul", factors), *steps]), dtype)
        with qk.trace() as calls:
            assert_same(qk.binary("mul", factors, x, post_ops=steps, out_dtype=dtype), want)
            assert_same(qk.binary("mul", x, factors, post_ops=steps, out=x), want)
        assert calls[-1].kernel == "lookup"


@pytest.mark.parametrize("rounding", ["single", "double", "double_up"])
def test_requantizing_with_each_kind_of_shift(backend, rounding):
    rng = np.random.default_rng(0)
    for shift, shape, (dtype, zero_point) in itertools.product(
        [2, 30, 31, 32, 33, 34, 40, 62],
        [(), (64,)],
        [(np.int8, 0), (np.int8, -3), (np.uint8, 130), (np.int32, 2**31 - 5)],
    ):
        acc = np.concatenate([values(rng, (20, 64), np.int32), rng.integers(-600, 600, (20, 64), np.int32)])
        multiplier = rng.choice([2**30, 2**31 - 1, 2**30 + 1, 1500000000, 2**30 - 1, 3, 0], shape).astype(np.int32)
        want = ref.store(ref.saturate(ref.fixed_point(acc, multiplier, shift, rounding) + zero_point), dtype)
        assert_same(qk.requantize(acc, multiplier, shift, zero_point, rounding=rounding, out_dtype=dtype), want)


@pytest.mark.parametrize(("source", "target"), [("f4", "f4"), ("f4", "i1"), ("i1", "f2"), ("i1", "i1"), ("i2", "i2")])
def test_rows_of_every_length(backend, source, target):
    rng = np.random.default_rng(0)
    for cols in [*range(1, 70), *range(70, 300, 7), 520, 531, 2049, 8200][:: 1 if EFFORT >= 1 else 5]:
        x, per_row = guarded(values(rng, (9, cols + 3), source))[:, 3:], guarded(values(rng, (9, 1), source))
        out = guarded(np.ones((9, cols + 1), target))
        want = ref.store(ref.chain(ref.lanes(x), [("add", per_row)]), target)
        assert_same(qk.binary("add", x, per_row, out=out[:, 1:]), want, cols)
        assert (out[:, 0] == 1).all()
        if source == target:
            assert_same(qk.binary("add", x, per_row, out=x), want, cols)
        elif target == "i1":
            for scale in (rng.uniform(0.1, 2, shape).astype(source) for shape in [(9, 1), (1, cols), (9, cols)]):
                assert_same(qk.quantize(x, scale, -3, out=out[:, 1:]), ref.store(x, np.int8, scale, -3), cols)


@pytest.mark.parametrize("dtype", [*TYPES, np.int16, np.bool_])
def test_selecting(backend, dtype):
    rng = np.random.default_rng(0)
    for condition_type, a_shape, b_shape in itertools.product([np.bool_, np.int8, *FLOATS], [(), 700], [(), 700]):
        condition = np.where(rng.random(700) < 0.3, values(rng, 700, condition_type), 0).astype(condition_type)
        a, b = values(rng, a_shape, dtype), values(rng, b_shape, dtype)
        assert_same(qk.select(guarded(condition), a, b), np.where(condition != 0, a, b))
