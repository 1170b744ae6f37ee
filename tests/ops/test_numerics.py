"""The corners of the arithmetic: ties, float functions, half floats, parameters and float modes."""

import ctypes
import itertools
import platform
import sys
from fractions import Fraction

import numpy as np
import pytest
import reference as ref
from hypothesis import given
from hypothesis import strategies as st
from support import EFFORT, FLOATS, SPECIAL, assert_same, bf16, guarded, int4, uint4, values

import qkernels as qk

f32, i8, u8 = np.float32, np.int8, np.uint8


def neighbours(x, reach):
    return (f32(x).view(np.int32)[..., None] + np.arange(-reach, reach + 1, dtype=np.int32)).view(f32).ravel()


@pytest.mark.parametrize("dtype", [i8, u8, np.int16, int4])
@pytest.mark.parametrize("width", [67, 128])  # the odd one moves the tie through every lane
def test_quantize_divides_truly_next_to_every_tie(backend, dtype, width):
    rng = np.random.default_rng(0)
    for scale in f32([7, 0.1, 1 / 3, -0.02, 3e-30, 2e33, 1e-38, 6e35, *rng.uniform(0.001, 2, int(40 * EFFORT) + 2)]):
        ties = neighbours((np.arange(-260, 260) + 0.5) * scale, 4)
        # Alone in its block, a near tie cannot be rescued by another that forces the division.
        x = np.zeros((len(ties), width), f32)
        x[:, 5] = ties
        zero_point = int(rng.choice([*ref.limits(dtype), rng.integers(*ref.limits(dtype))]))
        want = ref.store(ties, dtype, scale, zero_point)
        for shape in [(), (1, width), x.shape]:  # each has its own way to avoid dividing
            assert_same(qk.quantize(x, np.full(shape, scale), zero_point, out_dtype=dtype)[:, 5], want, shape)


@pytest.mark.parametrize("code", [i8, u8, int4, uint4])
@pytest.mark.parametrize("group_size", [16, 32, 48, 128, 512])
def test_many_whole_groups(backend, code, group_size):
    rng = np.random.default_rng(0)
    for real in FLOATS:
        x, scale = values(rng, (7, 19 * group_size), real), rng.uniform(0.01, 2, (7, 19)).astype(real)
        for zero in (0, 3, values(rng, scale.shape, code)):
            spread = [ref.ungroup(p, x.shape[1], 1, group_size) for p in (scale, zero)]
            q = qk.quantize(guarded(x), scale, zero, group_size=group_size, out=guarded(np.zeros(x.shape, code)))
            assert_same(q, ref.store(ref.lanes(x), code, *spread))
            assert_same(
                qk.dequantize(q, scale, zero, group_size=group_size, out_dtype=real),
                ref.store(ref.load(q, *spread), real),
            )


@pytest.mark.parametrize("dtype", [np.float16, bf16])
def test_every_half_float_loads_and_rounds(backend, dtype):
    halves = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    wide = ref.lanes(halves)
    assert_same(qk.reorder(halves, out_dtype=f32), wide)
    ordered = np.sort(wide[np.isfinite(wide)]).astype(np.float64)
    x = np.concatenate(
        [neighbours((ordered[1:] + ordered[:-1]) / 2, 1), f32(SPECIAL), np.uint32([0x7F800001, 2**32 - 1]).view(f32)]
    )
    assert_same(qk.reorder(x, out_dtype=dtype), ref.store(x, dtype))


@pytest.mark.parametrize("op", ["mul", "add", "sub"])
def test_quantized_arithmetic_on_every_pair(backend, op):
    codes = np.arange(256, dtype=u8)
    for dtype, zero_points in [(i8, (0, 0, 0)), (i8, (-128, 127, 5)), (u8, (255, 0, 255))]:
        a, b = (x.view(dtype).copy() for x in np.broadcast_arrays(codes[:, None], codes))
        for scales in [(0.02, 0.03, 0.06), (0.5, 0.25, 1), (-1, 1, 1e-4), (1, 1, 1e-9), (1e-20, 1e-20, 1)]:
            keywords = dict(zip(("lhs_zero_point", "rhs_zero_point", "res_zero_point"), zero_points, strict=True))
            assert_same(
                getattr(qk, f"ele_q{op}")(a, b, *scales, **keywords), ref.ele_q(op, a, b, scales, zero_points, dtype)
            )


