// Every number that depends on the machine. None of them changes a result.
#pragma once
#include "qkernels/array.h"

typedef struct {
  // The caches that one thread can count on.
  ptrdiff_t l1_bytes;
  ptrdiff_t l2_bytes;
  ptrdiff_t l3_bytes;

  // Memory.
  int prefetch_bytes;  // how far ahead of a run its input is fetched
  int relay_bytes;     // unless 0, a further prefetch reaches this much beyond that, into the second-level cache
  // The ends of a run need ordinary stores, and a cache line that gets both kinds is up to five times slower.
  ptrdiff_t shortest_streamed_bytes;

  // Threads.
  float thread_nanoseconds;  // a smaller share of work costs more to hand over than to do
  float task_nanoseconds;    // a thread's share is cut into tasks of about this long, so that others can help

  // The costs between which the elementwise planner chooses.
  float staging_nanoseconds;  // to copy a byte through a buffer
  float row_nanoseconds;      // for a fused loop to start a row
  float packing_nanoseconds;  // for it to narrow and store a lone vector

  // Matmul.
  float weight_bytes_per_nanosecond;  // at which one thread reads weights
  ptrdiff_t block_rows;               // enough rows to make unpacking the weights a small share of the work
  ptrdiff_t strip_columns;            // enough columns to make starting the chain a small share
  ptrdiff_t lowered_bytes;            // of activations that a thread holds, as far as K allows
  int weight_prefetch_bytes;
} qk_tuning;

// A job that moves more than this finds little of its input in the last-level cache, which others share.
QK_INLINE ptrdiff_t qk_crowding_bytes(const qk_tuning *tuning) { return tuning->l3_bytes / 16 * 7; }

// A job that moves more than this pushes its own result out of that cache.
QK_INLINE ptrdiff_t qk_overflowing_bytes(const qk_tuning *tuning) { return tuning->l3_bytes / 4 * 3; }
