"""A refused call names its cause, and writes nothing."""

import numpy as np
import pytest
from junk import junk
from numpy.lib.stride_tricks import as_strided
from support import cases, pick

import qkernels as qk

f32, i8, u8, i32 = np.float32, np.int8, np.uint8, np.int32
X, Q, SQUARE = np.ones((2, 3), f32), np.ones((2, 3), i8), np.ones((3, 3), i8)
W = qk.pack_weights(SQUARE, 0.5)
GROUPED = qk.pack_weights(SQUARE, np.ones((2, 3)), group_size=2)

# The arguments of a call that works, with an int8 (2, 3) result.
GOOD = {
    qk.binary: {"op": "add", "a": Q, "b": Q},
    qk.unary: {"op": "relu", "x": Q},
    qk.select: {"condition": Q, "a": Q, "b": Q},
    qk.ele_qmul: {"lhs": Q, "rhs": Q, "lhs_scale": 1, "rhs_scale": 1, "res_scale": 1},
    qk.ele_qadd: {"lhs": Q, "rhs": Q, "lhs_scale": 1, "rhs_scale": 1, "res_scale": 1},
    qk.quantize: {"x": X, "scale": 1},
    qk.dequantize: {"q": Q, "scale": 1},
    qk.requantize: {"acc": Q, "multiplier": 1, "shift": 1},
    qk.reorder: {"x": X},
    qk.matmul: {"x": Q, "w": W},
}

