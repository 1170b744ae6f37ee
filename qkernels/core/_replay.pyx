"""Checking, compiling and planning can cost more than the work, so a call that comes again replays its first plan.

Calls match if their signatures do, and so do the contents of any array that the plan was derived from.
"""

cimport cython
cimport numpy as cnp
from cpython.ref cimport Py_INCREF, Py_XDECREF, PyObject
from cpython.tuple cimport PyTuple_GET_ITEM, PyTuple_GET_SIZE
from libc.stddef cimport ptrdiff_t
from libc.stdint cimport uint64_t, uintptr_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcmp, memcpy

from qkernels.core._arrays cimport ELEMENTS_WORTH_RELEASING_THE_GIL, bounds, describe, wrap
from qkernels.core._c cimport (QK_LINE, QK_MAX_OPERANDS, QK_MAX_RANK, qk_align, qk_array, qk_enter_default_mode, qk_job,
                               qk_job_size, qk_prepared, qk_restore_mode, qk_round_up)
from qkernels.core._call cimport Call, Observer, observe_next_call
from qkernels.core._runtime cimport core, is_tracing, settings_version
from qkernels.core._signature cimport MOST_ARRAYS, MOST_WORDS, Signature, add_values, find_argument, hash_of, release

import functools
import types

cnp.import_array()

cdef extern from "Python.h":
    object PyObject_Vectorcall(object, PyObject **, size_t, PyObject *)
    object PyVectorcall_Call(object, object, object)
    Py_ssize_t PyVectorcall_NARGS(size_t)

cdef extern from *:
    """
    #ifdef Py_GIL_DISABLED
    #define EXCHANGE(place, value) __atomic_exchange_n(place, value, __ATOMIC_ACQ_REL)
    #else
    #define EXCHANGE(place, value) ({ PyObject *before = *(place); *(place) = value; before; })
    #endif
    #define ADD(place, value) __atomic_add_fetch(place, value, __ATOMIC_RELAXED)

    /* Cython would first copy the arguments into a tuple and a dict of its own. */
    static void take_raw_calls(PyObject *instance, void *vectorcall_field) {
      PyTypeObject *type = Py_TYPE(instance);
      type->tp_vectorcall_offset = (char *)vectorcall_field - (char *)instance;
      type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
    }
    """
    PyObject *EXCHANGE(PyObject **, PyObject *)
    ptrdiff_t ADD(ptrdiff_t *, ptrdiff_t)
    void take_raw_calls(object, void *)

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
cdef object OUT = "out"

# What a plan knows of an array among the arguments.
cdef struct Argument:
    ptrdiff_t low, high  # its bytes, from its data
    const char *contents  # a copy, if it is watched: the plan was derived from its values


cdef bint is_watched(const Signature *s, int index, Call call) noexcept:
    """Unless each mention of the array became an operand that nothing looked into."""
    cdef int i, mentions = 0
    for i in range(s.array_count):
        mentions += i != s.out and s.data[i] == s.data[index]
    for i in range(1, call.chain.job.count):
        mentions -= call.is_unread[i] and call.chain.job.operands[i].data == s.data[index]
    return index != s.out and mentions > 0


