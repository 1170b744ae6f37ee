# The C interfaces, as far as the Cython modules use them. The headers describe them.
from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t

cdef extern from "qkernels/array.h" nogil:
    enum:
        QK_MAX_RANK, QK_LINE
    ctypedef enum qk_type:
        QK_F32, QK_F16, QK_BF16, QK_F64, QK_S8, QK_U8, QK_S16, QK_U16, QK_S4, QK_U4, QK_S32, QK_S64, QK_BOOL, QK_NO_TYPE
    ctypedef struct qk_range:
        int64_t low, high
    ctypedef struct qk_array:
        char *data
        ptrdiff_t *shape
        ptrdiff_t *strides
        int ndim
        qk_type type
        bint swapped, grouped
    bint qk_is_float(qk_type)
    int qk_size(qk_type)
    qk_range qk_type_range(qk_type)
    bint qk_within(qk_range inner, qk_range outer)
    qk_range qk_union(qk_range, qk_range)
    ptrdiff_t qk_stride(const qk_array *, int back)
    ptrdiff_t qk_ceil_div(ptrdiff_t, ptrdiff_t)
    ptrdiff_t qk_round_up(ptrdiff_t, ptrdiff_t)
    char *qk_align(char *)

cdef extern from "qkernels/float_mode.h" nogil:
    uint64_t qk_enter_default_mode()
    void qk_restore_mode(uint64_t)

cdef extern from "qkernels/job.h" nogil:
    enum:
        QK_MAX_OPERANDS, QK_PATH_COUNT
    const char *qk_path_names[]
    ctypedef struct qk_kernel  # a function, which only C calls
    ctypedef union qk_context:
        const qk_qmul_program *qmul
        qk_scan *scan
        const qk_type *element_type
    ctypedef struct qk_job:
        qk_kernel *kernel
        qk_context context
        int context_bytes
        float nanoseconds
        bint reduces, new_result
        ptrdiff_t copy_stride, group_size
        int group_back, ndim, count, shortest_row
        ptrdiff_t shape[QK_MAX_RANK]
        qk_array operands[QK_MAX_OPERANDS]
    void qk_job_init(qk_job *)
    ptrdiff_t qk_job_size(const qk_job *)
    ctypedef struct qk_prepared

cdef extern from "qkernels/qmul.h" nogil:
    enum:
        QK_QMUL_MULTIPLIER
    const float QK_QMUL_LARGEST_MULTIPLIER
    ctypedef struct qk_qmul_program:
        bint is_signed[3]
        int zero_point[3]
    ctypedef struct qk_qmul_kernels:
        qk_kernel *multiply
        qk_kernel *add

cdef extern from "qkernels/binary.h" nogil:
    enum:
        QK_NO_SLOT, QK_MAX_POST_OPS, QK_MAX_INSTRUCTIONS, QK_PUBLIC_STEP_COUNT
    ctypedef enum qk_step:
        QK_STEP_add, QK_STEP_mul, QK_STEP_div, QK_STEP_min, QK_STEP_max, QK_STEP_neg, QK_STEP_round
        QK_STEP_and, QK_STEP_or, QK_STEP_xor, QK_STEP_shl, QK_STEP_shr, QK_STEP_add_to_float
    ctypedef struct qk_step_info:
        const char *name
        int operands
        bint on_integers, on_floats
    bint qk_is_comparison(qk_step)
    ctypedef union qk_constant:
        int32_t integer
        float real
    ctypedef struct qk_fused_loop  # a function, which only C calls
    ctypedef struct qk_instruction:
        int slot
    ctypedef struct qk_fused:
        qk_fused_loop *loop
    ctypedef struct qk_program:
        int length
        qk_fused fused
        qk_instruction code[]
    ctypedef struct qk_chain:
        qk_job job
        qk_program program
        bint is_float, is_full
        qk_range range
        qk_range ranges[QK_MAX_OPERANDS]
        qk_constant constants[QK_MAX_OPERANDS]
    bint qk_chain_is_constant(const qk_chain *, int slot)
    ctypedef struct qk_named_loop:
        qk_fused_loop *loop
        const char *name
    ctypedef struct qk_fused_loops:
        const qk_named_loop *all

cdef extern from "qkernels/reduce.h" nogil:
    ctypedef struct qk_scan:
        qk_type type
        qk_range range
    ctypedef struct qk_extremes:
        char *data
        ptrdiff_t count, pitch
        int copies
    ctypedef struct qk_reduce_kernels:
        qk_kernel *scan
        qk_kernel *extremes
        bint (*fit_ranges)(const qk_extremes *, qk_type code, qk_range codes, bint symmetric, float *scales,
                           char *zero_points) noexcept

cdef extern from "qkernels/tuning.h" nogil:
    ctypedef struct qk_tuning:
        ptrdiff_t l1_bytes, l2_bytes, l3_bytes, shortest_streamed_bytes, block_rows, strip_columns, lowered_bytes
        int prefetch_bytes, weight_prefetch_bytes, relay_bytes
        float thread_nanoseconds, task_nanoseconds, staging_nanoseconds, row_nanoseconds, packing_nanoseconds
        float weight_bytes_per_nanosecond

