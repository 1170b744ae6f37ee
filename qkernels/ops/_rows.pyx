"""reduce, softmax, the norms and rope. Each has a graph that loads x, and a chain that starts from its result."""

cimport numpy as cnp
from libc.stdint cimport uint64_t
from libc.string cimport memset

from qkernels.core cimport _parameters as parameters
from qkernels.core._arrays cimport ELEMENTS_WORTH_RELEASING_THE_GIL, as_array, as_tuple, describe, may_share_memory
from qkernels.core._c cimport (QK_ABSMAX, QK_F32, QK_LAYER_NORM, QK_MAXIMUM, QK_MEAN, QK_MINIMUM, QK_NO_VALUE,
                               QK_RMS_NORM, QK_ROPE, QK_S32, QK_SOFTMAX, QK_STEP_add, QK_STEP_mul, QK_SUM, qk_array,
                               qk_array_of, qk_is_reduction, qk_job, qk_job_size, qk_row_op, qk_rows_job, qk_step,
                               qk_type, qk_value)
from qkernels.core._call cimport Call, Frame, begin, begin_beside, has_main_shape, is_float, range_of
from qkernels.core._chain cimport add_post_ops, apply, load
from qkernels.core._result cimport copy_overlapping_inputs, store, store_value
from qkernels.core._runtime cimport core

import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from qkernels.core._dispatch import public
from qkernels.core._runtime import composite
from qkernels.ops._convert import reorder

cnp.import_array()

cdef tuple REDUCTIONS = ("sum", "mean", "min", "max", "absmax")  # in the order of qk_row_op
cdef tuple KERNEL_NAMES = (b"sum", b"mean", b"min", b"max", b"absmax", b"softmax", b"rms_norm", b"layer_norm", b"rope")

cdef enum:
    COMPUTED = 1  # the value, in the chain, of what the row kernels give


cdef Call load_rows(Frame *frame, Call call, qk_rows_job *rows, qk_row_op op, x, x_scale, x_zero_point):
    """Builds the graph that loads x into 32-bit lanes."""
    memset(rows, 0, sizeof(qk_rows_job))
    rows.op = op
    rows.keeps_axes = True
    cdef Call loading = begin_beside(frame, call)
    cdef qk_value tensor = loading.operand(x, "x")
    if not loading.job.ndim and not qk_is_reduction(op):
        raise ValueError(f"x has no axes; {call.op} works along the last one")
    if loading.job.ndim:
        loading.fix_axis(None, None)
        rows.reduced_axes = <uint64_t>1 << loading.job.ndim - 1
    if not qk_is_reduction(op):
        loading.axis = loading.job.ndim - 1
    load(loading, tensor, x_scale, x_zero_point, "x_scale", "x_zero_point")
    parameters.check_not_enlarging(loading)
    cdef qk_type lanes = QK_F32 if is_float(loading, loading.value) or not qk_is_reduction(op) else QK_S32
    loading.job.operands[0] = qk_array(NULL, NULL, NULL, 0, lanes, False, False)
    store_value(loading, QK_NO_VALUE, QK_NO_VALUE)
    loading.check_room()
    rows.load = loading.job
    if core.graph_only_copies(loading.graph, loading.value):
        rows.plain_x = qk_array_of(loading.graph, loading.value)
    core.graph_compile(loading.graph, call.runtime.backend)
    return loading


cdef int start_chain(Call call, Call loading, const qk_rows_job *rows) except -1:
    cdef const qk_job *x = loading.job
    cdef bint reduces = qk_is_reduction(rows.op)
    cdef int axis
    for axis in range(x.ndim):
        if not reduces or not rows.reduced_axes >> axis & 1:
            call.job.shape[call.job.ndim] = x.shape[axis]
            call.job.ndim += 1
        elif rows.keeps_axes:
            call.job.shape[call.job.ndim] = 1
            call.job.ndim += 1
    call.fix_axis(None if reduces else -1, None)
    cdef qk_array computed = qk_array(NULL, NULL, NULL, 0, QK_F32 if rows.op == QK_MEAN else x.operands[0].type, False,
                                      False)
    call.value = core.graph_array(call.graph, &computed)
    call.first_type = loading.first_type
    call.types_seen = loading.types_seen
    call.widened = loading.widened or rows.op in (QK_SUM, QK_ABSMAX)
    if rows.op in (QK_MINIMUM, QK_MAXIMUM):
        call.graph.nodes[COMPUTED].range = range_of(loading, loading.value)
    return 0