REFUSALS = [
    (qk.binary, {"op": "pow"}, ValueError, "op is 'pow'.*add"),
    (qk.binary, {"op": "relu"}, ValueError, "op is 'relu'"),
    (qk.binary, {"op": np.add}, TypeError, "op is"),
    (qk.binary, {"b": np.ones(4)}, ValueError, r"b has shape \(4,\).*\(2, 3\)"),
    (qk.binary, {"b": 1j}, TypeError, "b has dtype complex128"),
    (qk.binary, {"a": None}, TypeError, "a has dtype object"),
    (qk.binary, {"a": "1"}, TypeError, "a has dtype"),
    (qk.binary, {"a": [[1], [1, 2]]}, ValueError, "a is not an array"),
    (qk.binary, {"a": np.ma.masked_array(Q)}, TypeError, "a is a masked array"),
    (qk.binary, {"b": 2**31}, OverflowError, "b holds 2147483648"),
    (qk.binary, {"b": [1, 2, -(2**40)]}, OverflowError, "b holds -1099511627776"),
    (qk.binary, {"b": [1, 2, 2**70]}, OverflowError, "b holds"),
    (qk.binary, {"b": np.uint32([1, 2, 2**31])}, OverflowError, "b holds 2147483648"),
    (qk.binary, {"b": np.uint64([1, 2, 2**64 - 1])}, OverflowError, "b holds 18446744073709551615"),
    (qk.binary, {"op": "shl", "a": X}, TypeError, "shl.*round"),
    (qk.binary, {"op": "and", "b": 1.0}, TypeError, "and needs an integer operand"),
    (qk.binary, {"post_ops": ["relu"] * 33}, ValueError, "33 steps.*32"),
    (qk.binary, {"post_ops": "relu"}, TypeError, "post_ops is 'relu'.*list"),
    (qk.binary, {"post_ops": ("add", 1)}, ValueError, r"post_ops\[0\] gives add 0 operands"),
    (qk.binary, {"post_ops": ["relu", ("clip", 1)]}, ValueError, r"post_ops\[1\].*low, high"),
    (qk.binary, {"post_ops": ["swish"]}, ValueError, "'swish'.*silu"),
    (qk.binary, {"post_ops": [()]}, TypeError, r"post_ops\[0\]"),
    (qk.binary, {"post_ops": ["exp", ("rescale", 1, 1)]}, TypeError, "rescale needs an integer value"),
    (qk.binary, {"post_ops": [("add", np.ones((2, 1, 1)))]}, ValueError, r"out has shape \(2, 3\).*\(2, 2, 3\)"),
    (qk.binary, {"a_scale": np.nan}, ValueError, "a_scale.*nan.*finite"),
    (qk.binary, {"b_scale": [1, 2, 1e39]}, ValueError, "b_scale.*inf.*finite"),
    (qk.binary, {"out_scale": [1, 1e-60]}, ValueError, "out_scale.*must not be 0"),
    (qk.binary, {"a_scale": [1, 2, 3, 4]}, ValueError, "a_scale has 4 values"),
    (qk.binary, {"a_scale": [1, 2], "axis": 1}, ValueError, "a_scale has 2 values.*axis 1"),
    (qk.binary, {"a_scale": np.ones((2, 2, 3))}, ValueError, r"a_scale has shape \(2, 2, 3\)"),
    (qk.binary, {"a": SQUARE, "b": 1, "a_scale": [1, 2, 3]}, ValueError, "several axes.*axis"),
    (qk.binary, {"axis": 2}, ValueError, "axis is 2.*-2 to 1"),
    (qk.binary, {"axis": 1.0}, TypeError, "axis is 1.0"),
    (qk.binary, {"a_zero_point": 128}, ValueError, "a_zero_point holds 128.*-128 to 127"),
    (qk.binary, {"b_zero_point": u8([0, 200])}, ValueError, "b_zero_point holds 200"),
    (qk.binary, {"a_zero_point": 0.5}, TypeError, "a_zero_point.*integer"),
    (qk.binary, {"a": X, "a_zero_point": 1}, ValueError, "a_zero_point holds 1; it must be 0.*float32"),
    (qk.binary, {"out_dtype": u8}, TypeError, "out has dtype int8.*uint8"),
    (qk.binary, {"out": None, "out_dtype": float}, TypeError, "out_dtype.*float64"),
    (qk.binary, {"out": None, "out_dtype": "uint32"}, TypeError, "out_dtype.*uint32"),
    (qk.binary, {"out": None, "out_dtype": "int7"}, TypeError, "out_dtype is 'int7'"),
    (qk.binary, {"out": np.ones((2, 3), np.int64)}, TypeError, "out.*int64"),
    (qk.binary, {"out": [[0] * 3] * 2}, TypeError, "out is a list"),
    (qk.binary, {"out": as_strided(np.ones(9, i8), (2, 3), (2, 1))}, ValueError, "out.*overlap"),
    (qk.binary, {"out": as_strided(np.ones(9, i8), (2, 3), (0, 1))}, ValueError, "out.*overlap"),
    (qk.binary, {"out": X.copy(), "out_scale": 1}, TypeError, "out_scale needs an integer result"),
    (qk.binary, {"out": X.copy(), "out_zero_point": 1}, TypeError, "out_zero_point needs an integer result"),
    (qk.unary, {"op": "add"}, ValueError, "op gives add 0 operands"),
    (qk.select, {"condition": np.ones(5)}, ValueError, "does not broadcast"),
    (qk.ele_qmul, {"rhs": X}, TypeError, "rhs has dtype float32.*int8 or uint8"),
    (qk.ele_qmul, {"lhs": [-1, 0, 200]}, ValueError, "lhs needs the range -1 to 200"),
    (qk.ele_qmul, {"lhs_scale": 1e30, "rhs_scale": [1, 1e30]}, ValueError, "combined scale"),
    (qk.ele_qadd, {"rhs_scale": 1e30, "res_scale": 1e-30}, ValueError, "rhs_scale / res_scale.*combined scale"),
    (qk.ele_qmul, {"res_scale": 0}, ValueError, "res_scale.*must not be 0"),
    (qk.ele_qmul, {"res_zero_point": 128}, ValueError, "res_zero_point holds 128"),
    (qk.ele_qmul, {"out": X.copy()}, TypeError, "integer result"),
    (qk.quantize, {"out": None, "zero_point": 3}, ValueError, "zero_point is positive.*out_dtype"),
    (qk.quantize, {"scale": None}, TypeError, "scale"),
    (qk.quantize, {"group_size": 0}, ValueError, "group_size is 0"),
    (qk.quantize, {"group_size": 2, "scale": np.ones((2, 1))}, ValueError, r"scale has shape \(2, 1\).*\(2, 2\)"),
    (qk.quantize, {"group_size": 2, "scale": np.ones((3, 2))}, ValueError, r"scale has shape \(3, 2\)"),
    (qk.dequantize, {}, TypeError, "float result"),
    (qk.requantize, {"acc": X}, TypeError, "acc holds floats"),
    (qk.requantize, {"multiplier": -1}, ValueError, "multiplier holds -1"),
    (qk.requantize, {"multiplier": [1, 2**31]}, ValueError, "multiplier holds 2147483648"),
    (qk.requantize, {"shift": 63}, ValueError, "shift holds 63.*1 to 62"),
    (qk.requantize, {"rounding": "even"}, ValueError, "rounding is 'even'.*double_up"),
    (qk.matmul, {"x": Q.T}, ValueError, r"x has shape \(3, 2\).*K of w, 3"),
    (qk.matmul, {"w": np.ones((5, 3), i8)}, ValueError, r"K of w, 5.*Linear.*\.T"),
    (qk.matmul, {"x": 1.0}, ValueError, "x has shape"),
    (qk.matmul, {"x": Q.astype(i32)}, TypeError, "x has dtype int32"),
    (qk.matmul, {"w": np.ones((3, 3))}, TypeError, "w has dtype float64.*quantize_weights"),
    (qk.matmul, {"x": np.ones((2, 1, 3)), "w": np.ones((3, 3, 3), i8)}, ValueError, "batch axes"),
    (qk.matmul, {"compute": "fp8"}, ValueError, "compute is 'fp8'.*bf16"),
    (qk.matmul, {"x_group_size": 0}, ValueError, "x_group_size is 0"),
    (qk.matmul, {"x_scale": [1, 2, 3]}, ValueError, r"x_scale has shape \(3,\).*\(2, 1\)"),
    (qk.matmul, {"x_zero_point": [[1], [200]]}, ValueError, "x_zero_point holds 200"),
    (qk.matmul, {"x": X, "x_zero_point": 1}, ValueError, "x_zero_point holds 1"),
    (qk.matmul, {"x": X, "bias": i32([1, 2, 3])}, TypeError, "bias holds integers"),
    (qk.matmul, {"w": GROUPED, "bias": i32([1, 2, 3])}, TypeError, "bias holds integers"),
    (qk.matmul, {"bias": np.ones(2)}, ValueError, "bias has shape"),
    (qk.matmul, {"out_scale": [1, 2]}, ValueError, "out_scale has 2 values"),
]


