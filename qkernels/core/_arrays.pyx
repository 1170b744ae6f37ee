"""The rules for single arrays: element types, descriptions for the C drivers, new results and overlap."""

from libc.stdint cimport INT64_MAX, INT64_MIN

from qkernels.core._c cimport (QK_BF16, QK_BOOL, QK_E2M1, QK_E2M3, QK_E3M2, QK_E4M3, QK_E5M2, QK_E8M0, QK_F16, QK_F32,
                               QK_F64, QK_LINE, QK_MAX_RANK, QK_S16, QK_S2, QK_S32, QK_S4, QK_S64, QK_S8, QK_U16, QK_U2,
                               QK_U4, QK_U8, qk_align, qk_job_init, qk_job_size, qk_scan, qk_size, qk_stride)
from qkernels.core._runtime cimport core

import operator

import numpy as np

from qkernels.core._interop import BFLOAT16_BITS, distinct_values, named_dtype, to_array, to_dtype

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    # Takes over the caller's reference to the dtype.
    object PyArray_NewFromDescr(void *subtype, cnp.dtype, int, const void *shape, const void *strides,
                                void *data, int flags, void *parent)
    void Py_INCREF(object)
    cnp.PyTypeObject PyArray_Type

cdef dict NAMES = {
    QK_F32: "float32", QK_F16: "float16", QK_BF16: "bfloat16", QK_F64: "float64", QK_S8: "int8", QK_U8: "uint8",
    QK_S16: "int16", QK_U16: "uint16", QK_S4: "int4", QK_U4: "uint4", QK_S32: "int32", QK_S64: "int64", QK_BOOL: "bool",
    QK_S2: "int2", QK_U2: "uint2", QK_E4M3: "float8_e4m3fn", QK_E5M2: "float8_e5m2", QK_E2M3: "float6_e2m3fn",
    QK_E3M2: "float6_e3m2fn", QK_E2M1: "float4_e2m1fn", QK_E8M0: "float8_e8m0fnu",
}
cdef dict BY_NAME = {name: element for element, name in NAMES.items()} | {"uint32": QK_S32, "uint64": QK_S64}
cdef str RESULT_NAMES = "one of " + ", ".join([name for name in NAMES.values() if not name.endswith("64")])
cdef list dtypes = [None] * QK_NO_TYPE
cdef dict registered_types = {}

# Wider integers are read as int32 or int64, once their values have been checked.
cdef qk_type[32] BY_NUMBER
for number in range(32):
    BY_NUMBER[number] = QK_NO_TYPE
for code in "?bBhHiIlLqQefd":
    BY_NUMBER[<int>np.dtype(code).num] = BY_NAME[np.dtype(code).name]


cdef str type_name(qk_type element):
    return NAMES[element]


cdef cnp.dtype type_dtype(qk_type element):
    if dtypes[element] is None:
        dtypes[element] = named_dtype(NAMES[element])
    return dtypes[element]


cdef qk_type find_type(cnp.dtype dtype) except? QK_NO_TYPE:
    if dtype.type_num == cnp.NPY_VOID:
        return QK_BF16 if dtype == BFLOAT16_BITS else QK_NO_TYPE
    if 0 <= dtype.type_num < 32:
        return BY_NUMBER[dtype.type_num]
    found = registered_types.get(dtype.type_num)
    if found is None:
        found = registered_types[dtype.type_num] = BY_NAME.get(dtype.name, QK_NO_TYPE)
    return found


cdef qk_type element_type(cnp.dtype dtype, str name) except QK_NO_TYPE:
    cdef qk_type element = find_type(dtype)
    if element == QK_NO_TYPE:
        raise TypeError(f"{name} has dtype {dtype}; it must be float64, a wider integer, or {RESULT_NAMES}")
    return element


cdef qk_type result_type(cnp.dtype dtype, str name) except QK_NO_TYPE:
    cdef qk_type element = find_type(dtype)
    if element == QK_NO_TYPE or qk_size(element) == 8 or (element == QK_S32 and dtype.kind == b"u"):
        raise TypeError(f"{name} asks for a result of {dtype}; a result must be {RESULT_NAMES}")
    return element


