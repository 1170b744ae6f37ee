# The C interfaces, as far as the Cython modules use them. The headers describe them.
from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

cdef extern from "qkernels/array.h" nogil:
    enum:
        QK_MAX_RANK, QK_LINE
    ctypedef enum qk_type:
        QK_F32, QK_F16, QK_BF16, QK_F64, QK_S8, QK_U8, QK_S16, QK_U16, QK_S4, QK_U4, QK_S32, QK_S64, QK_BOOL
        QK_S2, QK_U2, QK_E4M3, QK_E5M2, QK_E2M3, QK_E3M2, QK_E2M1, QK_E8M0, QK_NO_TYPE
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
    bint qk_is_small_float(qk_type)
    bint qk_is_part_byte(qk_type)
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
        int group_back, ndim, count, shortest_row, more_results, second_result
        ptrdiff_t shape[QK_MAX_RANK]
        qk_array operands[QK_MAX_OPERANDS]
    void qk_job_init(qk_job *)
    ptrdiff_t qk_job_size(const qk_job *)
    bint qk_is_result(const qk_job *, int slot)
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

cdef extern from "qkernels/graph.h" nogil:
    enum:
        QK_NO_VALUE, QK_MOST_INPUTS, QK_STEP_COUNT, QK_PUBLIC_STEP_COUNT, QK_OP_FLOAT, QK_OP_LOAD_TO_ODD
        QK_OP_COMPARE_F64, QK_NODE_OPERAND, QK_NODE_CONSTANT
    ctypedef enum qk_step:
        QK_STEP_add, QK_STEP_sub, QK_STEP_mul, QK_STEP_div, QK_STEP_min, QK_STEP_max, QK_STEP_neg, QK_STEP_round
        QK_STEP_and, QK_STEP_or, QK_STEP_xor, QK_STEP_shl, QK_STEP_shr, QK_STEP_add_to_float, QK_STEP_flip
        QK_STEP_wrap, QK_STEP_add_wrapped
    ctypedef enum qk_rounding:
        QK_HALF_EVEN
    ctypedef enum qk_fixed_rounding:
        QK_SINGLE
    ctypedef struct qk_code_rule:
        qk_rounding rounding
        qk_range codes
    qk_code_rule qk_plain_rule(qk_type)
    ctypedef struct qk_step_info:
        const char *name
        int operands
        bint on_integers, on_floats
    bint qk_is_comparison(qk_step)
    bint qk_is_rounding(qk_step)
    ctypedef union qk_constant:
        int32_t integer
        float real
    ctypedef struct qk_fused_loop  # a function, which only C calls
    ctypedef struct qk_fused:
        qk_fused_loop *loop
    ctypedef struct qk_program:
        qk_fused fused
    ctypedef int qk_value
    ctypedef struct qk_node:
        uint16_t opcode
        uint16_t inputs[QK_MOST_INPUTS]
        uint8_t slot
        bint is_float
        qk_type declared
        qk_range range
        double number
    ctypedef struct qk_graph:
        qk_job job
        qk_node *nodes
        int count
        bint is_full
        qk_program *program
    bint qk_is_constant(const qk_graph *, qk_value)
    qk_array *qk_array_of(const qk_graph *, qk_value)

cdef extern from "qkernels/rows.h" nogil:
    enum:
        QK_ROWS_SLOT
    ctypedef enum qk_row_op:
        QK_SUM, QK_MEAN, QK_MINIMUM, QK_MAXIMUM, QK_ABSMAX, QK_SOFTMAX, QK_RMS_NORM, QK_LAYER_NORM, QK_ROPE
    bint qk_is_reduction(qk_row_op)
    ctypedef struct qk_rows_job:
        qk_row_op op
        const qk_job *load
        const qk_array *plain_x
        const qk_job *store
        bint stores_plainly, keeps_axes, interleaved
        uint64_t reduced_axes
        double epsilon
        const float *gain
        const float *bias
        const qk_array *cos
        const qk_array *sin
        ptrdiff_t pairs

cdef extern from "qkernels/binary.h" nogil:
    ctypedef struct qk_named_loop:
        qk_fused_loop *loop
        const char *name
    ctypedef struct qk_fused_loops:
        const qk_named_loop *all

