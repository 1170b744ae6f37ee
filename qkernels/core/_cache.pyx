"""A small cache of prepared programs. Checking, compiling and planning can cost more than a call's work.

Calls match if their signatures do, and so do the contents of any array that the plan was derived from.
"""

cimport cython
cimport numpy as cnp
from cpython.ref cimport Py_INCREF, Py_XDECREF, PyObject
from libc.stddef cimport ptrdiff_t
from libc.stdint cimport uint64_t, uintptr_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcmp, memcpy

from qkernels.core._arrays cimport bounds
from qkernels.core._c cimport QK_LINE, qk_align, qk_array, qk_job, qk_job_size, qk_round_up
from qkernels.core._call cimport Call, observe_next_call
from qkernels.core._dispatch cimport RawCall, call_raw, public
from qkernels.core._prepared cimport NEW, Prepared, objects_named
from qkernels.core._runtime cimport is_tracing
from qkernels.core._signature cimport (MOST_ARRAYS, Signature, find_argument, hash_of, read_signature, release,
                                       start_signature)

cnp.import_array()

cdef extern from *:
    """
    #ifdef Py_GIL_DISABLED
    #define EXCHANGE(place, value) __atomic_exchange_n(place, value, __ATOMIC_ACQ_REL)
    #else
    #define EXCHANGE(place, value) ({ PyObject *before = *(place); *(place) = value; before; })
    #endif
    #define ADD(place, value) __atomic_add_fetch(place, value, __ATOMIC_RELAXED)
    """
    PyObject *EXCHANGE(PyObject **, PyObject *)
    ptrdiff_t ADD(ptrdiff_t *, ptrdiff_t)

cdef enum:
    SHELF_BITS = 10
    MOST_ELEMENTS = 1 << 21  # beyond this, planning is a negligible share
    MOST_COPIED = 128 << 10  # bytes of a plan's own operands and watched arrays
    MOST_BYTES = 8 << 20  # of all plans

# A thread takes a plan off its shelf while it uses it, so there is no lock, and a fork can lose no more than that.
cdef struct Shelf:
    PyObject *plan
    uint64_t candidate  # the hash of the last call that missed; only a second in a row is worth recording
    uint64_t refused  # that of the last one that could not be

cdef Shelf[1 << SHELF_BITS] shelves
cdef ptrdiff_t bytes_in_use = 0

# A copy of an argument from whose values a plan was derived.
cdef struct Watched:
    const char *contents
    ptrdiff_t bytes


cdef bint is_watched(const Signature *s, int index, Call call) noexcept:
    """Unless each mention of the array became an operand that nothing looked into."""
    cdef int i, mentions = 0
    for i in range(s.array_count):
        mentions += i != s.out and s.data[i] == s.data[index]
    for i in range(1, call.job.count):
        mentions -= call.is_unread[i] and call.job.operands[i].data == s.data[index]
    return index != s.out and mentions > 0


