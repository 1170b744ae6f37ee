"""choose_qparams: one pass for the extremes, then the scales and zero points."""

cimport numpy as cnp
from libc.stddef cimport ptrdiff_t

from qkernels.core._arrays cimport as_array, as_dtype, describe, new_array, result_type, run_job, type_dtype
from qkernels.core._c cimport (QK_BOOL, QK_F32, QK_MAX_RANK, qk_array, qk_array_of, qk_ceil_div, qk_extremes,
                               qk_is_float, qk_job, qk_job_size, qk_range, qk_size, qk_threads_for, qk_type)
from qkernels.core._call cimport Call, Frame, begin
from qkernels.core._parameters cimport checked_code_range

import numpy as np

from qkernels.core._dispatch import public

cnp.import_array()

cdef enum:
    SHORT_RUN = 128  # elements; reducing one costs much more than reading it


cdef int find_extremes(Call call, qk_array x, const qk_array *layout, qk_extremes *found) except -1:
    """Finds the highs and the lows, each laid out like `layout`. Returns the number of threads."""
    cdef qk_job *job = call.job
    cdef ptrdiff_t count = 1
    cdef int axis
    for axis in range(x.ndim):
        only_repeats = not x.strides[axis] and layout.shape[axis] == 1 and not layout.grouped
        job.shape[axis] = min(x.shape[axis], 1) if only_repeats else x.shape[axis]
        count *= layout.shape[axis]
    cdef ptrdiff_t elements = qk_job_size(job)
    job.nanoseconds = 0.03
    # Each thread needs its own accumulators, which must stay small beside the input.
    cdef ptrdiff_t affordable = max(1, elements // max(count, 1) // 16)
    call.runtime.threads = min(qk_threads_for(&call.runtime, elements * job.nanoseconds), affordable)
    cdef ptrdiff_t pitch = count + 16  # the gap keeps threads off each other's cache lines
    cdef cnp.npy_intp length = 2 * call.runtime.threads * pitch
    cdef cnp.ndarray memory = cnp.PyArray_ZEROS(1, &length, cnp.NPY_FLOAT32, 0)
    call.keep(memory)
    found[0] = qk_extremes(memory.data, count, 4 * pitch, call.runtime.threads)
    job.operands[0], job.operands[1], job.operands[2] = x, layout[0], layout[0]
    job.operands[1].data, job.operands[2].data = found.data, found.data + found.pitch
    job.count, job.reduces, job.copy_stride = 3, True, 2 * found.pitch
    job.kernel = call.runtime.backend.reduce.extremes
    job.context.element_type = &x.type
    cdef int threads = run_job(&call.runtime, job)
    if not threads:
        raise MemoryError
    return threads


cdef int reduce_outer_axes(Call call, qk_array *x) except -1:
    """If short runs lie within `axis`, replaces x by its extremes over the axes beyond. Returns the threads used."""
    cdef ptrdiff_t[QK_MAX_RANK] shape
    cdef ptrdiff_t run = 1, repeats = 1
    cdef int i, outer_axis = 0
    for i in range(x.ndim):
        shape[i] = x.shape[i]
        if i == call.axis:
            continue
        if abs(x.strides[i]) < abs(x.strides[call.axis]):
            run *= shape[i]
        else:
            repeats, shape[i], outer_axis = repeats * shape[i], 1, i
    if not 1 < run < SHORT_RUN or repeats < 32:
        return 1
    cdef qk_array partial
    cdef qk_extremes found
    describe(new_array(type_dtype(QK_F32), x.ndim, shape, x), "x", &partial, call.reserve(2 * x.ndim))
    cdef int threads = find_extremes(call, x[0], &partial, &found)
    partial.data, partial.shape[outer_axis], partial.strides[outer_axis] = found.data, 2 * found.copies, found.pitch
    x[0] = partial
    return threads


@public
def choose_qparams(x, dtype=np.int8, *, symmetric=False, axis=None, group_size=None, code_range=None):
    """Return the `(scale, zero_point)` that fit the range of `x`, widened to include 0, into `dtype`.

    There is one pair for the tensor, one per index of `axis`, or one per group, as `quantize` takes them. A
    `code_range` of `(low, high)` narrows the codes.

    >>> qk.choose_qparams([-1.0, 126.5], np.uint8)
    (np.float32(0.5), np.uint8(2))
    """
    cdef Frame frame
    cdef Call call = begin(&frame, "choose_qparams")
    cdef qk_job *job = call.job
    cdef cnp.dtype code_dtype = as_dtype(dtype, "dtype")
    cdef qk_type code = result_type(code_dtype, "dtype")
    if qk_is_float(code) or code == QK_BOOL or qk_size(code) > 2:
        raise TypeError(f"dtype is {code_dtype}; it must be int8, uint8, int16, uint16, int4 or uint4")
    cdef qk_range codes = checked_code_range(code_range, code)
    if isinstance(symmetric, cnp.ndarray) and symmetric.size != 1:
        raise ValueError(f"symmetric has shape {symmetric.shape}; it must be True or False")
    cdef cnp.ndarray array = as_array(x, "x")
    if not qk_array_of(call.graph, call.operand(array, "x")):  # it has become a constant
        call.add_array(array, "x")
    call.fix_axis(axis, group_size)

    cdef ptrdiff_t[QK_MAX_RANK] shape
    cdef int i
    for i in range(job.ndim):
        shape[i] = job.shape[i] if job.group_size or i == call.axis else 1
    if job.group_size:
        shape[call.axis] = qk_ceil_div(shape[call.axis], job.group_size)
    # In the memory order of x, accumulators are adjacent wherever x is.
    cdef cnp.ndarray scales = new_array(type_dtype(QK_F32), job.ndim, shape, &job.operands[1])
    code_dtype = code_dtype if code_dtype.isnative else type_dtype(code)
    cdef cnp.ndarray zero_points = new_array(code_dtype, job.ndim, shape, &job.operands[1])
    cdef qk_array layout
    describe(scales, "scale", &layout, call.reserve(2 * job.ndim))
    layout.grouped = job.group_size > 0
    cdef qk_array values = job.operands[1]
    cdef qk_extremes found
    cdef int threads = 1 if job.group_size or call.axis < 0 else reduce_outer_axes(call, &values)
    threads = max(threads, find_extremes(call, values, &layout, &found))
    if not call.runtime.backend.reduce.fit_ranges(&found, code, codes, symmetric, <float *>scales.data,
                                                  zero_points.data):
        raise ValueError("x holds NaN or inf in float32; its range must be finite")

    if job.group_size:
        call.result = scales, zero_points
    elif axis is None:
        call.result = cnp.PyArray_ToScalar(scales.data, scales), cnp.PyArray_ToScalar(zero_points.data, zero_points)
    else:
        call.result = scales.ravel(), zero_points.ravel()
    return call.finish("extremes", threads)
