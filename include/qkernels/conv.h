// Convolution: a product whose rows are the windows of an image.
//
//     x -> a stage: a padded box of the image, in the engine's type -> tiles -> totals -> the chain -> result
//
// Each pixel is lowered once, into the stage, and the tiles read their windows from there. So no patch is ever stored.
#pragma once
#include "qkernels/graph.h"
#include "qkernels/matmul.h"

enum { QK_PIXEL_AXES = 4 };  // up to three spatial ones from the last to the first, and then the images

// The images, and any axis that is left over, have one tap.
typedef struct {
  ptrdiff_t length, results;
  ptrdiff_t taps, stride, dilation;
  ptrdiff_t before;  // the padding
} qk_window_axis;

// All arrays are dense, and have a value for each filter.
typedef struct {
  ptrdiff_t count, groups;
  ptrdiff_t channels;  // that one filter reads
  const char *codes;   // [filter][tap][channel]
  bool is_signed;
  const int32_t *zero_points;
  const float *scales;  // or NULL
  // Of the weights, which are the codes less their zero points.
  const int64_t *sums;
  int64_t largest_norm;  // a filter's sum of magnitudes
  float largest_scale;   // in magnitude
  bool fit_int8;
} qk_filters;

typedef struct {
  qk_window_axis axes[QK_PIXEL_AXES];
  int image_axis;
  qk_filters filters;
  qk_array x;
  // These have one value or, with `varies_by_image`, one for each image.
  const int32_t *x_zero_points;
  const float *x_scales;
  bool varies_by_image;
  bool wraps;            // an integer sum keeps its low 32 bits, and does not saturate
  bool lowers;           // x holds floats, which are to be divided by `x_scales` and rounded to int8
  qk_array bias;         // native int32, in the units of the sum; absent without data
  int64_t largest_bias;  // in magnitude
  // Its QK_PRODUCT_SLOT takes the sums as int32 or, times both scales, as float32.
  const qk_graph *graph;
} qk_conv;

// How a vector of results, which always runs along the filters, gets its inputs.
typedef enum {
  QK_DENSE_WINDOWS,  // all lanes share one input
  QK_NARROW_GROUPS,  // each lane picks the input of its group
  QK_DEPTHWISE,      // each lane has its own channel, and takes several taps at once
  QK_FEW_FILTERS,    // each filter sums a whole vector along its channels, and is reduced to a lane at the end
  QK_WINOGRAD,       // as dense windows, between two transforms
} qk_conv_method;

enum { QK_WINOGRAD_INPUTS = 6, QK_WINOGRAD_RESULTS = 4, QK_WINOGRAD_PLANES = 36 };
enum { QK_WINDOW_VECTORS = 4, QK_WINDOW_ROWS = 6 };

// Some positions by a block of filters. A step multiplies one lane's worth of each window by one line of weights.
typedef struct {
  const char *x;
  const ptrdiff_t *positions;  // from `x` to each window
  ptrdiff_t count;
  const ptrdiff_t *offsets;  // within a window: of each step or, depthwise, of each tap
  ptrdiff_t steps;
  const char *lines;
  // In narrow groups, a lane takes this lane of the vector at the offset, plus `first_lane` and the step's place in its
  // tap.
  const int32_t *selection;
  int first_lane, steps_per_tap;
  bool ends_in_lone_tap;  // depthwise
  // The next block's lines are fetched meanwhile, this many bytes a step.
  const char *next_lines;
  ptrdiff_t next_step;
  const int32_t *starts;  // are added to the sums
  const float *factors;   // unless NULL, the totals are floats, times these
  char *totals;
  ptrdiff_t totals_stride;
  // Unless NULL, the totals are the result itself, and get exactly `columns` codes.
  const qk_byte_store *codes;
  ptrdiff_t columns;
} qk_window_tile;

typedef void qk_window_kernel(const qk_window_tile *tile);

// From squares of pixels to planes, each with a row for every square, or back.
typedef struct {
  char *pixels;
  const ptrdiff_t *positions;  // of the squares
  ptrdiff_t count;
  ptrdiff_t pixel_stride, row_stride;
  ptrdiff_t vectors;  // of channels
  char *planes;
  ptrdiff_t square_stride, plane_stride;
  const int32_t *starts;  // on the way back, as for a tile
  const float *factors;
} qk_winograd_pass;

typedef struct qk_conv_engine {
  const char *name;
  qk_type type;  // of the stage. The weights have its size, and are signed
  int lanes;
  int most_vectors;
  float products_per_nanosecond;
  qk_window_kernel *dense[QK_WINDOW_VECTORS + 1];  // by their vectors
  qk_window_kernel *narrow, *depthwise, *one_filter, *few_filters;
  // Words only.
  void (*transform_inputs)(const qk_winograd_pass *pass);
  void (*transform_sums)(const qk_winograd_pass *pass);
} qk_conv_engine;

// The order in which the tiles read the weights. The first four members decide the rest, for given filters.
typedef struct {
  const qk_conv_engine *engine;
  qk_conv_method method;
  ptrdiff_t fold;          // depthwise, this many adjacent pixels count as the channels of one
  ptrdiff_t taps_per_run;  // that lie together in the stage
  // A window is some runs of adjacent values, and each run is padded to whole steps.
  int per_lane, per_step;  // values
  int line_vectors;        // for each vector of results
  ptrdiff_t runs, run_length, run_steps, steps;
  // The columns make sets, which read the same inputs. A set is padded to whole vectors, and cut into blocks.
  ptrdiff_t columns, sets, set_columns, set_vectors, set_blocks, block_vectors;
  ptrdiff_t set_groups;
  ptrdiff_t group_pitch;  // elements, in the stage
  ptrdiff_t bytes;
} qk_filter_layout;

qk_filter_layout qk_lay_out_filters(const qk_runtime *runtime, const qk_conv *conv);
void qk_write_lines(const qk_filters *filters, const qk_filter_layout *layout, char *lines);  // into zeros
// Returns the number of threads, or 0 if memory ran out.
int qk_run_conv(const qk_runtime *runtime, const qk_conv *conv, const qk_filter_layout *layout, const char *lines);
