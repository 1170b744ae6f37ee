"""ele_qmul, ele_qadd and ele_qsub: the scales are folded into multipliers once, not applied per element."""

cimport numpy as cnp
from libc.stdint cimport uint8_t

from qkernels.core cimport _parameters as parameters
from qkernels.core._arrays cimport as_array, new_array, scan, type_dtype
from qkernels.core._c cimport (QK_F32, QK_NO_TYPE, QK_NO_VALUE, QK_QMUL_LARGEST_MULTIPLIER, QK_QMUL_MULTIPLIER, QK_S32,
                               QK_S8, QK_STEP_add, QK_STEP_div, QK_STEP_mul, QK_STEP_neg, QK_U8, qk_array, qk_array_of,
                               qk_constant, qk_graph, qk_is_constant, qk_job, qk_job_size, qk_node, qk_qmul_program,
                               qk_stride, qk_type, qk_value)
from qkernels.core._call cimport Call, Frame, begin, run_beside, slot_of, tensor_type
from qkernels.core._chain cimport run_chain
from qkernels.core._result cimport QUANTIZED, choose_result, store_value
from qkernels.core._runtime cimport core

import numpy as np

from qkernels.core._interop import to_codes
from qkernels.core._cache import cached

cnp.import_array()

cdef enum Operation:
    MULTIPLY, ADD, SUBTRACT

cdef enum:
    LHS = 1, RHS = 2  # their values in the graph, and their slots in the kernel
    SHORTEST_ROW = 48  # with a multiplier of its own, that need not be repeated for each element
    SHORTEST_FLAT = 1 << 22  # elements; three memoryviews take a microsecond, which a shorter call would notice
    MOST_FOLDED = 1 << 16  # multipliers; more are computed on the fly, to bound memory

# first [* second] / divisor, perhaps negated. `folded` holds the values, if they were computed ahead.
cdef struct Multiplier:
    qk_value first, second, divisor, folded
    bint negated
    float largest


cdef float from_bits(long long bits) noexcept:
    cdef qk_constant value
    value.integer = <int>bits
    return value.real


cdef qk_value add_multiplier(qk_graph *graph, qk_value first, qk_value second, qk_value divisor, bint negated) noexcept:
    cdef qk_value value = core.graph_apply(graph, QK_STEP_mul, first, second) if second else first
    value = core.graph_apply(graph, QK_STEP_div, value, divisor)
    return core.graph_apply(graph, QK_STEP_neg, value, QK_NO_VALUE) if negated else value


cdef qk_value copy_scale(qk_graph *to, Call call, qk_value scale) noexcept:
    cdef qk_array *array = qk_array_of(call.graph, scale)
    if array:
        return core.graph_array(to, array)
    return core.graph_real(to, call.graph.nodes[scale].number) if scale else QK_NO_VALUE


cdef int fold_arrays(Call call, Multiplier *m, const qk_value *scales) except -1:
    """Computes the multipliers in the broadcast shape of all three scales."""
    cdef qk_graph graph
    cdef qk_job *job = &graph.job
    cdef qk_array *scale
    cdef int i, back
    core.graph_init(&graph)
    job.ndim = call.job.ndim
    for back in range(job.ndim):
        job.shape[job.ndim - 1 - back] = 1
        for i in range(3):
            scale = qk_array_of(call.graph, scales[i])
            if scale and back < scale.ndim and scale.shape[scale.ndim - 1 - back] != 1:
                job.shape[job.ndim - 1 - back] = scale.shape[scale.ndim - 1 - back]
    if qk_job_size(job) > MOST_FOLDED and m.largest < float("inf"):
        return 0
    m.folded = call.add_array(new_array(type_dtype(QK_F32), job.ndim, job.shape, NULL), "the multipliers")
    job.operands[0] = qk_array_of(call.graph, m.folded)[0]
    cdef qk_value first = copy_scale(&graph, call, m.first)
    cdef qk_value second = copy_scale(&graph, call, m.second)
    run_beside(call, &graph, add_multiplier(&graph, first, second, copy_scale(&graph, call, m.divisor), m.negated))
    m.largest = from_bits(scan(&call.runtime, &job.operands[0]).high)
    return 0


cdef int fold(Call call, Multiplier *m, const qk_value *scales) except -1:
    cdef const qk_node *nodes = call.graph.nodes
    cdef float value
    if slot_of(call, scales[0]) or slot_of(call, scales[1]) or slot_of(call, scales[2]):
        if qk_job_size(call.job):
            fold_arrays(call, m, scales)
    else:
        value = <float>nodes[m.first].number
        if m.second:
            value *= <float>nodes[m.second].number
        value /= <float>nodes[m.divisor].number
        m.folded = core.graph_real(call.graph, -value if m.negated else value)
    if m.largest > 3.4028234663852886e38:
        formula = "lhs_scale * rhs_scale" if m.second else "lhs_scale" if m.first == scales[0] else "rhs_scale"
        raise ValueError(f"{formula} / res_scale is inf in float32; the combined scale must be finite")
    return 0


