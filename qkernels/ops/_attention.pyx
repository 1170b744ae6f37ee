"""attention: checks the shapes, and calls the driver."""

cimport numpy as cnp
from libc.math cimport isfinite, sqrt
from libc.stddef cimport ptrdiff_t
from libc.string cimport memset

from qkernels.core._arrays cimport (as_array, as_index, as_tuple, describe, element_type, may_share_memory, new_array,
                                    type_dtype, type_name)
from qkernels.core._c cimport (QK_BOOL, QK_F32, QK_S8, qk_array, qk_attention, qk_attention_report, qk_is_float, qk_job,
                               qk_job_size, qk_stride, qk_type)
from qkernels.core._call cimport Call, Frame, begin
from qkernels.core._result cimport PROMOTED, choose_result
from qkernels.core._runtime cimport core

import sys

import numpy as np

from qkernels.core._dispatch import public
from qkernels.core._interop import distinct_values
from qkernels.core._runtime import composite
from qkernels.ops._convert import reorder

cnp.import_array()

cdef tuple COMPUTE = ("f32", "int16", "bf16", "int8")

cdef enum:
    OWN_AXES = 3  # heads, rows and columns
    PRODUCTS_WORTH_RELEASING_THE_GIL = 1 << 17


cdef int describe_input(Call call, x, str name, qk_array *to, qk_type other, str allowed) except -1:
    """It must hold floats, or the `other` type."""
    cdef cnp.ndarray array = as_array(x, name)
    cdef qk_type element = element_type(array.descr, name)
    if not qk_is_float(element) and element != other:
        raise TypeError(f"{name} has dtype {array.dtype}; it must be {allowed}")
    if not cnp.PyArray_ISNOTSWAPPED(array):
        native = distinct_values(array).astype(array.dtype.newbyteorder())
        call.note("an input is byte-swapped, so it was copied", native.nbytes)
        array = np.broadcast_to(native, (<object>array).shape)
    describe(array, name, to, call.reserve(2 * array.ndim))
    if call.tracing:
        call.traced.append((type_name(element), shape_of(to)))
    return call.keep(array)


cdef tuple shape_of(const qk_array *array):
    return as_tuple(array.shape, array.ndim)


cdef ptrdiff_t length(const qk_array *array, int back) noexcept:
    return array.shape[array.ndim - 1 - back] if back < array.ndim else 1


cdef int measure(Call call, qk_attention *a) except -1:
    """Sets the sizes, and gives the call the result's shape."""
    if min(a.q.ndim, a.k.ndim, a.v.ndim) < OWN_AXES:
        raise ValueError(f"q, k and v have shapes {shape_of(&a.q)}, {shape_of(&a.k)} and {shape_of(&a.v)}; each must "
                         "be (..., heads, positions, width)")
    a.heads, a.queries, a.width = length(&a.q, 2), length(&a.q, 1), length(&a.q, 0)
    a.key_heads, a.keys, a.value_width = length(&a.k, 2), length(&a.k, 1), length(&a.v, 0)
    if length(&a.k, 0) != a.width or not a.width:
        raise ValueError(f"k has shape {shape_of(&a.k)}; its last axis must be that of q, {a.width}, and not empty")
    if length(&a.v, 2) != a.key_heads or length(&a.v, 1) != a.keys:
        raise ValueError(f"v has shape {shape_of(&a.v)}; it must have the heads and the keys of k, {shape_of(&a.k)}")
    if a.heads % a.key_heads if a.key_heads else a.heads:
        raise ValueError(f"q has {a.heads} heads; that must be a multiple of the {a.key_heads} heads of k")
    call.broadcast(a.q.shape, a.q.ndim - OWN_AXES, "the batch of q")
    call.broadcast(a.k.shape, a.k.ndim - OWN_AXES, "the batch of k")
    call.broadcast(a.v.shape, a.v.ndim - OWN_AXES, "the batch of v")
    cdef ptrdiff_t *own = call.job.shape + call.job.ndim
    own[0], own[1], own[2] = a.heads, a.queries, a.value_width
    call.job.ndim += OWN_AXES
    return 0


cdef int check_broadcasts(Call call, const qk_array *array, str name, ptrdiff_t heads, ptrdiff_t rows,
                          ptrdiff_t columns) except -1:
    cdef const qk_job *job = call.job
    cdef ptrdiff_t[OWN_AXES] own = [columns, rows, heads]
    cdef int back
    for back in range(array.ndim):
        if back >= job.ndim or length(array, back) not in (1, own[back] if back < OWN_AXES
                                                           else job.shape[job.ndim - 1 - back]):
            wanted = (*as_tuple(job.shape, job.ndim - OWN_AXES), heads, rows, columns)
            raise ValueError(f"{name} has shape {shape_of(array)}; it must broadcast to {wanted}")
    return 0


