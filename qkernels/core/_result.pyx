"""A call's result: its dtype, the parameters of its store, and its memory, which is `out` or new."""

cimport numpy as cnp
from libc.stddef cimport ptrdiff_t

from qkernels.core cimport _parameters as parameters
from qkernels.core._arrays cimport (as_array, as_dtype, as_tuple, check_writable, describe, element_type, is_same_view,
                                    may_share_memory, new_array, redirect_to_copy, result_type, type_dtype, type_name,
                                    wrong_shape)
from qkernels.core._c cimport (QK_BOOL, QK_NO_TYPE, QK_NO_VALUE, QK_S16, QK_S32, QK_S64, QK_S8, QK_STEP_flip,
                               QK_STEP_xor, QK_U16, QK_U8, qk_array_of, qk_graph, qk_is_float, qk_is_result,
                               qk_is_small_float, qk_job, qk_job_size, qk_range, qk_size, qk_type_range, qk_union,
                               qk_within)
from qkernels.core._call cimport is_float, range_of, tensor_type
from qkernels.core._runtime cimport core

import numpy as np

from qkernels.core._interop import distinct_values, to_writable_array

cnp.import_array()

cdef object ZERO = 0
cdef unsigned WIDE_INTEGER_TYPES = 1 << QK_S16 | 1 << QK_U16 | 1 << QK_S32 | 1 << QK_S64
cdef qk_range FINITE_IN_FLOAT16 = qk_range(-65519, 65519)


cdef bint has_shape(const qk_job *job, const ptrdiff_t *shape, int ndim) noexcept:
    cdef int axis
    if ndim != job.ndim:
        return False
    for axis in range(ndim):
        if shape[axis] != job.shape[axis]:
            return False
    return True


cdef qk_array *first_operand_of_its_shape(Call call) noexcept:
    cdef qk_job *job = call.job
    cdef int slot
    for slot in range(1, job.count):
        if not call.is_parameter[slot] and has_shape(job, job.operands[slot].shape, job.operands[slot].ndim):
            return &job.operands[slot]
    return NULL


cdef int copy_overlapping_inputs(Call call, const qk_array *result, bint allows_in_place) except -1:
    cdef qk_job *job = call.job
    cdef qk_array *array
    cdef int slot
    for slot in range(1, job.count):
        array = &job.operands[slot]
        if not array.data or qk_is_result(job, slot) or (allows_in_place and is_same_view(array, result)):
            continue
        if may_share_memory(array, result) and qk_job_size(job):
            copy = redirect_to_copy(array)
            call.keep(copy)
            call.note("an input overlaps out, so it was copied", copy.nbytes)
    return 0


cdef int bind_result(Call call, out, cnp.dtype dtype, bint c_order) except -1:
    """Makes `out`, or else a new array of `dtype`, slot 0."""
    cdef qk_job *job = call.job
    cdef cnp.ndarray array
    parameters.check_not_enlarging(call)
    if call.is_captured:
        array = np.broadcast_to(np.empty((), dtype), as_tuple(job.shape, job.ndim))
    elif out is None:
        array = new_array(dtype, job.ndim, job.shape, NULL if c_order else first_operand_of_its_shape(call))
    else:
        array = <cnp.ndarray>out
        if not has_shape(job, <ptrdiff_t *>array.shape, array.ndim):
            raise wrong_shape(array, as_tuple(job.shape, job.ndim))
        check_writable(array)
    describe(array, "out", &job.operands[0], call.reserve(2 * job.ndim))
    call.keep(array)
    if call.tracing:
        call.traced.append((type_name(job.operands[0].type), as_tuple(job.shape, job.ndim)))
    if out is not None:
        return copy_overlapping_inputs(call, &job.operands[0], True)
    job.new_result = True
    if job.ndim:
        call.result = array
    else:
        call.scalar = array
    return 0


cdef qk_type promoted_type(Call call) noexcept:
    cdef unsigned floats = call.types_seen & FLOAT_TYPES, integers = call.types_seen & ~FLOAT_TYPES
    if call.compared:
        return QK_BOOL
    if is_float(call, call.value):
        if integers & WIDE_INTEGER_TYPES:
            return QK_F32
        return QK_F16 if floats == 1 << QK_F16 else QK_BF16 if floats == 1 << QK_BF16 else QK_F32
    if call.widened or not integers:
        return QK_S32
    if integers == 1 << QK_BOOL:
        return QK_BOOL if qk_within(range_of(call, call.value), qk_type_range(QK_BOOL)) else QK_S32
    cdef qk_range needed = qk_range(0, 0), held
    cdef int element
    for element in range(QK_NO_TYPE):
        if integers >> element & 1:
            held = qk_type_range(<qk_type>element)
            needed = qk_union(needed, held)
    cdef qk_type[4] candidates = [QK_U8, QK_S8, QK_U16, QK_S16]
    for element in range(4):
        if qk_within(needed, qk_type_range(candidates[element])):
            return candidates[element]
    return QK_S32


cdef int check_bit_patterns(Call call, qk_type default) except -1:
    """Refuses a Python integer of and, or, xor or select that the default dtype cannot hold, as NumPy does.

    It is allowed where later steps are sure to bring the value back into that dtype.
    """
    if default in (QK_BOOL, QK_F32, QK_BF16):
        return 0
    cdef qk_range held = FINITE_IN_FLOAT16 if default == QK_F16 else qk_type_range(default)
    cdef bint came_back = not is_float(call, call.value) and qk_within(range_of(call, call.value), held)
    cdef qk_range patterns = call.last_patterns if came_back else call.bit_patterns
    if qk_within(patterns, held):
        return 0
    outside = patterns.low if patterns.low < held.low else patterns.high
    raise OverflowError(f"the Python integer {outside} does not fit {type_name(default)}, which the result would have; "
                        "set out_dtype, or pass a NumPy scalar")


