"""matmul: checks the shapes, builds the chain that follows the product, and calls the driver."""

cimport numpy as cnp
from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int32_t
from libc.string cimport memset

from qkernels.core cimport _parameters as parameters
from qkernels.core._arrays cimport as_array, as_index, as_tuple, describe, element_type, may_share_memory, type_name
from qkernels.core._c cimport (QK_F32, QK_MAX_THREADS, QK_NO_VALUE, QK_PRODUCT_SLOT, QK_S16, QK_S32, QK_S8, QK_SCALE,
                               QK_STEP_add, QK_STEP_add_to_float, QK_STEP_add_wrapped, QK_STEP_mul, QK_SUMMABLE_K,
                               QK_U8, qk_array, qk_format, qk_graph, qk_is_constant, qk_is_float, qk_is_part_byte,
                               qk_job, qk_job_size, qk_matmul, qk_matmul_report, qk_short_k, qk_size, qk_team,
                               qk_wants_column_sums, qk_weights)
from qkernels.core._call cimport Frame, begin, has_main_shape, is_float, is_single, range_of
from qkernels.core._chain cimport add_post_ops, starts_with_wrap
from qkernels.core._result cimport FLOAT_TYPES, store
from qkernels.core._runtime cimport core
from qkernels.weights._sheets cimport Sheets

import sys

import numpy as np

from qkernels.core._dispatch import public
from qkernels.core._interop import is_python_integers, to_codes
from qkernels.core._runtime import composite
from qkernels.ops._convert import reorder
from qkernels.weights._fields import finite_floats
from qkernels.weights._pack_weights import pack_weights
from qkernels.weights._weights import PackedWeights

cnp.import_array()

cdef tuple COMPUTE = ("f32", "int16", "bf16", "int8")  # in the order of qk_compute
cdef object LARGEST = sys.maxsize
cdef qk_array ABSENT = qk_array(NULL, NULL, NULL, 0, QK_S32, False, False)
cdef object quietly_multiply

cdef enum:
    PRODUCT = 1  # its value in the graph
    PRODUCTS_WORTH_RELEASING_THE_GIL = 1 << 17
    # With so many, a plain w is packed whole if that gives it a faster engine.
    ROWS_WORTH_PACKING = 64
    PRODUCTS_WORTH_PACKING = 1 << 24

cdef struct Product:
    qk_matmul m
    qk_format plain_format
    int32_t single_zero_point


cdef int describe_leading(Call call, cnp.ndarray array, str name, qk_array *to) except -1:
    """Describes all axes but the last."""
    describe(array, name, to, call.reserve(2 * array.ndim))
    call.keep(array)
    to.ndim -= 1
    return 0


# The weights

cdef int reserve_matrices(Call call, qk_array *matrices, int batch_ndim, cnp.ndarray x) except -1:
    """After the batch axes comes that of the rows of x, if it has one. The weights are broadcast along it."""
    matrices.ndim = batch_ndim + (x.ndim > 1)
    matrices.shape = call.reserve(2 * batch_ndim + 2)
    matrices.strides = matrices.shape + batch_ndim + 1
    matrices.shape[batch_ndim] = 1
    matrices.strides[batch_ndim] = 0
    return 0


cdef int set_packed_weights(Call call, qk_weights *weights, Sheets sheets, cnp.ndarray x) except -1:
    cdef int axis
    cdef ptrdiff_t stride = 1
    weights[0] = qk_weights(&sheets.format, ABSENT, False, 0, 0, NULL)
    weights.matrices.data = sheets.matrix(0)
    reserve_matrices(call, &weights.matrices, len(sheets.batch_shape), x)
    for axis in reversed(range(len(sheets.batch_shape))):
        weights.matrices.shape[axis] = sheets.batch_shape[axis]
        weights.matrices.strides[axis] = stride
        stride *= weights.matrices.shape[axis]
    return 0


