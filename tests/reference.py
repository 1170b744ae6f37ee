"""The documented results in plain NumPy, sharing no code with qkernels. Integers are int64 here, floats float32."""

import math
import operator

import ml_dtypes
import numpy as np

f32 = np.float32
LOW, HIGH = -(2**31), 2**31 - 1
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
SHIFTS = ("shl", "shr", "shr_half_up", "shr_half_away", "shr_half_even")
SMALL_FLOATS = [
    getattr(ml_dtypes, f"float{name}") for name in ("8_e4m3fn", "8_e5m2", "6_e2m3fn", "6_e3m2fn", "4_e2m1fn")
]
POWER = ml_dtypes.float8_e8m0fnu
# In float64, where adding a half to a float32 cannot reach the next whole number by rounding.
ROUNDINGS = {
    "half_even": np.rint,
    "half_away": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
    "half_up": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
}
ROUNDING_STEPS = {"round": "half_even", "round_half_away": "half_away", "round_half_up": "half_up"}
ROUNDING_STEPS |= {name: name for name in ("floor", "ceil", "trunc")}
quiet = np.errstate(all="ignore")


def is_float(dtype):
    return "float" in np.dtype(dtype).name


def limits(dtype):
    info = ml_dtypes.iinfo(np.dtype(dtype).newbyteorder("="))
    return int(info.min), int(info.max)


@quiet
def lanes(x):
    x = np.asarray(x)
    return x.astype(f32) if is_float(x.dtype) else x.astype(np.int64)


def saturate(value):
    return np.asarray(np.clip(value, LOW, HIGH)).astype(np.int64)


def shift(name, value, count):
    count = np.clip(-count if name == "shl" else count, -31, 40)
    n = np.maximum(count, 0)
    floor, remainder, unit = value >> n, value & ((1 << n) - 1), 1 << n
    tie_goes_up = {"shr_half_up": True, "shr_half_away": value > 0, "shr_half_even": floor % 2 == 1}.get(name)
    if tie_goes_up is not None:
        floor = floor + ((2 * remainder > unit) | ((2 * remainder == unit) & tie_goes_up))
    return saturate(floor * (1 << np.maximum(-count, 0)))


def fixed_point(acc, multiplier, shift, rounding="single"):
    acc, multiplier, shift = lanes(acc), lanes(multiplier), lanes(shift)
    if rounding in ("half_even", "floor"):
        floor, remainder = np.divmod(acc * multiplier, 1 << shift)
        half = 1 << (shift - 1)
        return floor + (rounding == "half_even") * ((remainder > half) | ((remainder == half) & (floor % 2 == 1)))
    nudge = {"single": 0, "double": np.where(acc >= 0, 2**30, -(2**30)), "double_up": 2**30}[rounding]
    return (acc * multiplier + (1 << (shift - 1)) + np.where(shift > 31, nudge, 0)) >> shift


ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "min": np.minimum,
    "max": np.maximum,
    "rsub": lambda a, b: b - a,
    "rdiv": lambda a, b: b / a,
    "prelu": lambda a, b: np.where(a < 0, a * b, a),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "relu": lambda a: np.maximum(a, 0),
    "abs": np.abs,
    "neg": np.negative,
    "square": np.square,
    "sqrt": np.sqrt,
}


def takes_operand(name):
    function = ARITHMETIC[name]
    return (function.nin if isinstance(function, np.ufunc) else function.__code__.co_argcount) == 2


def unrounded(x):
    """In float64, which holds every value of every type exactly."""
    return np.asarray(x).astype(np.float64)


def is_no_bound(name, value, operand):
    infinity = {"min": np.inf, "max": -np.inf}.get(name)
    return value.dtype == np.int64 and np.size(operand) == 1 and lanes(operand).item() == infinity


