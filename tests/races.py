"""For ThreadSanitizer: several threads share the pool, cached plans, a fused function, and weights that fill caches."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import qkernels as qk
from qkernels.core._runtime import set_tuning

CALLERS = 3
ROUNDS = 12

rng = np.random.default_rng(0)
x = rng.standard_normal((200, 192), np.float32)  # large enough that a call releases the GIL
codes = rng.integers(0, 256, (200, 192), np.uint8)
w = qk.pack_weights(codes.T.view(np.int8))
filters = qk.pack_filters(codes[:6].reshape(8, 3, 3, 16).view(np.int8))
gated = qk.fuse(lambda a, b: a * b / (1 + np.abs(b)))

CALLS = [
    lambda: qk.binary("add", x.T, x.T[:, :1], post_ops=["relu"]),
    lambda: qk.quantize(x, x[0] ** 2 + 1, axis=1),
    lambda: qk.ele_qmul(codes, codes[::-1], 0.1, 0.1, 0.5),
    lambda: gated(x, x[::-1, ::-1]),
    lambda: qk.choose_qparams(x, axis=1)[0],
    lambda: qk.reduce("sum", x, 0),
    lambda: qk.softmax(x),
    lambda: qk.matmul(codes[:30], w, x_zero_point=3),
    lambda: qk.conv(codes.reshape(1, 40, 60, 16), filters, padding=1),
    lambda: qk.attention(x[None, :40], x[None], x[None], causal=True),
]


def call_all(_):
    return [call().tobytes() for call in CALLS for _ in range(4)]


if __name__ == "__main__":
    qk.set_num_threads(3)
    set_tuning(thread_nanoseconds=5, task_nanoseconds=2000)
    with ThreadPoolExecutor(CALLERS) as pool:
        first, *others = pool.map(call_all, range(ROUNDS))
    assert all(results == first for results in others)
    print(f"{ROUNDS} rounds on {CALLERS} threads gave the same bits")
