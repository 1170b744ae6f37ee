"""Calls every public function many times: planned afresh, replayed, traced and refused. Runs in its own process."""

import contextlib
import gc
import pickle
import sys
from types import SimpleNamespace

import numpy as np

import qkernels as qk

ROUNDS = 4000
MOST_GROWTH_KB = 64  # 17 bytes a round, which is less than any allocation takes

a = np.arange(24, dtype=np.float32).reshape(4, 6)
q = np.ones((4, 6), np.int8)
scale = np.arange(1, 7, dtype=np.float32)
out = np.empty((4, 6), np.float32)
words = np.ones((1, 8), np.int32)
steps = [("add", a[::-1]), "relu"]
w = qk.pack_weights(np.ones((6, 6), np.int8), scale)
filters = qk.pack_filters(q[None])
block = SimpleNamespace(tensor_type="Q8_0", shape=[32, 1], data=np.zeros(34, np.uint8))
WATCHED = [a, q, scale, out, words, steps, w, a.dtype, q.dtype]


one_pass = qk.fuse(lambda x, factor: (x * factor, x + scale))
two_passes = qk.fuse(lambda x, weights: (x - x.max(-1, keepdims=True)) @ weights + 1)


def traced(n):
    with qk.trace():
        qk.binary("add", a, n)


def saved_and_loaded(n):
    if n % 8 == 0:  # each waits for the disk
        qk.save("w.safetensors", {"w": w})
    qk.load("w.safetensors")