@quiet
def compare(name, a, b):
    """An integer is compared exactly with anything. Two floats are compared in float32."""
    if is_float(np.asarray(a).dtype) and is_float(np.asarray(b).dtype):
        a, b = lanes(a), lanes(b)
    return np.asarray(getattr(operator, name)(unrounded(a), unrounded(b))).astype(np.int64)


@quiet
def step(value, spelled):
    """`value` is in lanes, or is the float64 array that the chain starts with."""
    name, *operands = (spelled,) if isinstance(spelled, str) else spelled
    if name in COMPARISONS:
        return compare(name, value, operands[0])
    value = lanes(value)
    if name in ("min", "max") and is_no_bound(name, value, operands[0]):
        return value + np.zeros(np.shape(operands[0]), np.int64)
    if name == "clip":
        return step(step(value, ("max", operands[0])), ("min", operands[1]))
    if name == "rescale":
        return saturate(fixed_point(value, *operands))
    if name in ROUNDING_STEPS:
        return saturate(ROUNDINGS[ROUNDING_STEPS[name]](np.nan_to_num(value.astype(np.float64))))
    if name == "wrap":
        half = 1 << (lanes(operands[0]) - 1)
        return np.asarray((value + half) % (2 * half) - half)
    values = [value, *map(lanes, operands)]
    if name in SHIFTS:
        return shift(name, *values)
    if name in ("div", "rdiv", "sqrt") or any(v.dtype == f32 for v in values):
        values = [v.astype(f32) for v in values]
    result = np.asarray(ARITHMETIC[name](*values))
    return result if result.dtype == f32 else saturate(result)


@quiet
def load(x, scale=None, zero_point=0):
    value = lanes(x) if is_float(np.asarray(x).dtype) else lanes(x) - lanes(zero_point)
    if scale is not None:
        return np.asarray(value.astype(f32) * np.asarray(scale).astype(f32))
    return value if value.dtype == f32 else saturate(value)


def to_small_float(value, dtype):
    """ml_dtypes rounds, but does not saturate."""
    info = ml_dtypes.finfo(dtype)
    has_nan = info.bits == 8
    clipped = np.clip(value, f32(info.min), f32(info.max))
    return np.asarray(clipped if has_nan else np.nan_to_num(clipped)).astype(dtype)


@quiet
def store(value, dtype, scale=None, zero_point=0, rounding="half_even", code_range=None):
    if dtype == np.bool_:
        return np.asarray(value != 0)
    if scale is not None:
        value = value.astype(f32) / np.asarray(scale).astype(f32)
    if is_float(dtype):
        floats = value.astype(f32)
        return to_small_float(floats, dtype) if np.dtype(dtype).itemsize == 1 else floats.astype(dtype)
    rounded = ROUNDINGS[rounding](np.nan_to_num(np.asarray(value, np.float64))) + lanes(zero_point)
    return np.asarray(np.clip(rounded, *(code_range or limits(dtype)))).astype(np.int64).astype(dtype)


def nearest_float(x, dtype):
    """The nearest value of a 16-bit float type to each float64, with ties to even, by a search among all of them."""
    info = ml_dtypes.finfo(dtype)
    codes = np.arange(np.array(info.max, dtype).view(np.uint16) + 2, dtype=np.uint16)  # the last is infinity's
    grid = codes.view(dtype).astype(np.float64)
    grid[-1] = 2.0**info.maxexp
    above = np.clip(np.searchsorted(grid, np.abs(x)), 1, len(grid) - 1)
    middle = (grid[above - 1] + grid[above]) / 2
    goes_up = (np.abs(x) > middle) | ((np.abs(x) == middle) & (above % 2 == 0))
    magnitude = np.asarray(codes[above - 1 + goes_up]).view(dtype).astype(np.float64)
    return np.where(np.isnan(x), np.nan, np.copysign(magnitude, x)).astype(dtype)


@quiet
def cast(x, dtype):
    """Rounded once, from the source's own value."""
    if is_float(dtype):
        return unrounded(x).astype(dtype) if dtype == f32 else nearest_float(unrounded(x), dtype)
    return store(unrounded(x), dtype)


