"""Small floats, 2-bit integers, ranges, roundings, blocks and wrapping."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import reference as ref
from reference import POWER, SMALL_FLOATS
from support import FLOATS, SPECIAL, assert_same, cases, draw_machine, guarded, pick, scattered, taking, values

import qkernels as qk

f32, i8, u8, i32 = np.float32, np.int8, np.uint8, np.int32
E4M3, E5M2, *_, E2M1 = SMALL_FLOATS
PART_BYTES = [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2, ml_dtypes.uint2]
NEW_TYPES = [*SMALL_FLOATS, POWER, *PART_BYTES[2:]]
GFLOAT_NAMES = ["e4m3", "e5m2", "e2m3", "e3m2", "e2m1"]


def name_of(dtype):
    return np.dtype(dtype).name


def every_code(dtype):
    info = ml_dtypes.finfo if ref.is_float(dtype) else ml_dtypes.iinfo
    return np.arange(1 << info(dtype).bits).astype(u8).view(dtype)


def around_ties(dtype, source=f32):
    """Each value, each tie, and their neighbours in `source`."""
    grid = np.unique(every_code(dtype).astype(np.float64))
    grid = grid[np.isfinite(grid)]
    centres = np.concatenate([grid, (grid[1:] + grid[:-1]) / 2, SPECIAL]).astype(source)
    return np.concatenate([centres, np.nextafter(centres, source(np.inf)), np.nextafter(centres, source(-np.inf))])


def finite_codes(rng, shape, dtype):
    codes = every_code(dtype)
    return rng.choice(codes[np.abs(codes.astype(f32)) < 500], shape)


@pytest.mark.parametrize("dtype", NEW_TYPES, ids=name_of)
def test_every_code_loads(backend, dtype):
    codes = guarded(np.tile(every_code(dtype), 67))
    want = codes.astype(f32)
    assert_same(qk.reorder(codes, out_dtype=f32), want)
    assert_same(qk.dequantize(codes, 0.5), want * f32(0.5))
    assert_same(qk.binary("rdiv", f32(1), codes), want)
    assert qk.reorder(codes[::-1]).tobytes() == codes[::-1].tobytes()
    assert_same([qk.reorder(code, out_dtype=f32) for code in every_code(dtype)], every_code(dtype).astype(f32))


@pytest.mark.parametrize("dtype", [*SMALL_FLOATS, POWER], ids=name_of)
def test_ties_round_as_in_ml_dtypes(backend, dtype):
    x = around_ties(dtype)
    want = ref.store(x, dtype)
    assert_same(qk.reorder(x, out_dtype=dtype), want)
    assert_same(qk.quantize(x, 1.0, out_dtype=dtype), want)
    assert_same(qk.fake_quantize(x, 1.0, dtype=dtype), want.astype(f32))
    assert_same(qk.fuse(lambda x: x.astype(dtype) * 1.0)(x), want.astype(f32))
    rows = np.resize(x, (len(x), 32))
    with taking("groups"):
        assert_same(qk.quantize(rows, np.ones((len(x), 1), f32), out_dtype=dtype), np.resize(want, rows.shape))


@pytest.mark.parametrize(("dtype", "name"), list(zip(SMALL_FLOATS, GFLOAT_NAMES, strict=True)))
@pytest.mark.parametrize("source", [f32, np.float64])
def test_ties_round_as_in_gfloat(backend, dtype, name, source):
    gfloat = pytest.importorskip("gfloat")
    info = getattr(pytest.importorskip("gfloat.formats"), f"format_info_ocp_{name}")
    x = around_ties(dtype, source)
    x = x[~np.isnan(x)]
    want = np.array([gfloat.round_float(info, float(value), sat=True) for value in x])
    assert_same(qk.reorder(x, out_dtype=dtype).astype(np.float64), want)
    decoded = [gfloat.decode_float(info, code).fval for code in range(1 << info.k)]
    assert_same(qk.reorder(every_code(dtype), out_dtype=f32), f32(decoded))


@pytest.mark.parametrize(("dtype", "name"), list(zip(SMALL_FLOATS, GFLOAT_NAMES, strict=True)))
def test_mx_blocks_equal_gfloats(backend, dtype, name):
    gfloat = pytest.importorskip("gfloat")
    bits = ml_dtypes.finfo(dtype).bits
    info = getattr(pytest.importorskip("gfloat.formats"), f"format_info_mxfp{bits}_{name}")
    rng = np.random.default_rng(0)
    x = f32(rng.standard_normal((20, 32)) * 2.0 ** rng.integers(-135, 120, (20, 1)))
    x[0] = 0
    x[1] = np.nextafter(f32(4), f32(0))
    scale, zero_point = qk.choose_qparams(x, dtype, group_size=32, scale_dtype=POWER)
    assert (scale.dtype, zero_point.dtype, scale.shape) == (POWER, dtype, (20, 1))
    want = f32([gfloat.quantize_block(info, row, gfloat.compute_scale_amax) for row in np.float64(x)])
    assert_same(qk.dequantize(qk.quantize(x, scale, zero_point, group_size=32), scale, group_size=32), want)


def draw_blocks(rng, shape):
    """The keywords, the shape of the parameters, and a function that gives each element its own."""
    if rng.random() < 0.2:
        return {}, (), lambda parameter: parameter
    given = tuple(pick(rng, [1, 2, 5, 16, 32, 32, 128]) for _ in range(rng.integers(1, len(shape) + 1)))
    sides = (1,) * (len(shape) - len(given)) + given
    blocks = np.ix_(*(np.arange(length) // side for length, side in zip(shape, sides, strict=True)))
    counts = tuple(-(-length // side) for length, side in zip(shape, sides, strict=True))
    return {"group_size": given}, counts, lambda parameter: parameter[blocks]


def test_random_conversions(backend):
    for index, rng in cases(400, "formats"):
        draw_machine(rng)
        shape = *(pick(rng, [1, 3, 20, 64, 130]) for _ in range(rng.integers(1, 3))), pick(rng, [7, 64, 96])
        dtype = pick(rng, [i8, i8, u8, np.int16, i32, *PART_BYTES, *SMALL_FLOATS])
        blocks, counts, spread = draw_blocks(rng, shape)
        scale = np.asarray(pick(rng, [0.5, 0.1, 3]) * rng.integers(1, 4, counts)).astype(
            pick(rng, [f32, f32, POWER, E4M3])
        )
        zero_point, rule = np.zeros(counts, dtype), {}
        if not ref.is_float(dtype):
            zero_point = values(rng, counts, dtype)
            rule["rounding"] = pick(rng, list(ref.ROUNDINGS))
            ends = sorted(values(rng, 2, dtype).astype(int).tolist())
            rule["code_range"] = tuple(ends) if ends[0] < ends[1] and rng.random() < 0.5 else None
        x = values(rng, shape, pick(rng, FLOATS))
        x.flat[::3] = rng.integers(-40, 40, x.flat[::3].shape) / 4
        note = f"case {index}"
        codes = ref.store(ref.lanes(x), dtype, spread(scale), spread(zero_point), **rule)
        real = ref.load(codes, spread(scale), spread(zero_point))
        assert_same(qk.quantize(scattered(rng, x), scale, zero_point, out_dtype=dtype, **blocks, **rule), codes, note)
        if dtype in PART_BYTES:  # whose unused bits must be 0
            assert qk.quantize(x, scale, zero_point, out_dtype=dtype, **blocks, **rule).tobytes() == codes.tobytes()
        narrowed = ref.store(real, x.dtype)
        assert_same(
            qk.dequantize(scattered(rng, codes), scale, zero_point, out_dtype=x.dtype, **blocks), narrowed, note
        )
        assert_same(qk.fake_quantize(x, scale, zero_point, dtype=dtype, **blocks, **rule), narrowed, note)


def test_parameters_of_blocks(backend):
    for index, rng in cases(100, "blocks"):
        draw_machine(rng)
        x = rng.standard_normal([pick(rng, [1, 3, 20, 70]) for _ in range(3)], f32)
        blocks, counts, spread = draw_blocks(rng, x.shape)
        dtype, symmetric = pick(rng, [i8, u8, *PART_BYTES, *SMALL_FLOATS]), pick(rng, [False, True])
        scale, zero_point = qk.choose_qparams(scattered(rng, x), dtype, symmetric=symmetric, **blocks)
        assert (scale.shape, zero_point.dtype) == (counts, dtype)
        owners = spread(np.arange(scale.size).reshape(counts))
        for block in rng.integers(scale.size, size=5):
            part = x[np.broadcast_to(owners == block, x.shape)]
            if ref.is_float(dtype):
                want = np.abs(part).max() / f32(ml_dtypes.finfo(dtype).max), 0
            else:
                want = ref.choose_qparams(part, dtype, symmetric)
            assert (scale.flat[block], zero_point.flat[block]) == want, index


def test_ranges_and_types_of_scales():
    assert qk.choose_qparams([-62.0, 1], symmetric=True, code_range=(-32, 31)) == (2, 0)
    assert qk.choose_qparams([-1.0, 2], u8, code_range=(0, 1)) == (3, 0)
    assert_same(qk.choose_qparams([100.0], i8, scale_dtype=POWER)[0], POWER(1))
    assert_same(qk.choose_qparams([6.5], E2M1, scale_dtype=E4M3)[0], E4M3(1.125))
    assert_same(qk.choose_qparams([1e-20], scale_dtype=np.float16)[0], np.float16(2.0**-24))


@pytest.mark.parametrize("step", ref.ROUNDING_STEPS)
def test_rounding_steps(backend, step):
    halves = np.concatenate([np.arange(-9, 9) / 2, [2**22 + 0.5, 2**23 + 1, -(2**23) + 0.5], SPECIAL]).astype(f32)
    x = np.concatenate([halves, np.nextafter(halves, f32(np.inf)), np.nextafter(halves, f32(-np.inf))])
    assert_same(qk.unary(step, x), ref.step(x, step).astype(i32))
    assert_same(qk.unary(step, i8([-3, 5])), i8([-3, 5]))


@pytest.mark.parametrize("rounding", ["half_even", "floor"])
def test_exact_fixed_point(backend, rounding):
    for _, rng in cases(60, rounding):
        acc, shape = values(rng, 99, i32), pick(rng, [(), (99,)])
        multiplier = pick(rng, [1 << rng.integers(0, 31, shape), rng.integers(0, 2**31, shape)])
        shift = rng.integers(1, 63, shape)
        want = ref.fixed_point(acc, multiplier, shift, rounding)
        got = qk.requantize(acc, multiplier, shift, -3, rounding=rounding, out_dtype=i32)
        assert_same(got, ref.store(want - 3, i32))
        assert_same(qk.unary(("rescale", multiplier, shift, rounding), acc), ref.store(want, i32))


def test_wrap(backend):
    x, bits = values(np.random.default_rng(0), 99, i32), np.arange(1, 33, dtype=i32)[:, None]
    assert_same(qk.binary("wrap", x, bits), ref.step(x, ("wrap", bits)).astype(i32))
    assert_same(qk.unary(("wrap", 8), u8([127, 128, 255])), i32([127, -128, -1]))
    assert_same(qk.unary(("wrap", 4), i8([7, 8, -9]), post_ops=[("mul", 2)]), i8([14, -16, 14]))


@pytest.mark.parametrize(("k", "dtype"), [(40, i8), (140_000, i8), (70_000, u8), (2000, np.int16)])
@pytest.mark.parametrize("bits", [32, 20])
def test_wrap_sees_a_product_before_it_saturates(matmul_backend, k, dtype, bits):
    x = np.full((2, k), np.iinfo(dtype).max, dtype)
    codes, bias = np.tile(i8([127, -128, 3, 127, 1]), (k, 1)), i32([2**31 - 1, -(2**31), 5, 0, 2**31 - 1])
    want = ref.step(x.astype(np.int64) @ codes + bias, ("wrap", bits)).astype(i32)
    assert_same(qk.matmul(x, qk.pack_weights(codes), bias=bias, post_ops=[("wrap", bits)]), want)
    assert_same(qk.conv(x[None], qk.pack_filters(codes.T[:, None]), bias=bias, post_ops=[("wrap", bits)])[0], want)


@pytest.mark.parametrize("dtype", NEW_TYPES, ids=name_of)
def test_every_function_reads_them(matmul_backend, dtype):
    rng = np.random.default_rng(0)
    x = finite_codes(rng, (2, 9, 70), dtype)
    wide = x.astype(f32 if ref.is_float(dtype) else i8)
    codes = rng.integers(-128, 128, (70, 40), i8)
    calls = [
        lambda x: qk.matmul(x, qk.pack_weights(codes), compute="int8"),
        lambda x: qk.matmul(x[..., :20], codes[:20, :8], x_zero_point=0 if ref.is_float(dtype) else 1),
        lambda x: qk.conv(x, qk.pack_filters(codes.T.reshape(20, 2, 70)), padding=1),
        lambda x: qk.pool("max", x, 2, out_dtype=f32),
        lambda x: qk.pool("mean", x, 2),
        lambda x: qk.reduce("sum", x, 1),
        lambda x: qk.layer_norm(x, x[0, 0]),
        lambda x: qk.rope(x, x[0, 0, :8], x[0, 1, :8]),
        lambda x: qk.select(x[0], x, x[:, :1], out_dtype=f32),
        lambda x: qk.choose_qparams(x, axis=1)[0],
        qk.fuse(lambda x: (x * x[::-1]).sum(-1) * 1.0),
    ]
    if ref.is_float(dtype):
        calls += [lambda x: qk.attention(x, x, x), lambda x: qk.attention(x[:, :1], x, x, k_scale=0.01)]
        calls += [lambda x: qk.quantize_weights(x).dequantize()]
    for index, call in enumerate(calls):
        assert_same(call(x), call(wide), f"call {index}", signed_zeros=False)
    assert qk.pool("max", x, 2).dtype == dtype


@pytest.mark.parametrize("dtype", SMALL_FLOATS, ids=name_of)
def test_weights_of_small_floats(matmul_backend, dtype, tmp_path):
    rng = np.random.default_rng(0)
    formats = [(None, f32), (32, POWER), (16, E4M3), (5, f32)]
    for (group_size, scale_dtype), (k, n) in itertools.product(formats, [(300, 72), (20, 9), (70, 3)]):
        codes = finite_codes(rng, (k, n), dtype)
        scale = rng.uniform(0.1, 2, (-(-k // (group_size or k)), n)).astype(scale_dtype)
        w = qk.pack_weights(codes, scale, group_size=group_size)
        want, magnitudes = ref.weights(codes, scale.astype(f32), group_size=group_size)
        assert_same(w.dequantize(), f32(want), signed_zeros=False)
        x = rng.standard_normal((140, k), f32)
        for compute in ("f32", "int16", "bf16", "int8"):
            got = qk.matmul(x, w, compute=compute)
            assert (np.abs(got - x @ want) <= ref.slack(x, compute) @ magnitudes).all()
            assert_same(qk.matmul(x[:3], w, compute=compute), got[:3])
        qk.save(tmp_path / "w", {"w": w})
        assert qk.load(tmp_path / "w")["w"] == qk.pack_weights(**w.unpack()) == w
    large = qk.pack_weights(np.zeros((1024, 64), dtype), np.ones((32, 64), POWER), group_size=32)
    assert large.nbytes == 1024 * 64 * ((4 if dtype == E2M1 else 8) + 0.25) / 8


def test_a_fused_product_reads_blocks_of_fp8():
    rng = np.random.default_rng(0)
    codes, scale, x = finite_codes(rng, (40, 70), E4M3), rng.random((3, 3), f32), rng.random((5, 70), f32)
    product = qk.fuse(lambda x, codes, scale: x @ qk.dequantize(codes, scale, group_size=(16, 32)).T)
    want = x @ (codes.astype(np.float64) * scale.repeat(16, 0).repeat(32, 1)[:40, :70]).T
    np.testing.assert_allclose(product(x, codes, scale), want, atol=1e-3)


def test_fuse_traces_the_new_keywords():
    def function(x):
        return qk.fake_quantize(x, 0.5, code_range=(-5, 5), rounding="ceil") + qk.unary(
            ("wrap", 3), qk.unary("floor", x)
        )

    x = np.linspace(-9, 9, 99, dtype=f32)
    with qk.trace() as calls:
        got = qk.fuse(function)(x)
    assert len(calls) == 1
    assert_same(got, f32(np.clip(np.ceil(x * 2), -5, 5) / 2 + (np.floor(x) + 4) % 8 - 4), signed_zeros=False)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"])
def test_torch_tensors(name):
    torch = pytest.importorskip("torch")
    x = torch.tensor([0.25, 1, 64]).to(getattr(torch, name))
    assert_same(qk.reorder(x, out_dtype=f32), f32([0.25, 1, 64]))
    assert qk.binary("mul", x, 2, out=x).float().tolist() == [0.5, 2, 128]
    assert qk.quantize([1.0], 1.0, out_dtype=x.dtype).dtype.name == name


REFUSALS = {
    "rounding is 'nearest'": lambda x: qk.quantize(x, 1, rounding="nearest"),
    "it must be 'half_even'": lambda x: qk.quantize(x, 1, rounding="floor", out_dtype=E4M3),
    r"code_range\[1\] is 200": lambda x: qk.quantize(x, 1, code_range=(0, 200)),
    "code_range needs integer codes": lambda x: qk.fake_quantize(x, 1, dtype=E2M1, code_range=(0, 1)),
    "needs three": lambda x: qk.choose_qparams(x, symmetric=True, code_range=(0, 1)),
    "beyond the scale_dtype": lambda x: qk.choose_qparams(x * 1e9, scale_dtype=np.float16),
    "with float codes it must be 0": lambda x: qk.quantize(x, 1, E4M3(1)),
    r"have shape \(2, 2\)": lambda x: qk.quantize(x, x, group_size=(2, 3)),
    "3 sides": lambda x: qk.choose_qparams(x, group_size=(1, 1, 1)),
    "axis is 0": lambda x: qk.dequantize(x, 1, axis=0, group_size=(2, 2)),
    "33 bits": lambda x: qk.unary("round", x, post_ops=[("wrap", 33)]),
    "wrap needs an integer": lambda x: qk.unary(("wrap", 8), x),
    "scales must be finite": lambda x: qk.dequantize(x, u8([[255, 1, 1, 1]]).view(POWER)),
    "NaN or inf": lambda x: qk.pack_weights(np.full((2, 2), np.nan, E4M3)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSALS[message](np.ones((4, 4), f32))
