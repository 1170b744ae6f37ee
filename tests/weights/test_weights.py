"""PackedWeights as an object, and matmul's shapes, accuracy and trace."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
import reference as ref
from support import assert_runs, assert_same, int4, uint4

import qkernels as qk

f32, i8, u8 = np.float32, np.int8, np.uint8
NORMS = {"f32": 1e-5, "int16": 1e-4, "bf16": 1e-2, "int8": 2e-2}


def gaussian(*shape):
    return np.random.default_rng(shape).standard_normal(shape, f32)


@pytest.mark.parametrize("compute", NORMS)
@pytest.mark.parametrize("bits", [4, 8])
def test_error_of_the_norm(matmul_backend, compute, bits):
    x, w = gaussian(3, 5000), qk.quantize_weights(gaussian(5000, 20), bits=bits)
    want = np.einsum("mk,kn", x.astype(np.float64), w.dequantize())
    got = qk.matmul(x, w, compute=compute, x_group_size=5000)
    assert np.linalg.norm(got - want) <= NORMS[compute] * np.linalg.norm(want)


@pytest.mark.parametrize("compute", NORMS)
def test_codes_equal_to_their_zero_point_give_exact_zeros(matmul_backend, compute):
    w = qk.pack_weights(np.full((300, 20), 201, u8), 1e3, 201)
    assert not qk.matmul(gaussian(30, 300) * 1e6, w, compute=compute).any()


def test_float32_activations_are_not_lowered(matmul_backend):
    x = gaussian(30, 40) * f32(10.0) ** np.arange(-20, 20, dtype=f32)
    assert_same(qk.matmul(x, np.eye(40, dtype=i8)), x)


@pytest.mark.parametrize("x_shape", [(4,), (0, 4), (2, 4), (3, 1, 2, 4), (5, 1, 4)])
@pytest.mark.parametrize("w_shape", [(4,), (4, 0), (4, 3), (1, 4, 3), (5, 4, 1), (0, 1, 1, 4, 2)])
def test_shapes_are_those_of_numpy(x_shape, w_shape):
    x, w = (np.resize(np.arange(-9, 20, dtype=i8), shape) for shape in (x_shape, w_shape))
    assert_same(qk.matmul(x, w), x.astype(np.int32) @ w)
    assert_same(qk.matmul(f32(x), w), f32(x) @ w)


def test_no_k_gives_the_bias(matmul_backend):
    for w in (
        qk.quantize_weights(np.ones((0, 16))),
        qk.pack_weights(np.ones((0, 16), u8), np.ones((0, 16)), group_size=8),
    ):
        assert_same(qk.matmul(np.ones((2, 0), u8), w, bias=2.0), np.full((2, 16), 2, f32))
        assert_same(np.ones((2, 0)) @ w, np.zeros((2, 16), f32))
        assert w.dequantize().shape == (0, 16)


def test_many_rows_with_zero_points(matmul_backend):
    rng = np.random.default_rng(0)
    x, codes, zero = (
        rng.integers(0, 256, (500, 1100), u8),
        rng.integers(-128, 128, (1100, 32), i8),
        rng.integers(0, 256, (500, 1), u8),
    )
    assert_same(qk.matmul(x, codes, x_zero_point=zero), (x.astype(np.int32) - zero) @ codes)


def test_weights_are_immutable_and_own_their_memory():
    codes, scale = np.ones((8, 16), i8), np.full(16, 0.1, f32)
    w = qk.pack_weights(codes, scale, np.arange(16), offset=scale)
    want = w.dequantize()
    for array in (codes, scale, *(part for part in w.unpack().values() if isinstance(part, np.ndarray))):
        array[...] = 5
    assert_same(w.dequantize(), want)
    for name in ("bits", "shape", "_codes"):
        with pytest.raises(AttributeError):
            setattr(w, name, 4)


@pytest.mark.parametrize("bits", [4, 8])
def test_size_copies_and_equality(bits):
    w = qk.quantize_weights(gaussian(256, 64), bits=bits, group_size=32)
    assert (w.shape, w.bits, w.group_size) == ((256, 64), bits, 32)
    assert 256 * 64 * bits // 8 < w.nbytes <= 256 * 64 * bits // 8 + 2 * 4 * 8 * 64
    assert f"int{bits}[256, 64], group_size=32" in repr(w)
    for twin in (copy.deepcopy(w), pickle.loads(pickle.dumps(w))):
        assert twin == w
        assert hash(twin) == hash(w)
    assert w != qk.pack_weights(**w.unpack() | {"scale": 1.0})


def test_four_bit_dtypes_and_lists_as_codes():
    for dtype, row in ((int4, [-8, 7]), (uint4, [0, 15])):
        for codes in (np.array([row], dtype), [row]):
            assert qk.pack_weights(codes, 2.0, np.array(1, dtype), bits=4).dequantize().tolist() == [
                [2 * (c - 1) for c in row]
            ]


def test_weights_are_not_an_array():
    w = qk.pack_weights([[1, 2], [3, 4]])
    for convert in (np.asarray, np.array, qk.reorder):
        with pytest.raises(TypeError, match=r"dequantize\(\)"):
            convert(w)
    assert (np.ones(2, f32) @ w).tolist() == [4, 6]


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float6_e2m3fn", "float4_e2m1fn"])
def test_tiny_floats_as_parameters(name):
    values = np.array([0.5, 4], getattr(ml_dtypes, name))
    assert qk.pack_weights([[1, 2]], values, offset=values).dequantize().tolist() == [[1, 12]]


def test_a_parameter_of_another_type_is_refused_by_name():
    with pytest.raises(TypeError, match=r"scale has dtype complex128; .* float type of at most 64 bits"):
        qk.pack_weights([[1]], 1j)


def test_every_block_of_a_large_scale_is_checked():
    codes, scale = np.ones((300, 300), i8), np.ones((300, 300))
    scale[-1, -1] = 0.1  # the only one that float16 cannot hold
    assert_same(qk.pack_weights(codes, scale, group_size=1).dequantize(), f32(scale))
    scale[-1, -1] = 1e39
    with pytest.raises(ValueError, match="inf in float32"):
        qk.pack_weights(codes, scale, group_size=1)


def test_broadcast_views_equal_their_copies():
    views = [np.broadcast_to(row, (3, 20)) for row in (np.arange(20).astype(uint4), gaussian(20), np.arange(20))]
    copies = [view.copy() for view in views]
    assert qk.pack_weights(*views, bits=4, group_size=1) == qk.pack_weights(*copies, bits=4, group_size=1)


def test_huge_views_are_refused_without_a_scan():
    """Scanning any of these would outlast the time limit of the process. No address space holds 10**16 bytes."""
    code = """
        import ml_dtypes, pytest

        def huge(value):
            return np.broadcast_to(value, (10**8, 10**8))

        one = np.int8(1)
        with pytest.raises(ValueError, match="codes holds 9"):
            qk.pack_weights(huge(np.int8(9)), bits=4)
        windows = np.lib.stride_tricks.as_strided(np.ones(10**6, np.int8), (10**4,) * 4, (1,) * 4)
        for bits in (4, 8):
            for codes in (huge(one), huge(np.array(1, ml_dtypes.int4)), windows):
                with pytest.raises(MemoryError):
                    qk.pack_weights(codes, bits=bits)
            with pytest.raises(MemoryError):
                qk.quantize_weights(huge(np.float32(1)), bits=bits)
        for name in ("scale", "zero_point", "offset", "group_index"):
            with pytest.raises(ValueError, match=name):
                qk.pack_weights([[1]], **{name: huge(one)})
            with pytest.raises(MemoryError):
                qk.pack_weights(huge(one), bits=4, group_size=1, **{name: huge(one)})
    """
    assert_runs(code)


def test_scattered_groups(matmul_backend):
    rng = np.random.default_rng(0)
    codes, scale, index = (
        rng.integers(-8, 8, (40, 5), i8),
        rng.random((3, 5), f32),
        rng.permutation(np.arange(40) // 16),
    )
    w, want = qk.pack_weights(codes, scale, bits=4, group_size=16, group_index=index), ref.load(codes, scale[index])
    assert_same(w.dequantize(), want)
    assert_same(w.take([[4], [0]]), want.T[[[4], [0]]])
    assert_same(np.eye(40, dtype=f32) @ w, want, signed_zeros=False)
    assert pickle.loads(pickle.dumps(w)) == w


def test_trace_names_the_kernel_and_says_why(matmul_backend):
    x, w = gaussian(2, 64), qk.quantize_weights(gaussian(64, 32), bits=4)
    with qk.trace() as calls:
        qk.matmul(x, w)
        qk.matmul(x, w, compute="bf16")
        qk.matmul(x, qk.quantize_weights(gaussian(64, 32), group_size=5), compute="int8")
        qk.matmul(x[:, ::-1], np.ones((64, 3), i8))
    plain, halves, odd, copied = calls
    assert (plain.kernel, plain.reason, plain.dtypes) == ("f32_w4_packed", "", ("float32", "int4", "float32"))
    assert plain.shapes == ((2, 64), (64, 32), (2, 32))
    assert (halves.kernel == "bf16_w4_packed") == (matmul_backend == "avx512_bf16") == (not halves.reason)
    assert (odd.kernel, "group_size" in odd.reason) == ("f32_w8_expanded", True)
    assert copied.copied_bytes == x.nbytes
    assert "strided" in copied.reason


@pytest.mark.parametrize("compute", NORMS)
@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_sums_do_not_overflow(matmul_backend, compute, bits):
    for code, zero_point in (((1 << bits) - 1, 0), (0, 255)):
        w = qk.pack_weights(np.full((2100, 2), code, u8), None, zero_point, bits=bits)
        got = qk.matmul(np.ones(2100, f32), w, compute=compute, x_group_size=2100)
        assert got == pytest.approx(2100 * (code - zero_point), rel=1e-5)
