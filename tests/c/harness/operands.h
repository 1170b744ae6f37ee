// The operands of an elementwise kernel: rows in guarded memory, laid out in any way that the driver may ask for.
#pragma once
#include "qkernels/job.h"

typedef struct {
  ptrdiff_t rows, cols;
} shape;

typedef enum {
  DENSE,       // rows that adjoin
  PITCHED,     // rows with gaps between them
  SHARED_ROW,  // one row for all
  PER_ROW,     // one element for each row
  CONSTANT,    // one element for all
} layout;

typedef struct {
  qk_stream stream;
  qk_type type;
  shape stored;  // 1 along an axis on which it is broadcast
  ptrdiff_t bytes;
  char *before;  // its memory as it was before the kernel ran
} operand;

// Mostly short rows, which are all edge, but also long rows and many rows, which have paths of their own.
shape random_shape(void);

layout random_full_layout(void);  // one with every element
layout random_layout(void);

// Its elements are random.
operand new_input(qk_type type, shape shape, layout layout);
// Sometimes it may be stored around the caches.
operand new_result(qk_type type, shape shape, layout layout);
// Sometimes it is `input` itself, if that can be.
operand new_result_or_in_place(qk_type type, shape shape, const operand *input);

char *element_at(const operand *operand, ptrdiff_t row, ptrdiff_t col);

// These replace an input's elements.
void fill_between(operand *input, int64_t lowest, int64_t highest);
void fill_with_scales(operand *input);
// Some of them, by the values nearest to where their quotients are ties.
void plant_ties(operand *input, const operand *scales);

// Operand 0 is the result. Fails the trial if the kernel changes an input, or a gap in the result.
void run_elementwise(qk_kernel *kernel, qk_context context, operand *operands, int count, shape shape);
// For a reduction: calls the kernel and no more.
void run_on_streams(qk_kernel *kernel, qk_context context, const qk_stream *streams, int count, shape shape);

// As they were before `run_elementwise`.
const char *element_before(const operand *operand, ptrdiff_t row, ptrdiff_t col);
double value_before(const operand *operand, ptrdiff_t row, ptrdiff_t col);

// Fails the trial, and shows that element of each operand.
void fail_at(const operand *operands, int count, ptrdiff_t row, ptrdiff_t col, double want);
// Does so unless the result holds `want` there.
void expect_at(const operand *operands, int count, ptrdiff_t row, ptrdiff_t col, double want);