cdef int add_codes(Call call, x, str name, other, zero_point) except -1:
    cdef bint untyped = not cnp.PyArray_CheckExact(x) and isinstance(x, (int, list, tuple, range))
    if untyped:
        preferred = ("uint8", "int8") if getattr(other, "dtype", None) == "uint8" else ("int8", "uint8")
        x = to_codes(x, name, preferred, zero_point if type(zero_point) is int else 0)
    cdef cnp.ndarray array = as_array(x, name)
    if array.descr.type_num not in (cnp.NPY_BYTE, cnp.NPY_UBYTE):
        raise TypeError(f"{name} has dtype {array.dtype}; it must be int8 or uint8 (`binary` takes other types)")
    call.operand(array, name)
    return untyped


cdef qk_value multiplier_of(qk_graph *graph, const Multiplier *m) noexcept:
    return m.folded if m.folded else add_multiplier(graph, m.first, m.second, m.divisor, m.negated)


cdef object run_as_chain(Call call, Operation operation, const Multiplier *m, const qk_value *zero_points):
    cdef qk_graph *graph = call.graph
    cdef bint multiplies = operation == MULTIPLY
    cdef qk_value first = multiplier_of(graph, &m[0])
    cdef qk_value second = QK_NO_VALUE if multiplies else multiplier_of(graph, &m[1])
    cdef qk_value rhs = core.graph_dequantize(graph, RHS, second, zero_points[RHS])
    cdef qk_value lhs = core.graph_dequantize(graph, LHS, QK_NO_VALUE if multiplies else first, zero_points[LHS])
    call.value = core.graph_apply(graph, QK_STEP_mul if multiplies else QK_STEP_add, lhs, rhs)
    if multiplies:
        call.value = core.graph_apply(graph, QK_STEP_mul, call.value, first)
    store_value(call, QK_NO_VALUE, zero_points[0])
    return run_chain(call)


cdef qk_array as_operand(Call call, qk_value value, qk_constant *memory) noexcept:
    """The kernel takes a constant as an array without axes."""
    cdef qk_array *array = qk_array_of(call.graph, value)
    cdef const qk_node *node = &call.graph.nodes[value]
    if array:
        return array[0]
    if node.is_float:
        memory.real = <float>node.number
    else:
        memory.integer = <int>node.number
    return qk_array(<char *>memory, NULL, NULL, 0, QK_F32 if node.is_float else QK_S32, False, False)


cdef bint is_long_and_flat(Call call, lhs, rhs) except -1:
    cdef const qk_job *job = call.job
    cdef int slot
    if job.ndim != 1 or job.shape[0] < SHORTEST_FLAT or call.copied_bytes:
        return False
    for slot in (0, LHS, RHS):
        if qk_stride(&job.operands[slot], 0) != 1:
            return False
    return cnp.PyArray_CheckExact(lhs) and cnp.PyArray_CheckExact(rhs) and cnp.PyArray_CheckExact(call.result)


cdef object run_flat(Call call, bytes kernel, const uint8_t[::1] lhs, const uint8_t[::1] rhs, uint8_t[::1] result):
    """The flat case, on typed memoryviews. They hold the three buffers for as long as the kernel runs."""
    cdef qk_array *operands = call.job.operands
    operands[0].data = <char *>&result[0]
    operands[LHS].data = <char *>&lhs[0]
    operands[RHS].data = <char *>&rhs[0]
    return call.run(kernel)


