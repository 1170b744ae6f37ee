"""Codes of 1 to 8 bits that follow one another in a row of bytes, the first in the lowest bits.

Eight codes fill a whole number of bytes, so each step moves eight, within one 64-bit word.
"""

cimport cython
from libc.stdint cimport uint8_t, uint64_t
from libc.string cimport memcpy

import numpy as np

cdef enum:
    WORD = 8  # bytes, and codes

cdef uint64_t EACH_HALF = 0x0000000100000001
cdef uint64_t EACH_QUARTER = 0x0001000100010001


cdef inline uint64_t ones(int count) noexcept nogil:
    return (<uint64_t>1 << count) - 1


cdef inline uint64_t spread(uint64_t word, int bits) noexcept nogil:
    """Halves the codes' runs three times, until each code has a byte."""
    cdef uint64_t fours = ones(4 * bits)
    cdef uint64_t twos = ones(2 * bits) * EACH_HALF
    cdef uint64_t singles = ones(bits) * EACH_QUARTER
    word = (word & fours) | (word >> 4 * bits & fours) << 32
    word = (word & twos) | (word >> 2 * bits & twos) << 16
    return (word & singles) | (word >> bits & singles) << 8


cdef inline uint64_t squeeze(uint64_t word, int bits) noexcept nogil:
    """The reverse of `spread`. It drops the higher bits of each byte."""
    cdef uint64_t fours = ones(4 * bits)
    cdef uint64_t twos = ones(2 * bits) * EACH_HALF
    cdef uint64_t singles = ones(bits) * EACH_QUARTER
    word = (word & singles) | (word >> 8 & singles) << bits
    word = (word & twos) | (word >> 16 & twos) << 2 * bits
    return (word & fours) | (word >> 32 & fours) << 4 * bits


cdef inline void convert_row(const uint8_t *source, Py_ssize_t source_bytes, uint8_t *target, Py_ssize_t target_bytes,
                             int bits, bint spreads) noexcept nogil:
    cdef int source_step = bits if spreads else WORD
    cdef int target_step = WORD if spreads else bits
    cdef uint64_t word
    while source_bytes >= WORD and target_bytes >= WORD:
        memcpy(&word, source, WORD)
        word = spread(word, bits) if spreads else squeeze(word, bits)
        memcpy(target, &word, WORD)
        source += source_step
        target += target_step
        source_bytes -= source_step
        target_bytes -= target_step
    while target_bytes > 0:
        word = 0
        memcpy(&word, source, min(source_bytes, source_step))
        word = spread(word, bits) if spreads else squeeze(word, bits)
        memcpy(target, &word, min(target_bytes, target_step))
        source += source_step
        target += target_step
        source_bytes -= source_step
        target_bytes -= target_step


@cython.boundscheck(False)
cdef object convert(array, int bits, Py_ssize_t length, bint spreads):
    if not 1 <= bits <= 8:
        raise ValueError(f"bits is {bits}; it must be from 1 to 8")
    result = np.empty((len(array), length), np.uint8)
    cdef const uint8_t[:, ::1] source = np.ascontiguousarray(array).view(np.uint8)
    cdef uint8_t[:, ::1] target = result
    cdef Py_ssize_t row
    with nogil:
        for row in range(target.shape[0]):
            if spreads:
                convert_row(&source[row, 0], source.shape[1], &target[row, 0], length, bits, True)
            else:
                convert_row(&source[row, 0], source.shape[1], &target[row, 0], length, bits, False)
    return result


def unpack_bits(data, int bits, Py_ssize_t count):
    """The first `count` codes of each row of bytes, as uint8."""
    if not 0 <= count * bits <= 8 * data.shape[1] * data.itemsize:
        raise ValueError(f"rows of {data.shape[1] * data.itemsize} bytes cannot hold {count} codes of {bits} bits")
    return convert(data, bits, count, True)


def pack_bits(codes, int bits):
    """The low `bits` of each row of one-byte codes. The last byte of a row is padded with zeros."""
    if codes.itemsize != 1:
        raise TypeError(f"codes has dtype {codes.dtype}; it must have one byte per code")
    return convert(codes, bits, (codes.shape[1] * bits + 7) // 8, False)
