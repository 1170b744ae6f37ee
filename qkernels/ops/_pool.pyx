"""pool: checks the geometry, and builds the chain that follows the reduction of the windows."""

cimport numpy as cnp

from qkernels.core cimport _parameters as parameters
from qkernels.core._arrays cimport as_array, as_tuple, element_type, type_name
from qkernels.core._c cimport (QK_PIXEL_AXES, QK_STEP_div, QK_STEP_mul, QK_STEP_sub, qk_is_float, qk_is_small_float,
                               qk_size, qk_type, qk_value, qk_window_axis)
from qkernels.core._call cimport Call, Frame, begin, has_main_shape
from qkernels.core._chain cimport add_post_ops
from qkernels.core._result cimport store
from qkernels.core._runtime cimport core
from qkernels.ops._conv cimport along_axis, place_windows, read_axes

import functools

import numpy as np

from qkernels.core._dispatch import public
from qkernels.ops._pool_windows import Axis, cells_inside, has_empty_windows, reduce_windows

cnp.import_array()

cdef tuple OPS = ("max", "sum", "mean")


cdef int check_is_the_same_in_each_window(parameter, str name, int ndim) except -1:
    shape = np.shape(parameter)
    if len(shape) > ndim or any([length != 1 for length in shape[-ndim + 1:-1]]):
        raise ValueError(f"{name} has shape {shape}; it may vary from channel to channel and from image to image, "
                         "but not along a spatial axis")
    return 0


cdef object describe_axis(const qk_window_axis *window):
    return Axis(window.length, window.results, window.taps, window.stride, window.dilation, window.before)


cdef object counts_of(list axes, bint count_padding):
    """Of the cells in each window. Usually they are all the same."""
    cells = [np.float32([axis.taps]) if count_padding else cells_inside(axis) for axis in axes]
    return functools.reduce(np.multiply.outer, cells)[..., None]


@public
def pool(op, x, size, *, stride=None, padding=0, dilation=1, count_padding=False, x_scale=None, x_zero_point=0,
         post_ops=(), out_scale=None, out_zero_point=0, out=None, out_dtype=None):
    """Take the "max", "sum" or "mean" of each window of `x`, whose shape is `(batch, *spatial, C)`.

    `stride` defaults to `size`, and the geometry is otherwise that of `conv`. Only the cells inside the image are read,
    and a mean counts only those, unless `count_padding` is set.

    >>> qk.pool("max", np.int8([[[1], [5], [-2], [-3]]]), 2)[0, :, 0]
    array([ 5, -2], dtype=int8)
    """
    if not isinstance(op, str) or op not in OPS:
        raise ValueError(f"op is {op!r}; it must be one of {', '.join(OPS)}")
    cdef Frame frame
    cdef Call call = begin(&frame, "pool")
    cdef cnp.ndarray image = as_array(x, "x")
    cdef qk_type element = element_type(image.descr, "x")
    cdef qk_window_axis[QK_PIXEL_AXES] windows
    cdef int count = read_axes(image, windows)
    cdef int i
    for i in range(count):
        windows[i].taps = along_axis(size, "size", i, count)
    place_windows(call, windows, count, size if stride is None else stride, padding, dilation)
    call.job.shape[count + 1] = image.shape[count + 1]
    call.fix_axis(-1, None)
    axes = [describe_axis(&windows[i]) for i in reversed(range(count))]
    if (op == "max" or (op == "mean" and not count_padding)) and any(map(has_empty_windows, axes)):
        raise ValueError(f"padding is {padding!r}, so some windows lie outside the image, and have no {op}")
    if call.tracing:
        call.traced.append((type_name(element), np.shape(image)))

    cdef bint keeps_type = op == "max" and qk_size(element) <= 4 and image.descr.type_num != cnp.NPY_UINT32
    kept = image.dtype.newbyteorder("=")
    lanes = np.float32 if qk_is_float(element) else np.int32
    dtype = kept if keeps_type and not qk_is_small_float(element) else lanes  # whose store would saturate an infinity
    shape = as_tuple(call.job.shape, call.job.ndim)
    reduced = np.broadcast_to(np.empty((), dtype), shape) if call.is_captured else np.empty(shape, dtype)
    cdef qk_value first = call.add_array(reduced, "x")
    call.value = first
    call.first_type = element
    call.types_seen = 1 << element
    for name, parameter in (("x_scale", x_scale), ("x_zero_point", x_zero_point)):
        if parameter is not None and type(parameter) is not int:
            check_is_the_same_in_each_window(parameter, name, image.ndim)
    cdef qk_value zero_point = parameters.zero_point(call, x_zero_point, "x_zero_point", element)
    call.widened = op != "max" or zero_point
    if op == "max" and zero_point:
        call.value = core.graph_apply(call.graph, QK_STEP_sub, call.value, zero_point)
    if op == "mean":
        counts = call.operand(counts_of(axes, count_padding), "x", False)
        call.value = core.graph_apply(call.graph, QK_STEP_div, call.value, counts)
    if x_scale is not None:
        call.value = core.graph_apply(call.graph, QK_STEP_mul, call.value,
                                      parameters.scale(call, x_scale, "x_scale", False))
    add_post_ops(call, post_ops)
    if keeps_type and call.value == first and out is None and out_dtype is None and out_scale is None:
        out_dtype = kept if qk_size(element) == 1 else None  # which arithmetic would widen
    store(call, out, out_dtype, out_scale, out_zero_point, True)
    if call.is_captured:
        return call.run("")
    reduce_windows(op, image, axes, x_zero_point if zero_point and op != "max" else None, reduced)
    if out is None and core.graph_only_copies(call.graph, first) and has_main_shape(call):
        call.result = reduced
        return call.finish("windows", 1)
    core.graph_compile(call.graph, call.runtime.backend)
    return call.run("windows")