cdef object run(str op, Operation operation, lhs, rhs, lhs_scale, rhs_scale, res_scale, lhs_zero_point, rhs_zero_point,
                res_zero_point, axis, out, out_dtype):
    cdef Frame frame
    cdef Call call = begin(&frame, op)
    cdef qk_job *job = call.job
    cdef bint untyped = add_codes(call, lhs, "lhs", rhs, lhs_zero_point)
    add_codes(call, rhs, "rhs", lhs, rhs_zero_point)
    call.fix_axis(axis, None)

    cdef qk_value[3] scales, zero_points
    cdef qk_type[3] types = [QK_NO_TYPE, tensor_type(call, LHS), tensor_type(call, RHS)]
    cdef int first_slot = job.count
    zero_points[LHS] = parameters.zero_point(call, lhs_zero_point, "lhs_zero_point", types[LHS])
    scales[0] = parameters.scale(call, lhs_scale, "lhs_scale", False)
    parameters.check_belongs_to(call, first_slot, LHS)
    cdef float largest_lhs = from_bits(call.last_range.high)
    first_slot = job.count
    zero_points[RHS] = parameters.zero_point(call, rhs_zero_point, "rhs_zero_point", types[RHS])
    scales[1] = parameters.scale(call, rhs_scale, "rhs_scale", False)
    parameters.check_belongs_to(call, first_slot, RHS)
    cdef float largest_rhs = from_bits(call.last_range.high)
    scales[2] = parameters.scale(call, res_scale, "res_scale", True)
    cdef float smallest = from_bits(call.last_range.low)
    if untyped and types[LHS] == QK_S8:  # a guess, which says nothing about the result
        call.first_type = QK_NO_TYPE
    stored = choose_result(call, out, out_dtype, QUANTIZED, None, res_zero_point, None, "res_zero_point")
    zero_points[0] = stored.zero_point
    types[0] = job.operands[0].type

    cdef Multiplier[2] m
    cdef int i, count = 1 if operation == MULTIPLY else 2
    if operation == MULTIPLY:
        m[0] = Multiplier(scales[0], scales[1], scales[2], QK_NO_VALUE, False, largest_lhs * largest_rhs / smallest)
    else:
        m[0] = Multiplier(scales[0], QK_NO_VALUE, scales[2], QK_NO_VALUE, False, largest_lhs / smallest)
        m[1] = Multiplier(scales[1], QK_NO_VALUE, scales[2], QK_NO_VALUE, operation == SUBTRACT, largest_rhs / smallest)
    cdef bint suits_kernel = types[0] in (QK_S8, QK_U8)
    for i in range(count):
        fold(call, &m[i], scales)
        suits_kernel &= m[i].folded != QK_NO_VALUE and m[i].largest <= QK_QMUL_LARGEST_MULTIPLIER
    cdef qk_qmul_program program
    for i in range(3):
        suits_kernel &= not zero_points[i] or qk_is_constant(call.graph, zero_points[i])
        program.is_signed[i] = types[i] == QK_S8
        program.zero_point[i] = <int>call.graph.nodes[zero_points[i]].number
    if not suits_kernel:
        call.note("the qmul kernel needs an 8-bit result, one zero point per tensor, and up to 65536 multipliers "
                  "within 16384", 0)
        return run_as_chain(call, operation, m, zero_points)

    cdef qk_value[4] inputs = [LHS, RHS, m[0].folded, m[count - 1].folded]
    cdef qk_constant[4] constants
    cdef qk_array[4] operands
    for i in range(4):
        operands[i] = as_operand(call, inputs[i], &constants[i])
    for i in range(4):
        job.operands[LHS + i] = operands[i]
    job.count = QK_QMUL_MULTIPLIER + count
    job.nanoseconds = 0.03
    job.shortest_row = SHORTEST_ROW if job.operands[QK_QMUL_MULTIPLIER].ndim else 0
    job.context.qmul = &program
    job.context_bytes = sizeof(program)
    job.kernel = call.runtime.backend.qmul.multiply if operation == MULTIPLY else call.runtime.backend.qmul.add
    kernel = b"qmul" if operation == MULTIPLY else b"qadd"
    if is_long_and_flat(call, lhs, rhs):
        return run_flat(call, kernel, lhs.view(np.uint8), rhs.view(np.uint8), call.result.view(np.uint8))
    return call.run(kernel)


@cached
def ele_qmul(lhs, rhs, lhs_scale, rhs_scale, res_scale, *, lhs_zero_point=0, rhs_zero_point=0, res_zero_point=0,
             axis=None, out=None, out_dtype=None):
    """Multiply two quantized int8 or uint8 arrays into a third.

    The result is `saturate(round_half_even(a * b * (lhs_scale * rhs_scale / res_scale)) + res_zero_point)` in
    float32, where `a` and `b` are the operands less their zero points. 1-D parameters run along `axis`.

    >>> qk.ele_qmul(np.int8([5, 100]), np.int8([1, 100]), 0.5, 1.0, 1.0)
    array([  2, 127], dtype=int8)
    """
    return run("ele_qmul", MULTIPLY, lhs, rhs, lhs_scale, rhs_scale, res_scale, lhs_zero_point, rhs_zero_point,
               res_zero_point, axis, out, out_dtype)


@cached
def ele_qadd(lhs, rhs, lhs_scale, rhs_scale, res_scale, *, lhs_zero_point=0, rhs_zero_point=0, res_zero_point=0,
             axis=None, out=None, out_dtype=None):
    """Add two quantized arrays, as `ele_qmul` but with `a * (lhs_scale / res_scale) + b * (rhs_scale / res_scale)`.

    >>> qk.ele_qadd(np.uint8([138]), np.uint8([4]), 0.5, 0.25, 0.5, lhs_zero_point=128)
    array([12], dtype=uint8)
    """
    return run("ele_qadd", ADD, lhs, rhs, lhs_scale, rhs_scale, res_scale, lhs_zero_point, rhs_zero_point,
               res_zero_point, axis, out, out_dtype)


@cached
def ele_qsub(lhs, rhs, lhs_scale, rhs_scale, res_scale, *, lhs_zero_point=0, rhs_zero_point=0, res_zero_point=0,
             axis=None, out=None, out_dtype=None):
    """Subtract two quantized arrays: `ele_qadd` with the second term negated.

    >>> qk.ele_qsub(np.int8([10]), np.int8([4]), 0.5, 0.25, 0.5)
    array([8], dtype=int8)
    """
    return run("ele_qsub", SUBTRACT, lhs, rhs, lhs_scale, rhs_scale, res_scale, lhs_zero_point, rhs_zero_point,
               res_zero_point, axis, out, out_dtype)
