"""Chains as users spell them: the load, the steps, and the dtype and parameters of the store."""

cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdint cimport INT32_MAX

from qkernels cimport _parameters as parameters
from qkernels._arrays cimport as_array, as_dtype, element_type, result_type, scan, type_dtype, type_name
from qkernels._c cimport (QK_BF16, QK_BOOL, QK_F16, QK_F32, QK_MAX_POST_OPS, QK_NO_SLOT, QK_NO_TYPE,
                          QK_PUBLIC_STEP_COUNT, QK_S16, QK_S32, QK_S64, QK_S8, QK_STEP_and, QK_STEP_max, QK_STEP_min,
                          QK_STEP_mul, QK_STEP_or, QK_STEP_round, QK_STEP_shl, QK_STEP_shr, QK_STEP_xor, QK_U16, QK_U8,
                          qk_array, qk_chain_apply, qk_chain_finish, qk_chain_is_constant, qk_chain_is_float,
                          qk_chain_load, qk_chain_rescale, qk_chain_store, qk_is_comparison, qk_is_float, qk_range,
                          qk_size, qk_steps, qk_type_range, qk_union, qk_within)

from qkernels._interop import distinct_values, to_writable_array

cnp.import_array()

cdef dict STEPS = {qk_steps[step].name.decode(): step for step in range(QK_PUBLIC_STEP_COUNT)}
cdef tuple ROUNDINGS = ("single", "double", "double_up")  # in the order of their steps
cdef tuple POST_OP_NAMES = tuple([f"post_ops[{index}]" for index in range(QK_MAX_POST_OPS)])
cdef object ZERO = 0
cdef unsigned WIDE_INTEGER_TYPES = 1 << QK_S16 | 1 << QK_U16 | 1 << QK_S32 | 1 << QK_S64
cdef qk_range FINITE_IN_FLOAT16 = qk_range(-65519, 65519)


cdef qk_type tensor_type(Call call, int slot) noexcept:
    if call.frame.declared[slot] != QK_NO_TYPE:
        return call.frame.declared[slot]
    return QK_F32 if qk_chain_is_float(call.chain, slot) else QK_S32


cdef Scaling load(Call call, int slot, scale, zero_point, str scale_name, str zero_point_name) except *:
    cdef int first_slot = call.chain.job.count
    cdef int scale_slot = QK_NO_SLOT if scale is None else parameters.scale(call, scale, scale_name, False)
    cdef int zero_slot = parameters.zero_point(call, zero_point, zero_point_name, tensor_type(call, slot))
    parameters.check_belongs_to(call, first_slot, slot)
    call.widened |= zero_slot != QK_NO_SLOT
    if zero_slot:
        call.prefer_lanes(zero_slot, scale_slot and qk_size(tensor_type(call, slot)) <= 2)
    qk_chain_load(call.chain, slot, scale_slot, zero_slot)
    return Scaling(scale_slot, zero_slot)


cdef int binary_step(op) except -1:
    step = STEPS.get(op) if isinstance(op, str) else None
    if step is None or qk_steps[<int>step].operands != 1:
        names = [name for name, index in STEPS.items() if qk_steps[<int>index].operands == 1]
        raise (ValueError if isinstance(op, str) else TypeError)(f"op is {op!r}; it must be one of {', '.join(names)}")
    return step


cdef int require_integers(Call call, str name, int slot) except -1:
    if call.chain.is_float:
        raise TypeError(f"{name} needs an integer value, but the value is a float here; put a 'round' step before it")
    if slot != QK_NO_SLOT and qk_chain_is_float(call.chain, slot):
        raise TypeError(f"{name} needs an integer operand, but got a float; round it first")
    return 0


cdef bint is_short_vector(const qk_array *array) noexcept:
    return array.ndim == 1 and 0 < array.shape[0] <= 4096 and array.type != QK_BOOL


cdef bint stays_narrow(qk_step step) noexcept:
    """Whether the step may run in 8- or 16-bit lanes, for which its operand should keep its type."""
    return step != QK_STEP_mul and step < QK_STEP_shl


