"""The rules that keep a call from giving a wrong result, or losing one, under default settings."""

import itertools
import operator

import numpy as np
import pytest
import reference as ref
from support import FLOATS, TYPES, OnlyDlpack, assert_same, bf16, cases, guarded, int4, pick, uint4, values

import qkernels as qk

f64, f32, f16, i8, u8, i16, i32 = np.float64, np.float32, np.float16, np.int8, np.uint8, np.int16, np.int32
MASK, OTHER_MASK = np.array([True, True, False, False]), np.array([True, False, True, False])
TOP, BOTTOM = 2**31 - 1, -(2**31)


def test_arithmetic_on_bool_is_not_cut_to_bool():
    assert_same(qk.binary("mul", MASK, 2, post_ops=[("sub", 1)]), i32([1, 1, -1, -1]))
    assert_same(qk.binary("add", MASK, OTHER_MASK), i32([2, 1, 1, 0]))
    assert_same(qk.unary("neg", MASK), i32([-1, -1, 0, 0]))
    assert_same(qk.select(OTHER_MASK, MASK, 5), i32([1, 5, 0, 5]))
    assert_same(qk.binary("xor", MASK, -1), i32([-2, -2, -1, -1]))
    assert qk.binary("add", [False], [False]).dtype == qk.binary("shl", MASK, MASK & False).dtype == i32


@pytest.mark.parametrize(
    "step",
    [*((name, OTHER_MASK) for name in ("and", "or", "xor", "mul", "min", "max", "shr", "prelu", "shr_half_up")),
     ("xor", True), ("and", 3), ("rsub", 1), ("add", 0), ("clip", 0, 7), "abs", "square", "relu", "round"],
)  # fmt: skip
def test_bool_stays_where_the_value_is_0_or_1(backend, step):
    assert_same(qk.unary(step, MASK), ref.step(ref.lanes(MASK), step).astype(bool))
    assert_same(qk.select(OTHER_MASK, MASK, False), MASK & OTHER_MASK)


def test_no_chain_of_bool_loses_its_value(backend):
    names = ["add", "sub", "rsub", "mul", "min", "max", "prelu", "and", "or", "xor", "lt", *ref.SHIFTS]
    for index, rng in cases(1500, "bool"):
        steps = [
            (pick(rng, names), pick(rng, [OTHER_MASK, MASK, 0, 1, 1, -1, 2, -3, 7, 31, 40, TOP, BOTTOM]))
            if rng.random() < 0.8
            else pick(rng, ["abs", "neg", "square", "relu"])
            for _ in range(rng.integers(1, 6))
        ]
        got = qk.unary(steps[0], MASK, post_ops=steps[1:])
        assert got.tolist() == ref.chain(ref.lanes(MASK), steps).tolist(), f"case {index}"


@pytest.mark.parametrize("half", [f16, bf16])
def test_wide_integers_keep_a_half_float_from_narrowing(half):
    zeros, wide = np.zeros(2, half), i32([100000, 2049])
    assert_same(qk.binary("add", wide, zeros), f32(wide))
    assert_same(qk.binary("add", zeros, wide.tolist()), f32(wide))
    assert_same(qk.unary("relu", zeros, post_ops=[("add", i16(2049))]), f32([2049, 2049]))
    assert_same(qk.select([True, True], wide, zeros), f32(wide))
    assert qk.binary("add", zeros, u8([1, 2])).dtype == qk.select(wide, zeros, 1).dtype == half
    assert_same(qk.matmul(zeros, np.ones((2, 2), i8), post_ops=[("add", wide)]), f32(wide))


@pytest.mark.parametrize("half", [f16, bf16])
def test_a_product_of_integers_never_narrows(half):
    x, w, zero = np.full((1, 4096), 127, i8), qk.pack_weights(np.full((4096, 1), 127, i8), 0.01), np.zeros(1, half)
    want = f32([[4096 * 127 * 127]]) * f32(0.01)
    assert_same(qk.matmul(x, w, bias=zero), want)
    assert_same(qk.matmul(x, w, post_ops=[("add", zero)]), want)


