"""Small calls of `binary` are all overhead, so one that differs from the last only in its data reuses its program."""

cimport cython
cimport numpy as cnp
from libc.stddef cimport ptrdiff_t
from libc.stdint cimport uint64_t

from qkernels._arrays cimport new_array
from qkernels._c cimport (QK_MAX_STREAMS, QK_PUBLIC_STEP_COUNT, QK_STEP_shl, QK_STEP_shr, qk_backend,
                          qk_enter_default_mode, qk_kernel, qk_program, qk_restore_mode, qk_runtime, qk_stream)
from qkernels._runtime cimport is_tracing, read_runtime

cnp.import_array()

cdef enum:
    LONGEST = 4096  # elements


@cython.final
cdef class Compiled:
    cdef object a, b, result  # dtypes
    cdef bint had_out
    cdef const qk_backend *backend
    cdef qk_kernel *kernel
    cdef qk_program program


cdef list last = [None] * QK_PUBLIC_STEP_COUNT  # by step


cdef inline bint is_like(x, cnp.ndarray a) noexcept:
    if not cnp.PyArray_CheckExact(x) or not cnp.PyArray_ISCARRAY_RO(<cnp.ndarray>x) or (<cnp.ndarray>x).ndim != a.ndim:
        return False
    cdef int axis
    for axis in range(a.ndim):
        if (<cnp.ndarray>x).shape[axis] != a.shape[axis]:
            return False
    return True


cdef bint are_plain(a, b, out) noexcept:
    """Whether the arrays have one shape, in C order and native bytes, and `out` is absent or writable."""
    return (cnp.PyArray_CheckExact(a) and is_like(a, <cnp.ndarray>a) and is_like(b, <cnp.ndarray>a)
            and (out is None or is_like(out, <cnp.ndarray>a) and cnp.PyArray_ISWRITEABLE(<cnp.ndarray>out)))


cdef inline Py_ssize_t small_size(cnp.ndarray a) noexcept:
    cdef Py_ssize_t size = 1
    cdef int axis
    for axis in range(a.ndim):
        size *= a.shape[axis]
    return size if 1 < size < LONGEST else 0


cdef inline void point_at(qk_stream *stream, cnp.ndarray array) noexcept:
    stream.data, stream.step, stream.row_stride = array.data, cnp.PyArray_ITEMSIZE(array), 0
    stream.splat = stream.far = stream.past_cache = False


cdef inline bint is_apart_or_same(const qk_stream *x, const qk_stream *out, Py_ssize_t size) noexcept:
    if x.data == out.data:
        return x.step == out.step
    return x.data + size * x.step <= out.data or out.data + size * out.step <= x.data


cdef object repeat(qk_step step, a, b, out):
    """Returns None unless it did the call."""
    cdef Py_ssize_t size = small_size(<cnp.ndarray>a)
    cdef Compiled compiled = <Compiled>last[step]
    cdef qk_runtime runtime
    read_runtime(&runtime)
    if (not size or compiled is None or compiled.backend != runtime.backend or is_tracing()
            or (<cnp.ndarray>a).descr is not compiled.a or (<cnp.ndarray>b).descr is not compiled.b
            or (compiled.had_out if out is None else (<cnp.ndarray>out).descr is not compiled.result)):
        return None
    if out is None:
        out = new_array(<cnp.dtype>compiled.result, (<cnp.ndarray>a).ndim, <ptrdiff_t *>(<cnp.ndarray>a).shape, NULL)
    cdef qk_stream[QK_MAX_STREAMS] streams
    point_at(&streams[0], <cnp.ndarray>out)
    point_at(&streams[1], <cnp.ndarray>a)
    point_at(&streams[2], <cnp.ndarray>b)
    if not is_apart_or_same(&streams[1], &streams[0], size) or not is_apart_or_same(&streams[2], &streams[0], size):
        return None
    cdef uint64_t callers_mode = qk_enter_default_mode()
    compiled.kernel(&compiled.program, streams, 1, size)
    qk_restore_mode(callers_mode)
    return out


cdef int remember(qk_step step, Call call, a, b, out, result) except -1:
    """Keeps a program that does not depend on the values: one without constants, shift counts or wide integers."""
    if not small_size(<cnp.ndarray>a) or call.chain.job.count != 3 or step in (QK_STEP_shl, QK_STEP_shr):
        return 0
    for x in (a, b):
        if x.dtype.kind in "iu" and x.itemsize + (x.dtype.kind == "u") > 4:
            return 0
    cdef Compiled compiled = Compiled.__new__(Compiled)
    compiled.a, compiled.b, compiled.result, compiled.had_out = a.dtype, b.dtype, result.dtype, out is not None
    compiled.backend, compiled.program = call.runtime.backend, call.chain.program
    compiled.kernel = <qk_kernel *>call.chain.job.kernel
    last[step] = compiled
    return 0
