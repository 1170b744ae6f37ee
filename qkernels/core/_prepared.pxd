cimport cython
from libc.stddef cimport ptrdiff_t

from qkernels.core._c cimport qk_array, qk_prepared
from qkernels.core._call cimport Call, Observer
from qkernels.core._dispatch cimport RawCall
from qkernels.core._signature cimport Signature


cdef enum:
    FIXED = -1  # the operand always lies where it did
    NEW = -2  # it is a result that each run allocates

cdef struct Operand:
    int source  # the position of an argument in the signature, or one of the above
    ptrdiff_t offset  # from that argument's data
    ptrdiff_t low, high  # its bytes, from its own data
    bint is_result
    bint may_be_result  # the plan allows for its lying exactly on one


@cython.no_gc
cdef class Prepared(Observer):
    cdef qk_prepared *job
    cdef ptrdiff_t bytes
    cdef bytes words  # of the signature
    cdef int count, ndim
    cdef bint releases_gil, writes_arguments
    cdef list new_results  # the dtype, and the shape and strides, of each
    cdef Operand *operands
    cdef char **data

    cdef int prepare(self, Call call, const Signature *s) except -1
    cdef int set_source(self, int slot, int source, ptrdiff_t offset, const qk_array *array, dtype) except -1
    cdef bint has_signature(self, const Signature *s) noexcept
    cdef bint bind(self, const Signature *s) noexcept
    cdef object run(self, const Signature *s)
    cdef bint still_describes(self, function, const RawCall *raw, bint scalars_are_inputs) except -1


cdef list objects_named(function, const RawCall *raw, const Signature *s)
