# A call's signature: all that its arguments say, except what is in their arrays and where those lie. It is read from
# borrowed references, without running any Python code. Strings, types and dtypes stand there by their address.
# Each `add_` function writes words from `at` on. It returns their end, or NULL for what no signature can describe.
cimport numpy as cnp
from cpython.float cimport PyFloat_AS_DOUBLE, PyFloat_Check, PyFloat_CheckExact
from cpython.list cimport PyList_AsTuple, PyList_CheckExact
from cpython.long cimport PyLong_AsLongLongAndOverflow, PyLong_CheckExact
from cpython.ref cimport Py_INCREF, Py_XDECREF, PyObject
from cpython.sequence cimport PySequence_Fast_ITEMS
from cpython.tuple cimport PyTuple_CheckExact, PyTuple_GET_ITEM, PyTuple_GET_SIZE
from cpython.type cimport PyType_CheckExact
from cpython.unicode cimport PyUnicode_CheckExact
from libc.math cimport isinf
from libc.stdint cimport uint64_t, uintptr_t
from libc.string cimport memcpy

from qkernels.core._dispatch cimport RawCall
from qkernels.core._runtime cimport settings_version


cdef enum:
    MOST_WORDS = 192
    MOST_ARRAYS = 16
    MOST_LISTS = 8

# No object's address is one of these, nor odd like the word that starts an array.
cdef enum:
    INTEGER_TAG = 2, REAL_TAG = 4, SEQUENCE_TAG = 6, SCALAR_TAG = 8, INPUT_TAG = 10

cdef struct Signature:
    int length, array_count, list_count
    int out  # its index among the arrays, or -1
    bint scalars_are_inputs  # so that only their types count, and they are listed among the arrays
    uint64_t scalars[MOST_ARRAYS]  # their values; a Python float as a float32
    PyObject *arrays[MOST_ARRAYS]
    char *data[MOST_ARRAYS]
    PyObject *lists[MOST_LISTS]  # owned copies as tuples, since another thread may change a list
    uint64_t words[MOST_WORDS]


cdef inline void start_signature(Signature *s, bint scalars_are_inputs) noexcept:
    s.list_count = 0
    s.scalars_are_inputs = scalars_are_inputs


cdef inline void release(Signature *s) noexcept:
    cdef int i
    for i in range(s.list_count):
        Py_XDECREF(s.lists[i])


cdef inline uint64_t hash_of(const Signature *s) noexcept:
    cdef uint64_t total = 0, by_position = 0
    cdef int i
    for i in range(s.length):
        total += s.words[i]
        by_position += total
    return total * 0x632be59bd9b4e01bULL + by_position


cdef inline int find_argument(const Signature *s, const char *data) noexcept:
    """The first array with this data, or -1."""
    cdef int index
    for index in range(s.array_count):
        if s.data[index] == data:
            return index
    return -1


cdef inline uint64_t *add_array(Signature *s, uint64_t *at, cnp.ndarray array) noexcept:
    cdef int axis, ndim = cnp.PyArray_NDIM(array), index = s.array_count
    cdef char *data = cnp.PyArray_BYTES(array)
    if index == MOST_ARRAYS or 2 + 2 * ndim > s.words + MOST_WORDS - at:
        return NULL
    s.arrays[index], s.data[index], s.array_count = <PyObject *>array, data, index + 1
    cdef bint skewed = <uintptr_t>data & (cnp.PyArray_ITEMSIZE(array) - 1) != 0
    at[0] = <uintptr_t>cnp.PyArray_DESCR(array) | 1
    at[1] = ndim | find_argument(s, data) << 8 | skewed << 16 | cnp.PyArray_ISWRITEABLE(array) << 17
    for axis in range(ndim):
        at[2 + 2 * axis], at[3 + 2 * axis] = cnp.PyArray_DIM(array, axis), cnp.PyArray_STRIDE(array, axis)
    return at + 2 + 2 * ndim


