from libc.stdint cimport int64_t

from qkernels.core._c cimport qk_range, qk_type, qk_value
from qkernels.core._call cimport Call


cdef qk_value scale(Call call, x, str name, bint divides) except -1
cdef qk_value zero_point(Call call, x, str name, qk_type tensor) except -1
cdef qk_value bounded_integers(Call call, x, str name, int64_t low, int64_t high, bint is_parameter,
                               str why=*) except -1
cdef int check_belongs_to(Call call, int first_slot, qk_value owner) except -1
cdef int check_grouping(Call call) except -1
cdef int check_not_enlarging(Call call) except -1
cdef qk_range checked_code_range(code_range, qk_type code) except *
