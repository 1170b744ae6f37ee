"""matmul: checks the shapes, builds the chain that follows the product, and calls the driver."""

cimport numpy as cnp
from libc.stddef cimport ptrdiff_t

from qkernels.core cimport _parameters as parameters
from qkernels.core._arrays cimport as_array, as_index, as_tuple, describe, element_type, may_share_memory, type_name
from qkernels.core._c cimport (QK_F32, QK_NO_SLOT, QK_PANEL, QK_PRODUCT_SLOT, QK_S32, QK_S8, QK_SHORT_K, QK_STEP_add,
                               QK_STEP_add_to_float, QK_STEP_mul, QK_SUMMABLE_K, QK_U8, qk_array, qk_bytes_engine,
                               qk_is_float, qk_job, qk_job_size, qk_matmul, qk_matmul_report, qk_round_up, qk_size,
                               qk_type)
from qkernels.core._call cimport Call, Frame, begin, is_single
from qkernels.core._chain cimport add_post_ops
from qkernels.core._result cimport FLOAT_TYPES, store
from qkernels.core._runtime cimport core
from qkernels.weights._panels cimport Panels

import math
import sys

import numpy as np

from qkernels.ops._convert import reorder
from qkernels.core._interop import is_python_integers, to_codes
from qkernels.weights._pack_weights import pack_weights
from qkernels.core._runtime import composite
from qkernels.weights._weights import PackedWeights

cnp.import_array()

cdef tuple COMPUTE = ("f32", "int16", "bf16", "int8")  # in the order of qk_compute
cdef int NO_BIAS = 0
cdef object LARGEST = sys.maxsize


cdef Panels pack_plain_array(Call call, w, qk_matmul *m):
    codes = to_codes(w, "w")
    if codes.dtype not in (np.int8, np.uint8) or not codes.ndim:
        raise TypeError(f"w has dtype {codes.dtype} and shape {codes.shape}; it must be PackedWeights, as from "
                        "quantize_weights, or an int8 or uint8 array")
    m.has_columns = codes.ndim > 1
    call.note("w is a plain array, so it was packed; pack_weights does that once", codes.size)
    return pack_weights(codes if m.has_columns else codes[:, None])._panels


cdef int set_column_sums(qk_matmul *m, Panels w) except -1:
    if not w.located_column_sums.data:
        sums = np.zeros((*w.batch_shape, qk_round_up(m.weights.n, QK_PANEL)), np.int32)
        composite(matmul)(np.ones(m.weights.k, np.int8), w.for_exact_sums(), out=sums[..., :m.weights.n])
        w.keep_column_sums(sums.reshape(math.prod(w.batch_shape), sums.shape[-1]))
    m.weights.column_sums = w.located_column_sums
    return 0


cdef int describe_leading(Call call, cnp.ndarray array, str name, qk_array *to) except -1:
    """Describes all axes but the last."""
    describe(array, name, to, call.reserve(2 * array.ndim))
    call.keep(array)
    to.ndim -= 1
    return 0


cdef int set_shape(Call call, qk_matmul *m, Panels w, cnp.ndarray x) except -1:
    cdef qk_job *job = &call.chain.job
    cdef qk_array *batch = &m.weight_batch
    cdef int axis, batch_ndim = len(w.batch_shape)
    if not x.ndim or x.shape[x.ndim - 1] != m.weights.k:
        fits_transposed = x.ndim and m.has_columns and x.shape[x.ndim - 1] == m.weights.n
        hint = ". Weights are (K, N), so the weight of a Linear layer needs .T" if fits_transposed else ""
        raise ValueError(f"x has shape {(<object>x).shape}; its last axis must have the K of w, {m.weights.k}{hint}")
    batch.ndim = batch_ndim + (x.ndim > 1)
    batch.shape = call.reserve(2 * batch.ndim)
    batch.strides = batch.shape + batch.ndim
    for axis in range(batch.ndim - 1, -1, -1):
        batch.shape[axis] = w.batch_shape[axis] if axis < batch_ndim else 1
        batch.strides[axis] = batch.strides[axis + 1] * batch.shape[axis + 1] if axis + 1 < batch.ndim else 1
    call.broadcast(<ptrdiff_t *>x.shape, x.ndim - 1, "x")
    try:
        call.broadcast(batch.shape, batch.ndim, "w")
    except ValueError:
        raise ValueError(f"x has shape {(<object>x).shape}, whose batch axes do not broadcast with those of w, "
                         f"{w.batch_shape}") from None
    m.ndim = job.ndim
    for axis in range(job.ndim):
        m.shape[axis] = job.shape[axis]
    if m.has_columns:
        job.shape[job.ndim] = m.weights.n
        job.ndim += 1
    call.fix_axis(-1 if job.ndim else None, None)
    return 0


