"""binary, unary and select."""

from qkernels.core._c cimport qk_step, qk_value
from qkernels.core._call cimport Call, Frame, begin
from qkernels.core._chain cimport add_post_ops, add_step, apply, binary_step, load, note_bit_pattern, run_chain
from qkernels.core._result cimport store
from qkernels.core._runtime cimport core

from qkernels.core._cache import cached


@cached
def binary(op, a, b, *, post_ops=(), a_scale=None, a_zero_point=0, b_scale=None, b_zero_point=0,
           out_scale=None, out_zero_point=0, axis=None, out=None, out_dtype=None):
    """Apply `op` to `a` and `b`, then each post-op, in one pass. Integers saturate; they never wrap.

    Operands of any types broadcast as in NumPy. With a scale and a zero point, an operand stands for
    `(q - zero_point) * scale`, and the result is quantized. 1-D parameters run along `axis`.

    >>> qk.binary("add", np.int8([100, -3]), np.int8([100, 1]), post_ops=["relu"])
    array([127,   0], dtype=int8)
    """
    cdef qk_step step = <qk_step>binary_step(op)
    cdef Frame frame
    cdef Call call = begin(&frame, "binary")
    cdef qk_value first = call.operand(a, "a")
    cdef qk_value second = call.operand(b, "b")
    call.fix_axis(axis, None)
    if b_scale is not None or type(b_zero_point) is not int or b_zero_point:
        load(call, second, b_scale, b_zero_point, "b_scale", "b_zero_point")
        second = call.value
    load(call, first, a_scale, a_zero_point, "a_scale", "a_zero_point")
    apply(call, step, second)
    add_post_ops(call, post_ops)
    store(call, out, out_dtype, out_scale, out_zero_point)
    return run_chain(call)


@cached
def unary(op, x, *, post_ops=(), x_scale=None, x_zero_point=0, out_scale=None, out_zero_point=0, axis=None,
          out=None, out_dtype=None):
    """Apply the step `op`, spelled as a post-op, to `x`, then each post-op, in one pass.

    >>> qk.unary("sigmoid", np.int8([-128, 0, 127]), x_scale=0.1, out_scale=1 / 256, out_dtype=np.uint8)
    array([  0, 128, 255], dtype=uint8)
    """
    cdef Frame frame
    cdef Call call = begin(&frame, "unary")
    cdef qk_value tensor = call.operand(x, "x")
    call.fix_axis(axis, None)
    load(call, tensor, x_scale, x_zero_point, "x_scale", "x_zero_point")
    add_step(call, op, "op")
    add_post_ops(call, post_ops)
    store(call, out, out_dtype, out_scale, out_zero_point)
    return run_chain(call)


@cached
def select(condition, a, b, *, post_ops=(), out=None, out_dtype=None):
    """Take `a` where `condition` is not 0 and `b` elsewhere, then apply each post-op, in one pass.

    >>> qk.select([True, False], np.int8([1, 2]), -1)
    array([ 1, -1], dtype=int8)
    """
    cdef Frame frame
    cdef Call call = begin(&frame, "select")
    cdef qk_value mask = call.operand(condition, "condition", False)
    cdef qk_value first = call.operand(a, "a")
    cdef qk_value second = call.operand(b, "b")
    note_bit_pattern(call, first)
    note_bit_pattern(call, second)
    call.value = core.graph_select(call.graph, mask, first, second)
    add_post_ops(call, post_ops)
    store(call, out, out_dtype, None, 0)
    return run_chain(call)