@cython.final
@cython.no_gc
cdef class Plan(Prepared):
    cdef const Signature *signature  # while recording
    cdef char *copies
    cdef ptrdiff_t counted_bytes
    cdef list named
    cdef Watched[MOST_ARRAYS] watched

    def __dealloc__(self):
        ADD(&bytes_in_use, -self.counted_bytes)
        free(self.copies)

    cdef ptrdiff_t lay_out(self, Call call, char *start) except -1:
        """Returns the bytes of the watched arrays, and of the operands that are no arguments. A `start` gets copies."""
        cdef const Signature *s = self.signature
        cdef const qk_array *operand
        cdef ptrdiff_t used = 0
        cdef ptrdiff_t size
        cdef char *low
        cdef char *high
        cdef int i
        for i in range(s.array_count):
            if not is_watched(s, i, call):
                continue
            if not cnp.PyArray_ISONESEGMENT(<cnp.ndarray>s.arrays[i]):
                return MOST_COPIED + 1
            size = cnp.PyArray_NBYTES(<cnp.ndarray>s.arrays[i])
            if start:
                self.watched[i] = Watched(<char *>memcpy(start + used, s.data[i], size), size)
            used += qk_round_up(size, 8)
        for i in range(1, call.job.count):
            operand = &call.job.operands[i]
            if find_argument(s, operand.data) < 0:
                low, high = bounds(operand)
                used = qk_round_up(used, QK_LINE if high - low > 8 else 8)
                if start:
                    self.data[i] = <char *>memcpy(start + used, low, high - low) + (operand.data - low)
                used += qk_round_up(high - low, 8)
        return used

    cdef int observe(self, Call call) except -1:
        cdef const Signature *s = self.signature
        cdef const qk_job *job = call.job
        cdef int slot
        cdef bint has_size = job.ndim and 0 < qk_job_size(job) <= MOST_ELEMENTS
        if call.copied_bytes or not has_size or job.new_result != (s.out < 0):
            return 0
        cdef ptrdiff_t copied = self.lay_out(call, NULL)
        self.copies = <char *>malloc(QK_LINE + copied) if copied <= MOST_COPIED else NULL
        if not self.copies:
            return 0
        self.prepare(call, s)
        self.lay_out(call, qk_align(self.copies))
        self.set_source(0, NEW if s.out < 0 else s.out, 0, &job.operands[0], (<cnp.ndarray>call.result).descr)
        for slot in range(1, job.count):
            self.set_source(slot, find_argument(s, job.operands[slot].data), 0, NULL, None)
        self.counted_bytes = Plan.__basicsize__ + QK_LINE + copied + self.bytes if self.job else 0
        ADD(&bytes_in_use, self.counted_bytes)
        return 0

    cdef inline uint64_t other_contents(self, const Signature *s) noexcept:
        """0 if the watched arrays are as they were, and else a hash that tells such calls apart."""
        cdef const Watched *watched
        cdef uint64_t mixed = 0, start
        cdef bint differs = False
        cdef int i
        for i in range(s.array_count):
            watched = &self.watched[i]
            if watched.contents:
                differs = differs or memcmp(watched.contents, s.data[i], watched.bytes)
        for i in range(s.array_count if differs else 0):
            if self.watched[i].contents:
                start = 0
                memcpy(&start, s.data[i], min(self.watched[i].bytes, 8))
                mixed = 31 * mixed + start + <uintptr_t>s.data[i]
        return mixed | differs


cdef object call_observed(function, const RawCall *raw, Plan observer):
    cdef PyObject *outer = observe_next_call(<PyObject *>observer)
    try:
        return call_raw(function, raw)
    finally:
        observe_next_call(outer)


cdef inline void put_back(Shelf *shelf, PyObject *plan) noexcept:
    Py_XDECREF(EXCHANGE(&shelf.plan, plan))


cdef object record(function, const RawCall *raw, const Signature *s, Shelf *shelf):
    cdef Plan plan = Plan.__new__(Plan)
    plan.signature, plan.named = s, objects_named(function, raw, s)
    result = call_observed(function, raw, plan)
    if not 0 < plan.counted_bytes <= MOST_BYTES // 32 or not plan.still_describes(function, raw, False):
        shelf.refused = shelf.candidate
        return result
    cdef int i
    for i in range(1 << SHELF_BITS):  # hashing has shuffled the plans, so these are random ones
        if ADD(&bytes_in_use, 0) <= MOST_BYTES:
            break
        put_back(&shelves[(shelf - shelves + i) % (1 << SHELF_BITS)], NULL)
    Py_INCREF(plan)
    put_back(shelf, <PyObject *>plan)
    return result


cdef inline object reuse_or_record(function, const RawCall *raw, const Signature *s):
    cdef uint64_t hash = hash_of(s), other = 0
    cdef Shelf *shelf
    cdef PyObject *plan
    for _ in range(2):  # the second time for layers that differ only in their arrays of scales
        hash += other
        shelf = &shelves[hash * 0x9e3779b97f4a7c15ULL >> (64 - SHELF_BITS)]
        plan, other = EXCHANGE(&shelf.plan, NULL), 0
        try:
            if plan and (<Plan>plan).has_signature(s):
                shelf.candidate, other = 0, (<Plan>plan).other_contents(s)
                if not other and (<Plan>plan).bind(s):
                    return (<Plan>plan).run(s)
        finally:
            if plan:
                put_back(shelf, plan)
        if not other:
            break
    if shelf.candidate == hash and shelf.refused != hash:
        return record(function, raw, s, shelf)
    shelf.candidate = hash
    return call_raw(function, raw)


@cython.final
@cython.auto_pickle(False)
cdef class cached(public):
    """Decorates a function that ends in `Call.run` and returns what that returns."""

    cdef object run(self, const RawCall *raw):
        cdef Signature s
        start_signature(&s, False)
        try:
            if not is_tracing() and read_signature(&s, self.function, raw):
                return reuse_or_record(self.function, raw, &s)
            return call_raw(self.function, raw)
        finally:
            release(&s)


def bytes_held():
    return ADD(&bytes_in_use, 0)
