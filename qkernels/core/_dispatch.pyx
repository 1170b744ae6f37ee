"""The wrapper of public functions. It takes their arguments without copying them, and lets `fuse` see their calls."""

cimport cython
from cpython.contextvars cimport get_value
from cpython.ref cimport PyObject

import functools
import types
from contextlib import contextmanager
from contextvars import ContextVar

cdef extern from "Python.h":
    object PyObject_Vectorcall(object, PyObject **, size_t, PyObject *)
    object PyVectorcall_Call(object, object, object)
    Py_ssize_t PyVectorcall_NARGS(size_t)

cdef extern from *:
    """
    /* Cython would first copy the arguments into a tuple and a dict of its own. */
    static void take_raw_calls(PyObject *instance, void *vectorcall_field) {
      PyTypeObject *type = Py_TYPE(instance);
      type->tp_vectorcall_offset = (char *)vectorcall_field - (char *)instance;
      type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
    }
    """
    void take_raw_calls(object, void *)

cdef object interceptor = ContextVar("qkernels.interceptor")
cdef list interceptors_in_use = []  # by any thread; while there is none, no call needs to look for its own


@contextmanager
def intercepting(handler):
    """Gives this thread's public calls to `handler(function, *arguments, **keywords)`, unless it is None."""
    token = interceptor.set(handler)
    interceptors_in_use.append(None)
    try:
        yield
    finally:
        interceptors_in_use.pop()
        interceptor.reset(token)


cdef object call_raw(function, const RawCall *raw):
    return PyObject_Vectorcall(function, raw.values, raw.positional, raw.names)


cdef object dispatch(public self, PyObject **values, size_t count, PyObject *names):
    cdef RawCall raw = RawCall(values, PyVectorcall_NARGS(count), names)
    handler = get_value(interceptor, None) if interceptors_in_use else None
    if handler is None:
        return self.run(&raw)
    return call_raw(functools.partial(handler, self), &raw)


@cython.auto_pickle(False)
cdef class public:
    def __cinit__(self, function, *others):
        self.function = function
        self.vectorcall = <void *>dispatch
        take_raw_calls(self, &self.vectorcall)
        functools.update_wrapper(self, function)

    cdef object run(self, const RawCall *raw):
        return call_raw(self.function, raw)

    def __call__(self, *arguments, **keywords):
        return PyVectorcall_Call(self, arguments, keywords)

    def __get__(self, instance, owner):
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self):
        return self.__qualname__

    def __repr__(self):
        return repr(self.function)