@cython.final
@cython.no_gc
cdef class Plan(Observer):
    cdef const Signature *signature  # while recording
    cdef qk_prepared *prepared
    cdef char *memory
    cdef ptrdiff_t bytes
    cdef uint64_t *words
    cdef int length, operand_count, ndim
    cdef bint releases_gil
    cdef ptrdiff_t *dims  # of the result
    cdef cnp.dtype dtype
    cdef list named
    cdef Argument[MOST_ARRAYS] arguments
    cdef signed char[QK_MAX_OPERANDS] source  # of each operand: an argument, or -1 for a copy of the plan's own
    cdef char *data[QK_MAX_OPERANDS]

    def __dealloc__(self):
        ADD(&bytes_in_use, -self.bytes)
        core.free_prepared(self.prepared)
        free(self.memory)

    cdef ptrdiff_t lay_out(self, Call call, char *start) except -1:
        """Returns the bytes that the copies take. With a `start`, makes them."""
        cdef const Signature *s = self.signature
        cdef const qk_job *job = &call.chain.job
        cdef ptrdiff_t used = 0
        cdef ptrdiff_t[2 * QK_MAX_RANK] dims
        cdef qk_array array
        cdef char *low
        cdef char *high
        cdef int i
        for i in range(s.array_count):
            describe(<cnp.ndarray>s.arrays[i], "", &array, dims)
            low, high = bounds(&array)
            self.arguments[i] = Argument(low - array.data, high - array.data, NULL)
            if is_watched(s, i, call):
                if not cnp.PyArray_ISONESEGMENT(<cnp.ndarray>s.arrays[i]):
                    return MOST_COPIED + 1
                self.arguments[i].contents = <char *>memcpy(start + used, low, high - low) if start else NULL
                used += qk_round_up(high - low, 8)
        for i in range(1, job.count):
            self.source[i] = find_argument(s, job.operands[i].data)
            if self.source[i] < 0:
                low, high = bounds(&job.operands[i])
                used = qk_round_up(used, QK_LINE if high - low > 8 else 8)
                if start:
                    self.data[i] = <char *>memcpy(start + used, low, high - low) + (job.operands[i].data - low)
                used += qk_round_up(high - low, 8)
        return used

    cdef int observe(self, Call call) except -1:
        cdef const Signature *s = self.signature
        cdef const qk_job *job = &call.chain.job
        cdef ptrdiff_t elements = qk_job_size(job)
        if call.copied_bytes or not job.ndim or not 0 < elements <= MOST_ELEMENTS or job.new_result != (s.out < 0):
            return 0
        cdef ptrdiff_t copied = self.lay_out(call, NULL), size = QK_LINE + copied + 8 * s.length + 16 * job.ndim
        if copied > MOST_COPIED:
            return 0
        self.memory = <char *>malloc(size)
        if not self.memory:
            return 0
        self.lay_out(call, qk_align(self.memory))
        self.words = <uint64_t *>memcpy(qk_align(self.memory) + copied, s.words, 8 * s.length)
        self.dims = <ptrdiff_t *>memcpy(self.words + s.length, job.operands[0].shape, 2 * job.ndim * sizeof(ptrdiff_t))
        self.length, self.operand_count, self.ndim = s.length, job.count, job.ndim
        self.releases_gil = elements >= ELEMENTS_WORTH_RELEASING_THE_GIL
        self.dtype = (<cnp.ndarray>call.result).descr
        self.prepared = core.prepare(&call.runtime, job)
        self.bytes = Plan.__basicsize__ + size + core.prepared_bytes(self.prepared) if self.prepared else 0
        ADD(&bytes_in_use, self.bytes)
        return 0

    cdef inline bint has_signature(self, const Signature *s) noexcept:
        cdef int i
        if self.length != s.length:
            return False
        for i in range(s.length):  # memcmp's wide loads would wait for the stores that have just written the words
            if self.words[i] != s.words[i]:
                return False
        return True

    cdef inline uint64_t other_contents(self, const Signature *s) noexcept:
        """0 if the watched arrays are as they were, and else a hash that tells such calls apart."""
        cdef const Argument *argument
        cdef uint64_t mixed = 0, start
        cdef bint differs = False
        cdef int i
        for i in range(s.array_count):
            argument = &self.arguments[i]
            if argument.contents:
                differs = differs or memcmp(argument.contents, s.data[i], argument.high)
        for i in range(s.array_count if differs else 0):
            if self.arguments[i].contents:
                start = 0
                memcpy(&start, s.data[i], min(self.arguments[i].high, 8))
                mixed = 31 * mixed + start + <uintptr_t>s.data[i]
        return mixed | differs

    cdef inline bint overlaps_out(self, const Signature *s) noexcept:
        cdef char *out = s.data[s.out]
        cdef char *data
        cdef int i
        for i in range(s.array_count):
            data = s.data[i]
            if (data != out and data + self.arguments[i].low < out + self.arguments[s.out].high
                    and out + self.arguments[s.out].low < data + self.arguments[i].high):
                return True
        return False

    cdef inline object replay(self, const Signature *s):
        cdef cnp.ndarray result = (<cnp.ndarray>s.arrays[s.out] if s.out >= 0
                                   else wrap(self.dtype, self.ndim, self.dims, self.dims + self.ndim, NULL))
        cdef int i
        self.data[0] = cnp.PyArray_BYTES(result)
        for i in range(1, self.operand_count):
            if self.source[i] >= 0:
                self.data[i] = s.data[self.source[i]]
        cdef uint64_t callers_mode = qk_enter_default_mode()
        if self.releases_gil:
            with nogil:
                core.run_prepared(self.prepared, self.data)
        else:
            core.run_prepared(self.prepared, self.data)
        qk_restore_mode(callers_mode)
        return result