cdef cnp.dtype as_dtype(spelling, str name):
    return spelling if isinstance(spelling, cnp.dtype) else to_dtype(spelling, name)


cdef cnp.ndarray as_array(x, str name):
    if cnp.PyArray_CheckExact(x):
        return x
    return cnp.PyArray_FROM_O(x) if isinstance(x, cnp.generic) else to_array(x, name)


cdef Py_ssize_t as_index(x, str name, low, high) except? -1:
    if type(x) is not int:
        if isinstance(x, bool) or not hasattr(x, "__index__") or np.ndim(x):
            raise TypeError(f"{name} is {x!r}; it must be an integer")
        x = operator.index(x)
    if not low <= x <= high:
        raise ValueError(f"{name} is {x}; it must be from {low} to {high}")
    return x


def checked_index(x, name, low, high):
    return as_index(x, name, low, high)


cdef tuple as_tuple(const ptrdiff_t *values, int count):
    return tuple([values[i] for i in range(count)])


cdef int describe(cnp.ndarray array, str name, qk_array *to, ptrdiff_t *dims) except -1:
    """Copies the shape and strides to `dims`, because other threads may reshape the array during the call."""
    cdef int axis
    to.type = element_type(array.descr, name)
    to.data = cnp.PyArray_BYTES(array)
    to.ndim = cnp.PyArray_NDIM(array)
    to.shape, to.strides = dims, dims + to.ndim
    for axis in range(to.ndim):
        to.shape[axis] = cnp.PyArray_DIM(array, axis)
        to.strides[axis] = cnp.PyArray_STRIDE(array, axis)
    to.swapped = not cnp.PyArray_ISNOTSWAPPED(array) and qk_size(to.type) > 1
    to.grouped = False
    return 0


cdef int run_job(const qk_runtime *runtime, const qk_job *job) noexcept:
    if qk_job_size(job) < ELEMENTS_WORTH_RELEASING_THE_GIL:
        return core.run(runtime, job)
    with nogil:
        return core.run(runtime, job)


cdef qk_range scan(const qk_runtime *runtime, const qk_array *array) except *:
    """The range of an array's integers or, for floats, of the bits of their float32 magnitudes."""
    cdef qk_scan found = qk_scan(array.type, qk_range(INT64_MAX, INT64_MIN))
    cdef qk_job job
    cdef int axis
    qk_job_init(&job)
    job.kernel = runtime.backend.reduce.scan
    job.context.scan = &found
    job.nanoseconds = 0  # which keeps it on one thread
    job.reduces = True
    job.count = 1
    job.operands[0] = array[0]
    job.ndim = array.ndim
    for axis in range(array.ndim):
        job.shape[axis] = array.shape[axis] if array.strides[axis] else min(array.shape[axis], 1)
    if not run_job(runtime, &job):
        raise MemoryError
    return found.range


cdef qk_range integer_range(const qk_runtime *runtime, cnp.ndarray array, const qk_array *described) except *:
    cdef qk_range found = scan(runtime, described)
    if found.low < 0 and array.descr.kind == b"u":  # the top bit is set
        values = distinct_values(array)
        return qk_range(min(values.min(), INT64_MAX), min(values.max(), INT64_MAX))
    return found


cdef cnp.ndarray wrap(cnp.dtype dtype, int ndim, const ptrdiff_t *shape, const ptrdiff_t *strides, char *data):
    Py_INCREF(dtype)
    return PyArray_NewFromDescr(&PyArray_Type, dtype, ndim, shape, strides, data, 0, NULL)


cdef cnp.ndarray new_array(cnp.dtype dtype, int ndim, const ptrdiff_t *shape, const qk_array *like):
    """An empty array in the memory order of `like`, or in C order. Axes that `like` does not order stay put."""
    cdef int[QK_MAX_RANK] order
    cdef ptrdiff_t[QK_MAX_RANK] strides
    cdef int i, j, back
    cdef bint moved = False
    for back in range(ndim):
        order[back] = back
    for i in range(ndim if like else 0):
        for j in range(i + 1, ndim):
            if 0 < abs(qk_stride(like, order[j])) < abs(qk_stride(like, order[i])):
                order[i], order[j], moved = order[j], order[i], True
    cdef size_t step = cnp.PyDataType_ELSIZE(dtype)
    for i in range(ndim):
        strides[ndim - 1 - order[i]] = step
        step *= max(shape[ndim - 1 - order[i]], 1)
    return wrap(dtype, ndim, shape, strides if moved else NULL, NULL)


