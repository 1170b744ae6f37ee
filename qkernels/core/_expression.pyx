"""A part of a graph that `fuse` has traced. Bound to arrays, it can be an operand of a call, or a post-op."""

cimport cython

from qkernels.core._c cimport QK_MOST_INPUTS, QK_NO_TYPE, qk_range

RUNNING = RUNNING_VALUE


@cython.final
cdef class Fragment:
    def __cinit__(self, list nodes, tuple results, unsigned types_seen):
        """Each node is `(opcode, inputs, is_float, low, high, number, array)`, and they are numbered from 1.

        An operand's `array` is an index into the arrays of an Expression, or RUNNING for the value before a post-op.
        """
        self.count = len(nodes) + 1
        self.memory = bytes(self.count * sizeof(qk_node))
        self.results = results
        self.types_seen = types_seen
        cdef qk_node *node = <qk_node *><char *>self.memory
        self.nodes = node
        for opcode, inputs, is_float, low, high, number, array in nodes:
            node += 1
            node.opcode = opcode
            node.inputs = inputs + (0,) * (QK_MOST_INPUTS - len(inputs))
            node.slot = array
            node.is_float = is_float
            node.declared = QK_NO_TYPE
            node.range = qk_range(low, high)
            node.number = number


@cython.final
cdef class Expression:
    def __cinit__(self, Fragment fragment, tuple arrays, tuple more_outs=()):
        """The first result goes on through the call. The others go to `more_outs`, unchecked for overlap."""
        self.fragment = fragment
        self.arrays = arrays
        self.more_outs = more_outs