@pytest.mark.parametrize("op", ["and", "or", "xor"])
@pytest.mark.parametrize(("dtype", "outside"), [(u8, -1), (u8, 256), (i8, 255), (i16, 40000), (np.uint16, -2)])
def test_bit_patterns_must_fit_the_default_dtype(op, dtype, outside):
    x = np.array([5, 100], dtype)
    for call in (
        lambda **store: qk.binary(op, x, outside, **store),
        lambda **store: qk.binary(op, outside, x, **store),
        lambda **store: qk.unary("abs", x, post_ops=[(op, outside)], **store),
    ):
        with pytest.raises(OverflowError, match=f"{outside} does not fit {x.dtype}.*out_dtype"):
            call()
        want = ref.step(ref.lanes(x), (op, outside))
        assert_same(call(out_dtype=i32), i32(want))
        assert_same(call(out=np.zeros(2, dtype)), ref.store(want, dtype))


@pytest.mark.parametrize(("dtype", "outside"), [(u8, -1), (i8, 128), (f16, 100000)])
def test_selected_integers_must_fit_the_default_dtype(dtype, outside):
    x = np.ones(4, dtype)
    for choices, steps in itertools.product([(x, outside), (outside, x)], [[], [("add", 0)]]):
        with pytest.raises(OverflowError, match=f"{outside} does not fit"):
            qk.select(MASK, *choices, post_ops=steps)
    assert qk.select(MASK, x, outside, out_dtype=i32).tolist() == [1, 1, outside, outside]


def test_a_bit_pattern_may_pass_through_the_middle_of_a_chain():
    x = u8([5, 200])
    assert_same(qk.binary("xor", x, -1, post_ops=[("and", 255)]), ~x)
    assert_same(qk.binary("mul", x, 300, post_ops=[("and", 0xFF00), ("shr", 8)]), u8([5, 234]))
    assert_same(qk.binary("xor", x, -1, post_ops=[("mul", 0.5)]), f32([-3, -100.5]))
    with pytest.raises(OverflowError):
        qk.binary("xor", x, -1, post_ops=[("add", 1)])


ROWS, ROW = np.ones((3, 4), i8), np.ones(4, i8)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("b_scale", lambda: qk.binary("add", ROWS, ROW, b_scale=[1.0, 2, 3])),
        ("a_scale", lambda: qk.binary("add", ROW[None], ROWS, a_scale=np.ones((3, 4)))),
        ("b_zero_point", lambda: qk.binary("add", ROWS, 1, b_zero_point=[1, 2, 3, 4], axis=1)),
        ("x_scale", lambda: qk.unary(("add", ROWS), ROW, x_scale=[[1.0], [2], [3]])),
        ("rhs_scale", lambda: qk.ele_qmul(ROWS, ROW, 1, [1, 2, 3], 1)),
        ("lhs_zero_point", lambda: qk.ele_qadd(ROWS[:, :1], ROWS, 1, 1, 1, lhs_zero_point=[1, 2, 3, 4])),
        ("rhs_zero_point", lambda: qk.ele_qsub(ROWS, i8(1), 1, 1, 1, rhs_zero_point=[1, 2, 3])),
        ("x_scale", lambda: qk.matmul(ROWS, np.ones((2, 4, 5), i8), x_scale=np.ones((2, 3, 1)))),
        ("x_zero_point", lambda: qk.matmul(ROW, np.ones((2, 4, 5), i8), x_zero_point=[[1], [2]])),
    ],
)
def test_a_parameter_cannot_vary_where_its_operand_is_broadcast(name, call):
    with pytest.raises(ValueError, match=f"{name} has shape"):
        call()


def test_parameters_may_vary_along_their_own_operand():
    assert_same(qk.binary("add", ROWS, ROW, b_scale=[1.0, 2, 3, 4]), ROWS + f32([1, 2, 3, 4]))
    assert_same(qk.ele_qmul(ROWS, ROW, 6, 1, [1, 2, 3]), ROWS * i8([[6], [3], [2]]))