cdef object run_rows(Call call, Call loading, qk_rows_job *rows, post_ops, out_scale, out_zero_point, out, out_dtype):
    add_post_ops(call, post_ops)
    store(call, out, out_dtype, out_scale, out_zero_point, True)
    call.check_room()
    if call.is_captured:
        return call.run("")
    if out is not None:
        # A row is read before it is written, unless it is written more than once.
        is_one_to_one = not qk_is_reduction(rows.op) and qk_job_size(call.job) == qk_job_size(loading.job)
        copy_overlapping_inputs(loading, &call.job.operands[0], is_one_to_one)
        call.copied_bytes += loading.copied_bytes
    rows.store = call.job
    rows.stores_plainly = core.graph_only_copies(call.graph, COMPUTED) and has_main_shape(call)
    core.graph_compile(call.graph, call.runtime.backend)
    cdef int threads
    if qk_job_size(loading.job) < ELEMENTS_WORTH_RELEASING_THE_GIL:
        threads = core.run_rows(&call.runtime, rows)
    else:
        with nogil:
            threads = core.run_rows(&call.runtime, rows)
    return call.finish(KERNEL_NAMES[<int>rows.op], threads)


cdef uint64_t axes_as_bits(axis, int ndim) except? 0:
    if type(axis) is int and -ndim <= axis < ndim:
        return <uint64_t>1 << <int>(axis % ndim)
    try:
        axes = range(ndim) if axis is None else normalize_axis_tuple(axis, ndim, "axis")
    except TypeError:
        raise TypeError(f"axis is {axis!r}; it must be None, an integer or a tuple of integers") from None
    return sum([1 << one for one in axes])


@public
def reduce(op, x, axis=None, *, keepdims=False, x_scale=None, x_zero_point=0, post_ops=(), out_scale=None,
           out_zero_point=0, out=None, out_dtype=None):
    """Take the "sum", "mean", "min", "max" or "absmax" of `x` over any axes, then apply each post-op.

    Integer sums are exact, and then saturate to int32. A NaN is passed on.

    >>> qk.reduce("sum", np.int8([[100, 100], [1, -3]]), axis=1)
    array([200,  -2], dtype=int32)
    """
    if not isinstance(op, str) or op not in REDUCTIONS:
        raise ValueError(f"op is {op!r}; it must be one of {', '.join(REDUCTIONS)}")
    cdef Frame frame, load_frame
    cdef Call call = begin(&frame, "reduce")
    cdef qk_rows_job rows
    cdef Call loading = load_rows(&load_frame, call, &rows, <qk_row_op><int>REDUCTIONS.index(op), x, x_scale,
                                  x_zero_point)
    rows.reduced_axes = axes_as_bits(axis, loading.job.ndim)
    rows.keeps_axes = keepdims
    cdef int i
    for i in range(loading.job.ndim if rows.op in (QK_MINIMUM, QK_MAXIMUM) else 0):
        if rows.reduced_axes >> i & 1 and not loading.job.shape[i]:
            raise ValueError(f"axis {i} of x is empty, so it has no {op}")
    start_chain(call, loading, &rows)
    return run_rows(call, loading, &rows, post_ops, out_scale, out_zero_point, out, out_dtype)


@public
def softmax(x, *, x_scale=None, x_zero_point=0, post_ops=(), out_scale=None, out_zero_point=0, out=None,
            out_dtype=None):
    """Compute `exp(x) / sum(exp(x))` along the last axis, without overflow, then apply each post-op.

    >>> qk.softmax([[1000.0, 1000.0, -np.inf]])
    array([[0.5, 0.5, 0. ]], dtype=float32)
    """
    cdef Frame frame, load_frame
    cdef Call call = begin(&frame, "softmax")
    cdef qk_rows_job rows
    cdef Call loading = load_rows(&load_frame, call, &rows, QK_SOFTMAX, x, x_scale, x_zero_point)
    start_chain(call, loading, &rows)
    return run_rows(call, loading, &rows, post_ops, out_scale, out_zero_point, out, out_dtype)


cdef bint may_overlap_out(Call call, const qk_array *array, out) except -1:
    cdef qk_array result
    if not cnp.PyArray_CheckExact(out):
        return out is not None
    describe(out, "out", &result, call.reserve(2 * (<cnp.ndarray>out).ndim))
    return may_share_memory(array, &result)


cdef bint is_plain_row(Call call, parameter, out) except -1:
    """Whether the kernel can read it: a dense float32 for each column, which the result cannot overwrite."""
    if not cnp.PyArray_CheckExact(parameter):
        return False
    cdef cnp.ndarray array = parameter
    cdef bint is_dense = cnp.PyArray_TYPE(array) == cnp.NPY_FLOAT32 and cnp.PyArray_ISCARRAY_RO(array)
    if not is_dense or array.ndim != 1 or array.shape[0] != call.job.shape[call.job.ndim - 1]:
        return False
    cdef qk_array row
    describe(array, "gain", &row, call.reserve(2))
    return not may_overlap_out(call, &row, out)


cdef int apply_parameter(Call call, qk_step step, parameter, str name) except -1:
    apply(call, step, call.operand(parameter, name, False))
    if not has_main_shape(call):
        shape = as_tuple(call.frame.main_shape, call.main_ndim)
        raise ValueError(f"{name} has shape {np.shape(parameter)}; it must broadcast to that of x, {shape}")
    return 0


