"""choose_qparams: one pass for the extremes, then the scales and zero points."""

cimport numpy as cnp
from libc.stddef cimport ptrdiff_t

from qkernels.core._arrays cimport (as_array, as_dtype, as_tuple, describe, new_array, result_type, run_job, type_dtype,
                                    type_name, wrap)
from qkernels.core._c cimport (QK_ASYMMETRIC, QK_E8M0, QK_F16, QK_F32, QK_MAX_RANK, QK_POWER_OF_TWO, QK_SYMMETRIC,
                               qk_array, qk_array_of, qk_ceil_div, qk_extremes, qk_fit, qk_is_float, qk_is_small_float,
                               qk_job, qk_job_size, qk_range, qk_threads_for, qk_type)
from qkernels.core._call cimport Call, Frame, begin
from qkernels.core._parameters cimport checked_code_range
from qkernels.core._result cimport is_code

import sys

import numpy as np

from qkernels.core._dispatch import public
from qkernels.core._runtime import composite
from qkernels.ops._blocks import Blocks
from qkernels.ops._convert import reorder
from qkernels.ops._elementwise import unary

cnp.import_array()

cdef object FLOAT32 = np.float32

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


cdef object merge_into_blocks(Call call, blocks, const qk_array *layout, qk_extremes *found):
    """Replaces the extremes of groups by those of blocks, in C order. Returns their shape."""
    shape = as_tuple(layout.shape, layout.ndim)
    strides = as_tuple(layout.strides, layout.ndim)
    cdef ptrdiff_t[3] dims = [found.copies, 2, found.pitch]
    by_thread = wrap(np.dtype(np.uint8), 3, dims, NULL, found.data)
    highs = blocks.largest(np.ndarray(shape, np.int32, by_thread[:, 0].view(np.int32).max(0), 0, strides))
    lows = blocks.largest(np.ndarray(shape, np.uint32, by_thread[:, 1].view(np.uint32).max(0), 0, strides))
    cdef cnp.ndarray merged = np.concatenate([highs.ravel(), lows.ravel().view(np.int32)])
    call.keep(merged)
    found[0] = qk_extremes(merged.data, highs.size, highs.nbytes, 1)
    return highs.shape


cdef qk_fit choose_fit(symmetric, qk_type code, qk_range codes, qk_type scale_type) except *:
    if isinstance(symmetric, cnp.ndarray) and symmetric.size != 1:
        raise ValueError(f"symmetric has shape {symmetric.shape}; it must be True or False")
    if not qk_is_float(scale_type):
        raise TypeError(f"scale_dtype is {type_name(scale_type)}; it must be a float type")
    if not (symmetric or qk_is_float(code) or scale_type == QK_E8M0):
        return QK_ASYMMETRIC
    if codes.high - codes.low == 1:
        raise ValueError("code_range has only two codes; a symmetric range needs three")
    return QK_POWER_OF_TWO if scale_type == QK_E8M0 else QK_SYMMETRIC


cdef cnp.ndarray narrow_scales(cnp.ndarray scales, qk_type scale_type):
    """They must neither become 0 nor saturate."""
    cdef cnp.ndarray narrowed = np.empty_like(scales, type_dtype(scale_type))
    if scale_type == QK_E8M0:
        return composite(reorder)(scales, out=narrowed)
    limits = (np if scale_type == QK_F16 else sys.modules["ml_dtypes"]).finfo(narrowed.dtype)
    if scales.max(initial=0) > float(limits.max):
        raise ValueError(f"x needs a scale of {scales.max()}, which is beyond the scale_dtype {narrowed.dtype}")
    return composite(unary)(("max", float(limits.smallest_subnormal)), scales, out=narrowed)


@public
def choose_qparams(x, dtype=np.int8, *, symmetric=False, axis=None, group_size=None, code_range=None,
                   scale_dtype=np.float32):
    """Return the `(scale, zero_point)` that fit the range of `x`, widened to include 0, into `dtype`.

    There is one pair for the tensor, one per index of `axis`, or one per group or block, as `quantize` takes them. A
    `code_range` of `(low, high)` narrows the codes. Float codes are always symmetric. With a `scale_dtype` of
    float8_e8m0fnu, the scales are the powers of two of OCP MX.

    >>> qk.choose_qparams([-1.0, 126.5], np.uint8)
    (np.float32(0.5), np.uint8(2))
    >>> scale, _ = qk.choose_qparams([-1.0, 50.0], "float4_e2m1fn", scale_dtype="float8_e8m0fnu")
    >>> float(scale)
    8.0
    """
    cdef Frame frame
    cdef Call call = begin(&frame, "choose_qparams")
    cdef qk_job *job = call.job
    cdef cnp.dtype code_dtype = as_dtype(dtype, "dtype")
    cdef qk_type code = result_type(code_dtype, "dtype")
    if not (is_code(code) or qk_is_small_float(code)) or code == QK_E8M0:
        raise TypeError(f"dtype is {code_dtype}; it must be an integer of up to 16 bits, or a signed float of up to 8")
    cdef qk_range codes = checked_code_range(code_range, code)
    cdef qk_type scale_type = QK_F32
    if scale_dtype is not FLOAT32:
        scale_type = result_type(as_dtype(scale_dtype, "scale_dtype"), "scale_dtype")
    cdef qk_fit fit = choose_fit(symmetric, code, codes, scale_type)
    cdef cnp.ndarray array = as_array(x, "x")
    if not qk_array_of(call.graph, call.operand(array, "x")):  # it has become a constant
        call.add_array(array, "x")
    blocks = Blocks.of(np.shape(array), group_size, axis) if isinstance(group_size, (tuple, list)) else None
    if blocks is None:
        call.fix_axis(axis, group_size)
    else:
        call.fix_axis(blocks.axis, blocks.group_size)

    cdef ptrdiff_t[QK_MAX_RANK] shape
    cdef int i
    for i in range(job.ndim):
        shape[i] = job.shape[i] if job.group_size or i == call.axis else 1
    if job.group_size:
        shape[call.axis] = qk_ceil_div(shape[call.axis], job.group_size)
    # In the memory order of x, accumulators are adjacent wherever x is.
    cdef cnp.ndarray scales = new_array(type_dtype(QK_F32), job.ndim, shape, &job.operands[1])
    cdef qk_array layout
    describe(scales, "scale", &layout, call.reserve(2 * job.ndim))
    layout.grouped = job.group_size > 0
    cdef qk_array values = job.operands[1]
    cdef qk_extremes found
    cdef int threads = 1 if job.group_size or call.axis < 0 else reduce_outer_axes(call, &values)
    threads = max(threads, find_extremes(call, values, &layout, &found))
    if blocks is not None:
        scales = np.empty(merge_into_blocks(call, blocks, &layout, &found), np.float32)
        describe(scales, "scale", &layout, call.reserve(2 * job.ndim))
    cdef cnp.ndarray zero_points = new_array(type_dtype(code), job.ndim, layout.shape,
                                             &job.operands[1] if blocks is None else NULL)
    if not call.runtime.backend.reduce.fit_ranges(&found, code, codes, fit, <float *>scales.data, zero_points.data):
        raise ValueError("x holds NaN or inf in float32; its range must be finite")
    if scale_type != QK_F32:
        scales = narrow_scales(scales, scale_type)

    if job.group_size:
        call.result = scales, zero_points
    elif axis is None:
        call.result = cnp.PyArray_ToScalar(scales.data, scales), cnp.PyArray_ToScalar(zero_points.data, zero_points)
    else:
        call.result = scales.ravel(), zero_points.ravel()
    return call.finish("extremes", threads)
