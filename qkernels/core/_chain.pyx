"""Chains as users spell them: the load and the steps."""

cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdint cimport INT32_MAX

from qkernels.core cimport _parameters as parameters
from qkernels.core._arrays cimport scan
from qkernels.core._c cimport (QK_BOOL, QK_F32, QK_MAX_POST_OPS, QK_NO_SLOT, QK_NO_TYPE, QK_PUBLIC_STEP_COUNT, QK_S32,
                               QK_STEP_and, QK_STEP_max, QK_STEP_min, QK_STEP_mul, QK_STEP_or, QK_STEP_round,
                               QK_STEP_shl, QK_STEP_shr, QK_STEP_xor, qk_array, qk_chain_is_constant, qk_is_comparison,
                               qk_range, qk_size, qk_union)
from qkernels.core._runtime cimport core

cnp.import_array()

cdef dict STEPS = {core.steps[step].name.decode(): step for step in range(QK_PUBLIC_STEP_COUNT)}
cdef tuple ROUNDINGS = ("single", "double", "double_up")  # in the order of their steps
cdef tuple POST_OP_NAMES = tuple([f"post_ops[{index}]" for index in range(QK_MAX_POST_OPS)])


cdef qk_type tensor_type(Call call, int slot) noexcept:
    if call.frame.declared[slot] != QK_NO_TYPE:
        return call.frame.declared[slot]
    return QK_F32 if core.chain_is_float(call.chain, slot) else QK_S32


cdef Scaling load(Call call, int slot, scale, zero_point, str scale_name, str zero_point_name) except *:
    cdef int first_slot = call.chain.job.count
    cdef int scale_slot = QK_NO_SLOT if scale is None else parameters.scale(call, scale, scale_name, False)
    cdef int zero_slot = parameters.zero_point(call, zero_point, zero_point_name, tensor_type(call, slot))
    parameters.check_belongs_to(call, first_slot, slot)
    call.widened |= zero_slot != QK_NO_SLOT
    if zero_slot:
        call.prefer_lanes(zero_slot, scale_slot and qk_size(tensor_type(call, slot)) <= 2)
    core.chain_load(call.chain, slot, scale_slot, zero_slot)
    return Scaling(scale_slot, zero_slot)


cdef int binary_step(op) except -1:
    step = STEPS.get(op) if isinstance(op, str) else None
    if step is None or core.steps[<int>step].operands != 1:
        names = [name for name, index in STEPS.items() if core.steps[<int>index].operands == 1]
        raise (ValueError if isinstance(op, str) else TypeError)(f"op is {op!r}; it must be one of {', '.join(names)}")
    return step


cdef int require_integers(Call call, str name, int slot) except -1:
    if call.chain.is_float:
        raise TypeError(f"{name} needs an integer value, but the value is a float here; put a 'round' step before it")
    if slot != QK_NO_SLOT and core.chain_is_float(call.chain, slot):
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
    if not qk_chain_is_constant(call.chain, slot) or not core.chain_is_float(call.chain, slot):
        return False
    return call.chain.constants[slot].real == (INFINITY if step == QK_STEP_min else -INFINITY)


cdef void note_bit_pattern(Call call, int slot) noexcept:
    """For an operand whose very bits go into the value. If it is a Python integer, it has no say in the dtype."""
    if not qk_chain_is_constant(call.chain, slot) or core.chain_is_float(call.chain, slot):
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
    cdef bint meets_a_float = call.chain.is_float or (slot and core.chain_is_float(call.chain, slot))
    if meets_a_float and not core.steps[<int>step].on_floats:
        require_integers(call, core.steps[<int>step].name.decode(), slot)
    cdef bint has_operand = QK_NO_SLOT < slot < call.chain.job.count
    if has_operand and step in (QK_STEP_shl, QK_STEP_shr) and is_short_vector(&call.chain.job.operands[slot]):
        call.chain.ranges[slot] = scan(&call.runtime, &call.chain.job.operands[slot])  # plain counts need no saturation
        call.is_unread[slot] = False
    # Converting either side of a comparison between an integer and a float could round it.
    cdef bint must_stay = qk_is_comparison(step) and call.chain.is_float != core.chain_is_float(call.chain, slot)
    if has_operand and not must_stay and (call.chain.is_float or not stays_narrow(step)):
        call.prefer_lanes(slot, call.chain.is_float)
    call.widened |= step == QK_STEP_round and call.chain.is_float
    call.compared = qk_is_comparison(step)
    core.chain_apply(call.chain, step, slot)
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
    core.chain_rescale(call.chain, ROUNDINGS.index(rounding), multiplier, shift, zero_point)
    return 0


cdef int add_step(Call call, step, str name) except -1:
    if not isinstance(step, (tuple, list, str)) or not step or not isinstance(step[0], str):
        raise TypeError(f"{name} is {step!r:.60}; it must be a step's name, or a tuple of that and its operands")
    cdef tuple parts = (step,) if isinstance(step, str) else tuple(step)
    cdef Py_ssize_t given = len(parts) - 1
    index = STEPS.get(parts[0])
    if index is not None:
        if given == core.steps[<int>index].operands:
            return apply(call, <qk_step><int>index, call.operand(parts[1], name) if given else QK_NO_SLOT)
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


cdef object run_chain(Call call):
    call.check_room()
    return call.run(core.chain_finish(call.chain, call.runtime.backend))