cdef object norm(str name, qk_row_op op, x, gain, bias, eps, x_scale, x_zero_point, post_ops, out_scale, out_zero_point,
                 out, out_dtype):
    cdef Frame frame, load_frame
    cdef Call call = begin(&frame, name)
    cdef qk_rows_job rows
    cdef Call loading = load_rows(&load_frame, call, &rows, op, x, x_scale, x_zero_point)
    try:
        rows.epsilon = eps
    except TypeError:
        raise TypeError(f"eps is {eps!r}; it must be a number") from None
    if not 0 <= rows.epsilon < math.inf:
        raise ValueError(f"eps is {eps}; it must be finite, and not negative")
    start_chain(call, loading, &rows)
    if is_plain_row(call, gain, out):
        rows.gain = <const float *>(<cnp.ndarray>gain).data
    elif gain is not None:
        apply_parameter(call, QK_STEP_mul, gain, "gain")
    if call.value == COMPUTED and is_plain_row(call, bias, out):
        rows.bias = <const float *>(<cnp.ndarray>bias).data
    elif bias is not None:
        apply_parameter(call, QK_STEP_add, bias, "bias")
    return run_rows(call, loading, &rows, post_ops, out_scale, out_zero_point, out, out_dtype)


@public
def rms_norm(x, gain=None, *, eps=1e-6, x_scale=None, x_zero_point=0, post_ops=(), out_scale=None, out_zero_point=0,
             out=None, out_dtype=None):
    """Compute `x / sqrt(mean(x * x) + eps) * gain` along the last axis, then apply each post-op.

    >>> qk.rms_norm(np.int8([2, -2]), [1.0, 0.5], eps=0)
    array([ 1. , -0.5], dtype=float32)
    """
    return norm("rms_norm", QK_RMS_NORM, x, gain, None, eps, x_scale, x_zero_point, post_ops, out_scale, out_zero_point,
                out, out_dtype)


@public
def layer_norm(x, gain=None, bias=None, *, eps=1e-5, x_scale=None, x_zero_point=0, post_ops=(), out_scale=None,
               out_zero_point=0, out=None, out_dtype=None):
    """Compute `(x - mean(x)) / sqrt(var(x) + eps) * gain + bias` along the last axis, then apply each post-op.

    >>> qk.layer_norm([1.0, 5.0], eps=0, out_scale=1 / 100)
    array([-100,  100], dtype=int8)
    """
    return norm("layer_norm", QK_LAYER_NORM, x, gain, bias, eps, x_scale, x_zero_point, post_ops, out_scale,
                out_zero_point, out, out_dtype)


cdef int describe_angles(Call call, table, str name, out, qk_array *to) except -1:
    """The kernel reads dense rows of float32, so any other table is copied."""
    cdef cnp.ndarray array = as_array(table, name)
    cdef const qk_job *x = call.job
    cdef bint fits = 0 < array.ndim <= x.ndim
    cdef int back
    for back in range(1, array.ndim if fits else 0):
        fits &= array.shape[array.ndim - 1 - back] in (1, x.shape[x.ndim - 1 - back])
    if not fits or 2 * array.shape[array.ndim - 1] > x.shape[x.ndim - 1]:
        raise ValueError(f"{name} has shape {np.shape(array)}; for x of shape {as_tuple(x.shape, x.ndim)} it must "
                         f"broadcast to {as_tuple(x.shape, x.ndim - 1)} and then have at most half of the last axis")
    describe(array, name, to, call.reserve(2 * array.ndim))
    cdef bint is_dense = to.type == QK_F32 and not to.swapped and to.strides[to.ndim - 1] == sizeof(float)
    if not is_dense or may_overlap_out(call, to, out):
        array = composite(reorder)(array, out_dtype=np.float32)
        describe(array, name, to, call.reserve(2 * array.ndim))
    return call.keep(array)


@public
def rope(x, cos, sin, *, interleaved=False, out=None, out_dtype=None):
    """Rotate pairs of the last axis: `(a, b)` becomes `(a * cos - b * sin, a * sin + b * cos)`.

    The tables have a value for each pair. With P of them, the pairs are `(i, i + P)`, or `(2i, 2i + 1)` if
    `interleaved`. Any elements after the first 2P stay as they are.

    >>> qk.rope([1.0, 2.0, 3.0], [0.0], [1.0])
    array([-2.,  1.,  3.], dtype=float32)
    """
    cdef Frame frame, load_frame
    cdef Call call = begin(&frame, "rope")
    cdef qk_rows_job rows
    cdef qk_array cosines, sines
    cdef Call loading = load_rows(&load_frame, call, &rows, QK_ROPE, x, None, 0)
    start_chain(call, loading, &rows)
    describe_angles(call, cos, "cos", out, &cosines)
    describe_angles(call, sin, "sin", out, &sines)
    rows.pairs = cosines.shape[cosines.ndim - 1]
    if sines.shape[sines.ndim - 1] != rows.pairs:
        raise ValueError(f"cos has {rows.pairs} values in its last axis, but sin has {sines.shape[sines.ndim - 1]}")
    rows.cos = &cosines
    rows.sin = &sines
    rows.interleaved = interleaved
    return run_rows(call, loading, &rows, None, None, 0, out, out_dtype)
