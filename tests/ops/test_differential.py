"""Seeded random calls of every elementwise function, in random layouts, against the reference."""

import numpy as np
import reference as ref
from support import (
    FLOATS,
    INTEGERS,
    TYPES,
    assert_same,
    broadcast_part,
    cases,
    draw_machine,
    guarded_bytes,
    int4,
    pick,
    random_shape,
    scattered,
    taking,
    uint4,
    values,
)

import qkernels as qk

INPUT_TYPES = [*TYPES, *TYPES, np.float64, np.int64, np.uint32, np.uint64]
CODES = [np.int8, np.uint8, np.int8, np.uint8, np.int16, np.uint16, int4, uint4]
INTEGER_VALUE = ["and", "or", "xor", *ref.SHIFTS]
ANY_VALUE = [
    *(name for name in ref.ARITHMETIC if ref.takes_operand(name) and name not in INTEGER_VALUE),
    *ref.COMPARISONS,
]
WITHOUT_OPERAND = [name for name in ref.ARITHMETIC if not ref.takes_operand(name)]


def operand(rng, shape, types):
    x = values(rng, () if rng.random() < 0.15 else broadcast_part(rng, shape), pick(rng, types))
    if x.ndim == 0 and rng.random() < 0.7:
        return x.item()
    x = scattered(rng, x)
    return np.broadcast_to(x, shape) if rng.random() < 0.05 else x


def parameter(rng, shape, axis, draw):
    """Returns it as it is passed, and shaped for broadcasting."""
    form = rng.random()
    if form < 0.5 or not shape:
        value = draw(())
        return value.item(), value
    if form < 0.8:
        value = draw((shape[axis],))
        return scattered(rng, value), value.reshape(-1, *[1] * (len(shape) - 1 - axis))
    value = draw(tuple(length if rng.random() < 0.6 else 1 for length in shape))
    return scattered(rng, value), value


def own_shape(x, shape):
    """The shape over which the parameters of an operand may vary, with the rank of the whole call's."""
    return (1,) * (len(shape) - np.ndim(x)) + np.shape(x)


def scales(rng, around=0.05):
    def draw(shape):
        usual = around * rng.uniform(0.2, 3, shape) * pick(rng, [1, 1, 1, -1])
        return np.where(rng.random(shape) < 0.2, rng.choice([0.5, 0.25, 0.1, 7], shape), usual).astype(
            pick(rng, FLOATS)
        )

    return draw


def zero_points(rng, dtype):
    if ref.is_float(dtype) or dtype == np.bool_ or rng.random() < 0.3:
        return lambda shape: np.zeros(shape, np.int8)
    return lambda shape: values(rng, shape, dtype).astype(pick(rng, [dtype, np.int64]))


def random_step(rng, value, shape, types, zero_sign_is_open):
    integers = [dtype for dtype in types if not ref.is_float(dtype)] or INTEGERS
    names = [*ANY_VALUE, *WITHOUT_OPERAND, "round", "clip"]
    name = pick(rng, names if value.dtype == np.float32 else [*names, *INTEGER_VALUE, "rescale", "add", "max"])
    if name == "rdiv" and zero_sign_is_open:
        return "abs"
    if name == "rescale":
        multiplier, shift = (rng.integers(*span, broadcast_part(rng, shape)) for span in ((0, 2**31), (1, 63)))
        return (name, multiplier, shift, pick(rng, ["single", "double", "double_up"]))
    if name in (*ANY_VALUE, *INTEGER_VALUE, "clip"):
        return (
            name,
            *(operand(rng, shape, integers if name in INTEGER_VALUE else types) for _ in range(1 + (name == "clip"))),
        )
    return pick(rng, [name, (name,)])


def leaves_zero_sign_open(steps):
    return any((step if isinstance(step, str) else step[0]) in ("min", "max", "relu", "clip") for step in steps)


def decoy(rng, x):
    """The same arguments but for their arrays, which lie elsewhere and may hold other values."""
    if isinstance(x, (tuple, list)):
        return type(x)(decoy(rng, item) for item in x)
    if isinstance(x, dict):
        return {name: decoy(rng, item) for name, item in x.items()}
    if not isinstance(x, np.ndarray) or not x.size:
        return x
    low, high = np.lib.array_utils.byte_bounds(x)
    skew = low % 8 + 8 * rng.integers(8)
    moved = np.ndarray(x.shape, x.dtype, guarded_bytes(skew + high - low, False), skew + x.ctypes.data - low, x.strides)
    moved[...] = x if rng.random() < 0.7 else x.flat[0]
    moved.flags.writeable = x.flags.writeable
    return moved


