"""What may be passed, which dtype and layout come back, and how `out` behaves."""

import array

import numpy as np
import pytest
import reference as ref
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.lib.stride_tricks import as_strided
from support import FLOATS, INTEGERS, TYPES, OnlyDlpack, assert_same, bf16, guarded, int4, run_python, uint4, values

import qkernels as qk

f32, f16, i8, u8, i16, i32 = np.float32, np.float16, np.int8, np.uint8, np.int16, np.int32


def ones(dtype, shape=(2, 3)):
    return np.ones(shape, dtype)


@pytest.mark.parametrize("a", TYPES)
@pytest.mark.parametrize("b", TYPES)
def test_default_dtype_of_a_pair(a, b):
    floats = {dtype for dtype in (a, b) if dtype in FLOATS}
    want = floats.pop() if len(floats) == 1 else f32 if floats else np.promote_types(a, b)
    if {a, b} & set(FLOATS) and {a, b} & {i16, np.uint16, i32}:
        want = f32
    assert qk.binary("add", ones(a), ones(b)).dtype == (i32 if np.dtype(want) in (np.int64, bool) else want)
    assert qk.binary("lt", ones(a), ones(b)).dtype == bool


DEFAULTS = [
    (lambda: qk.binary("add", ones(i8), 1000), i8),
    (lambda: qk.binary("add", ones(i8), i16(1)), i16),
    (lambda: qk.binary("add", 1, 2), i32),
    (lambda: qk.binary("add", [1], [2]), i32),
    (lambda: qk.binary("add", ones(i8), 0.5), f32),
    (lambda: qk.binary("add", ones(f16), 0.5), f16),
    (lambda: qk.binary("add", ones(np.float64), 1), f32),
    (lambda: qk.binary("div", ones(i8), ones(i8)), f32),
    (lambda: qk.binary("add", ones(i8), 1, a_zero_point=1), i32),
    (lambda: qk.binary("add", ones(i8), 1, a_zero_point=[0, 0, 0]), i8),
    (lambda: qk.binary("add", ones(i8), ones(f16), a_scale=f32([1, 2, 3])), f16),
    (lambda: qk.binary("mul", ones(i8), 0.5, post_ops=["round"]), i32),
    (lambda: qk.binary("mul", ones(i8), 2, post_ops=["round"]), i8),
    (lambda: qk.binary("gt", ones(f32), 0, post_ops=[("mul", ones(u8))]), u8),
    (lambda: qk.unary("exp", ones(bf16)), bf16),
    (lambda: qk.unary("sqrt", ones(u8)), f32),
    (lambda: qk.select(ones(f32), ones(u8), 3), u8),
    (lambda: qk.binary("add", ones(u8), 1, out_scale=2), u8),
    (lambda: qk.binary("add", ones(u8), 1, out_scale=2, out_zero_point=i16(1)), i16),
    (lambda: qk.ele_qmul(ones(u8), ones(i8), 1, 1, 1, res_zero_point=200), u8),
    (lambda: qk.ele_qmul([1], [200], 1, 1, 1), i8),
    (lambda: qk.quantize(ones(f32), 1, -3), i8),
    (lambda: qk.quantize(ones(f32), 1, uint4(3)), uint4),
    (lambda: qk.quantize(ones(f32), 1, u8([1, 2, 3])), u8),
    (lambda: qk.quantize(ones(f32), 1, u8(3), out_dtype="int16"), i16),
    (lambda: qk.requantize(ones(i32), 1, 1), i8),
    (lambda: qk.dequantize(ones(i8), f16(1)), f32),
    (lambda: qk.reorder(ones(int4)), int4),
    (lambda: qk.reorder(ones(np.int64)), i32),
    (lambda: qk.reorder(ones(f32), out_dtype="bfloat16"), bf16),
    (lambda: qk.reorder(ones(f32), out_dtype=">i2"), ">i2"),
    (lambda: qk.matmul(ones(f16), ones(i8, (3, 2)), bias=f32([1, 2])), f16),
    (lambda: qk.matmul(ones(np.float64), ones(i8, (3, 2))), f32),
    (lambda: qk.matmul(ones(u8), ones(i8, (3, 2))), i32),
    (lambda: qk.matmul(ones(u8), ones(i8, (3, 2)), x_scale=2), f32),
    (lambda: qk.matmul(ones(u8), ones(i8, (3, 2)), out_scale=2), u8),
]