cdef cnp.ndarray as_plain_matrices(w, qk_matmul *m):
    cdef cnp.ndarray codes = w if cnp.PyArray_CheckExact(w) else to_codes(w, "w")
    if cnp.PyArray_TYPE(codes) not in (cnp.NPY_INT8, cnp.NPY_UINT8) or not codes.ndim:
        raise TypeError(f"w has dtype {codes.dtype} and shape {(<object>codes).shape}; it must be PackedWeights, "
                        "as from quantize_weights, or an int8 or uint8 array")
    m.has_columns = codes.ndim > 1
    return codes if m.has_columns else codes[:, None]


cdef int set_plain_weights(Call call, Product *product, cnp.ndarray codes, cnp.ndarray x) except -1:
    cdef qk_format *format = &product.plain_format
    cdef qk_weights *weights = &product.m.weights
    cdef int batch_ndim = codes.ndim - 2
    cdef int axis
    memset(format, 0, sizeof(qk_format))
    format.k = codes.shape[batch_ndim]
    format.n = codes.shape[batch_ndim + 1]
    format.bits = 8
    format.float_type = QK_NO_TYPE
    format.near_zeros = True
    format.zero_bias = 128 if cnp.PyArray_TYPE(codes) == cnp.NPY_INT8 else 0
    format.fields[<int>QK_SCALE].constant = 1
    core.lay_out(format)
    weights[0] = qk_weights(format, ABSENT, True, codes.strides[batch_ndim], codes.strides[batch_ndim + 1], NULL)
    weights.matrices.data = codes.data
    reserve_matrices(call, &weights.matrices, batch_ndim, x)
    for axis in range(batch_ndim):
        weights.matrices.shape[axis] = codes.shape[axis]
        weights.matrices.strides[axis] = codes.strides[axis]
    return 0


cdef Sheets pack_if_needed(Call call, qk_matmul *m, cnp.ndarray codes, cnp.ndarray x, qk_type element):
    """Returns None if the product is best off reading the plain array."""
    cdef qk_array whole
    describe(codes, "w", &whole, call.reserve(2 * codes.ndim))
    cdef double products = <double>qk_job_size(call.job) * m.weights.format.k
    cdef bint is_large = products >= max(PRODUCTS_WORTH_PACKING, ROWS_WORTH_PACKING * <double>cnp.PyArray_SIZE(codes))
    if wants_column_sums(call, m, element) and (is_large or element == QK_S16):
        call.note("w is a plain array, so it was packed; pack_weights does that once", cnp.PyArray_SIZE(codes))
    elif products and may_share_memory(&whole, &call.job.operands[0]):
        call.note("w overlaps out, so it was copied", cnp.PyArray_SIZE(codes))
    else:
        return None
    cdef Sheets sheets = pack_weights(codes)._sheets
    set_packed_weights(call, &m.weights, sheets, x)
    return sheets


cdef bint wants_column_sums(Call call, const qk_matmul *m, qk_type element) noexcept:
    cdef bint has_zero_point = m.x_zero_point.data != NULL
    return m.exact and qk_wants_column_sums(call.runtime.backend, m.weights.format, element, has_zero_point)


cdef int set_shape(Call call, qk_matmul *m, cnp.ndarray x) except -1:
    cdef qk_job *job = call.job
    cdef const qk_array *matrices = &m.weights.matrices
    cdef const qk_format *format = m.weights.format
    cdef int axis
    if not x.ndim or x.shape[x.ndim - 1] != format.k:
        fits_transposed = x.ndim and m.has_columns and x.shape[x.ndim - 1] == format.n
        hint = ". Weights are (K, N), so the weight of a Linear layer needs .T" if fits_transposed else ""
        raise ValueError(f"x has shape {(<object>x).shape}; its last axis must have the K of w, {format.k}{hint}")
    call.broadcast(<ptrdiff_t *>x.shape, x.ndim - 1, "x")
    try:
        call.broadcast(matrices.shape, matrices.ndim, "w")
    except ValueError:
        raise ValueError(f"x has shape {(<object>x).shape}, whose batch axes do not broadcast with those of w, "
                         f"{as_tuple(matrices.shape, matrices.ndim - (x.ndim > 1))}") from None
    m.ndim = job.ndim
    for axis in range(job.ndim):
        m.shape[axis] = job.shape[axis]
    if m.has_columns:
        job.shape[job.ndim] = format.n
        job.ndim += 1
    call.fix_axis(-1 if job.ndim else None, None)
    return 0


