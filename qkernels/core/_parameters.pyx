"""Scales, zero points and their like: which values they may have, and which axis they run along."""

cimport numpy as cnp
from libc.stddef cimport ptrdiff_t
from libc.stdint cimport INT32_MAX

from qkernels.core._arrays cimport as_array, as_index, as_tuple, element_type, integer_range, scan, type_name
from qkernels.core._c cimport (QK_NO_TYPE, QK_NO_VALUE, qk_array, qk_array_of, qk_ceil_div, qk_constant, qk_is_constant,
                               qk_is_float, qk_is_small_float, qk_job, qk_type_range)
from qkernels.core._call cimport Frame, Observer, begin, is_single, range_of, slot_of
from qkernels.core._runtime cimport core

import numpy as np

from qkernels.core._interop import distinct_values

cnp.import_array()

cdef int64_t INFINITY_BITS = 0x7f800000


cdef ptrdiff_t length_of(const qk_array *array, int back) noexcept:
    return array.shape[array.ndim - 1 - back] if back < array.ndim else 1


cdef int axis_of_vector(Call call, ptrdiff_t length, str name) except -1:
    cdef const ptrdiff_t *shape = call.frame.main_shape
    cdef int axis, found = call.axis
    for axis in range(call.main_ndim if call.axis < 0 else 0):
        if shape[axis] == length and found >= 0:
            raise ValueError(f"{name} has {length} values, which fit several axes of shape "
                             f"{as_tuple(shape, call.main_ndim)}; say which with axis")
        if shape[axis] == length:
            found = axis
    if found < 0 or shape[found] != length:
        wanted = "one of the axes" if found < 0 else f"axis {found}"
        raise ValueError(f"{name} has {length} values; it must have one, or one per index of {wanted} of shape "
                         f"{as_tuple(shape, call.main_ndim)}")
    return found


cdef qk_value add_parameter(Call call, cnp.ndarray array, str name) except -1:
    cdef qk_value value = call.add_array(array, name)
    cdef int slot = slot_of(call, value)
    cdef int back
    cdef qk_job *job = call.job
    cdef qk_array *described = &job.operands[slot]
    cdef ptrdiff_t *dims
    call.is_parameter[slot] = True
    call.frame.names[slot] = <void *>name
    if job.group_size and described.ndim == job.ndim:
        described.grouped = described.shape[call.axis] == qk_ceil_div(job.shape[call.axis], job.group_size)
        call.has_groups |= described.grouped
        if described.grouped or job.ndim == 1 and described.shape[0] != job.shape[0]:
            return value
    if described.ndim == 1 and described.shape[0] != 1:
        described.ndim = call.main_ndim - axis_of_vector(call, described.shape[0], name)
        dims = call.reserve(2 * described.ndim)
        for back in range(2 * described.ndim):
            dims[back] = 1
        dims[0], dims[described.ndim] = described.shape[0], described.strides[0]
        described.shape, described.strides = dims, dims + described.ndim
    return value


cdef int check_belongs_to(Call call, int first_slot, qk_value owner) except -1:
    """The parameters from `first_slot` on describe an operand, so each of its elements must get just one value."""
    cdef qk_job *job = call.job
    cdef const qk_array *operand = qk_array_of(call.graph, owner)
    cdef const qk_array *parameter
    cdef int slot, back
    for slot in range(first_slot, job.count):
        parameter = &job.operands[slot]
        for back in range(parameter.ndim):
            if length_of(parameter, back) > 1 and (not operand or length_of(operand, back) == 1):
                name, shape = <str>call.frame.names[slot], as_tuple(parameter.shape, parameter.ndim)
                raise ValueError(f"{name} has shape {shape}, so it varies along axis {-1 - back}; it must not, "
                                 "because the operand that it describes is broadcast along that axis")
    return 0


cdef int check_not_enlarging(Call call) except -1:
    cdef const qk_job *job = call.job
    cdef const qk_array *parameter
    cdef int slot, back
    for slot in range(1, job.count):
        parameter = &job.operands[slot]
        for back in range(parameter.ndim if call.is_parameter[slot] else 0):
            if parameter.grouped and back == job.group_back:
                continue
            if back >= job.ndim or length_of(parameter, back) not in (1, job.shape[job.ndim - 1 - back]):
                name, shape = <str>call.frame.names[slot], as_tuple(parameter.shape, parameter.ndim)
                raise ValueError(f"{name} has shape {shape}; it must broadcast to the result's, "
                                 f"{as_tuple(job.shape, job.ndim)}")
    return 0


cdef int check_grouping(Call call) except -1:
    """With group_size, arrays of parameters of which none has a value per group are a mistake."""
    cdef qk_job *job = call.job
    cdef int slot
    for slot in range(1, job.count if job.group_size and not call.has_groups else 0):
        if call.is_parameter[slot]:
            wanted = list(as_tuple(job.shape, job.ndim))
            wanted[call.axis] = qk_ceil_div(job.shape[call.axis], job.group_size)
            raise ValueError(f"{<str>call.frame.names[slot]} has shape "
                             f"{as_tuple(job.operands[slot].shape, job.operands[slot].ndim)}; with this group_size it "
                             f"must be a scalar or have shape {tuple(wanted)}")
    return 0


