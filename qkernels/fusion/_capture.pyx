"""Runs a public function only as far as its graph, so that a trace follows the same rules as a call."""

cimport cython
cimport numpy as cnp
from cpython.ref cimport PyObject
from libc.stddef cimport ptrdiff_t

from qkernels.core._arrays cimport as_tuple, element_type, type_dtype, wrap
from qkernels.core._c cimport (QK_MAX_OPERANDS, QK_MAX_RANK, QK_MOST_INPUTS, QK_NODE_OPERAND, QK_NO_TYPE,
                               QK_OP_COMPARE_F64, QK_OP_FLOAT, QK_OP_LOAD_TO_ODD, QK_STEP_COUNT, qk_array, qk_array_of,
                               qk_is_float, qk_node, qk_range, qk_type, qk_type_range, qk_value)
from qkernels.core._call cimport Call, Frame, Observer, begin, observe_next_call
from qkernels.core._chain cimport run_chain
from qkernels.core._expression cimport Expression
from qkernels.core._result cimport store
from qkernels.core._runtime cimport core

import numpy as np

cnp.import_array()

OPERAND = QK_NODE_OPERAND
MOST_OPERANDS = QK_MAX_OPERANDS
FLOAT_OPCODES = {core.steps[step].name.decode(): QK_OP_FLOAT + step for step in range(QK_STEP_COUNT)}
FLOAT64_READERS = range(QK_OP_LOAD_TO_ODD, QK_OP_COMPARE_F64 + 1)

cdef enum:
    STAND_IN_BYTES = 8


def describe_dtype(dtype, str name):
    """Its bit in a set of types, whether it is a float, and the range of its integers."""
    cdef qk_type element = element_type(dtype, name)
    return 1 << element, qk_is_float(element), qk_type_range(element).low, qk_type_range(element).high


@cython.final
cdef class Capture(Observer):
    """For one call. The address of a stand-in's only element tells which it is."""
    cdef cnp.ndarray arena
    cdef list facts
    cdef readonly list checks  # the number of a stand-in, and what to check
    cdef readonly list nodes  # (opcode, inputs, is_float, low, high, number, source), numbered from 1
    cdef readonly int value, converted, narrowed
    cdef readonly unsigned types_seen
    cdef readonly bint widened, is_float

    def __cinit__(self):
        self.captures = True
        self.arena = np.zeros(QK_MAX_OPERANDS * STAND_IN_BYTES, np.uint8)
        self.facts = []
        self.checks = []

    def stand_in(self, shape, dtype, declared, low, high, types_seen, widened):
        """`declared` is the dtype that the value counts as, or None for a Python float."""
        element = QK_NO_TYPE if declared is None else element_type(declared, "x")
        self.facts.append((element, low, high, types_seen, widened))
        return np.ndarray(shape, dtype, self.arena, (len(self.facts) - 1) * STAND_IN_BYTES, (0,) * len(shape))

    def call(self, function, arguments, keywords):
        """Returns a stand-in for the result."""
        outer = observe_next_call(<PyObject *>self)
        try:
            return function(*arguments, **keywords)
        finally:
            observe_next_call(outer)

    cdef Py_ssize_t number_of(self, const char *data) noexcept:
        cdef Py_ssize_t offset = data - self.arena.data
        return offset // STAND_IN_BYTES if 0 <= offset < len(self.facts) * STAND_IN_BYTES else -1

    cdef bint is_stand_in(self, cnp.ndarray array) noexcept:
        return self.number_of(array.data) >= 0

    cdef int describe_stand_in(self, Call call, qk_value value, bint promotes) except -1:
        cdef qk_node *node = &call.graph.nodes[value]
        declared, low, high, types_seen, widened = self.facts[self.number_of(qk_array_of(call.graph, value).data)]
        node.declared = declared
        node.range = qk_range(low, high)
        if promotes:
            call.types_seen |= types_seen
            call.widened |= widened
        return 0

    cdef int check_later(self, cnp.ndarray array, tuple check) except -1:
        self.checks.append((self.number_of(array.data), check))
        return 0

    cdef object source_of(self, const qk_array *array):
        """A stand-in's number and its shape here, or else a copy of an array that the call made from a list."""
        if not array:
            return None
        if self.number_of(array.data) >= 0:
            return self.number_of(array.data), as_tuple(array.shape, array.ndim)
        dtype = type_dtype(array.type).newbyteorder() if array.swapped else type_dtype(array.type)
        return wrap(dtype, array.ndim, array.shape, array.strides, array.data).copy()

    cdef int observe(self, Call call) except -1:
        cdef const qk_node *node
        cdef int value, i
        self.types_seen = call.types_seen
        self.widened = call.widened
        self.is_float = call.graph.nodes[call.value].is_float
        if not self.facts:  # only the result's shape and dtype are wanted
            return 0
        self.value = call.value
        self.converted = call.converted
        self.narrowed = core.graph_narrow(call.graph, call.converted, call.job.operands[0].type)
        self.nodes = []
        for value in range(1, call.graph.count):
            node = &call.graph.nodes[value]
            inputs = tuple([node.inputs[i] for i in range(QK_MOST_INPUTS)])
            source = self.source_of(qk_array_of(call.graph, value))
            self.nodes.append((node.opcode, inputs, node.is_float, node.range.low, node.range.high, node.number,
                               source))
        return 0


def evaluate(Expression expression, *, cnp.ndarray out):
    """One elementwise pass."""
    cdef Frame frame
    cdef Call call = begin(&frame, "fuse")
    call.broadcast(<ptrdiff_t *>out.shape, out.ndim, "out")
    call.value = call.splice(expression)
    store(call, out, None, None, 0)
    return run_chain(call)


cdef cnp.ndarray strided(dtype, tuple shape, tuple strides, char *data):
    cdef ptrdiff_t[2 * QK_MAX_RANK] dims
    cdef int ndim = len(shape)
    cdef int axis
    if ndim > QK_MAX_RANK:
        raise ValueError(f"a value has {ndim} axes; it may have at most {QK_MAX_RANK}")
    for axis in range(ndim):
        dims[axis] = shape[axis]
        dims[ndim + axis] = strides[axis]
    return wrap(dtype, ndim, dims, dims + ndim, data)


def empty(tuple shape, dtype, tuple strides):
    """The strides must be those of a dense array."""
    return strided(dtype, shape, strides, NULL)


def window_on(cnp.ndarray base, ptrdiff_t offset, tuple shape, tuple strides):
    """A view that must lie within `base`."""
    cdef cnp.ndarray view = strided(base.descr, shape, strides, base.data + offset)
    cnp.set_array_base(view, base)
    cnp.PyArray_ENABLEFLAGS(view, cnp.PyArray_FLAGS(base) & cnp.NPY_ARRAY_WRITEABLE)
    return view