# The parameters of x

cdef object per_row(parameter, str name, const qk_matmul *m, cnp.ndarray x, ptrdiff_t groups=1):
    """Checks the shape of an array of parameters of x, and gives it a last axis of 1 or `groups`."""
    if type(parameter) is float or type(parameter) is int:
        return parameter
    cdef object array = as_array(parameter, name)
    if is_single(array):
        return array
    given = array.shape
    if array.ndim == 1 and x.ndim == 2:
        array = array[:, None]
    rows = (*[1] * (m.ndim + 1 - x.ndim), *as_tuple(<ptrdiff_t *>x.shape, x.ndim - 1))
    wanted = (*rows, groups)
    if array.ndim > len(wanted) or any([have not in (1, want) for have, want in zip(array.shape[::-1], wanted[::-1])]):
        per_group = f", or one per group of x_group_size={m.x_group_size}: {wanted}" if groups > 1 else ""
        raise ValueError(f"{name} has shape {given}; it must be a scalar, or one per row: {(*rows, 1)}{per_group}")
    return array


cdef object along_product(parameter, const qk_matmul *m):
    """Gives a result of `per_row` the axes of the product."""
    if m.has_columns or not cnp.PyArray_Check(parameter) or is_single(parameter):
        return parameter
    return parameter[..., 0]


cdef int set_x_zero_point(Call call, Product *product, zero_point, cnp.ndarray x, qk_type element) except -1:
    cdef qk_matmul *m = &product.m
    zero_point = per_row(zero_point, "x_zero_point", m, x)
    cdef int slot = call.job.count
    cdef qk_value value = parameters.zero_point(call, along_product(zero_point, m), "x_zero_point", element)
    # It is not the chain's to apply.
    call.job.count = slot
    call.is_parameter[slot] = False
    m.x_zero_point = ABSENT
    if qk_is_constant(call.graph, value):
        product.single_zero_point = range_of(call, value).low
        m.x_zero_point.data = <char *>&product.single_zero_point
    elif value:
        describe_leading(call, zero_point.astype(np.int32), "x_zero_point", &m.x_zero_point)
    return 0


cdef object set_x_scales(Call call, qk_matmul *m, x_scale, cnp.ndarray x, Sheets sheets):
    """Takes scales per group, which the product applies. Returns any others, which are the chain's."""
    m.x_scales = ABSENT
    m.x_scale_stride = 0
    if x_scale is None:
        return None
    cdef ptrdiff_t groups = (m.weights.format.k - 1) // m.x_group_size + 1
    scales = per_row(x_scale, "x_scale", m, x, groups)
    if not cnp.PyArray_Check(scales) or is_single(scales) or scales.shape[-1] == 1:
        return along_product(scales, m)
    if sheets is not None and sheets.order is not None:
        raise ValueError("x_scale has a value per group, which needs weights without a group_index")
    scales = np.broadcast_to(finite_floats(scales, "x_scale").astype(np.float32, copy=True), scales.shape)
    describe_leading(call, scales, "x_scale", &m.x_scales)
    m.x_scale_stride = scales.strides[-1]
    m.exact = False
    return None


# The chain