cdef int describe_scale(Call call, const qk_attention *a, scale, str name, const qk_array *codes,
                        qk_array *to) except -1:
    if scale is None and codes.type == QK_S8:
        raise TypeError(f"{name} is None, but the cache is int8; it needs a scale, or one for each key")
    if scale is not None:
        describe_input(call, float(scale) if type(scale) is int else scale, name, to, QK_F32, "a float type")
        check_broadcasts(call, to, name, a.key_heads, a.keys, 1)
    return 0


cdef bint can_write(const qk_attention *a, const qk_array *result) except -1:
    """Whether the kernels can write the result themselves."""
    cdef qk_array[6] inputs = [a.q, a.k, a.v, a.mask, a.k_scale, a.v_scale]
    cdef int i
    if result.type != QK_F32 or result.swapped or (a.value_width > 1 and qk_stride(result, 0) != sizeof(float)):
        return False
    for i in range(6):
        if inputs[i].data and may_share_memory(&inputs[i], result):
            return False
    return True


@public
def attention(q, k, v, *, causal=False, window=None, mask=None, scale=None, k_scale=None, v_scale=None, compute="f32",
              out=None, out_dtype=None):
    """Compute `softmax(q @ k.mT * scale + mask) @ v` for each head, without storing the scores.

    `q` is `(..., heads, queries, D)`. `k` and `v` are `(..., key heads, keys, D)`: floats, or int8 with a scale for
    each key. With `causal`, the last query sees the last key, and each earlier one sees a key fewer. With `window`, a
    query sees only that many keys, of which its own is the last. A bool `mask` is true where a query attends.

    >>> v = np.float32([[[2, 0], [4, 10]]])
    >>> qk.attention(np.zeros((1, 2, 8), np.float32), np.ones((1, 2, 8), np.float32), v, causal=True)
    array([[[2., 0.],
            [3., 5.]]], dtype=float32)
    """
    cdef Frame frame
    cdef Call call = begin(&frame, "attention")
    cdef qk_attention a
    memset(&a, 0, sizeof(a))
    if not isinstance(compute, str) or compute not in COMPUTE:
        raise ValueError(f"compute is {compute!r}; it must be one of {', '.join(COMPUTE)}")
    a.may_lower = compute != "f32"
    describe_input(call, q, "q", &a.q, QK_F32, "a float type")
    describe_input(call, k, "k", &a.k, QK_S8, "a float type or int8")
    describe_input(call, v, "v", &a.v, QK_S8, "a float type or int8")
    measure(call, &a)
    describe_scale(call, &a, k_scale, "k_scale", &a.k, &a.k_scale)
    describe_scale(call, &a, v_scale, "v_scale", &a.v, &a.v_scale)
    if mask is not None:
        describe_input(call, mask, "mask", &a.mask, QK_BOOL,
                       "bool, which is true where a query attends, or floats to add")
        check_broadcasts(call, &a.mask, "mask", a.heads, a.queries, a.keys)
    a.window = 0 if window is None else as_index(window, "window", 1, sys.maxsize)
    a.is_causal = a.window or bool(causal)
    a.scale = 1 / sqrt(a.width) if scale is None else float(scale)
    if not isfinite(a.scale):
        raise ValueError(f"scale is {scale}; it must be finite in float32")

    call.value = core.graph_real(call.graph, 0)
    call.types_seen = 1 << a.q.type
    choose_result(call, out, out_dtype, PROMOTED, None, 0, None, "out_zero_point", True)
    if call.is_captured:
        return call.run("")
    a.out = call.job.operands[0]
    cdef cnp.ndarray floats = None
    if not can_write(&a, &a.out):
        floats = new_array(type_dtype(QK_F32), a.out.ndim, a.out.shape, NULL)
        describe(floats, "out", &a.out, call.reserve(2 * floats.ndim))
        call.note("the result is not rows of float32 of its own, so it went through a copy", floats.nbytes)
    cdef qk_attention_report outcome
    if <double>qk_job_size(call.job) * a.keys < PRODUCTS_WORTH_RELEASING_THE_GIL:
        outcome = core.run_attention(&call.runtime, &a)
    else:
        with nogil:
            outcome = core.run_attention(&call.runtime, &a)
    if floats is not None and outcome.threads:
        composite(reorder)(floats, out=call.result)
    return call.finish(outcome.kernel, outcome.threads)
