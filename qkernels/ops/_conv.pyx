"""conv: checks the geometry, builds the chain that follows the product, and calls the driver."""

from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int32_t
from libc.string cimport memset

from qkernels.core cimport _parameters as parameters
from qkernels.core._arrays cimport as_array, as_index, describe, may_share_memory, redirect_to_copy, scan, type_name
from qkernels.core._c cimport (QK_COMPUTE_INT8, QK_F32, QK_PIXEL_AXES, QK_S32, QK_STEP_add, qk_array, qk_array_of,
                               qk_ceil_div, qk_conv, qk_filter_layout, qk_is_float, qk_job_size, qk_range, qk_type,
                               qk_value)
from qkernels.core._call cimport Frame, begin, is_float, is_single, range_of
from qkernels.core._chain cimport starts_with_wrap
from qkernels.core._runtime cimport core
from qkernels.ops._matmul cimport checked_bias, checked_compute, finish_product, type_of_activations
from qkernels.weights._taps cimport Taps

import numpy as np

from qkernels.core._dispatch import public
from qkernels.core._interop import to_codes
from qkernels.core._runtime import composite
from qkernels.ops._rows import reduce
from qkernels.weights._filters import PackedFilters

cnp.import_array()

cdef tuple METHODS = ("dense", "narrow_groups", "depthwise", "few_filters", "winograd")  # as in qk_conv_method
cdef object LARGEST_STEP = 1 << 30  # of a stride, a dilation or a padding; this keeps every offset within 63 bits
cdef object SMALLEST_PEAK = np.float32(2.0 ** -110)  # keeps a scale normal
cdef object quietly_reduce = composite(reduce.__wrapped__)

cdef enum:
    PRODUCTS_WORTH_RELEASING_THE_GIL = 1 << 17

cdef struct Convolution:
    qk_conv c
    float single_scale
    int32_t single_zero_point, single_bias


# Geometry. The axes here go from the last spatial one to the first, and then to the batch.

cdef int read_axes(cnp.ndarray x, qk_window_axis *axes) except -1:
    """Returns the number of spatial axes."""
    cdef int axis
    if not 3 <= x.ndim <= QK_PIXEL_AXES + 1:
        raise ValueError(f"x has shape {np.shape(x)}; it must be (batch, *spatial, C), with 1 to 3 spatial axes")
    for axis in range(QK_PIXEL_AXES):
        axes[axis].length = x.shape[x.ndim - 2 - axis] if axis < x.ndim - 1 else 1
        axes[axis] = qk_window_axis(axes[axis].length, axes[axis].length, 1, 1, 1, 0)
    return x.ndim - 2


cdef bint is_sequence(given) except -1:
    return type(given) is not int and (isinstance(given, (tuple, list)) or np.ndim(given) > 0)


cdef object item_for_axis(given, str name, int axis, int count):
    if not is_sequence(given):
        return given
    if len(given) != count:
        raise ValueError(f"{name} has {len(given)} values; it must be an integer, or have one for each of the "
                         f"{count} spatial axes")
    return given[count - 1 - axis]


cdef Py_ssize_t along_axis(given, str name, int axis, int count) except -1:
    return as_index(item_for_axis(given, name, axis, count), name, 1, LARGEST_STEP)


cdef (ptrdiff_t, ptrdiff_t) padding_of(padding, const qk_window_axis *window, ptrdiff_t span, int axis,
                                       int count) except *:
    cdef ptrdiff_t total
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise ValueError(f"padding is {padding!r}; it must be 'same', 'valid' or integers")
        total = (qk_ceil_div(window.length, window.stride) - 1) * window.stride + span - window.length
        total = max(total, 0) if padding == "same" else 0
        return total // 2, total - total // 2
    both = item_for_axis(padding, "padding", axis, count)
    if is_sequence(both) and len(both) != 2:
        raise ValueError(f"padding has {both!r} for an axis; that must be an integer, or a pair (before, after)")
    before, after = both if is_sequence(both) else (both, both)
    return as_index(before, "padding", 0, LARGEST_STEP), as_index(after, "padding", 0, LARGEST_STEP)


cdef int place_windows(Call call, qk_window_axis *axes, int count, stride, padding, dilation) except -1:
    """The axes have their taps. This also gives the call the result's shape, but for the channels."""
    cdef qk_window_axis *window
    cdef ptrdiff_t span, after, padded
    cdef int axis
    for axis in range(count):
        window = &axes[axis]
        window.stride = along_axis(stride, "stride", axis, count)
        window.dilation = along_axis(dilation, "dilation", axis, count)
        span = (window.taps - 1) * window.dilation + 1
        window.before, after = padding_of(padding, window, span, axis, count)
        padded = window.before + window.length + after
        if padded < span:
            raise ValueError(f"axis {count - axis} of x has {padded} pixels with its padding; a window of "
                             f"{window.taps} taps with a dilation of {window.dilation} needs {span}")
        window.results = (padded - span) // window.stride + 1
    call.job.ndim = count + 2
    for axis in range(count + 1):
        call.job.shape[count - axis] = axes[axis].results
    return 0