@pytest.mark.parametrize("index", range(len(DEFAULTS)))
def test_default_dtypes(index):
    call, want = DEFAULTS[index]
    assert call().dtype == np.dtype(want)


@pytest.mark.parametrize(
    "x",
    [[1, 2], (1, 2), range(1, 3), b"\1\2", bytearray(b"\1\2"), array.array("h", [1, 2]), memoryview(i32([1, 2])),
     np.array([1, 2], ">u8"), [True, 2.0], np.array([1, 2]).view(np.recarray), OnlyDlpack(f32([1, 2]))],
)  # fmt: skip
def test_what_people_type(x):
    assert qk.binary("mul", x, 3).tolist() == [3, 6]


def test_buffers_as_out():
    for out in (bytearray(2), array.array("f", [0, 0])):
        assert qk.binary("add", [1, 2], 1, out=out) is out
        assert list(out) == [2, 3]


def test_no_axes_give_a_scalar():
    assert type(qk.binary("add", i8(100), np.array(100, i8))) is i8
    assert qk.binary("add", 1.5, 2) == 3.5


def test_four_bit_types_are_not_sign_extended():
    assert qk.quantize([-1, -20, 20], 1, out_dtype=int4).view(u8).tolist() == [15, 8, 7]
    assert qk.dequantize(u8([15, 8]).view(int4), 1).tolist() == [-1, -8]


def test_works_without_optional_packages():
    code = """
        w = pickle.loads(pickle.dumps(qk.quantize_weights(np.full((3, 1), 7.0), bits=4, symmetric=True)))
        print(np.ones(3) @ w)
        qk.reorder([1.0], out_dtype="bfloat16")
    """
    hide = "import pickle, sys; sys.modules |= dict.fromkeys(['ml_dtypes', 'threadpoolctl', 'safetensors', 'torch'])"
    done = run_python(code, before=hide)
    assert done.stdout == "[21.]\n"
    assert "TypeError: an array of bfloat16 needs the ml_dtypes package" in done.stderr