cdef cnp.ndarray aligned_zeros(Py_ssize_t rows, Py_ssize_t row_bytes):
    cdef cnp.ndarray memory = np.zeros(<object>rows * row_bytes + QK_LINE, np.uint8)
    return np.ndarray((rows, row_bytes), np.uint8, memory, qk_align(memory.data) - memory.data)


cdef object wrong_shape(out, tuple wanted):
    return ValueError(f"out has shape {out.shape}; it must be {wanted}")


def check_out(cnp.ndarray out, tuple shape):
    result_type(out.descr, "out")
    if (<object>out).shape != shape:
        raise wrong_shape(out, shape)
    check_writable(out)


cdef int check_writable(cnp.ndarray out) except -1:
    """Each element must be writable on its own."""
    cdef int axis, other
    cdef ptrdiff_t reach, step
    if not cnp.PyArray_ISWRITEABLE(out):
        raise ValueError("out is read-only; it must be writable")
    if cnp.PyArray_IS_C_CONTIGUOUS(out):
        return 0
    for axis in range(out.ndim):
        step, reach = abs(out.strides[axis]), cnp.PyArray_ITEMSIZE(out)
        for other in range(out.ndim):
            if other != axis and abs(out.strides[other]) <= step:
                reach += abs(out.strides[other]) * (out.shape[other] - 1)
        if out.shape[axis] > 1 and step < reach:
            break
    else:
        return 0
    # Two elements that coincide first differ on some axis, and can be moved to index 0 there and before it.
    rest = out
    while rest.ndim:
        if np.may_share_memory(rest[:1], rest[1:], max_work=100_000):
            raise ValueError(f"out has strides {(<object>out).strides}, so its elements overlap; they must not")
        rest = rest[0, ...]
    return 0


cdef (char *, char *) bounds(const qk_array *array) noexcept:
    cdef char *low = array.data
    cdef char *high = array.data + qk_size(array.type)
    cdef int axis
    for axis in range(array.ndim):
        if array.strides[axis] < 0:
            low += array.strides[axis] * (array.shape[axis] - 1)
        else:
            high += array.strides[axis] * (array.shape[axis] - 1)
    return low, high


cdef cnp.ndarray raw_view(const qk_array *array):
    """Each distinct element once, as unsigned integers."""
    cdef ptrdiff_t[QK_MAX_RANK] shape
    cdef int axis
    for axis in range(array.ndim):
        shape[axis] = array.shape[axis] if array.strides[axis] else 1
    return wrap(np.dtype(f"u{qk_size(array.type)}"), array.ndim, shape, array.strides, array.data)


cdef bint may_share_memory(const qk_array *a, const qk_array *b) except -1:
    cdef (char *, char *) first = bounds(a), second = bounds(b)
    if first[1] <= second[0] or second[1] <= first[0]:
        return False
    return np.may_share_memory(raw_view(a), raw_view(b), max_work=1000)


cdef bint is_same_view(const qk_array *a, const qk_array *result) noexcept:
    """Whether each element of the result lies exactly on the element of `a` that it is computed from."""
    cdef int back
    if a.data != result.data or qk_size(a.type) != qk_size(result.type) or a.grouped:
        return False
    for back in range(result.ndim):
        if qk_stride(a, back) != qk_stride(result, back):
            return False
    return True


cdef cnp.ndarray redirect_to_copy(qk_array *array):
    """Points the description at a copy, which the caller must keep alive."""
    cdef cnp.ndarray copy = raw_view(array).copy("K")
    cdef int axis
    array.data = cnp.PyArray_BYTES(copy)
    for axis in range(array.ndim):
        if array.strides[axis]:
            array.strides[axis] = copy.strides[axis]
    return copy