# The arguments as CPython passes them.
cdef struct RawCall:
    PyObject **values
    Py_ssize_t positional
    PyObject *names


cdef inline int read_signature(Signature *s, function, const RawCall *raw) except -1:
    cdef Py_ssize_t i, out = -1, keywords = PyTuple_GET_SIZE(<object>raw.names) if raw.names else 0
    cdef PyObject *name
    if keywords > MOST_WORDS // 2 or raw.positional > MOST_WORDS:
        return False
    s.array_count = 0
    s.out = -1
    s.words[0] = <uintptr_t><PyObject *>function
    s.words[1] = raw.positional << 48 | keywords << 32 | settings_version()
    for i in range(keywords):
        name = PyTuple_GET_ITEM(<object>raw.names, i)
        s.words[2 + i] = <uintptr_t>name
        if name == <PyObject *>OUT:
            out = raw.positional + i
    cdef uint64_t *end = add_values(s, s.words + 2 + keywords, raw.values, raw.positional + keywords, out)
    s.length = end - s.words if end else 0
    return s.length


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


cdef object call_afresh(function, const RawCall *raw, Plan observer):
    cdef PyObject *outer = observe_next_call(<PyObject *>observer if observer is not None else NULL)
    try:
        return PyObject_Vectorcall(function, raw.values, raw.positional, raw.names)
    finally:
        observe_next_call(outer)


cdef inline void put_back(Shelf *shelf, PyObject *plan) noexcept:
    Py_XDECREF(EXCHANGE(&shelf.plan, plan))


cdef bint still_describes(Plan plan, function, const RawCall *raw) except -1:
    """Another thread may have reshaped an array, or changed a list, while the plan was made."""
    cdef Signature now
    now.list_count = 0
    try:
        return read_signature(&now, function, raw) and plan.has_signature(&now)
    finally:
        release(&now)


cdef object record(function, const RawCall *raw, const Signature *s, Shelf *shelf):
    cdef Plan plan = Plan.__new__(Plan)
    plan.signature, plan.named = s, objects_named(function, raw, s)
    result = call_afresh(function, raw, plan)
    if not 0 < plan.bytes <= MOST_BYTES // 32 or not still_describes(plan, function, raw):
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


cdef inline object replay_or_record(function, const RawCall *raw, const Signature *s):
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
                if not other and (s.out < 0 or not (<Plan>plan).overlaps_out(s)):
                    return (<Plan>plan).replay(s)
        finally:
            if plan:
                put_back(shelf, plan)
        if not other:
            break
    if shelf.candidate == hash and shelf.refused != hash:
        return record(function, raw, s, shelf)
    shelf.candidate = hash
    return call_afresh(function, raw, None)


cdef object dispatch(replayed self, PyObject **values, size_t count, PyObject *names):
    cdef RawCall raw = RawCall(values, PyVectorcall_NARGS(count), names)
    cdef Signature s
    s.list_count = 0
    try:
        if not is_tracing() and read_signature(&s, self.function, &raw):
            return replay_or_record(self.function, &raw, &s)
        return call_afresh(self.function, &raw, None)
    finally:
        release(&s)


@cython.final
cdef class replayed:
    """Decorates a function that ends in `Call.run` and returns what that returns."""
    cdef void *vectorcall
    cdef object function
    cdef dict __dict__
    cdef object __weakref__

    def __cinit__(self, function):
        self.function, self.vectorcall = function, <void *>dispatch
        take_raw_calls(self, &self.vectorcall)
        functools.update_wrapper(self, function)

    def __call__(self, *arguments, **keywords):
        return PyVectorcall_Call(self, arguments, keywords)

    def __get__(self, instance, owner):
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self):
        return self.__qualname__

    def __repr__(self):
        return repr(self.function)


def bytes_held():
    return ADD(&bytes_in_use, 0)
