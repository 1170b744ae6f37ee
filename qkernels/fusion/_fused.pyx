"""The object that `fuse` returns. A call whose program is one elementwise pass runs here, without any Python code."""

cimport cython
cimport numpy as cnp
from cpython.dict cimport PyDict_GetItem
from cpython.ref cimport PyObject

from qkernels.core._call cimport Call, observe_next_call
from qkernels.core._dispatch cimport RawCall, call_raw, public
from qkernels.core._prepared cimport FIXED, NEW, Prepared, objects_named
from qkernels.core._runtime cimport is_tracing
from qkernels.core._signature cimport Signature, read_signature, release, start_signature

import functools
import sys

cnp.import_array()

cdef extern from *:
    """
    #define TAKE(flag) (!__atomic_exchange_n(flag, 1, __ATOMIC_ACQUIRE))
    #define GIVE_BACK(flag) __atomic_store_n(flag, 0, __ATOMIC_RELEASE)
    """
    bint TAKE(int *)
    void GIVE_BACK(int *)
    PyObject *PyCell_GET(object)

cdef enum:
    MOST_SHORTCUTS = 16

UNBOUND = object()
IS_FIXED = FIXED
IS_NEW = NEW


cdef inline bint is_current(tuple bindings) noexcept:
    cdef tuple binding
    cdef PyObject *found
    for binding in bindings:
        found = PyCell_GET(binding[0]) if binding[1] is None else PyDict_GetItem(binding[0], binding[1])
        if found != <PyObject *>binding[2] and (found or binding[2] is not UNBOUND):
            return False
    return True


def are_current(tuple bindings):
    """Each binding is `(globals, name, value)` or `(cell, None, value)`."""
    return is_current(bindings)


@cython.final
cdef class Shortcut(Prepared):
    """The call that misses gets a new one, which it may use to record its pass."""
    cdef const Signature *signature  # until then
    cdef readonly list listed  # the arguments that the signature takes as inputs
    cdef list places
    cdef tuple bindings
    cdef object kept
    cdef int is_busy

    def record(self, run, list places, tuple bindings, kept):
        """`places` has the source, the offset and the dtype of each operand. `kept` owns those that are fixed."""
        self.places = places
        self.bindings = bindings
        self.kept = kept
        outer = observe_next_call(<PyObject *>self)
        try:
            run()
        finally:
            observe_next_call(outer)

    cdef int observe(self, Call call) except -1:
        cdef int slot
        if call.copied_bytes or not self.signature:
            return 0
        self.prepare(call, self.signature)
        for slot, (source, offset, dtype) in enumerate(self.places):
            self.set_source(slot, source, offset, &call.job.operands[slot], dtype)
        return 0


@cython.final
@cython.auto_pickle(False)
cdef class Fused(public):
    cdef object runner
    cdef tuple shortcuts

    def __cinit__(self, function, runner):
        self.runner = runner
        self.shortcuts = ()

    cdef object run(self, const RawCall *raw):
        cdef Signature s
        cdef Shortcut shortcut
        start_signature(&s, True)
        try:
            if is_tracing() or not read_signature(&s, self.function, raw):
                return call_raw(functools.partial(self.runner, None), raw)
            for shortcut in self.shortcuts:
                if shortcut.has_signature(&s) and is_current(shortcut.bindings) and TAKE(&shortcut.is_busy):
                    try:
                        if shortcut.bind(&s):
                            return shortcut.run(&s)
                    finally:
                        GIVE_BACK(&shortcut.is_busy)
            return self.run_and_record(raw, &s)
        finally:
            release(&s)

    cdef object run_and_record(self, const RawCall *raw, const Signature *s):
        cdef Shortcut shortcut = Shortcut.__new__(Shortcut)
        cdef int i
        shortcut.signature = s
        shortcut.listed = [<object>s.arrays[i] for i in range(s.array_count)]
        try:
            result = call_raw(functools.partial(self.runner, shortcut), raw)
        finally:
            shortcut.signature = NULL
            shortcut.listed = None
        if shortcut.job and shortcut.still_describes(self.function, raw, True):
            shortcut.kept = (shortcut.kept, objects_named(self.function, raw, s))
            others = [other for other in self.shortcuts if not (<Shortcut>other).has_signature(s)]
            self.shortcuts = (shortcut, *others[:MOST_SHORTCUTS - 1])
        return result

    def __reduce__(self):
        is_decorated = getattr(sys.modules.get(self.__module__), getattr(self, "__qualname__", ""), None) is self
        return self.__qualname__ if is_decorated else (sys.modules["qkernels"].fuse, (self.function,))

    def __repr__(self):
        return f"fuse({self.function!r})"