def chain(value, steps):
    for spelled in steps:
        value = step(value, spelled)
    return value


@quiet
def ele_q(op, lhs, rhs, scales, zero_points, dtype):
    a, b = lanes(lhs) - lanes(zero_points[0]), lanes(rhs) - lanes(zero_points[1])
    left, right, result = (np.asarray(scale).astype(f32) for scale in scales)
    if op == "mul":
        value = (a * b).astype(f32) * (left * right / result)
    else:
        value = a.astype(f32) * (left / result) + (b if op == "add" else -b).astype(f32) * (right / result)
    return store(np.asarray(value), dtype, None, zero_points[2])


def ungroup(parameter, length, axis, group_size):
    return np.take(parameter, np.arange(length) // group_size, axis) if np.ndim(parameter) else parameter


@quiet
def choose_qparams(x, dtype, symmetric=False, axis=None, group_size=None):
    x = lanes(x).astype(f32)
    if group_size:
        axis = -1 if axis is None else axis
        starts = np.arange(0, x.shape[axis], group_size)
        low, high = np.minimum.reduceat(x, starts, axis), np.maximum.reduceat(x, starts, axis)
    else:
        others = tuple(d for d in range(x.ndim) if axis is None or d != axis % x.ndim)
        low, high = x.min(others, initial=0), x.max(others, initial=0)
    low, high, (qmin, qmax) = np.minimum(low, 0), np.maximum(high, 0), limits(dtype)
    scale = np.maximum(high, -low) / f32((qmax - qmin) // 2) if symmetric else (high - low) / f32(qmax - qmin)
    scale = np.where(high == low, f32(1), np.maximum(scale, f32(2.0**-126)))
    zero_point = np.full(scale.shape, (qmin + qmax + 1) // 2) if symmetric else f32(qmin) - low / scale
    return scale, store(np.asarray(zero_point), dtype)


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


_erfc = np.vectorize(math.erfc, otypes=[float])

# In float64.
FUNCTIONS = {
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * _erfc(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "softplus": lambda x: np.logaddexp(0, x),
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "hardsigmoid": lambda x: np.clip(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * (np.clip(x + 3, 0, 6) / 6),
}


def weights(codes, scale=None, zero_point=0, bits=8, group_size=None, offset=None, codebook=None):
    """The float64 weights, and the magnitudes W of the error bounds."""

    def spread(parameter):
        parameter = np.asarray(parameter).astype(np.float64)
        grouped = parameter.ndim > 1 and parameter.shape[-2] > 1
        return ungroup(parameter, codes.shape[-2], -2, group_size) if grouped else parameter

    codes = codes if codebook is None else f32(codebook)[codes]
    product = (codes.astype(np.float64) - spread(zero_point)) * spread(f32(1 if scale is None else scale))
    shift = spread(f32(0 if offset is None else offset))
    return product + shift, np.abs(product) + np.abs(shift)


def slack(x, compute="f32", x_group_size=32):
    """The error bound of a product is this, times the magnitudes."""
    x, k = np.abs(np.asarray(x).astype(np.float64)), np.shape(x)[-1]
    lowering = {
        "f32": lambda: 0,
        "bf16": lambda: 2.0**-7 * x,
        "int16": lambda: x.max(-1, keepdims=True) / 60000,
        "int8": lambda: ungroup(np.maximum.reduceat(x, np.arange(0, k, x_group_size), -1), k, -1, x_group_size) / 250,
    }
    return (k + 8) * 2.0**-24 * x + lowering[compute]()


def kl_divergence(true_logits, logits):
    """The mean over the rows."""
    p, q = (np.asarray(x, np.float64) for x in (true_logits, logits))
    p, q = (x - np.logaddexp.reduce(x, -1, keepdims=True) for x in (p, q))
    return (np.exp(p) * (p - q)).sum(-1).mean()