cdef bint is_no_bound(Call call, qk_step step, int slot) noexcept:
    """An infinite bound must not turn an integer into a float, which would round it."""
    if call.chain.is_float or step not in (QK_STEP_min, QK_STEP_max):
        return False
    if not qk_chain_is_constant(call.chain, slot) or not qk_chain_is_float(call.chain, slot):
        return False
    return call.chain.constants[slot].real == (INFINITY if step == QK_STEP_min else -INFINITY)


cdef void note_bit_pattern(Call call, int slot) noexcept:
    """For an operand whose very bits go into the value. If it is a Python integer, it has no say in the dtype."""
    if not qk_chain_is_constant(call.chain, slot) or qk_chain_is_float(call.chain, slot):
        return
    if call.frame.declared[slot] == QK_NO_TYPE:
        call.bit_patterns = qk_union(call.bit_patterns, call.chain.ranges[slot])
        call.last_patterns = qk_union(call.last_patterns, call.chain.ranges[slot])


cdef int apply(Call call, qk_step step, int slot) except -1:
    if is_no_bound(call, step, slot):
        return 0
    call.last_patterns = qk_range(0, 0)
    if step in (QK_STEP_and, QK_STEP_or, QK_STEP_xor):
        note_bit_pattern(call, slot)
        if call.chain.program.length == 1:
            note_bit_pattern(call, call.chain.program.code[0].slot)
    if not qk_steps[<int>step].on_floats and (call.chain.is_float or (slot and qk_chain_is_float(call.chain, slot))):
        require_integers(call, qk_steps[<int>step].name.decode(), slot)
    cdef bint has_operand = QK_NO_SLOT < slot < call.chain.job.count
    if has_operand and step in (QK_STEP_shl, QK_STEP_shr) and is_short_vector(&call.chain.job.operands[slot]):
        call.chain.ranges[slot] = scan(&call.runtime, &call.chain.job.operands[slot])  # plain counts need no saturation
        call.unread[slot // 64] &= ~(1ULL << slot % 64)
    # Converting either side of a comparison between an integer and a float could round it.
    cdef bint must_stay = qk_is_comparison(step) and call.chain.is_float != qk_chain_is_float(call.chain, slot)
    if has_operand and not must_stay and (call.chain.is_float or not stays_narrow(step)):
        call.prefer_lanes(slot, call.chain.is_float)
    call.widened |= step == QK_STEP_round and call.chain.is_float
    call.compared = qk_is_comparison(step)
    qk_chain_apply(call.chain, step, slot)
    return 0


cdef (int, int) fixed_point(Call call, multiplier, shift, bint is_parameter) except *:
    cdef int first = parameters.bounded_integers(call, multiplier, "multiplier", 0, INT32_MAX, is_parameter)
    return first, parameters.bounded_integers(call, shift, "shift", 1, 62, is_parameter)


cdef int rescale(Call call, int multiplier, int shift, int zero_point, rounding) except -1:
    if not isinstance(rounding, str) or rounding not in ROUNDINGS:
        raise ValueError(f"rounding is {rounding!r}; it must be one of {', '.join(ROUNDINGS)}")
    require_integers(call, "rescale", QK_NO_SLOT)
    call.compared = False
    call.last_patterns = qk_range(0, 0)
    call.prefer_lanes(multiplier, False)
    call.prefer_lanes(shift, False)
    qk_chain_rescale(call.chain, ROUNDINGS.index(rounding), multiplier, shift, zero_point)
    return 0


cdef int add_step(Call call, step, str name) except -1:
    if not isinstance(step, (tuple, list, str)) or not step or not isinstance(step[0], str):
        raise TypeError(f"{name} is {step!r:.60}; it must be a step's name, or a tuple of that and its operands")
    cdef tuple parts = (step,) if isinstance(step, str) else tuple(step)
    cdef Py_ssize_t given = len(parts) - 1
    index = STEPS.get(parts[0])
    if index is not None:
        if given == qk_steps[<int>index].operands:
            return apply(call, <qk_step><int>index, call.operand(parts[1], name) if given else QK_NO_SLOT)
        spelling = f"({parts[0]!r}, operand)" if qk_steps[<int>index].operands else repr(parts[0])
    elif parts[0] == "clip":
        if given == 2:
            if parts[1] is not None:
                apply(call, QK_STEP_max, call.operand(parts[1], name))
            return 0 if parts[2] is None else apply(call, QK_STEP_min, call.operand(parts[2], name))
        spelling = "('clip', low, high)"
    elif parts[0] == "rescale":
        if given in (2, 3):
            multiplier, shift = fixed_point(call, parts[1], parts[2], False)
            return rescale(call, multiplier, shift, QK_NO_SLOT, parts[3] if given == 3 else "single")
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
    if len(steps) > QK_MAX_POST_OPS:
        raise ValueError(f"post_ops has {len(steps)} steps; it may have at most {QK_MAX_POST_OPS}")
    cdef Py_ssize_t index
    for index in range(len(steps)):
        add_step(call, steps[index], POST_OP_NAMES[index])
    return 0


cdef qk_type promoted_type(Call call) noexcept:
    cdef unsigned floats = call.types_seen & FLOAT_TYPES, integers = call.types_seen & ~FLOAT_TYPES
    if call.compared:
        return QK_BOOL
    if call.chain.is_float:
        if integers & WIDE_INTEGER_TYPES:
            return QK_F32
        return QK_F16 if floats == 1 << QK_F16 else QK_BF16 if floats == 1 << QK_BF16 else QK_F32
    if call.widened or not integers:
        return QK_S32
    if integers == 1 << QK_BOOL:
        return QK_BOOL if qk_within(call.chain.range, qk_type_range(QK_BOOL)) else QK_S32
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
    cdef bint came_back = not call.chain.is_float and qk_within(call.chain.range, held)
    cdef qk_range patterns = call.last_patterns if came_back else call.bit_patterns
    if qk_within(patterns, held):
        return 0
    outside = patterns.low if patterns.low < held.low else patterns.high
    raise OverflowError(f"the Python integer {outside} does not fit {type_name(default)}, which the result would have; "
                        "set out_dtype, or pass a NumPy scalar")


cdef bint is_code(qk_type element) noexcept:
    return element != QK_NO_TYPE and element != QK_BOOL and not qk_is_float(element) and qk_size(element) <= 2


cdef qk_type unchanged_type(Call call) noexcept:
    cdef qk_type element = tensor_type(call, 1)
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
        if is_code(element):
            return element
    if is_code(call.frame.declared[1]):
        return call.frame.declared[1]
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

    cdef bint holds_codes = element != QK_BOOL and not qk_is_float(element)
    cdef bint shifted = (not holds_codes and zero_point is not ZERO
                         and distinct_values(as_array(zero_point, zero_point_name)).any())
    if not holds_codes and (default == QUANTIZED or shifted):
        subject = zero_point_name if shifted else call.op if scale_name is None else scale_name
        raise TypeError(f"{subject} needs an integer result, but its dtype is {type_name(element)}; set out_dtype")
    if default == DEQUANTIZED and not qk_is_float(element):
        raise TypeError(f"{call.op} needs a float result, but out or out_dtype is {type_name(element)}")
    cdef Scaling slots = Scaling(QK_NO_SLOT, parameters.zero_point(call, zero_point, zero_point_name, element))
    if slots.zero_point:
        call.prefer_lanes(slots.zero_point, False)
    if scale_name is not None and default == QUANTIZED:
        slots.scale = parameters.scale(call, scale, scale_name, True)
    parameters.check_grouping(call)
    call.bind_result(out, dtype, c_order)
    return slots


cdef int store(Call call, out, out_dtype, scale, zero_point, bint c_order=False) except -1:
    cdef Default default = PROMOTED if scale is None else QUANTIZED
    cdef Scaling slots = choose_result(call, out, out_dtype, default, scale, zero_point, "out_scale", "out_zero_point",
                                       c_order)
    qk_chain_store(call.chain, slots.scale, slots.zero_point)
    return 0


cdef object run_chain(Call call):
    call.check_room()
    return call.run(qk_chain_finish(call.chain, call.runtime.backend))
