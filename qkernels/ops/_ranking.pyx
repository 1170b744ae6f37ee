"""The best scores of each row, in a heap whose root is the worst of them."""

from libc.stdint cimport int32_t

ctypedef fused score:
    float
    int32_t

cdef enum:
    RUN = 32  # scores that are compared with the root at once; the compiler makes vectors of that


cdef inline bint beats(score a, score b) noexcept nogil:
    """NaN ranks last."""
    return a > b or (b != b and a == a)


cdef inline bint is_worse(score a, Py_ssize_t a_column, score b, Py_ssize_t b_column) noexcept nogil:
    return beats(b, a) or (a_column > b_column and not beats(a, b))


cdef void sink(score *scores, Py_ssize_t *columns, Py_ssize_t size, Py_ssize_t place, score value,
               Py_ssize_t column) noexcept nogil:
    """Puts a score at `place`, or as far below it as the heap needs."""
    cdef Py_ssize_t child = 2 * place + 1
    while child < size:
        child += child + 1 < size and is_worse(scores[child + 1], columns[child + 1], scores[child], columns[child])
        if not is_worse(scores[child], columns[child], value, column):
            break
        scores[place] = scores[child]
        columns[place] = columns[child]
        place = child
        child = 2 * place + 1
    scores[place] = value
    columns[place] = column


cdef inline bint none_can_beat(const score *run, score root) noexcept nogil:
    cdef int count = 0
    cdef int i
    for i in range(RUN):
        count += run[i] <= root
    return count == RUN


cdef void offer_row(const score *row, Py_ssize_t length, Py_ssize_t first_column, score *scores, Py_ssize_t *columns,
                    Py_ssize_t k) noexcept nogil:
    cdef Py_ssize_t start = k if first_column == 0 else 0
    cdef Py_ssize_t i
    for i in reversed(range(start)):  # the first k make the heap
        sink(scores, columns, k, i, row[i], i)
    while start < length:
        if length - start < RUN or not none_can_beat(row + start, scores[0]):
            for i in range(start, min(start + RUN, length)):
                if beats(row[i], scores[0]):
                    sink(scores, columns, k, 0, row[i], first_column + i)
        start += RUN


def offer(const score[:, ::1] strip, Py_ssize_t first_column, score[:, ::1] scores, Py_ssize_t[:, ::1] columns):
    """Strips come in order, and the first has at least as many columns as are kept."""
    cdef Py_ssize_t row
    with nogil:
        for row in range(strip.shape[0]):
            offer_row(&strip[row, 0], strip.shape[1], first_column, &scores[row, 0], &columns[row, 0], scores.shape[1])


def sort_heaps(score[:, ::1] scores, Py_ssize_t[:, ::1] columns):
    """The best then comes first."""
    cdef Py_ssize_t row, last, column
    cdef score value
    with nogil:
        for row in range(scores.shape[0]):
            for last in reversed(range(1, scores.shape[1])):
                value = scores[row, last]
                column = columns[row, last]
                scores[row, last] = scores[row, 0]
                columns[row, last] = columns[row, 0]
                sink(&scores[row, 0], &columns[row, 0], last, 0, value, column)