def test_a_cast_rounds_once(backend):
    assert_same(qk.reorder(f64([16777217]), out_dtype=i32), i32([16777217]))
    assert qk.reorder(16777217.0, out_dtype=i32) == 16777217
    assert qk.reorder(f64(1 + 2**-11 + 2**-30), out_dtype=f16) == 1.0009765625
    assert qk.reorder(2**24 + 2**16 + 1, out_dtype=bf16) == 2**24 + 2**17
    assert qk.reorder([1e-300, 0.0, np.nan], out_dtype=bool).tolist() == [True, False, True]


@pytest.mark.parametrize("target", [*TYPES, int4, uint4])
def test_casts_beside_every_kind_of_tie(backend, target):
    rng = np.random.default_rng(0)
    grids = [np.sort(f64(np.arange(0, 0x7C00, dtype=np.uint16).view(half))) for half in (f16, bf16)]
    whole = np.concatenate([np.arange(300), rng.integers(0, 2**16, 300), rng.integers(0, 2**31, 300), [65535, TOP]])
    ties = np.concatenate([*((grid[1:] + grid[:-1])[::7] / 2 for grid in grids), whole + 0.5])
    ends = [0, 5e-324, 1e-300, 65520, 2.0**31, 2.0**128 - 2.0**119, 1e300, np.inf]
    x = np.concatenate([ties, ends])
    x = np.concatenate([x, np.nextafter(x, np.inf), np.nextafter(x, 0), [np.nan]])
    integers = (ties[(ties > 2**24) & (ties < TOP)].astype(np.int64)[:, None] + [-1, 0, 1]).ravel()
    for source in (x, -x, integers, i32(-integers), np.uint32(integers)):
        assert_same(qk.reorder(guarded(source), out_dtype=target), ref.cast(source, target))


@pytest.mark.parametrize("op", ref.COMPARISONS)
@pytest.mark.parametrize("real", [f64, *FLOATS])
def test_integers_are_compared_exactly_with_floats(backend, op, real):
    centres = np.array([0, 3, 2**23, 2**24, 2**24 + 2, 2**25, 123456789, 2**31 - 128, TOP, 65504])
    integers = np.concatenate([centres, -centres])[:, None] + [-65, -64, -2, -1, 0, 1, 2, 63, 64]
    integers = i32(integers.clip(BOTTOM, TOP).ravel())
    near = integers[:, None] + [0, 0.5, 1e-6]
    with np.errstate(over="ignore"):
        floats = np.concatenate([near.ravel(), [2.0**31, -1e-300, 1e300, np.inf, -np.inf, np.nan]]).astype(real)
    compare = getattr(operator, op)
    want = compare(f64(integers)[:, None], f64(floats))
    assert_same(qk.binary(op, integers[:, None], floats), want)
    assert_same(qk.binary(op, integers, floats[:, None]), want.T)
    assert_same(qk.binary(op, floats, integers[:, None]), compare(f64(floats), f64(integers)[:, None]))
    computed = qk.binary("mul", floats, 1.0, post_ops=[(op, integers[:, None])])
    assert_same(computed, compare(f64(ref.lanes(floats)), f64(integers)[:, None]))
    for scalar in f64(floats[::5]).tolist():
        assert_same(qk.binary(op, integers, scalar), compare(f64(integers), scalar), scalar)
        assert_same(qk.binary(op, scalar, integers), compare(scalar, f64(integers)), scalar)
    for scalar in integers[::7].tolist():
        assert_same(qk.binary(op, floats, scalar), compare(f64(floats), scalar), scalar)


def test_a_comparison_beyond_float32():
    assert_same(qk.binary("gt", i32([16777217]), 16777216.0), np.array([True]))
    assert_same(qk.matmul(np.full(1041, 127, i8), np.full((1041, 1), 127, i8), post_ops=[("gt", 16790288.0)]), [True])


@pytest.mark.parametrize("infinity", [np.inf, f32(np.inf), f16([np.inf])])
def test_an_infinite_bound_is_no_bound(backend, infinity):
    x = i32([123456789, -123456789])
    assert_same(qk.unary(("clip", 0, infinity), x, out_dtype=i32), i32([123456789, 0]))
    assert_same(qk.unary(("clip", -infinity, infinity), x), x)
    assert_same(qk.binary("max", x, -infinity, post_ops=[("min", infinity), ("shr", 1)]), x >> 1)
    assert_same(qk.binary("max", x, infinity), f32([np.inf, np.inf]))


