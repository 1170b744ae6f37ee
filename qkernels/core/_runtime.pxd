from libc.stdint cimport uint32_t

from qkernels.core._c cimport qk_backend, qk_core, qk_fused_loop, qk_runtime


cdef qk_core core

cdef void read_runtime(qk_runtime *to) noexcept
cdef uint32_t settings_version() noexcept
cdef bint is_tracing() except -1
cdef int report(tuple fields, const qk_backend *used, uint32_t paths, qk_fused_loop *loop) except -1
