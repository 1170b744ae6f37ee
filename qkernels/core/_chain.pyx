"""Chains as users spell them: the load and the steps."""

cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdint cimport INT32_MAX

from qkernels.core cimport _parameters as parameters
from qkernels.core._arrays cimport scan
from qkernels.core._c cimport (QK_BOOL, QK_NO_TYPE, QK_NO_VALUE, QK_PUBLIC_STEP_COUNT, QK_STEP_and, QK_STEP_max,
                               QK_STEP_min, QK_STEP_mul, QK_STEP_or, QK_STEP_shl, QK_STEP_shr, QK_STEP_wrap,
                               QK_STEP_xor, QK_U16, QK_U2, QK_U4, QK_U8, qk_array, qk_array_of, qk_fixed_rounding,
                               qk_is_comparison, qk_is_constant, qk_is_rounding, qk_range, qk_size, qk_type, qk_union)
from qkernels.core._call cimport is_float, range_of, slot_of, tensor_type
from qkernels.core._expression cimport Expression
from qkernels.core._runtime cimport core

cnp.import_array()

cdef enum:
    MOST_POST_OPS = 32

cdef dict STEPS = {core.steps[step].name.decode(): step for step in range(QK_PUBLIC_STEP_COUNT)}
cdef tuple ROUNDINGS = ("single", "double", "double_up", "half_even", "floor")  # in the order of qk_fixed_rounding
cdef unsigned UNSIGNED_TYPES = 1 << QK_U8 | 1 << QK_U16 | 1 << QK_U4 | 1 << QK_U2
cdef tuple POST_OP_NAMES = tuple([f"post_ops[{index}]" for index in range(MOST_POST_OPS)])


cdef Scaling load(Call call, qk_value tensor, scale, zero_point, str scale_name, str zero_point_name) except *:
    """Makes the dequantized tensor the running value."""
    cdef int first_slot = call.job.count
    cdef qk_type element = tensor_type(call, tensor)
    cdef Scaling scaling
    scaling.scale = QK_NO_VALUE if scale is None else parameters.scale(call, scale, scale_name, False)
    scaling.zero_point = parameters.zero_point(call, zero_point, zero_point_name, element)
    parameters.check_belongs_to(call, first_slot, tensor)
    if scaling.zero_point:
        call.widened = True
        call.prefer_lanes(scaling.zero_point, scaling.scale and qk_size(element) <= 2)
    call.value = core.graph_dequantize(call.graph, tensor, scaling.scale, scaling.zero_point)
    return scaling


cdef int binary_step(op) except -1:
    step = STEPS.get(op) if isinstance(op, str) else None
    if step is None or core.steps[<int>step].operands != 1:
        names = [name for name, index in STEPS.items() if core.steps[<int>index].operands == 1]
        raise (ValueError if isinstance(op, str) else TypeError)(f"op is {op!r}; it must be one of {', '.join(names)}")
    return step


cdef int require_integers(Call call, str name, qk_value operand) except -1:
    if is_float(call, call.value):
        raise TypeError(f"{name} needs an integer value, but the value is a float here; put a 'round' step before it")
    if is_float(call, operand):
        raise TypeError(f"{name} needs an integer operand, but got a float; round it first")
    return 0


cdef bint is_short_vector(const qk_array *array) noexcept:
    return array.ndim == 1 and 0 < array.shape[0] <= 4096 and array.type != QK_BOOL


cdef bint stays_narrow(qk_step step) noexcept:
    """Whether the step may run in 8- or 16-bit lanes, for which its operand should keep its type."""
    return step != QK_STEP_mul and step < QK_STEP_shl


cdef bint is_no_bound(Call call, qk_step step, qk_value bound) noexcept:
    """An infinite bound must not turn an integer into a float, which would round it."""
    if is_float(call, call.value) or step not in (QK_STEP_min, QK_STEP_max) or not qk_is_constant(call.graph, bound):
        return False
    return <float>call.graph.nodes[bound].number == (INFINITY if step == QK_STEP_min else -INFINITY)


cdef void note_bit_pattern(Call call, qk_value value) noexcept:
    """For an operand whose very bits go into the value. If it is a Python integer, it has no say in the dtype."""
    cdef bint is_python_number = qk_is_constant(call.graph, value) and call.graph.nodes[value].declared == QK_NO_TYPE
    if is_python_number and not is_float(call, value):
        call.bit_patterns = qk_union(call.bit_patterns, range_of(call, value))
        call.last_patterns = qk_union(call.last_patterns, range_of(call, value))


cdef int prepare_wrap(Call call, qk_value bits) except -1:
    if qk_array_of(call.graph, bits):
        if call.is_captured:
            raise TypeError("within a fused function, the bits of wrap must be a Python integer")
        call.graph.nodes[bits].range = scan(&call.runtime, qk_array_of(call.graph, bits))
        call.is_unread[slot_of(call, bits)] = False
    cdef qk_range widths = range_of(call, bits)
    if widths.low < 1 or widths.high > 32:
        raise ValueError(f"wrap is given {widths.low if widths.low < 1 else widths.high} bits; it takes from 1 to 32")
    call.widened |= (call.types_seen & UNSIGNED_TYPES) != 0  # the result is signed
    return 0