# Each takes a number, and is planned afresh for every new one.
CALLS = {
    "binary": lambda n: qk.binary("add", a, q, post_ops=[*steps, ("mul", n)], a_scale=scale, out=out),
    "unary": lambda n: qk.unary(("add", n), a[0], out=out[0, ::-1], post_ops=[("mul", out[0])]),
    "select": lambda n: qk.select(q.T, a.T, n),
    "ele_qmul": lambda n: qk.ele_qmul(q, [1], scale, n + 1, 2),
    "ele_qadd": lambda n: qk.ele_qadd(q, q, scale, n + 1, 2, lhs_zero_point=q[0]),
    "ele_qsub": lambda n: qk.ele_qsub(q, q, 1, n + 1, 2),
    "quantize": lambda n: qk.quantize(a, n + 1, q[:, :2], group_size=4),
    "dequantize": lambda n: qk.dequantize(q, n, q[0]),
    "fake_quantize": lambda n: qk.fake_quantize(a, a[:1, :2] + n + 1, group_size=(8, 4), code_range=(-3, 3)),
    "reorder": lambda n: qk.reorder([n, 1.5], out_dtype="int8"),
    "requantize": lambda n: qk.requantize(q, n, q[0]),
    "quantize_multiplier": lambda n: qk.quantize_multiplier(scale),
    "choose_qparams": lambda n: qk.choose_qparams(a, axis=0),
    "matmul": lambda n: (qk.matmul(q, w, bias=scale, x_zero_point=1, post_ops=[("add", n)]), qk.matmul(a[::-1].T, q)),
    "reduce": lambda n: qk.reduce("sum", q, 0, x_scale=scale[None], post_ops=[("add", n)]),
    "softmax": lambda n: qk.softmax(a, post_ops=["abs"] * 30 + [("add", a)]),
    "rms_norm layer_norm": lambda n: (qk.rms_norm(q, scale, eps=n), qk.layer_norm(a, None, scale, out=out)),
    "attention": lambda n: qk.attention(a[None], q[None], a[None], k_scale=0.5, window=n + 1, out_dtype=np.float16),
    "conv": lambda n: qk.conv(q[None], filters, padding=n % 3, bias=[n], x_scale=None, x_zero_point=q[:1, :1, None]),
    "pool": lambda n: qk.pool("mean", q[None], 4, x_zero_point=1, post_ops=[("add", n)]),
    "pack_filters quantize_filters PackedFilters": lambda n: qk.pack_filters(**qk.quantize_filters(a[None]).unpack()),
    "matmul_top_k": lambda n: qk.matmul_top_k(a, w, 2),
    "balance_weights": lambda n: qk.matmul(a, w, balance=qk.balance_weights(a.T)[1]),
    "rope": lambda n: qk.rope(a, scale[:2], q[0, :2]),
    "fuse": lambda n: (one_pass(a, n / 2), two_passes(a, w)),
    "pack_weights": lambda n: qk.pack_weights(q, scale, bits=4),
    "quantize_weights": lambda n: qk.quantize_weights(a, bits=4, symmetric=True),
    "concatenate": lambda n: qk.concatenate([w, w[..., 1:]]),
    "PackedWeights": lambda n: (w.take([1]), w.dequantize(), w.unpack(), pickle.loads(pickle.dumps(w))),
    "from_gguf": lambda n: qk.from_gguf(block),
    "from_gptq": lambda n: qk.from_gptq(words, words[:, :1], a.flat[:8], bits=4, group_size=-1, version=1),
    "from_awq": lambda n: qk.from_awq(words[:, :1], words[:, :1], a.flat[:8], group_size=-1),
    "from_matmul_nbits": lambda n: qk.from_matmul_nbits(np.ones(8, np.uint8), [0.5], k=3, n=1, bits=4, block_size=16),
    "save load": saved_and_loaded,
    "trace TraceRecord": traced,
    "backends get_backend set_backend": lambda n: (qk.backends(), qk.set_backend(qk.get_backend())),
    "cpuinfo CpuInfo get_num_threads set_num_threads": lambda n: (
        qk.cpuinfo(),
        qk.set_num_threads(qk.get_num_threads()),
    ),
}
# Each fails after it has taken hold of some of its arguments.
REFUSALS = {
    "binary": lambda n: qk.binary("add", a, q, a_scale=scale, post_ops=steps, out_scale=0),
    "unary": lambda n: qk.unary("abs", a, post_ops=[*steps, ("add", [2**40, n])]),
    "ele_qmul": lambda n: qk.ele_qmul(q, q, scale * 1e30, 1e30, 1),
    "quantize": lambda n: qk.quantize(a, scale, out=out),
    "choose_qparams": lambda n: qk.choose_qparams(a * np.nan, axis=1),
    "matmul": lambda n: qk.matmul(q, w, bias=scale, x_zero_point=1, out=out.T),
    "pack_weights": lambda n: qk.pack_weights(q, scale, 200),
    "layer_norm": lambda n: qk.layer_norm(a, scale, scale[:3]),
    "fuse": lambda n: one_pass(a, 0.5, out=(out, out)),
    "load_checkpoint": lambda n: qk.load_checkpoint(__file__),
    "from_torch": lambda n: qk.from_torch(a),
}


def refused(call):
    def attempt(n):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            call(n)
            raise AssertionError("it was not refused")

    return attempt


def state(call, numbers, memory_kb):
    for n in numbers:
        call(n)
    gc.collect()
    return memory_kb(), [sys.getrefcount(watched) for watched in WATCHED]


def check(memory_kb):
    assert {name for names in [*CALLS, *REFUSALS] for name in names.split()} == set(qk.__all__)
    calls = CALLS | {f"refused {name}": refused(call) for name, call in REFUSALS.items()}
    for name, call in calls.items():
        for numbers in (range(ROUNDS), [1] * ROUNDS):
            _, counts = state(call, numbers[: ROUNDS // 20], memory_kb)
            # An allocator may grow its pools once. A leak grows every time.
            for _ in range(3):
                before = memory_kb()
                after, later_counts = state(call, numbers, memory_kb)
                if after - before <= MOST_GROWTH_KB:
                    break
            else:
                raise AssertionError(f"{name} leaks {after - before} KB in {ROUNDS} calls")
            assert counts == later_counts, name
