"""balance_weights: evens out the input channels of a layer."""

from typing import Any

import numpy as np

from qkernels.core._interop import Array
from qkernels.core._runtime import composite
from qkernels.ops._elementwise import binary
from qkernels.ops._rows import reduce
from qkernels.weights._quantize_weights import as_float_weights


@composite
def balance_weights(w: Any) -> tuple[Array, Array]:
    """Return weights `(K, N)` whose rows have a mean of 0 and a root mean square of 1, and the `balance` for `matmul`.

    A model gives small weights to an input channel that is far larger than the rest. Moving each row's size over to its
    input evens out both, so that they lose less when they are rounded. The balance holds the gains and the means.

    >>> balanced, balance = qk.balance_weights([[1.0, 5.0], [0.25, -0.25]])
    >>> qk.matmul(np.float32([1, 8]), qk.quantize_weights(balanced, symmetric=True), balance=balance)
    array([3., 3.], dtype=float32)
    """
    w = as_float_weights(w)
    if w.ndim != 2 or not w.size:
        raise ValueError(f"w has shape {w.shape}; it must be a matrix (K, N) that is not empty")
    centred = np.empty_like(w, np.float32)  # first, so that a view that cannot fit is refused before it is read
    means = reduce("mean", w, 1, keepdims=True, out_dtype=np.float32)
    binary("sub", w, means, out=centred)
    gains = np.sqrt(np.einsum("kn,kn->k", centred, centred)[:, None] / np.float32(w.shape[1]))
    if not np.isfinite(gains).all():
        raise ValueError("w holds NaN or inf, or values whose squares are beyond float32; weights must be finite")
    binary("div", centred, np.maximum(gains, np.finfo(np.float32).tiny), out=centred)
    return centred, np.concatenate([gains.T, means.T])