cdef qk_value checked_bias(Call call, bias, bint is_exact, bint has_scales) except -1:
    """Integers are in the units of the sum, and floats are real. Returns QK_NO_VALUE for Python's zeros."""
    cdef qk_value value = call.operand(bias, "bias")
    if not has_main_shape(call):
        shape = as_tuple(call.frame.main_shape, call.main_ndim)
        raise ValueError(f"bias has shape {np.shape(bias)}; it must broadcast to the product's, {shape}")
    if is_float(call, value):
        return value
    if not cnp.PyArray_Check(bias) and is_python_integers(bias):
        if not np.any(bias):
            return QK_NO_VALUE
        if is_exact and has_scales:
            raise TypeError("bias holds Python integers, which with scales could mean two things; pass floats for real "
                            "values, or np.int32 for the units of the sum")
    if not is_exact:
        raise TypeError("bias holds integers, which are in the units of an exact sum, but with a float x, grouped "
                        "scales, an offset or weights that are not integers there is none; pass floats")
    return value


cdef qk_value add_bias(Call call, qk_matmul *m, bias, bint has_scales, bint has_long_sums) except -1:
    cdef qk_value value = checked_bias(call, bias, m.exact, has_scales)
    if not value or is_float(call, value) or not has_long_sums:
        return value
    values = np.broadcast_to(as_array(bias, "bias").astype(np.int32), as_tuple(call.job.shape, call.job.ndim))
    values = values if m.has_columns else values[..., None]
    describe_leading(call, values, "bias", &m.long_bias)
    m.long_bias_stride = values.strides[-1]
    return QK_NO_VALUE


cdef int load_product(Call call, qk_matmul *m, cnp.ndarray x, qk_type element, scales, bias, x_scale) except -1:
    """Starts the chain with the product, the `scales` of its columns, that of x, and the bias."""
    cdef qk_graph *graph = call.graph
    cdef qk_value factor = QK_NO_VALUE if x_scale is None else parameters.scale(call, x_scale, "x_scale", False)
    cdef bint has_scales = x_scale is not None or scales is not None
    cdef bint has_long_sums = m.weights.format.k > qk_short_k(element)
    cdef qk_value addend = QK_NO_VALUE if bias is None else add_bias(call, m, bias, has_scales, has_long_sums)
    if scales is not None:
        factor = core.graph_dequantize(graph, call.add_array(scales if x.ndim > 1 else scales[..., 0, :], "scale"),
                                       factor, QK_NO_VALUE)
    if not m.exact or (factor and has_long_sums):
        call.job.operands[QK_PRODUCT_SLOT].type = QK_F32
        graph.nodes[PRODUCT].is_float = True
    call.value = PRODUCT
    cdef bint is_in_sum = addend and not is_float(call, addend)
    if is_in_sum:
        addition = QK_STEP_add_to_float if factor else QK_STEP_add_wrapped if m.wraps else QK_STEP_add
        call.value = core.graph_apply(graph, addition, call.value, addend)
    if factor:
        call.value = core.graph_apply(graph, QK_STEP_mul, call.value, factor)
    if addend and not is_in_sum:
        call.value = core.graph_apply(graph, QK_STEP_add, call.value, addend)
    return 0


cdef int set_activations(Call call, qk_matmul *m, cnp.ndarray x, order) except -1:
    cdef qk_array whole
    describe(x, "x", &whole, call.reserve(2 * x.ndim))
    if whole.shape[whole.ndim - 1] != m.weights.format.k or whole.ndim - 1 > m.ndim:
        raise ValueError("x changed shape during the call")
    reason = None
    if order is not None:
        reason = "the groups of w are scattered along K, so x was reordered"
    elif whole.swapped or (m.weights.format.k > 1 and whole.strides[whole.ndim - 1] != qk_size(whole.type)):
        reason = "the rows of x are strided or byte-swapped, so x was copied"
    elif may_share_memory(&whole, &call.job.operands[0]) and x.size and qk_job_size(call.job):
        reason = "x overlaps out, so it was copied"
    if reason:
        native = x.dtype.newbyteorder("=") if whole.swapped else x.dtype
        copy = np.empty((<object>x).shape, np.float32 if qk_size(whole.type) == 8 else native)
        composite(reorder)(x if order is None else x.take(order, -1), out=copy)
        x = copy
        call.note(reason, copy.nbytes)
    return describe_leading(call, x, "x", &m.x)