cdef bint is_code(qk_type element) noexcept:
    return element != QK_NO_TYPE and element != QK_BOOL and not qk_is_float(element) and qk_size(element) <= 2


cdef qk_type unchanged_type(Call call) noexcept:
    cdef qk_type element = tensor_type(call, call.value)
    if qk_size(element) <= 4:
        return element
    return QK_F32 if qk_is_float(element) else QK_S32


cdef bint has_positive(zero_point) except -1:
    if type(zero_point) is int:
        return zero_point > 0
    return zero_point.dtype.kind in "iu" and distinct_values(zero_point).max(initial=0) > 0


cdef qk_type quantized_type(Call call, zero_point, str name) except QK_NO_TYPE:
    cdef qk_type element
    if type(zero_point) is not int:
        zero_point = as_array(zero_point, name)
        element = element_type(zero_point.dtype, name)
        if is_code(element) or qk_is_small_float(element):
            return element
    if is_code(call.first_type):
        return call.first_type
    if has_positive(zero_point):
        raise ValueError(f"{name} is positive, so it could be meant for int8 or for uint8; say which with out_dtype")
    return QK_S8


cdef Scaling choose_result(Call call, out, out_dtype, Default default, scale, zero_point, str scale_name,
                           str zero_point_name, bint c_order=False) except *:
    """Settles the result's dtype, checks the store's parameters against it, and binds the result."""
    cdef cnp.dtype dtype = None if out_dtype is None else as_dtype(out_dtype, "out_dtype")
    cdef qk_type element = QK_NO_TYPE if out_dtype is None else result_type(dtype, "out_dtype")
    cdef qk_type asked = element
    call.result = out
    if out is not None:
        if not cnp.PyArray_CheckExact(out):
            out = to_writable_array(out)
        element = result_type((<cnp.ndarray>out).descr, "out")
        if out_dtype is not None and element != asked:
            raise TypeError(f"out has dtype {type_name(element)}, but out_dtype is {dtype}; they must agree")
    elif out_dtype is None:
        if default == QUANTIZED:
            element = quantized_type(call, zero_point, zero_point_name)
        elif default == UNCHANGED:
            element = unchanged_type(call)
        elif default == DEQUANTIZED:
            element = QK_F32
        else:
            element = promoted_type(call)
            check_bit_patterns(call, element)
        dtype = type_dtype(element)

    cdef bint holds_codes = qk_is_small_float(element) or (element != QK_BOOL and not qk_is_float(element))
    cdef bint shifted = (not holds_codes and zero_point is not ZERO
                         and distinct_values(as_array(zero_point, zero_point_name)).any())
    if not holds_codes and (default == QUANTIZED or shifted):
        subject = zero_point_name if shifted else call.op if scale_name is None else scale_name
        raise TypeError(f"{subject} needs an integer result, or a float of at most 8 bits, but its dtype is "
                        f"{type_name(element)}; set out_dtype")
    if default == DEQUANTIZED and not qk_is_float(element):
        raise TypeError(f"{call.op} needs a float result, but out or out_dtype is {type_name(element)}")
    cdef Scaling slots = Scaling(QK_NO_VALUE, parameters.zero_point(call, zero_point, zero_point_name, element))
    if slots.zero_point:
        call.prefer_lanes(slots.zero_point, False)
    if scale_name is not None and default == QUANTIZED:
        slots.scale = parameters.scale(call, scale, scale_name, True)
    parameters.check_grouping(call)
    bind_result(call, out, dtype, c_order)
    return slots


cdef int store(Call call, out, out_dtype, scale, zero_point, bint c_order=False) except -1:
    cdef Default default = PROMOTED if scale is None else QUANTIZED
    cdef Scaling slots = choose_result(call, out, out_dtype, default, scale, zero_point, "out_scale", "out_zero_point",
                                       c_order)
    store_value(call, slots.scale, slots.zero_point)
    return 0


cdef void store_value(Call call, qk_value scale, qk_value zero_point) noexcept:
    """Stores the running value in the bound result."""
    call.converted = core.graph_convert(call.graph, call.value, call.job.operands[0].type, scale, zero_point)
    if call.job.more_results:
        store_more_results(call)
    core.graph_store(call.graph, 0, call.converted)


cdef qk_value computed(qk_graph *graph, qk_value value) noexcept:
    """The same value, which has been read from any array by now."""
    cdef bint has_floats = graph.nodes[value].is_float
    cdef qk_value nothing = core.graph_real(graph, 0) if has_floats else core.graph_integer(graph, 0)
    cdef qk_value first = graph.nodes[value].inputs[0]
    cdef bint may_only_convert = qk_array_of(graph, first) and not graph.nodes[value].inputs[1]
    if not qk_array_of(graph, value) and not may_only_convert:
        return value
    return core.graph_apply(graph, QK_STEP_flip if has_floats else QK_STEP_xor, value, nothing)


cdef void store_more_results(Call call) noexcept:
    """All values are computed before any is stored, because a result may lie on an input that another one needs."""
    cdef qk_job *job = call.job
    cdef qk_value *values = call.frame.more_values
    cdef int slot
    call.converted = computed(call.graph, call.converted)
    for slot in range(job.second_result, job.second_result + job.more_results):
        values[slot] = core.graph_convert(call.graph, values[slot], job.operands[slot].type, QK_NO_VALUE, QK_NO_VALUE)
        values[slot] = computed(call.graph, values[slot])
    for slot in range(job.second_result, job.second_result + job.more_results):
        core.graph_store(call.graph, slot, values[slot])