@pytest.mark.parametrize("bias", [1, [1], True, range(1, 2), [[1]]])
@pytest.mark.parametrize(("scale", "x_scale"), [(5.0, 0.1), (None, 0.5), (0.5, None)])
def test_with_scales_a_bias_of_python_integers_is_ambiguous(bias, scale, x_scale):
    x, w = i8([[10]]), qk.pack_weights(i8([[1]]), scale)
    with pytest.raises(TypeError, match=r"bias.*floats.*np\.int32"):
        qk.matmul(x, w, x_scale=x_scale, bias=bias)
    assert qk.matmul(x, w, x_scale=x_scale, bias=1.0) == 6
    assert qk.matmul(x, w, x_scale=x_scale, bias=i32(1)) == 5.5
    assert qk.matmul(x, w, x_scale=x_scale, bias=0) == 5


def test_without_scales_a_bias_means_one_thing():
    assert_same(qk.matmul(i8([[10]]), i8([[1]]), bias=1), i32([[11]]))
    assert_same(qk.matmul(f32([[10]]), i8([[1]]), bias=[0]), f32([[10]]))


@pytest.mark.parametrize("dtype", [f64, *FLOATS])
@pytest.mark.parametrize("compute", ["f32", "int8"])
def test_a_float_x_has_no_scale(dtype, compute):
    with pytest.raises(TypeError, match="x_scale describes integer codes"):
        qk.matmul(np.ones((1, 2), dtype), np.ones((2, 1), i8), compute=compute, x_scale=0.1)


class CopiesAsAnArray(OnlyDlpack):
    def __array__(self, dtype=None, copy=None):
        return self.x.copy()


class AlwaysCopies(CopiesAsAnArray):
    def __dlpack__(self, **options):
        return self.x.copy().__dlpack__(**options)


class IsOnlyConvertible:
    def __array__(self, dtype=None, copy=None):
        return np.zeros(2, f32)


@pytest.mark.parametrize(
    "write", [lambda out: qk.reorder([1, 2], out=out), lambda out: qk.matmul([1.0], [[1, 2]], out=out)]
)
def test_out_is_written_or_refused(write):
    out = CopiesAsAnArray(np.zeros(2, f32))
    assert write(out) is out
    assert out.x.tolist() == [1, 2]
    for lossy in (AlwaysCopies(np.zeros(2, f32)), IsOnlyConvertible()):
        with pytest.raises(TypeError, match=f"out is a {type(lossy).__name__}"):
            write(lossy)


def huge(value):
    """Reading all its elements would take many minutes."""
    return np.broadcast_to(value, (10**6, 10**6))


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: qk.binary("add", huge(np.int64(2**40)), 1), OverflowError),
        (lambda: qk.binary("add", huge(np.int64(-(2**40))), 1), OverflowError),
        (lambda: qk.reorder(huge(np.uint64(2**63))), OverflowError),
        (lambda: qk.reorder(huge(np.uint32(2**31))), OverflowError),
        (lambda: qk.quantize(huge(f32(1)), 1, huge(np.int64(1))), ValueError),
        (lambda: qk.quantize(huge(f32(1)), huge(0)), ValueError),
        (lambda: qk.binary("add", huge(f32(1)), 1, out_zero_point=huge(0), out=f32([0])), ValueError),
        (lambda: qk.choose_qparams(huge(f32(np.nan))), ValueError),
    ],
)
def test_a_huge_broadcast_is_refused_at_once(call, error):
    with pytest.raises(error):
        call()


def test_the_most_operands_that_a_call_can_have(backend):
    x = values(np.random.default_rng(0), (3, 40), i32)
    for step in [("rescale", 2**30, 30), ("clip", x - 1, x), ("ge", f64(x))]:
        parameters = {f"{name}_{part}": 1 for name in ("a", "b", "out") for part in ("scale", "zero_point")}
        got = qk.binary("sub", x, x, post_ops=["round", *[step] * 31], **parameters, out_dtype=int4)
        assert_same(got, ref.store(ref.chain(ref.lanes(x) * 0, [step] * 31), int4, 1, 1))
