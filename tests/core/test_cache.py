"""A call that comes again reuses its plan. It must notice every change that the plan depends on."""

import functools
import gc
import inspect
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import reference as ref
from support import assert_same, values

import qkernels as qk
from qkernels.core._cache import bytes_held, cached

f32, i8, i32 = np.float32, np.int8, np.int32


def often(function, *arguments, **keywords):
    return [function(*arguments, **keywords) for _ in range(4)][-1]


def counted(function):
    """A twin of a public function, and a list with an entry for each call that it does not replay."""
    planned = []

    def plan(*arguments, **keywords):
        planned.append(None)
        return function.__wrapped__(*arguments, **keywords)

    return cached(plan), planned


@pytest.mark.parametrize("through_partial", [False, True])
def test_calls_are_planned_twice_and_then_replayed(backend, through_partial):
    rng, (binary, planned) = np.random.default_rng(0), counted(qk.binary)
    scales = f32([0.5, 0.25, 2])
    for _ in range(10):
        a, b = values(rng, (70, 3), i8), values(rng, 3, f32)
        keywords = {"post_ops": ["abs", ("add", np.float32(1))], "a_scale": scales.copy(), "out_dtype": i32}
        got = functools.partial(binary, **keywords)("mul", a, b) if through_partial else binary("mul", a, b, **keywords)
        assert_same(got, ref.store(ref.chain(ref.load(a, scales), [("mul", b), "abs", ("add", 1.0)]), i32))
    assert len(planned) == 2


def test_layers_that_differ_only_in_their_scales_are_all_replayed():
    def count_plans():
        (dequantize, planned), q = counted(qk.dequantize), np.ones((5, 4), i8)
        layers = [np.full(4, layer + 1, f32) for layer in range(3)]
        for scale in layers * 10:
            assert_same(dequantize(q, scale), q * scale)
        return len(planned)

    assert min(count_plans() for _ in range(5)) == 6  # by chance, two layers may want the same place


def test_parameters_that_change_in_place_are_checked_again(backend):
    x, scale, zero_point = np.ones((4096, 4), f32), np.full(4, 0.5, np.float16), np.zeros(4, i8)
    assert often(qk.quantize, x, scale, zero_point)[-1].tolist() == [2] * 4
    scale[3], zero_point[2] = 0.25, 5
    assert often(qk.quantize, x, scale, zero_point)[-1].tolist() == [2, 2, 7, 4]
    scale[3] = 0
    with pytest.raises(ValueError, match="must not be 0"):
        qk.quantize(x, scale, zero_point)


def test_operands_that_were_looked_into_are_checked_again(backend):
    x, counts, wide, single = np.full((3, 2), 100, i8), i32([1, 2]), np.array([1, 2]), f32([2])
    often(qk.binary, "shl", x, counts), often(qk.binary, "add", x, wide), often(qk.binary, "add", x, single)
    counts[1], wide[1], single[0] = 30, 2**40, 3
    assert qk.binary("shl", x, counts)[0].tolist() == [200, 2**31 - 1]
    assert qk.binary("add", x, single)[0].tolist() == [103, 103]
    with pytest.raises(OverflowError):
        qk.binary("add", x, wide)


def test_an_array_that_is_both_operand_and_parameter(backend):
    x = f32([1, 2, 4])
    often(qk.quantize, x, x)
    x[0] = 0
    with pytest.raises(ValueError, match="must not be 0"):
        qk.quantize(x, x)


def test_arrays_may_coincide_in_one_call_and_not_the_next(backend):
    a, b, out = (np.arange(300, dtype=i32) * factor for factor in (1, 2, 0))
    often(qk.binary, "add", a, a, out=out)
    assert_same(qk.binary("add", a, b, out=out), 3 * a)
    often(qk.binary, "add", a, b, out=out)
    assert_same(qk.binary("add", a, b, out=b), 3 * a)
    often(qk.binary, "add", out, 1, out=out)
    view = out[:]
    assert qk.binary("add", out, 1, out=view) is view


def test_overlap_and_write_protection_are_checked_again(backend):
    memory, out = np.arange(1001, dtype=i32), np.empty(1000, i32)
    often(qk.binary, "add", memory[:-1], 1, out=out)
    assert_same(qk.binary("add", memory[:-1], 1, out=memory[1:]), np.arange(1, 1001, dtype=i32))
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        qk.binary("add", memory[:-1], 1, out=out)


def test_equal_scalars_of_other_types_are_other_calls():
    x, results = i8([1, 2]), {}
    for scalar in (1, 1.0, True, np.int16(1), np.float16(1), np.uint8(1), 0.0, -0.0):
        results[repr(scalar)] = got = often(qk.binary, "mul", x, scalar)
        with qk.trace():  # which replays nothing
            assert_same(got, qk.binary("mul", x, scalar))
    assert np.signbit(results["-0.0"]).all()


def test_a_changed_list_is_another_call():
    x, steps = i8([-1, 2]), ["relu"]
    often(qk.unary, "neg", x, post_ops=steps)
    steps[0] = "abs"
    assert qk.unary("neg", x, post_ops=steps).tolist() == [1, 2]


def test_results_are_new_and_keep_the_operands_order():
    x = np.asfortranarray(np.ones((4, 5), f32))
    results = [qk.unary("relu", x) for _ in range(5)]
    assert all(result.flags.f_contiguous and result.flags.owndata for result in results)
    assert len({result.ctypes.data for result in results}) == 5


def test_threads_may_make_the_same_call_at_once(backend):
    def work(seed):
        x, scale = np.full((20000, 3), seed, i8), f32([1, 2, 3])
        return all((qk.binary("mul", x, scale) == x * scale).all() for _ in range(30))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_plans_hold_no_arrays_and_bounded_memory():
    x = np.ones((16, 2000), f32)
    for bias in range(1500):
        often(qk.binary, "add", x[:, ::2], bias, a_scale=x[1, :1000])
    assert 1 << 20 < bytes_held() <= 8 << 20
    watcher = weakref.ref(x)
    del x
    gc.collect()
    assert watcher() is None


def test_the_public_functions_are_like_plain_ones():
    assert pickle.loads(pickle.dumps(qk.ele_qmul)) is qk.ele_qmul
    assert inspect.isroutine(qk.quantize)
    assert list(inspect.signature(qk.reorder).parameters) == ["x", "out", "out_dtype"]
    assert qk.reorder.__call__(x=[1], out_dtype="f4").tolist() == [1.0]
    with pytest.raises(TypeError, match="unexpected keyword argument 'ou'"):
        often(qk.reorder, [1], ou=None)