@pytest.mark.parametrize(("function", "changes", "error", "message"), REFUSALS)
def test_refusals(function, changes, error, message):
    arguments = GOOD[function] | {"out": np.full((2, 3), 77, i8)} | changes
    before = np.array(arguments["out"])
    with pytest.raises(error, match=message):
        function(**arguments)
    assert np.array_equal(arguments["out"], before)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: qk.choose_qparams([1, np.nan]), ValueError, "NaN or inf"),
        (lambda: qk.choose_qparams([[1, -np.inf]], axis=1), ValueError, "NaN or inf"),
        (lambda: qk.choose_qparams(X, f32), TypeError, "dtype is float32"),
        (lambda: qk.quantize_multiplier(-1.0), ValueError, "real holds -1"),
        (lambda: qk.quantize_multiplier([1, np.nan]), ValueError, "real holds nan"),
        (lambda: qk.quantize_multiplier(2.0**30), ValueError, "below 2"),
        (lambda: qk.pack_weights(X), TypeError, "codes has dtype float32"),
        (lambda: qk.pack_weights(Q[0]), ValueError, r"codes has shape \(3,\)"),
        (lambda: qk.pack_weights(Q * 8, bits=4), ValueError, "codes holds 8.*int4"),
        (lambda: qk.pack_weights(u8(Q * 16), bits=4), ValueError, "codes holds 16.*uint4"),
        (lambda: qk.pack_weights(Q, bits=1), ValueError, "bits is 1"),
        (lambda: qk.pack_weights(Q, [1, 2]), ValueError, r"scale has shape \(2,\)"),
        (lambda: qk.pack_weights(Q, X), ValueError, "scale has shape.*group_size=None"),
        (lambda: qk.pack_weights(Q, np.inf), ValueError, "scale.*finite"),
        (lambda: qk.pack_weights(Q, offset="a"), TypeError, "offset has dtype"),
        (lambda: qk.pack_weights(Q, 1, 200), ValueError, "zero_point holds 200"),
        (lambda: qk.pack_weights(Q, 1, 0.5), TypeError, "zero_point.*offset"),
        (lambda: qk.pack_weights(Q, group_size=1, group_index=[0, 0]), ValueError, "group_index"),
        (lambda: qk.quantize_weights(Q), TypeError, "w has dtype int8"),
        (lambda: qk.quantize_weights(X * np.nan), ValueError, "w holds NaN"),
        (lambda: W.take([3]), ValueError, "columns holds 3"),
        (lambda: W.take([0.5]), TypeError, "columns has dtype"),
        (lambda: qk.PackedWeights(), TypeError, "pack_weights"),
        (lambda: qk.set_backend("sse9"), ValueError, "sse9.*scalar"),
        (lambda: qk.set_num_threads(0), ValueError, "n is 0"),
        (lambda: qk.set_num_threads(1.5), TypeError, "n is 1.5"),
    ],
)
def test_other_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


