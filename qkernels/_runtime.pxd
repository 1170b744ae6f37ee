from qkernels._c cimport qk_runtime


cdef void read_runtime(qk_runtime *to) noexcept
cdef bint is_tracing() except -1
cdef int report(tuple fields) except -1