@given(st.permutations(range(4)))
def test_a_new_result_follows_the_first_operand_of_its_shape(order):
    x = np.zeros((2, 3, 4, 5), f32).transpose(order)
    assert qk.binary("add", x[:1], x).strides == x.strides
    assert qk.binary("add", 1, x[0], post_ops=[("add", x[::-1])]).strides == x.strides
    assert qk.binary("add", x.copy(), x).flags.c_contiguous
    assert qk.binary("add", x[:1], x[:, :1]).flags.c_contiguous
    assert qk.quantize(x, 1).strides == tuple(stride // 4 for stride in x.strides)
    assert qk.reorder(x).flags.c_contiguous


@given(arrays.mutually_broadcastable_shapes(num_shapes=3, min_side=0, max_side=4, max_dims=6))
def test_every_operand_broadcasts(shapes):
    a, b, c = (np.arange(np.prod(shape, dtype=int), dtype=i32).reshape(shape) for shape in shapes.input_shapes)
    assert_same(qk.binary("sub", a, b, post_ops=[("mul", c)]), (a - b) * c)


@given(st.integers(1, 300), st.data())
def test_out_may_overlap_in_any_way(length, data):
    def draw():
        step = data.draw(st.sampled_from([1, 1, 2, -1]))
        start = data.draw(st.integers(0, 3)) + (length - 1) * (step < 0)
        return memory[start::step][:length]

    memory = np.arange(700, dtype=f32)
    a, b, out = draw(), draw(), draw()
    want = (a - b) * a[0] + out
    assert_same(qk.binary("sub", a, b, post_ops=[("mul", a[:1]), ("add", out)], out=out), want)


@pytest.mark.parametrize("dtype", [f32, bf16, *INTEGERS])
def test_in_place_use_copies_nothing(backend, dtype):
    rng = np.random.default_rng(0)
    for shape in [(5,), (70,), (333,), (9001,), (7, 300), (40, 3)]:
        x, y = guarded(values(rng, shape, dtype)), values(rng, shape[-1:], dtype)
        for steps in ([], [("mul", 3)], [("rsub", x), "square"]):
            want = ref.store(ref.chain(ref.lanes(x), [("add", y), *steps]), dtype)
            with qk.trace() as calls:
                assert_same(qk.binary("add", x, y, post_ops=steps, out=x), want)
            assert calls[0].copied_bytes == 0


def test_overlapping_parameters_and_widths():
    x = f32([[2, 4], [6, 8]])
    assert qk.dequantize(i8([[1, 2], [3, 4]]), x[0], axis=1, out=x).tolist() == [[2, 8], [6, 16]]
    wide = np.arange(100, dtype=i32)
    narrow = wide.view(i8)[:100]
    want = narrow.astype(i32)
    assert_same(qk.reorder(narrow, out=wide), want)
    square = np.arange(400, dtype=f32).reshape(20, 20)
    want = square @ np.eye(20)[::-1] + square
    assert (qk.matmul(square, np.eye(20, dtype=i8)[::-1], post_ops=[("add", square)], out=square) == want).all()


def test_interleaved_views_are_not_overlap():
    memory = np.zeros(20, i8)
    out = as_strided(memory, (3, 2), (2, 3))
    assert qk.reorder([[1, 2], [3, 4], [5, 6]], out=out).tolist() == [[1, 2], [3, 4], [5, 6]]
    with qk.trace() as calls:
        qk.binary("add", memory[::2], 1, out=memory[1::2])
    assert calls[0].copied_bytes == 0


def test_repeated_small_calls_follow_their_arguments(backend):
    rng = np.random.default_rng(0)
    for _ in range(300):
        length, (a_type, b_type, out_type) = rng.choice([2, 16, 70, 1000]), rng.choice([f32, i8, i32, np.int64], 3)
        op, out = rng.choice(["add", "mul", "max"]), np.zeros(length, f32 if out_type is np.int64 else out_type)
        for _ in range(2):
            a, b = values(rng, length, a_type), values(rng, length, b_type)
            want = ref.step(ref.lanes(a), (op, b))
            assert_same(qk.binary(op, a, b, out=out), ref.store(want, out.dtype), signed_zeros=False)
            fresh = qk.binary(op, a, b)
            assert fresh.dtype == (f32 if want.dtype == f32 else i8 if a_type == b_type == i8 else i32)
            assert_same(fresh, ref.store(want, fresh.dtype), signed_zeros=False)
    qk.binary("add", np.array([1, 2]), np.array([1, 2]))
    with pytest.raises(OverflowError):
        qk.binary("add", np.array([1, 2**40]), np.array([1, 2]))


def test_the_highest_rank_and_longest_chain():
    x = np.arange(16, dtype=i32).reshape((1,) * 60 + (2,) * 4)
    steps = [("clip", x - 1, x + 40), ("rescale", x * 0 + 2, x * 0 + 1)] * 16
    assert_same(qk.binary("add", x, x, post_ops=steps), ref.store(ref.chain(ref.lanes(2 * x), steps), i32))


def test_one_dimensional_parameters_find_their_axis():
    x = ones(i8, (2, 3, 4))
    assert_same(qk.dequantize(x, [1, 2, 3]), x * f32([[1], [2], [3]]))
    assert_same(qk.dequantize(x, [[[[2]]]], [0, 1], axis=0), (x - f32([[[0]], [[1]]])) * 2)
    # `axis` counts before a post-op adds one.
    got = qk.unary("relu", x, x_scale=[1, 2], axis=0, post_ops=[("add", np.zeros((2, 1, 1, 1), f32))])
    assert_same(got, np.stack([x * f32([[[1]], [[2]]])] * 2))
    got = qk.dequantize(ones(i8, (2, 5)), [[1, 2], [3, 4]], [[0], [2]], group_size=3)
    assert_same(got, f32([[1, 1, 1, 2, 2], [-3, -3, -3, -4, -4]]))


def test_very_many_multipliers(backend):
    rng = np.random.default_rng(0)
    a, rows, columns = values(rng, (300, 300), i8), rng.random((300, 1), f32), rng.random((1, 300), f32)
    for op in ("mul", "sub"):
        with qk.trace() as calls:
            got = getattr(qk, f"ele_q{op}")(a, a.T, rows, columns, 3.0)
        assert_same(got, ref.ele_q(op, a, a.T, (rows, columns, 3.0), (0, 0, 0), i8))
        assert "multipliers" in calls[0].reason
    # Only the products that occur must be finite.
    assert qk.ele_qmul(i8([1, 1]), i8([1, 1]), [1e30, 1], [1, 1e30], 1e30).tolist() == [1, 1]
