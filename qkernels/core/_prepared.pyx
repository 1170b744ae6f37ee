"""A prepared program: an elementwise job that has been checked, compiled and planned, and only needs its arrays.

It serves all calls that have the same signature. One thread at a time may use it.
"""

cimport cython
cimport numpy as cnp
from libc.stddef cimport ptrdiff_t
from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc, free

from qkernels.core._arrays cimport ELEMENTS_WORTH_RELEASING_THE_GIL, bounds, wrap
from qkernels.core._c cimport qk_enter_default_mode, qk_is_result, qk_job, qk_job_size, qk_restore_mode
from qkernels.core._runtime cimport core
from qkernels.core._signature cimport read_signature, release, start_signature

cnp.import_array()


@cython.no_gc
cdef class Prepared(Observer):
    def __dealloc__(self):
        core.free_prepared(self.job)
        free(self.operands)

    cdef int prepare(self, Call call, const Signature *s) except -1:
        """Every operand is FIXED at first. `job` stays NULL if the driver declines."""
        cdef const qk_job *job = call.job
        cdef const qk_array *array
        cdef char *low
        cdef char *high
        cdef int slot, other
        self.count = job.count
        self.ndim = job.ndim
        self.operands = <Operand *>calloc(job.count, sizeof(Operand) + sizeof(char *))
        if not self.operands:
            raise MemoryError
        self.data = <char **>(self.operands + job.count)
        for slot in range(job.count):
            array = &job.operands[slot]
            low, high = bounds(array)
            self.data[slot] = array.data
            self.operands[slot] = Operand(FIXED, 0, low - array.data, high - array.data, qk_is_result(job, slot), False)
            for other in range(job.count):
                if other != slot and qk_is_result(job, other) and job.operands[other].data == array.data:
                    self.operands[slot].may_be_result = True
        self.words = (<char *>s.words)[:s.length * sizeof(uint64_t)]
        self.releases_gil = qk_job_size(job) >= ELEMENTS_WORTH_RELEASING_THE_GIL
        self.new_results = []
        self.job = core.prepare(&call.runtime, job)
        self.bytes = core.prepared_bytes(self.job) + len(self.words) + job.count * sizeof(Operand) if self.job else 0
        return 0

    cdef int set_source(self, int slot, int source, ptrdiff_t offset, const qk_array *array, dtype) except -1:
        """The last two arguments describe a NEW result. Call this in the order of the slots."""
        self.operands[slot].source = source
        self.operands[slot].offset = offset
        if source == NEW:
            # `describe` has put the strides after the shape.
            self.new_results.append((dtype, (<char *>array.shape)[:2 * self.ndim * sizeof(ptrdiff_t)]))
        elif self.operands[slot].is_result:
            self.writes_arguments = True
        return 0

    cdef bint has_signature(self, const Signature *s) noexcept:
        cdef const uint64_t *words = <const uint64_t *><char *>self.words
        cdef int i
        if len(self.words) != s.length * sizeof(uint64_t):
            return False
        for i in range(s.length):  # memcmp's wide loads would wait for the stores that have just written the words
            if words[i] != s.words[i]:
                return False
        return True

    cdef bint bind(self, const Signature *s) noexcept:
        """Points the operands at the arguments. Returns false if they overlap a result in an unplanned way."""
        cdef const Operand *operands = self.operands
        cdef char **data = self.data
        cdef int slot, result
        for slot in range(self.count):
            if operands[slot].source >= 0:
                data[slot] = s.data[operands[slot].source] + operands[slot].offset
        for result in range(self.count if self.writes_arguments else 0):
            for slot in range(self.count if operands[result].is_result else 0):
                if slot == result or (data[slot] == data[result] and operands[slot].may_be_result):
                    continue
                if (data[slot] + operands[slot].low < data[result] + operands[result].high
                        and data[result] + operands[result].low < data[slot] + operands[slot].high):
                    return False
        return True

    cdef object run(self, const Signature *s):
        """After `bind`. Returns the result, or a tuple of several."""
        cdef Py_ssize_t made = 0
        cdef ptrdiff_t *dims
        cdef tuple description
        cdef cnp.ndarray result
        cdef int slot
        results = None
        for slot in range(self.count):
            if not self.operands[slot].is_result:
                continue
            if self.operands[slot].source == NEW:
                description = <tuple>self.new_results[made]
                dims = <ptrdiff_t *><char *><bytes>description[1]
                result = wrap(<cnp.dtype>description[0], self.ndim, dims, dims + self.ndim, NULL)
                self.data[slot] = cnp.PyArray_BYTES(result)
                made += 1
            else:
                result = <cnp.ndarray>s.arrays[self.operands[slot].source]
            results = result if slot == 0 else (*results, result) if type(results) is tuple else (results, result)
        cdef uint64_t callers_mode = qk_enter_default_mode()
        if self.releases_gil:
            with nogil:
                core.run_prepared(self.job, self.data)
        else:
            core.run_prepared(self.job, self.data)
        qk_restore_mode(callers_mode)
        return results

    cdef bint still_describes(self, function, const RawCall *raw, bint scalars_are_inputs) except -1:
        """Another thread may have reshaped an array, or changed a list, while this was prepared."""
        cdef Signature now
        start_signature(&now, scalars_are_inputs)
        try:
            return read_signature(&now, function, raw) and self.has_signature(&now)
        finally:
            release(&now)


cdef object without_arrays(value):
    if type(value) is tuple:
        return [without_arrays(item) for item in value]
    return value.dtype if cnp.PyArray_CheckExact(value) else None if type(value) is list else value


cdef list objects_named(function, const RawCall *raw, const Signature *s):
    """All whose addresses are in the signature. While they live, no others can take those."""
    names = <object>raw.names if raw.names else ()
    cdef Py_ssize_t i
    values = [<object>raw.values[i] for i in range(raw.positional + len(names))]
    values += [<object>s.lists[i] for i in range(s.list_count)]
    return [function, names, without_arrays(tuple(values))]