cdef qk_type type_of_activations(cnp.ndarray x, x_scale) except QK_NO_TYPE:
    cdef qk_type element = element_type(x.descr, "x")
    if not qk_is_float(element) and not qk_is_part_byte(element) and element not in (QK_S8, QK_U8, QK_S16):
        raise TypeError(f"x has dtype {x.dtype}; it must be a float type, int16, or an integer of at most 8 bits")
    if qk_is_float(element) and x_scale is not None:
        raise TypeError(f"x_scale describes integer codes, but x has dtype {x.dtype}; to scale the product, "
                        "pass post_ops=[('mul', scale)]")
    return element


cdef qk_compute checked_compute(compute) except *:
    if not isinstance(compute, str) or compute not in COMPUTE:
        raise ValueError(f"compute is {compute!r}; it must be one of {', '.join(COMPUTE)}")
    return <qk_compute><int>COMPUTE.index(compute)


cdef int finish_product(Call call, qk_type element, post_ops, out_scale, out_zero_point, out, out_dtype) except -1:
    """Adds the post-ops and the store. Only a float x can narrow the result."""
    add_post_ops(call, post_ops)
    call.widened = True
    call.types_seen = call.types_seen & ~FLOAT_TYPES | 1 << (element if qk_is_float(element) else QK_F32)
    return store(call, out, out_dtype, out_scale, out_zero_point, True)


cdef object run_product(Call call, qk_matmul *m):
    call.check_room()
    m.chain = call.job
    m.only_copies = core.graph_only_copies(call.graph, PRODUCT)
    core.graph_compile(call.graph, call.runtime.backend)
    cdef qk_matmul_report outcome
    if <double>qk_job_size(m.chain) * (m.weights.format.k + 1) < PRODUCTS_WORTH_RELEASING_THE_GIL:
        outcome = core.run_matmul(&call.runtime, m)
    else:
        with nogil:
            outcome = core.run_matmul(&call.runtime, m)
    if not call.tracing or not outcome.threads:
        return call.finish("", outcome.threads)
    if outcome.reason:
        call.note(outcome.reason.decode(), 0)
    kernel = b"%s_w%d_%s" % (outcome.engine, m.weights.format.bits, outcome.source)
    return call.finish(kernel, outcome.threads)


cdef int set_balance(Call call, qk_matmul *m, balance, qk_type element, Sheets sheets) except -1:
    m.balance = NULL
    if balance is None:
        return 0
    cdef cnp.ndarray rows = as_array(balance, "balance")
    if not qk_is_float(element):
        raise TypeError(f"balance needs a float x, but x has dtype {type_name(element)}")
    if rows.ndim != 2 or rows.shape[0] != 2 or rows.shape[1] != m.weights.format.k:
        raise ValueError(f"balance has shape {np.shape(rows)}; it must be (2, K), that is (2, {m.weights.format.k})")
    if sheets is not None and sheets.order is not None:
        rows = rows.take(sheets.order, 1)
    cdef qk_array whole
    describe(rows, "balance", &whole, call.reserve(4))
    if whole.type != QK_F32 or not cnp.PyArray_ISCARRAY_RO(rows) or may_share_memory(&whole, &call.job.operands[0]):
        rows = composite(reorder)(rows, out_dtype=np.float32)
    m.balance = <const float *>rows.data
    return call.keep(rows)


