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
    ctypedef struct qk_job:
        void *kernel
        const void *program
        int program_bytes
        float nanoseconds
        bint reduces, new_result
        ptrdiff_t copy_stride, group_size
        int group_back, ndim, count, shortest_row
        ptrdiff_t shape[QK_MAX_RANK]
        qk_array operands[QK_MAX_OPERANDS]
    void qk_job_init(qk_job *)
    ptrdiff_t qk_job_size(const qk_job *)
    int qk_run(const qk_runtime *, const qk_job *)
    ctypedef struct qk_prepared
    qk_prepared *qk_prepare(const qk_runtime *, const qk_job *)
    ptrdiff_t qk_prepared_bytes(const qk_prepared *)
    int qk_run_prepared(qk_prepared *, char **data)
    void qk_free_prepared(qk_prepared *)

cdef extern from "qkernels/qmul.h" nogil:
    enum:
        QK_QMUL_MULTIPLIER
    const float QK_QMUL_LARGEST_MULTIPLIER
    ctypedef struct qk_qmul_program:
        bint is_signed[3]
        int zero_point[3]
    ctypedef struct qk_qmul_kernels:
        void *multiply
        void *add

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
    const qk_step_info qk_steps[]
    bint qk_is_comparison(qk_step)
    ctypedef union qk_constant:
        int32_t integer
        float real
    ctypedef struct qk_instruction:
        int slot
    ctypedef struct qk_fused:
        void *loop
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
    void qk_chain_init(qk_chain *)
    int qk_chain_array(qk_chain *, const qk_array *)
    int qk_chain_integer(qk_chain *, int32_t)
    int qk_chain_real(qk_chain *, double)
    int qk_chain_keep(qk_chain *, int which)
    bint qk_chain_is_float(const qk_chain *, int slot)
    bint qk_chain_is_constant(const qk_chain *, int slot)
    void qk_chain_load(qk_chain *, int slot, int scale, int zero_point)
    void qk_chain_load_to_cast(qk_chain *, int slot)
    void qk_chain_apply(qk_chain *, qk_step, int slot)
    void qk_chain_rescale(qk_chain *, int rounding, int multiplier, int shift, int zero_point)
    void qk_chain_select(qk_chain *, int condition, int chosen, int other)
    void qk_chain_store(qk_chain *, int scale, int zero_point)
    const char *qk_chain_finish(qk_chain *, const qk_backend *)
    void qk_chain_only_converts(qk_chain *, const qk_backend *, int scale, int zero_point)
    ctypedef struct qk_scan:
        qk_type type
        qk_range range
    ctypedef struct qk_extremes:
        char *data
        ptrdiff_t count, pitch
        int copies
    ctypedef struct qk_named_loop:
        void *loop
        const char *name
    ctypedef struct qk_fused_loops:
        const qk_named_loop *all
    ctypedef struct qk_binary_kernels:
        const qk_fused_loops *loops
        void *scan
        void *extremes
        bint (*fit_ranges)(const qk_extremes *, qk_type code, bint symmetric, float *scales, char *zero_points) noexcept

cdef extern from "qkernels/runtime.h" nogil:
    enum:
        QK_FEATURE_COUNT, QK_MAX_THREADS
    ctypedef struct qk_cpu_report:
        uint32_t leaf1_eax, leaf1_ecx, leaf7_ebx, leaf7_ecx, leaf7_1_eax, xcr0, darwin_release, darwin_avx512
        uint64_t hwcap, hwcap2
    qk_cpu_report qk_read_cpu()
    uint32_t qk_cpu_features(const qk_cpu_report *)
    bint qk_cpu_relays_well(const qk_cpu_report *)
    const char *qk_feature_names[]
    ctypedef struct qk_backend:
        const char *name
        uint32_t features
        const qk_binary_kernels *binary
        const qk_qmul_kernels *qmul
        const qk_fused_loops *better_loops
    const qk_backend qk_backends[]
    ctypedef struct qk_runtime:
        const qk_backend *backend
        void *parallel
        int threads
        bint relays
        uint32_t *paths
    void *qk_parallel
    int qk_threads_for(const qk_runtime *, double nanoseconds)

cdef extern from "qkernels/matmul.h" nogil:
    enum:
        QK_PANEL, QK_OCTET, QK_SHORT_K, QK_SUMMABLE_K
    ctypedef struct qk_weight_part:
        const char *data
        ptrdiff_t panel_stride, group_stride, batch_stride
    ctypedef struct qk_weights:
        qk_weight_part codes, scale, zero_point, offset, column_sums
        ptrdiff_t k, n, group_size
        int bits, zero_bias
        bint half_scales, near_zeros, in_memory
    ctypedef struct qk_matmul:
        qk_weights weights
        qk_array x, weight_batch, x_zero_point, long_bias
        bint has_x_zero_point, is_shifted, has_columns, exact, only_copies
        int compute, ndim
        ptrdiff_t x_group_size, long_bias_stride
        ptrdiff_t shape[QK_MAX_RANK]
        const qk_job *chain
    ctypedef struct qk_matmul_report:
        int threads
        const char *engine
        const char *source
        const char *reason
        bint outgrew_a_table
    const void *qk_bytes_engine(const qk_backend *, int bits)
    qk_matmul_report qk_run_matmul(const qk_runtime *, const qk_matmul *)
