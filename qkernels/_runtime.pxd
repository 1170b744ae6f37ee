from qkernels._c cimport qk_runtime


cdef qk_runtime current_runtime() noexcept
cdef object current_listeners()
cdef int report(tuple listeners, tuple fields) except -1