cdef object multiply(Call call, x, w, bias, post_ops, compute, x_group_size, x_scale, x_zero_point, balance, out_scale,
                     out_zero_point, out, out_dtype):
    cdef Product product
    cdef qk_matmul *m = &product.m
    m.compute = checked_compute(compute)
    m.x_group_size = LARGEST if x_group_size is None else as_index(x_group_size, "x_group_size", 1, LARGEST)
    m.has_columns = True
    m.long_bias = ABSENT
    if not cnp.PyArray_CheckExact(x):
        x = to_codes(x, "x", including=x_zero_point if type(x_zero_point) is int else 0)
    cdef qk_type element = type_of_activations(x, x_scale)

    cdef Sheets sheets = w._sheets if type(w) is PackedWeights else w if type(w) is Sheets else None
    cdef cnp.ndarray plain = as_plain_matrices(w, m) if sheets is None else None
    if sheets is None:
        set_plain_weights(call, &product, plain, x)
    else:
        set_packed_weights(call, &m.weights, sheets, x)
    m.exact = not qk_is_float(element) and (sheets is None or sheets.has_single_sum())
    m.wraps = starts_with_wrap(post_ops)
    set_shape(call, m, x)
    if call.tracing:
        described = (w._contents.code_type.name, w.shape) if plain is None else (plain.dtype.name, np.shape(plain))
        call.traced += [(type_name(element), x.shape), described]

    core.graph_array(call.graph, &ABSENT)
    call.first_type = element
    set_x_zero_point(call, &product, x_zero_point, x, element)
    x_scale = set_x_scales(call, m, x_scale, x, sheets)
    column_scales = sheets.column_scales() if m.exact and sheets is not None else None
    load_product(call, m, x, element, column_scales, bias, x_scale)
    finish_product(call, element, post_ops, out_scale, out_zero_point, out, out_dtype)
    if call.is_captured:
        return call.run("")

    if sheets is None:
        sheets = pack_if_needed(call, m, plain, x, element)
    if sheets is not None and wants_column_sums(call, m, element):
        if m.weights.format.k > QK_SUMMABLE_K:
            raise ValueError(f"K is {m.weights.format.k}; an int16 x with a zero point allows {QK_SUMMABLE_K}")
        m.weights.column_sums = sheets.column_sums(quietly_multiply)
    set_balance(call, m, balance, element, sheets)
    set_activations(call, m, x, None if sheets is None else sheets.order)
    return run_product(call, m)


@public
def matmul(x, w, *, bias=None, post_ops=(), compute="f32", x_group_size=32, x_scale=None, x_zero_point=0,
           balance=None, out_scale=None, out_zero_point=0, out=None, out_dtype=None):
    """Multiply `x` of shape `(..., K)` by quantized weights, then add `bias` and apply `post_ops`, in one pass.

    `w` is PackedWeights, or a plain int8 or uint8 array. An integer `x` of up to 16 bits is summed exactly. For a float
    `x`, `compute` says how far it may be lowered: not at all ("f32"), or to "int16", "bf16", or "int8" with a scale per
    `x_group_size` values. With a `balance` from `balance_weights`, the product is `(x * gains) @ w + x @ means`.

    >>> w = qk.pack_weights(np.int8([[1, -2], [3, 4]]), 0.5)
    >>> qk.matmul(np.float32([2, 0]), w, bias=[0.5, 0.5], post_ops=["relu"])
    array([1.5, 0. ], dtype=float32)
    """
    cdef Frame frame
    return multiply(begin(&frame, "matmul"), x, w, bias, post_ops, compute, x_group_size, x_scale, x_zero_point,
                    balance, out_scale, out_zero_point, out, out_dtype)


def multiply_in_team(x, w, bias, balance, compute, x_group_size, out, int threads, size_t team):
    """As matmul, on the threads of another library. `team` is the address of its GOMP_parallel, or 0 for our own."""
    cdef Frame frame
    cdef Call call = begin(&frame, "matmul")
    call.runtime.threads = min(threads, QK_MAX_THREADS)
    core.borrow_team(<qk_team *>team)
    try:
        return multiply(call, x, w, bias, None, compute, x_group_size, None, 0, balance, None, 0, out, None)
    finally:
        core.borrow_team(NULL)


quietly_multiply = composite(matmul.__wrapped__)


def _rmatmul(w, x):
    return matmul(x, w)


# Weights lie below matmul and cannot import it, so they get their operator here.
PackedWeights.__rmatmul__ = _rmatmul