@pytest.mark.parametrize("name", ref.FUNCTIONS)
def test_float_functions_meet_their_bound(backend, name):
    count = int(400_000 * EFFORT)
    everywhere = np.linspace(0, 2**32 - 1, count).astype(np.uint32).view(f32)
    x = np.concatenate(
        [
            everywhere,
            np.linspace(-12, 12, count, dtype=f32),
            np.linspace(-110, 110, count // 4, dtype=f32),
            neighbours([1, 88.72284, -3], 300),
        ]
    )
    x = x[np.isfinite(x)]
    with np.errstate(all="ignore"):
        got, want = qk.unary(name, x), ref.FUNCTIONS[name](x.astype(np.float64))
        ulp = np.spacing(np.abs(want).astype(f32).clip(max=3e38)).astype(np.float64)
        allowed = np.maximum(4 * ulp, 2.0**-126 if name in ("exp", "log", "tanh", "erf", "sigmoid") else 5e-7)
        good = (np.abs(got - want) <= allowed) | (got == want.astype(f32)) | np.isnan(got) & np.isnan(want)
    assert good.all(), (x[~good][:5], got[~good][:5], want[~good][:5])


LIMITS = {"erf": -1, "exp": 0, "log": np.nan, "tanh": -1, "elu": -1}


@pytest.mark.parametrize("name", ref.FUNCTIONS)
def test_float_functions_at_the_ends(backend, name):
    top = 1 if name in ("tanh", "erf", "sigmoid", "hardsigmoid") else np.inf
    got = qk.unary(name, f32([-np.inf, np.inf, np.nan, -np.nan]))
    assert_same(got, f32([LIMITS.get(name, 0), top, np.nan, np.nan]), signed_zeros=False)


@pytest.mark.parametrize("name", ref.FUNCTIONS)
def test_a_function_ignores_position_and_tables(matmul_backend, name):
    codes = np.resize(np.arange(256, dtype=u8), 5000)
    for dtype in (i8, u8):
        keywords = {"x_scale": 0.05, "x_zero_point": 3, "out_scale": 0.02, "out_zero_point": 9, "out_dtype": dtype}
        one_by_one = np.array([qk.unary(name, code, **keywords) for code in codes[:256].view(dtype)])
        with qk.trace() as calls:
            assert_same(qk.unary(name, codes.view(dtype)[::-1], **keywords), np.resize(one_by_one, 5000)[::-1])
        assert calls[0].kernel == "lookup"


@pytest.mark.parametrize("dtype", [i8, u8, np.int16, np.uint16, int4, uint4])
@pytest.mark.parametrize("symmetric", [False, True])
def test_chosen_scales_are_always_usable(backend, dtype, symmetric):
    for x, want in [([], 1), ([0, -0.0], 1), ([1e-45], 2.0**-126)]:
        assert qk.choose_qparams(f32(x), dtype, symmetric=symmetric)[0] == want
    x = f32([-3.4e38, 3.4e38])
    scale, zero_point = qk.choose_qparams(x, dtype, symmetric=symmetric)
    assert zero_point.dtype == dtype
    assert (ref.lanes(qk.quantize(x, scale, zero_point)) - int(zero_point)) * float(scale) == pytest.approx(x, rel=0.08)
    assert qk.choose_qparams(np.zeros((0, 3)), dtype, axis=1)[0].tolist() == [1, 1, 1]


@pytest.mark.parametrize("dtype", [*FLOATS, np.float64, i8])
def test_extremes_of_short_runs(backend, dtype):
    rng = np.random.default_rng(0)
    shapes = [*((37, run) for run in (1, 3, 15, 16, 17, 40, 127, 130)), (40, 5, 3), (6, 7, 9, 2, 3), (3000, 11, 49)]
    for shape in shapes:
        x = guarded((rng.standard_normal(shape) * 30).astype(dtype))
        for view, axis, threads in itertools.product([x, x.T, x[..., 1:]], [None, *range(x.ndim)], [1, 3]):
            qk.set_num_threads(threads)
            for got, want in zip(
                qk.choose_qparams(view, axis=axis), ref.choose_qparams(view, i8, axis=axis), strict=True
            ):
                assert_same(got, want, (shape, axis))


@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
def test_short_runs_must_be_finite(backend, bad):
    x = np.ones((40, 20, 3), f32)
    x[17, 3, 1] = bad
    for keywords in ({"axis": 0}, {"axis": 1}, {"group_size": 3}):
        with pytest.raises(ValueError, match="NaN or inf"):
            qk.choose_qparams(x, **keywords)


@pytest.mark.parametrize("dtype", FLOATS)
def test_extremes_of_a_few_channels(backend, dtype):
    for channels in range(2, 18):
        x = np.random.default_rng(channels).standard_normal((1003, channels)).astype(dtype)
        x[-1, 0] = 9
        assert_same(qk.choose_qparams(x, axis=1)[0], ref.choose_qparams(x, i8, axis=1)[0])


@given(st.floats(0, 2.0**29))
def test_quantize_multiplier_is_the_nearest(real):
    multiplier, shift = qk.quantize_multiplier(real)
    if multiplier:
        assert 2**30 <= multiplier < 2**31
        assert 1 <= shift <= 62
        assert abs(Fraction(real) * 2**shift - multiplier) <= Fraction(1, 2)
    else:
        assert real < 2.0**-32


def test_quantize_multiplier_at_its_edges():
    multiplier, shift = qk.quantize_multiplier([0, 1, 1 - 2.0**-40, 0.5 + 2.0**-32, 2.0**-32, 2.0**-33])
    assert multiplier.tolist() == [0, 2**30, 2**30, 2**30 + 1, 2**30, 0]
    assert shift.tolist() == [31, 30, 30, 31, 62, 31]


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("group_size", [None, 1, 20])
def test_quantized_weights_are_no_worse_than_min_max(bits, symmetric, group_size):
    rng = np.random.default_rng(0)
    for w in (rng.standard_normal((2, 70, 33)), rng.standard_normal((40, 64)).T, rng.integers(-7, 8, (64, 5)) * 0.25):
        for dtype in FLOATS:
            given_w, code = w.astype(dtype), i8 if bits == 8 else int4
            packed = qk.quantize_weights(given_w, bits=bits, symmetric=symmetric, group_size=group_size)
            assert packed.group_size == (group_size or (32 if bits == 4 else None))
            size = packed.group_size or w.shape[-2]
            scale, zero = (
                ref.ungroup(p, w.shape[-2], -2, size) for p in ref.choose_qparams(given_w, code, symmetric, -2, size)
            )
            plain = ref.load(ref.store(ref.lanes(given_w), code, scale, zero), scale, zero)
            ours, theirs = (np.square(v - given_w.astype(np.float64)).sum(-2) for v in (packed.dequantize(), plain))
            assert (ours <= theirs).all()


def test_symmetric_4_bits_use_all_codes():
    w = qk.quantize_weights(np.random.default_rng(0).standard_normal((256, 8)), bits=4, symmetric=True).unpack()
    assert np.unique(w["codes"]).tolist() == list(range(-8, 8))
    assert not np.any(w["zero_point"])


# Where glibc's fenv_t keeps the control word, and the bits that round upward and flush subnormals.
CONTROL = {"x86_64": (7, 0x4000 | 0x8040), "aarch64": (0, 1 << 22 | 1 << 24)}.get(platform.machine())


@pytest.mark.skipif(not CONTROL or sys.platform != "linux", reason="needs the layout of fenv_t")
def test_the_callers_float_mode_is_ignored_and_kept(backend):
    libm, (word, bits) = ctypes.CDLL("libm.so.6"), CONTROL
    rng = np.random.default_rng(0)
    x, codes, tiny = values(rng, 100_000, f32), values(rng, 1000, i8), f32([1e-39, 3e-39])
    w = rng.standard_normal((64, 16))
    qk.set_num_threads(2)

    def results():
        with pytest.raises(ValueError, match="scale"):
            qk.quantize(x, 0)
        return [
            qk.binary("div", x, 0.3),
            *(qk.binary("add", tiny, tiny) for _ in range(2)),
            qk.quantize(tiny, 1e-39),
            qk.ele_qmul(codes, codes, 0.1, 0.7, 3.3),
            qk.choose_qparams(w, axis=0)[0],
            w.T @ qk.quantize_weights(w, bits=4, symmetric=True),
        ]

    want, normal, odd, after = results(), *((ctypes.c_uint32 * 8)() for _ in range(3))
    libm.fegetenv(normal)
    libm.fegetenv(odd)
    odd[word] |= bits
    libm.fesetenv(odd)
    try:
        got = results()
        libm.fegetenv(after)
    finally:
        libm.fesetenv(normal)
    assert after[word] & bits == bits
    for one, other in zip(got, want, strict=True):
        assert_same(one, other)


@pytest.mark.parametrize("name", ref.SHIFTS)
def test_shifts_of_the_extremes_by_every_count(backend, name):
    x = np.int32([ref.LOW, ref.LOW + 1, -(2**30), -3, -1, 0, 1, 3, 2**30, ref.HIGH])
    counts = np.int32([ref.LOW, *range(-35, 36), ref.HIGH])[:, None]
    assert_same(qk.binary(name, x, counts), ref.store(ref.step(ref.lanes(x), (name, counts)), np.int32))


def test_a_wide_zero_point_is_subtracted_before_rounding(backend):
    for q in (np.int32(1), np.int32([1]), np.int32([1, 1])):
        assert np.all(qk.dequantize(q, 1.0, -(2**24) - 1) == 2**24 + 2)


def test_saturation_is_dropped_only_where_it_cannot_happen(backend):
    for dtype in (i8, u8, np.int16, np.uint16):
        x = np.array(ref.limits(dtype), dtype)
        for count in range(32):
            for steps in ([("mul", x[:, None]), ("shl", count)], [("shl", count), ("add", 2**30), ("sub", x[:, None])]):
                got = qk.unary(steps[0], x, post_ops=steps[1:], out_dtype=np.int32)
                assert_same(got, ref.store(ref.chain(ref.lanes(x), steps), np.int32))


def assert_every_pair(rng, op, types, scales):
    codes = np.arange(256, dtype=u8)
    lhs, rhs = np.repeat(codes, 256).view(types[0]), np.tile(codes, 256).view(types[1])
    zeros = [int(rng.choice(codes if rng.random() < 0.7 else codes[[0, 127, 128, 255]]).view(t)) for t in types]
    zeros = [0, 0, 0] if rng.random() < 0.4 else zeros
    keywords = dict(zip(("lhs_zero_point", "rhs_zero_point", "res_zero_point"), zeros, strict=True))
    got = getattr(qk, f"ele_q{op}")(lhs, rhs, *scales, 1.0, **keywords, out_dtype=types[2])
    assert_same(got, ref.ele_q(op, lhs, rhs, [*scales, 1.0], zeros, types[2]), (scales, zeros))


CODE_TYPES = [(i8, i8, i8), (u8, u8, u8), (u8, i8, i8), (i8, u8, u8)]


@pytest.mark.parametrize("types", CODE_TYPES)
def test_products_are_rounded_twice_whatever_the_multiplier(backend, types):
    """About one multiplier in ten has a product that a fused multiply-add would round the other way."""
    rng = np.random.default_rng(0)
    drawn = rng.choice([-1, 1], int(60 * EFFORT)) * 10 ** rng.uniform(-6, 0, int(60 * EFFORT))
    for scale in [0.01, 0.1, 2.0**-7, 0.0, 1e-40, 0.4899, -0.4899, 0.51, *drawn.tolist()]:
        assert_every_pair(rng, "mul", types, [scale, 1.0])


@pytest.mark.parametrize("types", CODE_TYPES)
def test_sums_are_rounded_in_float32_whatever_the_multipliers(backend, types):
    """Large terms that cancel are where float32 is furthest from the true sum."""
    rng = np.random.default_rng(0)
    drawn = rng.choice([-1, 1], (int(40 * EFFORT), 2)) * 10 ** rng.uniform(-1.5, 1, (int(40 * EFFORT), 2))
    for scales in [(0.5, 0.25), (1, 1), (0.123, 0.457), (0, 0.7071), (1e-40, 1e-9), (7.5013, -7.5207), *drawn.tolist()]:
        assert_every_pair(rng, "add", types, scales)