cdef extern from "qkernels/weights.h" nogil:
    enum:
        QK_SHEET, QK_BLOCK_GROUPS, QK_CODEBOOK
    ctypedef enum qk_field_type:
        QK_CONSTANT
    ctypedef enum qk_field_name:
        QK_SCALE, QK_SCALE_FACTOR, QK_ZERO_POINT, QK_OFFSET, QK_OFFSET_FACTOR, QK_FIELDS
    ctypedef struct qk_field:
        qk_field_type type
        ptrdiff_t groups
        float constant
    ctypedef struct qk_format:
        ptrdiff_t k, n, group_size, column_bytes
        int bits, zero_bias
        qk_type float_type
        bint has_codebook, has_offset, near_zeros
        float codebook[QK_CODEBOOK]
        qk_field fields[<int>QK_FIELDS]
    ptrdiff_t qk_matrix_bytes(const qk_format *)
    int qk_field_size(qk_field_type)
    ctypedef struct qk_plain:
        char *data
        ptrdiff_t k_stride, column_stride, columns
    ctypedef struct qk_codec_kernels:
        void (*write_codes)(const qk_format *, char *matrix, ptrdiff_t first_column, qk_plain, int bias) noexcept nogil
        void (*read_codes)(const qk_format *, const char *matrix, ptrdiff_t column, int bias, char *to) noexcept nogil
        void (*read_weights)(const qk_format *, const char *matrix, ptrdiff_t column, float *to) noexcept nogil

cdef extern from "qkernels/runtime.h" nogil:
    enum:
        QK_FEATURE_COUNT, QK_MAX_THREADS
    ctypedef struct qk_cpu_report:
        uint32_t leaf1_eax, leaf1_ecx, leaf7_ebx, leaf7_ecx, leaf7_1_eax, xcr0, darwin_release, darwin_avx512
        uint64_t hwcap, hwcap2
        ptrdiff_t l1_bytes, l2_bytes, l3_bytes
    qk_cpu_report qk_read_cpu()
    uint32_t qk_cpu_features(const qk_cpu_report *)
    qk_tuning qk_tune(const qk_cpu_report *)
    const char *qk_feature_names[]
    ctypedef struct qk_backend:
        const char *name
        uint32_t features
        const qk_reduce_kernels *reduce
        const qk_qmul_kernels *qmul
        const qk_codec_kernels *codec
        const qk_fused_loops *loops[2]
    const qk_backend qk_backends[]
    ctypedef struct qk_runtime:
        const qk_backend *backend
        const qk_tuning *tuning
        int threads
        uint32_t *paths
    int qk_threads_for(const qk_runtime *, double nanoseconds)

cdef extern from "qkernels/matmul.h" nogil:
    enum:
        QK_PRODUCT_SLOT, QK_SUMMABLE_K, QK_COLUMN_SUMS
    ptrdiff_t qk_short_k(qk_type x)
    ctypedef struct qk_weights:
        const qk_format *format
        qk_array matrices
        bint is_plain
        ptrdiff_t k_stride, column_stride
        const int32_t *column_sums
    ctypedef struct qk_matmul:
        qk_weights weights
        qk_array x, x_zero_point, x_scales, long_bias
        bint has_columns, exact, only_copies
        int compute, ndim
        ptrdiff_t x_group_size, x_scale_stride, long_bias_stride
        ptrdiff_t shape[QK_MAX_RANK]
        const qk_job *chain
    ctypedef struct qk_matmul_report:
        int threads
        const char *engine
        const char *source
        const char *reason
    bint qk_wants_column_sums(const qk_backend *, const qk_format *, qk_type x, bint has_zero_point)

cdef extern from "qkernels/core.h" nogil:
    ctypedef struct qk_core:
        int (*run)(const qk_runtime *, const qk_job *) noexcept nogil
        qk_prepared *(*prepare)(const qk_runtime *, const qk_job *) noexcept nogil
        ptrdiff_t (*prepared_bytes)(const qk_prepared *) noexcept nogil
        int (*run_prepared)(qk_prepared *, char **data) noexcept nogil
        void (*free_prepared)(qk_prepared *) noexcept nogil
        void (*chain_init)(qk_chain *) noexcept nogil
        int (*chain_array)(qk_chain *, const qk_array *) noexcept nogil
        int (*chain_integer)(qk_chain *, int32_t) noexcept nogil
        int (*chain_real)(qk_chain *, double) noexcept nogil
        int (*chain_keep)(qk_chain *, int which) noexcept nogil
        bint (*chain_is_float)(const qk_chain *, int slot) noexcept nogil
        void (*chain_load)(qk_chain *, int slot, int scale, int zero_point) noexcept nogil
        void (*chain_load_to_cast)(qk_chain *, int slot) noexcept nogil
        void (*chain_apply)(qk_chain *, qk_step, int slot) noexcept nogil
        void (*chain_rescale)(qk_chain *, int rounding, int multiplier, int shift, int zero_point) noexcept nogil
        void (*chain_select)(qk_chain *, int condition, int chosen, int other) noexcept nogil
        void (*chain_store)(qk_chain *, int scale, int zero_point) noexcept nogil
        const char *(*chain_finish)(qk_chain *, const qk_backend *) noexcept nogil
        void (*chain_only_converts)(qk_chain *, const qk_backend *, int scale, int zero_point) noexcept nogil
        void (*lay_out)(qk_format *) noexcept nogil
        void (*move_field)(const qk_format *, char *matrix, qk_field_name, ptrdiff_t first_column, qk_plain,
                           bint inward) noexcept nogil
        qk_matmul_report (*run_matmul)(const qk_runtime *, const qk_matmul *) noexcept nogil
        const qk_step_info *steps
    const qk_core qk_the_core