cdef bint starts_with_wrap(post_ops) except -1:
    if not isinstance(post_ops, (tuple, list)) or not post_ops:
        return False
    first = post_ops[0]
    return isinstance(first, (tuple, list)) and len(first) and isinstance(first[0], str) and first[0] == "wrap"


cdef int apply(Call call, qk_step step, qk_value operand) except -1:
    if is_no_bound(call, step, operand):
        return 0
    cdef bint has_floats = is_float(call, call.value)
    call.last_patterns = qk_range(0, 0)
    if step in (QK_STEP_and, QK_STEP_or, QK_STEP_xor):
        note_bit_pattern(call, operand)
        note_bit_pattern(call, call.value)
    if (has_floats or is_float(call, operand)) and not core.steps[<int>step].on_floats:
        require_integers(call, core.steps[<int>step].name.decode(), operand)
    if step == QK_STEP_wrap:
        prepare_wrap(call, operand)
    cdef qk_array *array = NULL if call.is_captured else qk_array_of(call.graph, operand)
    if array and step in (QK_STEP_shl, QK_STEP_shr) and is_short_vector(array):
        call.graph.nodes[operand].range = scan(&call.runtime, array)  # plain counts need no saturation
        call.is_unread[slot_of(call, operand)] = False
    # Converting either side of a comparison between an integer and a float could round it.
    cdef bint must_stay = qk_is_comparison(step) and has_floats != is_float(call, operand)
    if array and not must_stay and (has_floats or not stays_narrow(step)):
        call.prefer_lanes(operand, has_floats)
    call.widened |= qk_is_rounding(step) and has_floats
    call.compared = qk_is_comparison(step)
    call.value = core.graph_apply(call.graph, step, call.value, operand)
    return 0


cdef (qk_value, qk_value) fixed_point(Call call, multiplier, shift, bint is_parameter) except *:
    cdef qk_value first = parameters.bounded_integers(call, multiplier, "multiplier", 0, INT32_MAX, is_parameter)
    return first, parameters.bounded_integers(call, shift, "shift", 1, 62, is_parameter)


cdef int rescale(Call call, qk_value multiplier, qk_value shift, qk_value zero_point, rounding) except -1:
    if not isinstance(rounding, str) or rounding not in ROUNDINGS:
        raise ValueError(f"rounding is {rounding!r}; it must be one of {', '.join(ROUNDINGS)}")
    require_integers(call, "rescale", QK_NO_VALUE)
    call.compared = False
    call.last_patterns = qk_range(0, 0)
    call.prefer_lanes(multiplier, False)
    call.prefer_lanes(shift, False)
    cdef int index = ROUNDINGS.index(rounding)
    call.value = core.graph_rescale(call.graph, call.value, <qk_fixed_rounding>index, multiplier, shift, zero_point)
    return 0


cdef int add_step(Call call, step, str name) except -1:
    if not isinstance(step, (tuple, list, str)) or not step or not isinstance(step[0], str):
        raise TypeError(f"{name} is {step!r:.60}; it must be a step's name, or a tuple of that and its operands")
    cdef tuple parts = (step,) if isinstance(step, str) else tuple(step)
    cdef Py_ssize_t given = len(parts) - 1
    index = STEPS.get(parts[0])
    if index is not None:
        if given == core.steps[<int>index].operands:
            return apply(call, <qk_step><int>index, call.operand(parts[1], name) if given else QK_NO_VALUE)
        spelling = f"({parts[0]!r}, operand)" if core.steps[<int>index].operands else repr(parts[0])
    elif parts[0] == "clip":
        if given == 2:
            if parts[1] is not None:
                apply(call, QK_STEP_max, call.operand(parts[1], name))
            return 0 if parts[2] is None else apply(call, QK_STEP_min, call.operand(parts[2], name))
        spelling = "('clip', low, high)"
    elif parts[0] == "rescale":
        if given in (2, 3):
            multiplier, shift = fixed_point(call, parts[1], parts[2], False)
            return rescale(call, multiplier, shift, QK_NO_VALUE, parts[3] if given == 3 else "single")
        spelling = "('rescale', multiplier, shift[, rounding])"
    else:
        raise ValueError(f"{name} names the step {parts[0]!r}; the steps are {', '.join(STEPS)}, clip, rescale")
    raise ValueError(f"{name} gives {parts[0]} {given} operands; it must be spelled {spelling}")


cdef int add_post_ops(Call call, post_ops) except -1:
    if post_ops is None:
        return 0
    if not isinstance(post_ops, (tuple, list)):
        raise TypeError(f"post_ops is {post_ops!r:.60}; it must be a list of steps, such as ['relu', ('add', x)]")
    cdef tuple steps = tuple(post_ops)
    cdef bint ends_in_expression = len(steps) and type(steps[-1]) is Expression
    if len(steps) - ends_in_expression > MOST_POST_OPS:
        raise ValueError(f"post_ops has {len(steps)} steps; it may have at most {MOST_POST_OPS}")
    cdef Py_ssize_t index
    for index in range(len(steps) - ends_in_expression):
        add_step(call, steps[index], POST_OP_NAMES[index])
    if ends_in_expression:
        call.value = call.splice(steps[-1])
    return 0


cdef object run_chain(Call call):
    call.check_room()
    return call.run(core.graph_compile(call.graph, call.runtime.backend))