cdef inline uint64_t *add_scalar_input(Signature *s, uint64_t *at, value) noexcept:
    cdef int index = s.array_count
    if index == MOST_ARRAYS:
        return NULL
    s.array_count += 1
    s.arrays[index] = <PyObject *>value
    s.data[index] = <char *>&s.scalars[index]
    if PyFloat_Check(value):
        (<float *>s.data[index])[0] = <float>PyFloat_AS_DOUBLE(value)
    else:
        cnp.PyArray_ScalarAsCtype(value, s.data[index])
    at[0] = INPUT_TAG
    at[1] = <uintptr_t>(<PyObject *>value).ob_type
    return at + 2


cdef inline bint is_word_sized_number(value) noexcept:
    cdef Py_ssize_t largest = sizeof(PyObject) + sizeof(uint64_t)
    return isinstance(value, cnp.number) and (<PyObject *>value).ob_type.tp_basicsize <= largest


cdef inline bint is_scalar_input(value) noexcept:
    """An infinite float is a constant, because it may be no bound at all."""
    if PyFloat_Check(value):
        return not isinf(PyFloat_AS_DOUBLE(value))
    return is_word_sized_number(value)


cdef inline uint64_t *add_rare_value(Signature *s, uint64_t *at, value) except? NULL:
    if PyList_CheckExact(value) and s.list_count < MOST_LISTS and len(<list>value) < MOST_WORDS:
        value = PyList_AsTuple(value)
        Py_INCREF(value)
        s.lists[s.list_count] = <PyObject *>value
        s.list_count += 1
        return add_tuple(s, at, value)
    if PyType_CheckExact(value) or value is True or value is False or cnp.PyArray_DescrCheck(value):
        at[0] = <uintptr_t><PyObject *>value
        return at + 1
    if is_word_sized_number(value):
        at[0], at[1], at[2] = SCALAR_TAG, <uintptr_t>(<PyObject *>value).ob_type, 0
        cnp.PyArray_ScalarAsCtype(value, at + 2)
        return at + 3
    return NULL


cdef inline uint64_t *add_tuple(Signature *s, uint64_t *at, value) except? NULL:
    at[0], at[1] = SEQUENCE_TAG, PyTuple_GET_SIZE(value)
    return add_values(s, at + 2, PySequence_Fast_ITEMS(value), at[1], -1) if at[1] else at + 2


cdef inline uint64_t *add_values(Signature *s, uint64_t *at, PyObject **values, Py_ssize_t count,
                                 Py_ssize_t out) except? NULL:
    """`out` is the position of that argument, or -1."""
    cdef double real
    cdef int too_long = 0
    cdef Py_ssize_t i
    cdef PyObject *value
    for i in range(count):
        value = values[i]
        if s.words + MOST_WORDS - at < 3:
            return NULL
        if cnp.PyArray_CheckExact(<object>value):
            if i == out:
                s.out = s.array_count
            at = add_array(s, at, <cnp.ndarray>value)
        elif <object>value is None or PyUnicode_CheckExact(<object>value):
            at[0] = <uintptr_t>value
            at += 1
        elif s.scalars_are_inputs and is_scalar_input(<object>value):
            at = add_scalar_input(s, at, <object>value)
        elif PyFloat_CheckExact(<object>value):
            at[0], real = REAL_TAG, PyFloat_AS_DOUBLE(<object>value)
            memcpy(at + 1, &real, 8)
            at += 2
        elif PyLong_CheckExact(<object>value):
            at[0], at[1] = INTEGER_TAG, PyLong_AsLongLongAndOverflow(<object>value, &too_long)
            at += 2
        elif PyTuple_CheckExact(<object>value):
            at = add_tuple(s, at, <object>value)
        else:
            at = add_rare_value(s, at, <object>value)
        if not at or too_long:
            return NULL
    return at


cdef inline int read_signature(Signature *s, function, const RawCall *raw) except -1:
    """Returns false if there is none."""
    cdef Py_ssize_t keywords = PyTuple_GET_SIZE(<object>raw.names) if raw.names else 0
    cdef Py_ssize_t out = -1
    cdef Py_ssize_t i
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
        if <str>name == "out":
            out = raw.positional + i
    cdef uint64_t *end = add_values(s, s.words + 2 + keywords, raw.values, raw.positional + keywords, out)
    s.length = end - s.words if end else 0
    return s.length