cdef object per_row(parameter, str name, const qk_matmul *m, cnp.ndarray x):
    """Checks the shape of an array of parameters of x, and gives it the product's axes."""
    if type(parameter) is float or type(parameter) is int:
        return parameter
    cdef object array = as_array(parameter, name)
    if is_single(array):
        return array
    wanted = (*[1] * (m.ndim + 1 - x.ndim), *as_tuple(<ptrdiff_t *>x.shape, x.ndim - 1), 1)
    if array.ndim > len(wanted) or any([have not in (1, want) for have, want in zip(array.shape[::-1], wanted[::-1])]):
        raise ValueError(f"{name} has shape {array.shape}; it must be a scalar, or one per row: {wanted}")
    return array if m.has_columns else array[..., 0]


cdef int set_x_zero_point(Call call, qk_matmul *m, zero_point, cnp.ndarray x, qk_type element) except -1:
    cdef int slot = call.chain.job.count
    zero_point = per_row(zero_point, "x_zero_point", m, x)
    m.has_x_zero_point = parameters.zero_point(call, zero_point, "x_zero_point", element) != QK_NO_SLOT
    m.is_shifted = m.has_x_zero_point or element == QK_U8
    # It is not the chain's to apply.
    call.chain.job.count = slot
    call.is_parameter[slot] = False
    if m.has_x_zero_point:
        values = as_array(zero_point, "x_zero_point").astype(np.int32)
        values = values.reshape(1) if values.size == 1 else values if m.has_columns else values[..., None]
        describe_leading(call, values, "x_zero_point", &m.x_zero_point)
    return 0


cdef int add_bias(Call call, qk_matmul *m, bias, bint has_scales) except -1:
    cdef qk_job *job = &call.chain.job
    shape = as_tuple(job.shape, job.ndim)
    cdef int slot = call.operand(bias, "bias")
    if as_tuple(job.shape, job.ndim) != shape:
        raise ValueError(f"bias has shape {np.shape(bias)}; it must broadcast to the product's, {shape}")
    if core.chain_is_float(call.chain, slot):
        return slot
    if is_python_integers(bias):
        if not np.any(bias):
            return QK_NO_SLOT
        if m.exact and has_scales:
            raise TypeError("bias holds Python integers, which with scales could mean two things; pass floats for real "
                            "values, or np.int32 for the units of the sum")
    if not m.exact:
        raise TypeError("bias holds integers, which are in the units of an exact sum, but with a float x, grouped "
                        "scales or an offset there is none; pass floats")
    if m.weights.k <= QK_SHORT_K:
        return slot
    values = np.broadcast_to(as_array(bias, "bias").astype(np.int32), shape)
    values = values if m.has_columns else values[..., None]
    describe_leading(call, values, "bias", &m.long_bias)
    m.long_bias_stride = values.strides[-1]
    return QK_NO_SLOT


cdef int load_product(Call call, qk_matmul *m, cnp.ndarray x, Panels w, bias, x_scale) except -1:
    """Starts the chain with the product, its scales and the bias."""
    cdef int factor = QK_NO_SLOT
    if x_scale is not None:
        factor = parameters.scale(call, per_row(x_scale, "x_scale", m, x), "x_scale", False)
    cdef bint has_scales = x_scale is not None or w.column_scales is not None
    cdef int columns, bias_slot = QK_NO_SLOT if bias is None else add_bias(call, m, bias, has_scales)
    if m.exact and w.column_scales is not None:
        scales = w.column_scales
        columns = call.add_array(scales if m.weight_batch.ndim > len(w.batch_shape) else scales[..., 0, :], "scale")
        if factor:
            core.chain_load(call.chain, columns, factor, QK_NO_SLOT)
        factor = core.chain_keep(call.chain, 0) if factor else columns
    if m.exact and not (factor and m.weights.k > QK_SHORT_K):
        call.chain.job.operands[QK_PRODUCT_SLOT].type = QK_S32
    core.chain_load(call.chain, QK_PRODUCT_SLOT, QK_NO_SLOT, QK_NO_SLOT)
    cdef bint in_sum = bias_slot and not core.chain_is_float(call.chain, bias_slot)
    if in_sum:
        core.chain_apply(call.chain, QK_STEP_add_to_float if factor else QK_STEP_add, bias_slot)
    if factor:
        core.chain_apply(call.chain, QK_STEP_mul, factor)
    if bias_slot and not in_sum:
        core.chain_apply(call.chain, QK_STEP_add, bias_slot)
    return 0


cdef int set_activations(Call call, qk_matmul *m, Panels w, cnp.ndarray x) except -1:
    cdef qk_array whole
    describe(x, "x", &whole, call.reserve(2 * x.ndim))
    if whole.shape[whole.ndim - 1] != m.weights.k or whole.ndim - 1 > m.ndim:
        raise ValueError("x changed shape during the call")
    reason = None
    if w.order is not None:
        reason = "the groups of w are scattered along K, so x was reordered"
    elif whole.swapped or (m.weights.k > 1 and whole.strides[whole.ndim - 1] != qk_size(whole.type)):
        reason = "the rows of x are strided or byte-swapped, so x was copied"
    elif may_share_memory(&whole, &call.chain.job.operands[0]) and x.size and qk_job_size(&call.chain.job):
        reason = "x overlaps out, so it was copied"
    if reason:
        native = x.dtype.newbyteorder("=") if whole.swapped else x.dtype
        copy = np.empty((<object>x).shape, np.float32 if qk_size(whole.type) == 8 else native)
        composite(reorder)(x if w.order is None else x.take(w.order, -1), out=copy)
        x = copy
        call.note(reason, copy.nbytes)
    return describe_leading(call, x, "x", &m.x)