KEYWORDS = {
    qk.binary: "post_ops a_scale a_zero_point b_scale b_zero_point out_scale out_zero_point axis out out_dtype",
    qk.unary: "post_ops x_scale x_zero_point out_scale out_zero_point axis out out_dtype",
    qk.select: "post_ops out out_dtype",
    qk.ele_qmul: "lhs_zero_point rhs_zero_point res_zero_point axis out out_dtype",
    qk.ele_qadd: "lhs_zero_point rhs_zero_point res_zero_point axis out out_dtype",
    qk.quantize: "zero_point axis group_size out out_dtype",
    qk.dequantize: "zero_point axis group_size out out_dtype",
    qk.requantize: "zero_point rounding axis out out_dtype",
    qk.reorder: "out out_dtype",
    qk.matmul: "bias post_ops compute x_group_size x_scale x_zero_point out_scale out_zero_point out out_dtype",
    qk.choose_qparams: "x dtype symmetric axis group_size",
    qk.quantize_multiplier: "real",
    qk.pack_weights: "scale zero_point bits group_size offset group_index",
    qk.quantize_weights: "bits group_size symmetric",
}
ALSO_GOOD = {
    qk.choose_qparams: {"x": X},
    qk.quantize_multiplier: {"real": 1},
    qk.pack_weights: {"codes": Q},
    qk.quantize_weights: {"w": X},
}


def test_any_wrong_argument_is_refused_cleanly():
    refused = 0
    for index, rng in cases(6000, "junk"):
        function = pick(rng, list(KEYWORDS))
        arguments = dict((GOOD | ALSO_GOOD)[function])
        out = np.full((2, 3), 77, pick(rng, [i8, f32]))
        if function in GOOD and rng.random() < 0.6:
            arguments["out"] = out
        for name in rng.choice([*arguments, *KEYWORDS[function].split()], rng.integers(1, 4)):
            arguments[name] = junk(rng)
        try:
            function(**arguments)
        except TypeError, ValueError, OverflowError:
            assert (out == 77).all(), f"case {index}"
            refused += 1
    assert refused
