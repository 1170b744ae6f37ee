cimport cython

from qkernels.core._c cimport qk_node


cdef enum:
    RUNNING_VALUE = 255  # in place of an array's index


@cython.final
cdef class Fragment:
    cdef bytes memory
    cdef const qk_node *nodes
    cdef int count
    cdef tuple results
    cdef unsigned types_seen


@cython.final
cdef class Expression:
    cdef Fragment fragment
    cdef tuple arrays
    cdef tuple more_outs