def matmul(x, w, *, bias=None, post_ops=(), compute="f32", x_group_size=32, x_scale=None, x_zero_point=0,
           out_scale=None, out_zero_point=0, out=None, out_dtype=None):
    """Multiply `x` of shape `(..., K)` by quantized weights, then add `bias` and apply `post_ops`, in one pass.

    `w` is PackedWeights, or a plain int8 or uint8 array. An int8 or uint8 `x` is summed exactly. For a float `x`,
    `compute` says how far it may be lowered: not at all ("f32"), or to "int16", "bf16", or "int8" with a scale per
    `x_group_size` values.

    >>> w = qk.pack_weights(np.int8([[1, -2], [3, 4]]), 0.5)
    >>> qk.matmul(np.float32([2, 0]), w, bias=[0.5, 0.5], post_ops=["relu"])
    array([1.5, 0. ], dtype=float32)
    """
    cdef Frame frame
    cdef Call call = begin(&frame, "matmul")
    cdef qk_matmul m
    if not isinstance(compute, str) or compute not in COMPUTE:
        raise ValueError(f"compute is {compute!r}; it must be one of {', '.join(COMPUTE)}")
    m.compute, m.has_columns = COMPUTE.index(compute), True
    m.x_group_size = LARGEST if x_group_size is None else as_index(x_group_size, "x_group_size", 1, LARGEST)
    if not cnp.PyArray_CheckExact(x):
        x = to_codes(x, "x", including=x_zero_point if type(x_zero_point) is int else 0)
    cdef cnp.ndarray activations = x
    cdef qk_type element = element_type(activations.descr, "x")
    if not qk_is_float(element) and element not in (QK_S8, QK_U8):
        raise TypeError(f"x has dtype {activations.dtype}; it must be a float type, int8 or uint8")
    if qk_is_float(element) and x_scale is not None:
        raise TypeError(f"x_scale describes integer codes, but x has dtype {activations.dtype}; to scale the product, "
                        "pass post_ops=[('mul', scale)]")
    cdef Panels panels = (w._panels if isinstance(w, PackedWeights) else w if type(w) is Panels
                          else pack_plain_array(call, w, &m))
    m.weights, m.exact = panels.read(), panels.has_single_sum and not qk_is_float(element)
    set_shape(call, &m, panels, activations)
    if call.tracing:
        codes = w._code_type if isinstance(w, PackedWeights) else to_codes(w, "w").dtype.name
        call.traced += [(type_name(element), x.shape), (codes, (*panels.batch_shape, m.weights.k, m.weights.n))]

    cdef qk_array product = qk_array(NULL, NULL, NULL, 0, QK_S32, False, False)
    frame.declared[core.chain_array(call.chain, &product)] = element
    call.chain.job.operands[QK_PRODUCT_SLOT].type = QK_F32  # unless it turns out to be an exact sum
    m.long_bias, m.long_bias_stride = qk_array(<char *>&NO_BIAS, NULL, NULL, 0, QK_S32, False, False), 0
    set_x_zero_point(call, &m, x_zero_point, activations, element)
    if (m.is_shifted and m.exact and m.weights.k <= QK_SUMMABLE_K
            and qk_bytes_engine(call.runtime.backend, m.weights.bits)):
        set_column_sums(&m, panels)
    load_product(call, &m, activations, panels, bias, x_scale)
    add_post_ops(call, post_ops)
    call.widened = True
    # Only a float x can narrow the result.
    call.types_seen = call.types_seen & ~FLOAT_TYPES | 1 << (element if qk_is_float(element) else QK_F32)
    store(call, out, out_dtype, out_scale, out_zero_point, True)
    set_activations(call, &m, panels, activations)

    call.check_room()
    m.chain = &call.chain.job
    cdef bint keeps_type = m.chain.operands[0].type == m.chain.operands[QK_PRODUCT_SLOT].type
    m.only_copies = call.chain.program.length == 2 and keeps_type
    core.chain_finish(call.chain, call.runtime.backend)
    cdef qk_matmul_report outcome
    with nogil:
        outcome = core.run_matmul(&call.runtime, &m)
    if not call.tracing or not outcome.threads:
        return call.finish("", outcome.threads)
    if outcome.reason:
        call.note(outcome.reason.decode(), 0)
    kernel = b"%s_w%d_%s" % (outcome.engine, m.weights.bits, outcome.source)
    return call.finish(kernel, outcome.threads)


def _rmatmul(w, x):
    return matmul(x, w)


# Weights lie below matmul and cannot import it, so they get their operator here.
PackedWeights.__rmatmul__ = _rmatmul
