"""The memory of packed weights, which C lays out as weights.h describes. Every size is checked here."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int32_t, uint64_t

from qkernels.core._arrays cimport aligned_zeros, as_array
from qkernels.core._c cimport (QK_BF16, QK_BLOCK_GROUPS, QK_CODEBOOK, QK_COLUMN_SUMS, QK_CONSTANT, QK_E4M3, QK_E5M2,
                               QK_F16, QK_FIELDS, QK_NO_TYPE, QK_SCALE, QK_SCALE_FACTOR, QK_SHEET, qk_ceil_div,
                               qk_codec_kernels, qk_enter_default_mode, qk_field, qk_field_name, qk_field_size,
                               qk_field_type, qk_matrix_bytes, qk_plain, qk_restore_mode, qk_round_up, qk_runtime)
from qkernels.core._runtime cimport core, read_runtime

import math

import numpy as np

cnp.import_array()

SHEET = QK_SHEET
MOST_SHARING_GROUPS = QK_BLOCK_GROUPS
CODEBOOK_ENTRIES = QK_CODEBOOK

# In the order of qk_field_name, and of qk_field_type after QK_CONSTANT.
cdef tuple FIELD_NAMES = ("scale", "scale_factors", "zero_point", "offset", "offset_factors")
cdef dict FIELD_DTYPES = {"float32": "f4", "float16": "f2", "uint8": "u1", "int8": "i1", "power": "u1", "e4m3": "u1"}
cdef dict FLOAT_CODES = {"float16": QK_F16, "bfloat16": QK_BF16, "float8_e4m3fn": QK_E4M3, "float8_e5m2": QK_E5M2}

cdef enum:
    CODES_WORTH_RELEASING_THE_GIL = 1 << 16
cdef double MOST_ELEMENTS = 2.0 ** 56  # keeps every size in bytes within 63 bits


class ColumnError(ValueError, IndexError):
    """Like our other refusals, and like NumPy's."""


cdef const qk_codec_kernels *codec() noexcept:
    cdef qk_runtime runtime
    read_runtime(&runtime)
    return runtime.backend.codec


cdef qk_field describe_field(field, float neutral) except *:
    if field is None:
        return qk_field(QK_CONSTANT, 0, neutral)
    if not field.values.ndim:
        return qk_field(QK_CONSTANT, 0, field.values)
    if not 0 <= field.groups <= QK_BLOCK_GROUPS or field.groups.bit_count() > 1:
        raise ValueError(f"{field.groups} groups cannot share a value")
    cdef int kind = 1 + list(FIELD_DTYPES).index(field.kind)
    return qk_field(<qk_field_type>kind, field.groups, neutral)


cdef qk_plain plain(cnp.ndarray values, Py_ssize_t matrix) noexcept:
    """One matrix of (matrices, rows, columns)."""
    return qk_plain(values.data + matrix * values.strides[0], values.strides[1], values.strides[2], values.shape[2])