def check(rng, function, arguments, keywords, want, note, signed_zeros=True):
    draw_machine(rng)
    out = None if rng.random() < 0.4 else scattered(rng, np.zeros_like(want))
    keywords = keywords | ({"out_dtype": want.dtype} if out is None else {"out": out})
    around = None if out is None else out.base.copy()
    for replays in (False, True):
        if replays:  # the plan of a call that came twice
            other_arguments, other_keywords = decoy(rng, (arguments, keywords))
            for _ in range(2):
                function(*other_arguments, **other_keywords)
        got = function(*arguments, **keywords)
        assert_same(got, want, f"{note}, {replays=}", signed_zeros)
        if out is not None:
            assert got is out
            out[...] = np.zeros_like(want)
            assert np.array_equal(out.base, around), f"{note}: wrote between the elements of out"


def test_chains(backend):
    for index, rng in cases(1500, "chain"):
        shape, function = random_shape(rng), pick(rng, [qk.binary, qk.binary, qk.binary, qk.unary, qk.select])
        types = [pick(rng, TYPES)] if rng.random() < 0.35 else pick(rng, [INPUT_TYPES, INTEGERS])
        inputs = {name: operand(rng, shape, types) for name in ("x" if function is qk.unary else "ab")}
        condition = operand(rng, shape, [np.bool_, *INPUT_TYPES])
        main = np.broadcast_shapes(*map(np.shape, inputs.values()))
        quantized = function is not qk.select and rng.random() < 0.4
        axis = int(rng.integers(len(main))) if main else None
        keywords, loaded, as_given = {"axis": axis} if quantized else {}, [], []
        for name, x in inputs.items():
            scale, zero, own = None, 0, own_shape(x, main)
            if quantized and rng.random() < 0.6:
                keywords[f"{name}_scale"], scale = parameter(rng, own, axis, scales(rng))
            if quantized and isinstance(x, np.ndarray) and x.dtype.itemsize <= 4 and x.dtype.name != "uint32":
                keywords[f"{name}_zero_point"], zero = parameter(rng, own, axis, zero_points(rng, x.dtype.type))
            loaded.append(ref.load(x, scale, zero))
            as_given.append(x if scale is None and loaded[-1].dtype == np.float32 else loaded[-1])

        if function is qk.select:
            both = [v.astype(np.float32) if any(v.dtype == np.float32 for v in loaded) else v for v in loaded]
            first, value, spelled = condition, np.where(ref.lanes(condition) != 0, *both), []
        elif function is qk.unary:
            first = random_step(rng, loaded[0], shape, types, False)
            value, spelled = ref.step(as_given[0], first), [first]
        else:
            first = pick(rng, ANY_VALUE + INTEGER_VALUE * all(v.dtype == np.int64 for v in loaded))
            value, spelled = ref.step(as_given[0], (first, as_given[1])), [first]
        steps = []
        for _ in range(pick(rng, [0, 0, 1, 1, 2, 3, 6, 32 if np.prod(shape) < 5000 else 2])):
            steps.append(random_step(rng, value, shape, types, leaves_zero_sign_open(spelled + steps)))
            value = ref.step(value, steps[-1])
        is_open = leaves_zero_sign_open(spelled + steps)

        dtype, scale, zero = pick(rng, [*types, np.bool_] if len(types) == 1 else TYPES), None, 0
        if quantized and dtype in INTEGERS:
            keywords["out_zero_point"], zero = parameter(rng, main, axis, zero_points(rng, dtype))
            if rng.random() < 0.7:
                keywords["out_scale"], scale = parameter(rng, main, axis, scales(rng))
        want = ref.store(value, dtype, scale, zero)
        check(
            rng, function, (first, *inputs.values()), keywords | {"post_ops": steps}, want, f"case {index}", not is_open
        )


def test_random_cases_reach_the_paths_of_large_jobs():
    with taking("streamed", "prefetched", "threaded", "transposed", "patterns", "staged_result", "unplanned"):
        rng = np.random.default_rng(0)
        for _ in range(300):
            shape = random_shape(rng)
            a, b = (operand(rng, shape, FLOATS) for _ in range(2))
            want = ref.step(ref.lanes(a), ("add", b))
            check(rng, qk.binary, ("add", a, b), {}, want, shape)


def test_quantized_arithmetic(backend):
    for index, rng in cases(500, "ele_q"):
        shape, op = random_shape(rng), pick(rng, ["mul", "mul", "add", "sub"])
        types = [pick(rng, [np.int8, np.int8, np.uint8]) for _ in range(2)] + [pick(rng, [*CODES[:4] * 3, *INTEGERS])]
        lhs, rhs = (scattered(rng, values(rng, broadcast_part(rng, shape), dtype)) for dtype in types[:2])
        main = np.broadcast_shapes(lhs.shape, rhs.shape)
        axis = int(rng.integers(len(main))) if main else None
        owners = [own_shape(lhs, main), own_shape(rhs, main), main]
        sizes = [0.05, 0.05, pick(rng, [0.1, 0.1, 1e-4])]
        drawn = [parameter(rng, own, axis, scales(rng, around)) for own, around in zip(owners, sizes, strict=True)]
        zeros = [
            parameter(rng, own if rng.random() < 0.2 else (), axis, zero_points(rng, dtype))
            for own, dtype in zip(owners, types, strict=True)
        ]
        if rng.random() < 0.3:
            zeros = [(0, 0)] * 3
        keywords = {f"{name}_zero_point": zero[0] for name, zero in zip(("lhs", "rhs", "res"), zeros, strict=True)}
        want = ref.ele_q(op, lhs, rhs, [s[1] for s in drawn], [z[1] for z in zeros], types[2])
        arguments = (lhs, rhs, *(s[0] for s in drawn))
        check(rng, getattr(qk, f"ele_q{op}"), arguments, keywords | {"axis": axis}, want, f"case {index}")


