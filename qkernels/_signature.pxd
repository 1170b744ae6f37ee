# A call's signature: all that its arguments say, except what is in their arrays and where those lie.
# It is read from borrowed references, without running any Python code.
cimport numpy as cnp
from cpython.float cimport PyFloat_AS_DOUBLE, PyFloat_CheckExact
from cpython.list cimport PyList_AsTuple, PyList_CheckExact
from cpython.long cimport PyLong_AsLongLongAndOverflow, PyLong_CheckExact
from cpython.ref cimport Py_INCREF, PyObject
from cpython.tuple cimport PyTuple_CheckExact, PyTuple_GET_ITEM, PyTuple_GET_SIZE
from cpython.type cimport PyType_CheckExact
from cpython.unicode cimport PyUnicode_CheckExact
from libc.stdint cimport uint64_t, uintptr_t
from libc.string cimport memcpy


cdef enum:
    MOST_WORDS = 192
    MOST_ARRAYS = 16
    MOST_LISTS = 8

# No object's address is one of these, nor odd like the word that starts an array.
cdef enum:
    INTEGER_TAG = 2, REAL_TAG = 4, SEQUENCE_TAG = 6, SCALAR_TAG = 8

cdef struct Signature:
    int length, array_count, named_count, list_count
    int out  # its index among the arrays, or -1
    uint64_t words[MOST_WORDS]
    PyObject *arrays[MOST_ARRAYS]
    char *data[MOST_ARRAYS]
    PyObject *named[MOST_WORDS]  # objects for which their address stands, as it does for dtypes
    PyObject *lists[MOST_LISTS]  # owned copies as tuples, since another thread may change a list


cdef inline void add_word(Signature *s, uint64_t word) noexcept:
    s.words[s.length] = word
    s.length += 1


cdef inline void add_named(Signature *s, PyObject *value) noexcept:
    s.named[s.named_count] = value
    s.named_count += 1
    add_word(s, <uintptr_t>value)


cdef inline uint64_t hash_of(const Signature *s) noexcept:
    cdef uint64_t total = 0
    cdef int i
    for i in range(s.length):
        total += s.words[i] * (0x9e3779b97f4a7c15ULL + 0x632be59bd9b4e01aULL * i)
    return total


cdef inline bint add_array(Signature *s, cnp.ndarray array) noexcept:
    cdef int axis, twin = 0, ndim = cnp.PyArray_NDIM(array), index = s.array_count
    cdef char *data = cnp.PyArray_BYTES(array)
    cdef uint64_t *words = s.words + s.length
    if index == MOST_ARRAYS or s.length + 2 + 2 * ndim > MOST_WORDS:
        return False
    s.arrays[index], s.data[index] = <PyObject *>array, data
    s.array_count, s.length = index + 1, s.length + 2 + 2 * ndim
    while s.data[twin] != data:
        twin += 1
    cdef bint skewed = <uintptr_t>data & (cnp.PyArray_ITEMSIZE(array) - 1) != 0
    words[0] = <uintptr_t>cnp.PyArray_DESCR(array) | 1
    words[1] = ndim | twin << 8 | skewed << 16 | cnp.PyArray_ISWRITEABLE(array) << 17
    for axis in range(ndim):
        words[2 + 2 * axis], words[3 + 2 * axis] = cnp.PyArray_DIM(array, axis), cnp.PyArray_STRIDE(array, axis)
    return True


cdef inline int add_rare_value(Signature *s, value) except -1:
    cdef uint64_t bits = 0
    cdef Py_ssize_t i
    if PyList_CheckExact(value) and s.list_count < MOST_LISTS and len(<list>value) < MOST_WORDS:
        value = PyList_AsTuple(value)
        Py_INCREF(value)
        s.lists[s.list_count] = <PyObject *>value
        s.list_count += 1
    if PyTuple_CheckExact(value):
        add_word(s, SEQUENCE_TAG)
        add_word(s, PyTuple_GET_SIZE(value))
        for i in range(PyTuple_GET_SIZE(value)):
            if not add_value(s, PyTuple_GET_ITEM(value, i)):
                return False
    elif PyType_CheckExact(value) or value is True or value is False or cnp.PyArray_DescrCheck(value):
        add_named(s, <PyObject *>value)
    elif isinstance(value, cnp.number) and (<PyObject *>value).ob_type.tp_basicsize <= sizeof(PyObject) + 8:
        cnp.PyArray_ScalarAsCtype(value, &bits)
        add_word(s, SCALAR_TAG)
        add_named(s, <PyObject *>(<PyObject *>value).ob_type)
        add_word(s, bits)
    else:
        return False
    return True


cdef inline int add_value(Signature *s, PyObject *value) except -1:
    """Returns false for what no signature can describe."""
    cdef double real
    cdef uint64_t bits
    cdef int too_long = 0
    if cnp.PyArray_CheckExact(<object>value):
        return add_array(s, <cnp.ndarray>value)
    if s.length + 4 > MOST_WORDS:
        return False
    if <object>value is None or PyUnicode_CheckExact(<object>value):
        add_named(s, value)
    elif PyFloat_CheckExact(<object>value):
        real = PyFloat_AS_DOUBLE(<object>value)
        memcpy(&bits, &real, 8)
        add_word(s, REAL_TAG)
        add_word(s, bits)
    elif PyLong_CheckExact(<object>value):
        add_word(s, INTEGER_TAG)
        add_word(s, PyLong_AsLongLongAndOverflow(<object>value, &too_long))
    else:
        return add_rare_value(s, <object>value)
    return not too_long