@cython.final
cdef class Sheets:
    @staticmethod
    def allocate(tuple shape, code_type, Py_ssize_t group_size, dict fields, *, int zero_bias, bint near_zeros,
                 codebook, order):
        """Makes room for the codes, and stores the fields. They are by name, and an absent one has no effect."""
        cdef Sheets self = Sheets.__new__(Sheets)
        cdef qk_format *format = &self.format
        if max(shape[-2], 1) * max(shape[-1], 1) > MOST_ELEMENTS:
            raise MemoryError(f"weights of shape {shape} cannot fit in memory")
        if min(shape) < 0 or code_type.stored_bits not in (2, 3, 4, 5, 6, 8, 16) or group_size < 1:
            raise ValueError("the packed weights are inconsistent")
        self.batch_shape = shape[:-2]
        self.code_bias = code_type.bias
        self.has_scale = "scale" in fields
        self.order = order
        self.packed_rows = None if order is None else np.argsort(order)
        format.k, format.n = shape[-2:]
        format.group_size = group_size
        format.bits = code_type.stored_bits
        format.float_type = FLOAT_CODES.get(code_type.name, QK_NO_TYPE)
        format.has_offset = "offset" in fields
        format.zero_bias = zero_bias
        format.near_zeros = near_zeros
        format.has_codebook = codebook is not None
        if format.has_codebook:
            format.codebook = np.pad(codebook, (0, QK_CODEBOOK - len(codebook)))
        for index, name in enumerate(FIELD_NAMES):
            format.fields[index] = describe_field(fields.get(name), 0 if name in ("zero_point", "offset") else 1)
        core.lay_out(format)
        self.memory = aligned_zeros(math.prod(self.batch_shape), qk_matrix_bytes(format))
        for name, field in fields.items():
            if field.values.ndim:
                self._write_field(name, field.values)
        return self

    cdef char *matrix(self, Py_ssize_t index) noexcept nogil:
        return self.memory.data + index * qk_matrix_bytes(&self.format)

    cdef Sheets twin(self):
        """Shares the memory, but not the caches."""
        cdef Sheets twin = Sheets.__new__(Sheets)
        twin.format = self.format
        twin.code_bias = self.code_bias
        twin.has_scale = self.has_scale
        twin.batch_shape = self.batch_shape
        twin.memory = self.memory
        twin.order = self.order
        twin.packed_rows = self.packed_rows
        return twin

    def part(self, Py_ssize_t index):
        """A view of one index along the first batch axis."""
        cdef Sheets part = self.twin()
        part.batch_shape = self.batch_shape[1:]
        part.memory = self.memory.reshape(self.batch_shape[0], math.prod(part.batch_shape), self.memory.shape[1])[index]
        return part

    def columns(self, ptrdiff_t start, ptrdiff_t stop):
        """A view of whole sheets of a single matrix."""
        are_whole_sheets = start % QK_SHEET == 0 and (stop % QK_SHEET == 0 or stop == self.format.n)
        if self.batch_shape or not 0 <= start < stop <= self.format.n or not are_whole_sheets:
            raise ValueError(f"the columns {start} to {stop} are not whole sheets")
        cdef Sheets part = self.twin()
        part.format.n = stop - start
        part.memory = self.memory[:, start * self.format.column_bytes:][:, :qk_matrix_bytes(&part.format)]
        return part

    def layout(self):
        """Equal layouts hold equal weights exactly if their memory is equal."""
        cdef const qk_format *format = &self.format
        return [format.fields[index] for index in range(<int>QK_FIELDS)], format.zero_bias

    # Fields

    def _field_shape(self, qk_field_name index):
        cdef ptrdiff_t sharing = self.format.fields[<int>index].groups
        rows = qk_ceil_div(qk_ceil_div(self.format.k, self.format.group_size), sharing) if sharing else 1
        return len(self.memory), rows, self.format.n

    def _move_field(self, qk_field_name index, cnp.ndarray values, ptrdiff_t first_column, bint inward):
        cdef Py_ssize_t matrix
        if values.itemsize != qk_field_size(self.format.fields[<int>index].type):
            raise ValueError("the packed weights are inconsistent")
        for matrix in range(values.shape[0]):
            core.move_field(&self.format, self.matrix(matrix), index, first_column, plain(values, matrix), inward)

    def _write_field(self, str name, values):
        index = FIELD_NAMES.index(name)
        shape = self._field_shape(index)
        self._move_field(index, np.broadcast_to(values, (*self.batch_shape, *shape[1:])).reshape(shape), 0, True)

    def read_field(self, str name, columns=slice(None)):
        """The stored values `(..., rows, columns)`, or a 0-d float32 if they are constant."""
        index = FIELD_NAMES.index(name)
        cdef qk_field field = self.format.fields[index]
        if field.type == QK_CONSTANT:
            return np.array(field.constant, np.float32)
        matrices, rows, n = self._field_shape(index)
        first, stop, _ = columns.indices(n)
        values = np.empty((matrices, rows, max(stop - first, 0)), list(FIELD_DTYPES.values())[field.type - 1])
        self._move_field(index, values, first, False)
        return values.reshape(*self.batch_shape, *values.shape[1:])

    # Codes

    def write_codes(self, Py_ssize_t first_matrix, ptrdiff_t first_column, cnp.ndarray codes):
        """Packs `(matrices, K, columns)`, which are whole sheets unless they are the last columns."""
        cdef const qk_codec_kernels *kernels = codec()
        cdef Py_ssize_t index
        fits = (codes.ndim == 3 and codes.shape[1] == self.format.k and codes.itemsize == (self.format.bits + 7) // 8
                and 0 <= first_matrix <= len(self.memory) - codes.shape[0]
                and 0 <= first_column <= self.format.n - codes.shape[2] and first_column % QK_SHEET == 0)
        if not fits:
            raise ValueError(f"codes of shape {(<object>codes).shape} and dtype {codes.dtype} do not fit the weights")
        if self.order is not None:
            codes = codes.swapaxes(1, 2).take(self.order, 2).swapaxes(1, 2)
        cdef qk_plain source = plain(codes, 0)
        with nogil:
            for index in range(codes.shape[0]):
                kernels.write_codes(&self.format, self.matrix(first_matrix + index), first_column, source,
                                    self.code_bias)
                source.data += codes.strides[0]

    def read_codes(self, ptrdiff_t start, ptrdiff_t stop):
        """The bits of the codes `(stop - start, K)`. Columns are counted through all the matrices."""
        cdef const qk_codec_kernels *kernels = codec()
        cdef ptrdiff_t n = self.format.n
        cdef ptrdiff_t column
        if not 0 <= start <= stop <= len(self.memory) * n:
            raise ValueError(f"there are no columns {start} to {stop}")
        cdef cnp.ndarray codes = np.empty((stop - start, self.format.k), "u2" if self.format.bits > 8 else "u1")
        with nogil:
            for column in range(start, stop):
                kernels.read_codes(&self.format, self.matrix(column // n), column % n, self.code_bias,
                                   codes.data + (column - start) * codes.strides[0])
        return codes if self.order is None else codes.take(self.packed_rows, 1)

    def take(self, columns):
        """The float32 weights `(..., *columns.shape, K)`."""
        cdef cnp.ndarray indices = checked_columns(columns, self.format.n)
        cdef cnp.ndarray weights = np.empty((*self.batch_shape, *(<object>indices).shape, self.format.k), np.float32)
        cdef const qk_codec_kernels *kernels = codec()
        cdef Py_ssize_t count = cnp.PyArray_SIZE(indices)
        if cnp.PyArray_SIZE(weights) < CODES_WORTH_RELEASING_THE_GIL:
            read_weights(self, kernels, <ptrdiff_t *>indices.data, count, <float *>weights.data)
        else:
            with nogil:
                read_weights(self, kernels, <ptrdiff_t *>indices.data, count, <float *>weights.data)
        return weights if self.order is None else weights.take(self.packed_rows, -1)

    # For matmul

    cdef bint has_single_sum(self) noexcept:
        """Whether a column's product with integers is one exact sum, times at most one scale."""
        cdef const qk_format *format = &self.format
        cdef bint has_integers = format.float_type == QK_NO_TYPE and not format.has_codebook
        cdef bint has_grouped_scales = format.fields[<int>QK_SCALE].groups or format.fields[<int>QK_SCALE_FACTOR].groups
        return has_integers and not format.has_offset and not has_grouped_scales

    cdef object column_scales(self):
        """That scale, as float32 `(..., 1, N)` or `(1, 1)`; or None."""
        if self.cached_scales is None and self.has_scale:
            self.cached_scales = np.atleast_2d(self.read_field("scale").astype(np.float32))
        return self.cached_scales

    cdef const int32_t *column_sums(self, multiply) except NULL:
        """Computes them with `multiply` when they are first needed."""
        cdef Sheets unscaled
        if self.cached_sums is None:
            unscaled = self.twin()
            unscaled.has_scale = False
            unscaled.order = None
            sums = np.zeros((*self.batch_shape, qk_round_up(self.format.n, QK_COLUMN_SUMS)), np.int32)
            multiply(np.ones(self.format.k, np.int8), unscaled, out=sums[..., :self.format.n])
            if self.cached_sums is None:  # or another thread is already using its own
                self.cached_sums = sums
        return <const int32_t *>(<cnp.ndarray>self.cached_sums).data


cdef cnp.ndarray checked_columns(columns, ptrdiff_t n):
    """A dense copy, in which negative indices have been wrapped."""
    cdef cnp.ndarray given = as_array(columns, "columns")
    if given.descr.kind not in b"iu" and cnp.PyArray_SIZE(given):
        raise TypeError(f"columns has dtype {given.dtype}; it must hold integers")
    cdef cnp.ndarray indices = given.astype(np.intp, "C")
    cdef ptrdiff_t *values = <ptrdiff_t *>indices.data
    cdef ptrdiff_t lowest = 0 if given.descr.kind == b"u" else -n  # a huge unsigned index has turned negative
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(indices)):
        if not lowest <= values[i] < n:
            raise ColumnError(f"columns holds {given.flat[i]}; it must be from {-n} to {n - 1}")
        if values[i] < 0:
            values[i] += n
    return indices


cdef void read_weights(Sheets sheets, const qk_codec_kernels *kernels, const ptrdiff_t *columns, Py_ssize_t count,
                       float *to) noexcept nogil:
    cdef uint64_t callers_mode = qk_enter_default_mode()
    cdef Py_ssize_t matrix, i
    for matrix in range(sheets.memory.shape[0] if count and sheets.format.k else 0):
        for i in range(count):
            kernels.read_weights(&sheets.format, sheets.matrix(matrix), columns[i], to)
            to += sheets.format.k
    qk_restore_mode(callers_mode)