cdef int set_shape(Call call, qk_conv *c, cnp.ndarray x, Taps taps, stride, padding, dilation) except -1:
    cdef int count = read_axes(x, c.axes)
    cdef ptrdiff_t channels = taps.filters.groups * taps.filters.channels
    cdef int axis
    if x.ndim != taps.codes.ndim:
        raise ValueError(f"x has shape {np.shape(x)}; for filters of shape {np.shape(taps.codes)} it must have "
                         f"{taps.codes.ndim} axes, (batch, *spatial, C)")
    if x.shape[x.ndim - 1] != channels:
        hint = ". If its channels come second, pass np.moveaxis(x, 1, -1)" if x.shape[1] == channels else ""
        raise ValueError(f"x has shape {np.shape(x)}; for this w its last axis must have {channels} channels{hint}")
    for axis in range(count):
        c.axes[axis].taps = taps.codes.shape[count - axis]
    c.image_axis = count
    place_windows(call, c.axes, count, stride, padding, dilation)
    call.job.shape[count + 1] = taps.filters.count
    return call.fix_axis(-1, None)


# What the driver applies, and so the chain must not.

cdef void withdraw_operands(Call call, int first_slot) noexcept:
    cdef int slot
    for slot in range(first_slot, call.job.count):
        call.is_parameter[slot] = False
    call.job.count = first_slot


cdef object per_image(parameter, str name, cnp.ndarray x):
    if type(parameter) is float or type(parameter) is int:
        return parameter
    cdef cnp.ndarray array = as_array(parameter, name)
    if not is_single(array) and np.shape(array) != (wanted := (x.shape[0], *[1] * (x.ndim - 1))):
        raise ValueError(f"{name} has shape {np.shape(array)}; it must be a scalar, or one per image: {wanted}")
    return array


cdef void *by_image(Call call, values, dtype, cnp.ndarray x) except NULL:
    cdef cnp.ndarray copy = np.empty(x.shape[0], dtype)
    copy[:] = np.ravel(values)
    call.keep(copy)
    return copy.data


cdef int set_image_parameters(Call call, qk_conv *c, cnp.ndarray x, scale, zero_point) except -1:
    c.varies_by_image = True
    c.x_scales = <const float *>by_image(call, scale, np.float32, x)
    c.x_zero_points = <const int32_t *>by_image(call, zero_point, np.int32, x)
    return 0


cdef int set_x_parameters(Call call, Convolution *conv, cnp.ndarray x, qk_type element, scale, zero_point) except -1:
    cdef int first_slot = call.job.count
    scale = per_image(1.0 if scale is None else scale, "x_scale", x)
    zero_point = per_image(zero_point, "x_zero_point", x)
    cdef qk_value scale_value = parameters.scale(call, scale, "x_scale", False)
    cdef qk_value zero_value = parameters.zero_point(call, zero_point, "x_zero_point", element)
    if call.job.count > first_slot:
        withdraw_operands(call, first_slot)
        return set_image_parameters(call, &conv.c, x, scale, zero_point)
    conv.single_scale = <float>call.graph.nodes[scale_value].number
    conv.single_zero_point = range_of(call, zero_value).low if zero_value else 0
    conv.c.x_scales = &conv.single_scale
    conv.c.x_zero_points = &conv.single_zero_point
    return 0


cdef int add_bias(Call call, Convolution *conv, bias, qk_type element, bint has_scales) except -1:
    cdef int first_slot = call.job.count
    cdef qk_value value = checked_bias(call, bias, not qk_is_float(element), has_scales)
    cdef qk_array *array = qk_array_of(call.graph, value)
    if value and is_float(call, value):
        call.value = core.graph_apply(call.graph, QK_STEP_add, call.value, value)
        return 0
    if array and array.type == QK_S32 and not array.swapped:
        conv.c.bias = array[0]
    elif array:
        converted = as_array(bias, "bias").astype(np.int32)
        call.keep(converted)
        describe(converted, "bias", &conv.c.bias, call.reserve(2 * array.ndim))
    elif value:
        conv.single_bias = <int32_t>call.graph.nodes[value].number
        conv.c.bias.data = <char *>&conv.single_bias
        conv.c.bias.type = QK_S32
    withdraw_operands(call, first_slot)
    return 0


