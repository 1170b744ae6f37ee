from qkernels._c cimport qk_step
from qkernels._call cimport Call


cdef bint are_plain(a, b, out) noexcept
cdef object repeat(qk_step step, a, b, out)
cdef int remember(qk_step step, Call call, a, b, out, result) except -1