cdef qk_value scale(Call call, x, str name, bint divides) except -1:
    """`call.last_range` then has the bits of the smallest and largest magnitude."""
    cdef qk_value value
    cdef qk_constant rounded
    cdef cnp.ndarray array
    if type(x) is float:
        value = core.graph_real(call.graph, <double>x)
    else:
        array = as_array(float(x) if type(x) is int else x, name)
        if call.stands_in(array):
            (<Observer>call.observer).check_later(array, ("check_scale", name, divides))
            return add_parameter(call, array, name)
        if is_single(array):
            value = call.as_constant(array, name, True)
        elif qk_is_float(element_type(array.descr, name)):
            value = add_parameter(call, array, name)
        else:
            floats = np.broadcast_to(distinct_values(array).astype(np.float32), (<object>array).shape)
            value = add_parameter(call, floats, name)
    if qk_is_constant(call.graph, value):
        rounded.real = <float>call.graph.nodes[value].number
        call.last_range = qk_range(rounded.integer & INT32_MAX, rounded.integer & INT32_MAX)
    else:
        call.prefer_lanes(value, True)
        call.last_range = scan(&call.runtime, qk_array_of(call.graph, value))
    if call.last_range.high >= INFINITY_BITS:
        shown = np.uint32(call.last_range.high).view(np.float32)
        raise ValueError(f"{name} holds a value that is {shown} in float32; scales must be finite")
    if divides and call.last_range.low == 0:
        raise ValueError(f"{name} holds a value that is 0 in float32; a scale that divides must not be 0")
    return value


cdef object out_of_range(str name, value, int64_t low, int64_t high, str why):
    allowed = f"from {low} to {high}" if low < high else low
    return ValueError(f"{name} holds {value}; it must be {allowed}{why}")


cdef int bound_array(Call call, cnp.ndarray array, qk_value value, str name, int64_t low, int64_t high,
                     str why) except -1:
    cdef qk_range found = qk_range(low, high)
    if call.stands_in(array):
        (<Observer>call.observer).check_later(array, ("check_integers", name, low, high, why))
    else:
        found = integer_range(&call.runtime, array, qk_array_of(call.graph, value))
    if found.low < low or found.high > high:
        raise out_of_range(name, found.low if found.low < low else found.high, low, high, why)
    if found.low <= found.high:
        call.graph.nodes[value].range = found
    return 0


cdef qk_value bounded_integers(Call call, x, str name, int64_t low, int64_t high, bint is_parameter,
                               str why="") except -1:
    """Unless `is_parameter`, an array broadcasts like any operand."""
    cdef qk_value value
    cdef cnp.ndarray array
    if type(x) is not int:
        array = as_array(x, name)
        if qk_is_float(element_type(array.descr, name)):
            if array.size:
                raise TypeError(f"{name} has dtype {array.dtype}; it must be an integer or an array of integers")
            array = array.astype(np.int32)
        if not is_parameter:
            call.broadcast(<ptrdiff_t *>array.shape, array.ndim, name)
        if not is_single(array) or call.stands_in(array):
            value = add_parameter(call, array, name) if is_parameter else call.add_array(array, name)
            bound_array(call, array, value, name, low, high, why)
            return value
        x = int(array.item())
    if not low <= x <= high:
        raise out_of_range(name, x, low, high, why)
    return core.graph_integer(call.graph, x)


cdef list REASONS = [None] * QK_NO_TYPE


cdef qk_value zero_point(Call call, x, str name, qk_type tensor) except -1:
    """Returns QK_NO_VALUE if all are 0."""
    if type(x) is int and not x:
        return QK_NO_VALUE
    if qk_is_small_float(tensor) and qk_is_float(element_type(as_array(x, name).descr, name)):
        if call.stands_in(as_array(x, name)):
            (<Observer>call.observer).check_later(as_array(x, name), ("check_zeros", name))
        check_zeros(x, name)
        return QK_NO_VALUE
    if REASONS[tensor] is None:
        REASONS[tensor] = f" for a tensor of {type_name(tensor)}"
    cdef qk_range allowed = qk_type_range(tensor)
    cdef qk_value value = bounded_integers(call, x, name, allowed.low, allowed.high, True, REASONS[tensor])
    return value if range_of(call, value).low or range_of(call, value).high else QK_NO_VALUE


cdef qk_range checked_code_range(code_range, qk_type code) except *:
    cdef qk_range whole = qk_type_range(code)
    if code_range is None:
        return whole
    if qk_is_float(code):
        raise TypeError(f"code_range needs integer codes, but their dtype is {type_name(code)}")
    if not isinstance(code_range, (tuple, list, cnp.ndarray)) or len(code_range) != 2:
        raise TypeError(f"code_range is {code_range!r}; it must be a pair of integers, (low, high)")
    low = as_index(code_range[0], "code_range[0]", whole.low, whole.high - 1)
    return qk_range(low, as_index(code_range[1], "code_range[1]", low + 1, whole.high))


def check_zeros(x, str name):
    """ONNX and choose_qparams give float codes a zero point of their own type."""
    values = distinct_values(as_array(x, name))
    may_hold_others = values.itemsize > 1 or np.count_nonzero(values.view(np.uint8))
    if may_hold_others and values.astype(np.float64).any():
        raise ValueError(f"{name} holds a value other than 0; with float codes it must be 0")


# The same checks on their own, for the arrays of a fused function.

def check_scale(x, str name, bint divides):
    cdef Frame frame
    scale(begin(&frame, "fuse"), as_rows(x), name, divides)


def check_integers(x, str name, int64_t low, int64_t high, str why):
    cdef Frame frame
    bounded_integers(begin(&frame, "fuse"), x, name, low, high, False, why)


def check_int32(x, str name):
    cdef Frame frame
    begin(&frame, "fuse").operand(x, name)


cdef object as_rows(x):
    """A 1-D parameter would look for its axis."""
    return x[None] if x.ndim == 1 else x