cdef extern from "qkernels/reduce.h" nogil:
    ctypedef enum qk_fit:
        QK_ASYMMETRIC, QK_SYMMETRIC, QK_POWER_OF_TWO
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
        bint (*fit_ranges)(const qk_extremes *, qk_type code, qk_range codes, qk_fit, float *scales,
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
    ctypedef struct qk_team  # a function, which only C calls
    int qk_threads_for(const qk_runtime *, double nanoseconds)

cdef extern from "qkernels/matmul.h" nogil:
    enum:
        QK_PRODUCT_SLOT, QK_SUMMABLE_K, QK_COLUMN_SUMS
    ctypedef enum qk_compute:
        QK_COMPUTE_F32, QK_COMPUTE_INT8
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
        bint has_columns, exact, wraps, only_copies
        const float *balance
        qk_compute compute
        int ndim
        ptrdiff_t x_group_size, x_scale_stride, long_bias_stride
        ptrdiff_t shape[QK_MAX_RANK]
        const qk_job *chain
    ctypedef struct qk_matmul_report:
        int threads
        const char *engine
        const char *source
        const char *reason
    bint qk_wants_column_sums(const qk_backend *, const qk_format *, qk_type x, bint has_zero_point)

cdef extern from "qkernels/conv.h" nogil:
    enum:
        QK_PIXEL_AXES
    ctypedef struct qk_window_axis:
        ptrdiff_t length, results, taps, stride, dilation, before
    ctypedef struct qk_filters:
        ptrdiff_t count, groups, channels
        const char *codes
        const int32_t *zero_points
        const float *scales
        const int64_t *sums
        int64_t largest_norm
        float largest_scale
        bint is_signed, fit_int8
    ctypedef struct qk_conv:
        qk_window_axis axes[QK_PIXEL_AXES]
        int image_axis
        qk_filters filters
        qk_array x, bias
        const int32_t *x_zero_points
        const float *x_scales
        bint varies_by_image, wraps, lowers
        int64_t largest_bias
        const qk_graph *graph
    ctypedef struct qk_conv_engine:
        const char *name
    ctypedef struct qk_filter_layout:
        const qk_conv_engine *engine
        int method
        ptrdiff_t fold, taps_per_run, bytes

cdef extern from "qkernels/attention.h" nogil:
    ctypedef struct qk_attention:
        qk_array q, k, v, mask, k_scale, v_scale, out
        ptrdiff_t heads, key_heads, queries, keys, width, value_width, window
        bint is_causal, may_lower
        float scale
    ctypedef struct qk_attention_report:
        int threads
        const char *kernel

cdef extern from "qkernels/core.h" nogil:
    ctypedef struct qk_core:
        int (*run)(const qk_runtime *, const qk_job *) noexcept nogil
        qk_prepared *(*prepare)(const qk_runtime *, const qk_job *) noexcept nogil
        ptrdiff_t (*prepared_bytes)(const qk_prepared *) noexcept nogil
        int (*run_prepared)(qk_prepared *, char **data) noexcept nogil
        void (*free_prepared)(qk_prepared *) noexcept nogil
        void (*graph_init)(qk_graph *) noexcept nogil
        void (*graph_release)(qk_graph *) noexcept nogil
        int (*graph_slot)(qk_graph *, const qk_array *) noexcept nogil
        qk_value (*graph_node)(qk_graph *, const qk_node *) noexcept nogil
        qk_value (*graph_array)(qk_graph *, const qk_array *) noexcept nogil
        qk_value (*graph_integer)(qk_graph *, int32_t) noexcept nogil
        qk_value (*graph_real)(qk_graph *, double) noexcept nogil
        qk_value (*graph_apply)(qk_graph *, qk_step, qk_value, qk_value operand) noexcept nogil
        qk_value (*graph_select)(qk_graph *, qk_value condition, qk_value chosen, qk_value other) noexcept nogil
        qk_value (*graph_rescale)(qk_graph *, qk_value, qk_fixed_rounding, qk_value multiplier, qk_value shift,
                                  qk_value zero_point) noexcept nogil
        qk_value (*graph_dequantize)(qk_graph *, qk_value, qk_value scale, qk_value zero_point) noexcept nogil
        qk_value (*graph_prepare_cast)(qk_graph *, qk_value, qk_type) noexcept nogil
        qk_value (*graph_convert)(qk_graph *, qk_value, qk_type, qk_value scale, qk_value zero_point) noexcept nogil
        qk_value (*graph_narrow)(qk_graph *, qk_value, qk_type) noexcept nogil
        void (*graph_store)(qk_graph *, int slot, qk_value) noexcept nogil
        const char *(*graph_compile)(qk_graph *, const qk_backend *) noexcept nogil
        void (*graph_only_converts)(qk_graph *, const qk_backend *, qk_value scale, qk_value zero_point,
                                    qk_code_rule) noexcept nogil
        qk_value (*graph_quantize)(qk_graph *, qk_value, qk_type, qk_value scale, qk_value zero_point,
                                   qk_code_rule) noexcept nogil
        bint (*graph_only_copies)(const qk_graph *, qk_value) noexcept nogil
        int (*run_rows)(const qk_runtime *, const qk_rows_job *) noexcept nogil
        qk_attention_report (*run_attention)(const qk_runtime *, const qk_attention *) noexcept nogil
        void (*lay_out)(qk_format *) noexcept nogil
        void (*move_field)(const qk_format *, char *matrix, qk_field_name, ptrdiff_t first_column, qk_plain,
                           bint inward) noexcept nogil
        qk_matmul_report (*run_matmul)(const qk_runtime *, const qk_matmul *) noexcept nogil
        qk_filter_layout (*lay_out_filters)(const qk_runtime *, const qk_conv *) noexcept nogil
        void (*write_lines)(const qk_filters *, const qk_filter_layout *, char *lines) noexcept nogil
        int (*run_conv)(const qk_runtime *, const qk_conv *, const qk_filter_layout *, const char *lines) noexcept nogil
        void (*borrow_team)(qk_team *) noexcept nogil
        const qk_step_info *steps
    const qk_core qk_the_core