def test_quantize_and_dequantize(backend):
    for index, rng in cases(500, "convert"):
        shape, code, real = random_shape(rng), pick(rng, [*CODES, np.int32]), pick(rng, FLOATS)
        axis = int(rng.integers(len(shape))) if shape else None
        group_size = pick(rng, [1, 3, 16, 32, 32, 100, 128]) if shape and all(shape) and rng.random() < 0.4 else None
        draws = scales(rng), zero_points(rng, code)
        if group_size:
            grouped = (*shape[:axis], -(-shape[axis] // group_size), *shape[axis + 1 :])
            plain = [draws[0](grouped), draws[1](pick(rng, [grouped, ()]))]
            given = [(scattered(rng, p), ref.ungroup(p, shape[axis], axis, group_size)) for p in plain]
        else:
            given = [parameter(rng, shape, axis, draw) for draw in draws]
        (scale, spread_scale), (zero, spread_zero) = given
        x, q, keywords = values(rng, shape, real), values(rng, shape, code), {"axis": axis, "group_size": group_size}
        want = ref.store(ref.lanes(x), code, spread_scale, spread_zero)
        check(rng, qk.quantize, (scattered(rng, x), scale, zero), keywords, want, f"quantize case {index}")
        want = ref.store(ref.load(q, spread_scale, spread_zero), real)
        check(rng, qk.dequantize, (scattered(rng, q), scale, zero), keywords, want, f"dequantize case {index}")


def test_reorder(backend):
    for index, rng in cases(900, "reorder"):
        source = pick(rng, [*INPUT_TYPES, int4, uint4])
        target = source if source in TYPES and rng.random() < 0.5 else pick(rng, [*TYPES, int4, uint4])
        shape = random_shape(rng)
        x = np.broadcast_to(scattered(rng, values(rng, broadcast_part(rng, shape), source)), shape)
        check(rng, qk.reorder, (x,), {}, ref.cast(x, target), f"case {index}")


def test_requantize(backend):
    for index, rng in cases(200, "requantize"):
        shape, dtype, rounding = random_shape(rng), pick(rng, INTEGERS), pick(rng, ["single", "double", "double_up"])
        axis = int(rng.integers(len(shape))) if shape else None
        acc = values(rng, shape, pick(rng, [np.int32, *INTEGERS]))
        multiplier = parameter(rng, shape, axis, lambda s, rng=rng: np.abs(values(rng, s, np.int64)).clip(0, 2**31 - 1))
        shift = parameter(rng, shape, axis, lambda s, rng=rng: np.asarray(rng.integers(pick(rng, [1, 32, 33]), 63, s)))
        zero = parameter(rng, shape, axis, zero_points(rng, dtype))
        exact = ref.fixed_point(acc, multiplier[1], shift[1], rounding) + ref.lanes(zero[1])
        want = ref.store(ref.saturate(exact), dtype)
        arguments = (scattered(rng, acc), multiplier[0], shift[0], zero[0])
        check(rng, qk.requantize, arguments, {"axis": axis, "rounding": rounding}, want, f"case {index}")


def test_choose_qparams(backend):
    for index, rng in cases(400, "choose"):
        shape = random_shape(rng)
        x = rng.standard_normal(broadcast_part(rng, shape)) * pick(rng, [1, 30, 1e-40, 0]) + pick(rng, [0, 0, 5, -5])
        x = np.broadcast_to(scattered(rng, np.asarray(x).astype(pick(rng, [*FLOATS, np.float64, np.int8]))), shape)
        axis = pick(rng, [None, *range(-len(shape), len(shape))])
        group_size = pick(rng, [None, None, 1, 2, 16, 32, 48]) if shape and all(shape) else None
        dtype, keywords = pick(rng, CODES), {"symmetric": rng.random() < 0.5, "axis": axis, "group_size": group_size}
        draw_machine(rng)
        got, want = qk.choose_qparams(x, dtype, **keywords), ref.choose_qparams(x, dtype, **keywords)
        assert_same(got[0], want[0], f"scale of case {index}")
        assert_same(got[1], want[1], f"zero point of case {index}")
