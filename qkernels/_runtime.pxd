from libc.stdint cimport uint32_t

from qkernels._c cimport qk_backend, qk_runtime


cdef void read_runtime(qk_runtime *to) noexcept
cdef bint is_tracing() except -1
cdef int report(tuple fields, const qk_backend *used, uint32_t paths, const void *loop) except -1
