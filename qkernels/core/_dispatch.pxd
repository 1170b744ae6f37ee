from cpython.ref cimport PyObject


# The arguments as CPython passes them.
cdef struct RawCall:
    PyObject **values
    Py_ssize_t positional
    PyObject *names


cdef class public:
    cdef void *vectorcall
    cdef object function
    cdef dict __dict__
    cdef object __weakref__

    cdef object run(self, const RawCall *raw)


cdef object call_raw(function, const RawCall *raw)