cdef int copy_if_overwritten(Call call, qk_array *array) except -1:
    if array.data and may_share_memory(array, &call.job.operands[0]):
        copy = redirect_to_copy(array)
        call.keep(copy)
        call.note("an input overlaps out, so it was copied", copy.nbytes)
    return 0


cdef int lower_to_int8(Call call, qk_conv *c, cnp.ndarray x) except -1:
    peaks = quietly_reduce("absmax", x, tuple(range(1, x.ndim)), out_dtype=np.float32)
    if not np.isfinite(peaks).all():
        return call.note("x holds NaN or inf, which would spoil its whole image, so float32 was used", 0)
    c.lowers = True
    return set_image_parameters(call, c, x, np.maximum(peaks, SMALLEST_PEAK) / np.float32(127), 0)


cdef object run_conv(Call call, qk_conv *c, Taps taps):
    call.check_room()
    if not qk_job_size(call.job):
        return call.finish("empty", 1)
    if not call.job.new_result:
        copy_if_overwritten(call, &c.x)
        copy_if_overwritten(call, &c.bias)
    c.graph = call.graph
    cdef qk_range biases = scan(&call.runtime, &c.bias) if c.bias.data else qk_range(0, 0)
    c.largest_bias = max(biases.high, -biases.low)
    core.graph_compile(call.graph, call.runtime.backend)
    cdef qk_filter_layout layout = core.lay_out_filters(&call.runtime, c)
    cdef cnp.ndarray lines = taps.lines(&layout)
    cdef int threads
    if <double>qk_job_size(call.job) / c.filters.count * layout.bytes < PRODUCTS_WORTH_RELEASING_THE_GIL:
        threads = core.run_conv(&call.runtime, c, &layout, lines.data)
    else:
        with nogil:
            threads = core.run_conv(&call.runtime, c, &layout, lines.data)
    kernel = f"{layout.engine.name.decode()}_{METHODS[layout.method]}".encode() if call.tracing else b""
    return call.finish(kernel, threads)


@public
def conv(x, w, *, stride=1, padding=0, dilation=1, bias=None, compute="f32", x_scale=None, x_zero_point=0, post_ops=(),
         out_scale=None, out_zero_point=0, out=None, out_dtype=None):
    """Convolve `x` of shape `(batch, *spatial, C)` with PackedFilters, add `bias` and apply `post_ops`, in one pass.

    `stride`, `dilation` and `padding` are an integer, or one for each spatial axis. An axis may have two paddings,
    `(before, after)`, and `padding` may also be "valid" or "same". The result equals `matmul` of the windows, so an
    integer `x` is summed exactly. With `compute="int8"`, each image of a float `x` is first rounded to 8 bits.

    >>> edges = qk.pack_filters(np.int8([[[-1], [1]]]))
    >>> qk.conv(np.uint8([[[10], [10], [50]]]), edges, padding="same")[0, :, 0]
    array([  0,  40, -50], dtype=int32)
    """
    cdef Frame frame
    cdef Call call = begin(&frame, "conv")
    cdef Convolution convolution
    cdef qk_conv *c = &convolution.c
    memset(&convolution, 0, sizeof(convolution))
    if type(w) is not PackedFilters:
        raise TypeError(f"w is a {type(w).__name__}; it must be PackedFilters, from pack_filters or quantize_filters")
    cdef Taps taps = w._contents
    cdef bint may_lower = checked_compute(compute) == QK_COMPUTE_INT8
    if not cnp.PyArray_CheckExact(x):
        x = to_codes(x, "x", including=x_zero_point if type(x_zero_point) is int else 0)
    cdef qk_type element = type_of_activations(x, x_scale)
    c.filters = taps.filters
    describe(x, "x", &c.x, call.reserve(2 * (<cnp.ndarray>x).ndim))
    set_shape(call, c, x, taps, stride, padding, dilation)
    if call.tracing:
        call.traced += [(type_name(element), x.shape), (taps.codes.dtype.name, w.shape)]

    cdef bint has_scales = x_scale is not None or taps.scales is not None
    cdef qk_array totals = qk_array(NULL, NULL, NULL, 0, QK_F32 if has_scales or qk_is_float(element) else QK_S32,
                                    False, False)
    call.value = core.graph_array(call.graph, &totals)
    call.first_type = element
    c.wraps = starts_with_wrap(post_ops)
    set_x_parameters(call, &convolution, x, element, x_scale, x_zero_point)
    if bias is not None:
        add_bias(call, &convolution, bias, element, has_scales)
    finish_product(call, element, post_ops, out_scale, out_zero_point, out, out_dtype)
    if call.is_captured:
        return call.run("")
    if may_lower and qk_is_float(element):
        lower_to_int8(call, c, x)
    return run_conv(call, c, taps)
