// The tuning record for a CPU: defaults, the detected cache sizes, and a short table of exceptions.
#include "qkernels/runtime.h"

enum { KB = 1 << 10, MB = 1 << 20 };

// Measured on Zen 5. The cache sizes stand in for those that cannot be detected.
static const qk_tuning DEFAULTS = {
    .l1_bytes = 32 * KB,
    .l2_bytes = 1 * MB,
    .l3_bytes = 32 * MB,
    .prefetch_bytes = 6 * KB,
    .relay_bytes = 0,
    .shortest_streamed_bytes = 16 * KB,
    .thread_nanoseconds = 1200,
    .task_nanoseconds = 20000,
    .staging_nanoseconds = 0.012f,
    .row_nanoseconds = 0.75f,
    .packing_nanoseconds = 1.5f,
    .weight_bytes_per_nanosecond = 60,
    .block_rows = 216,
    .strip_columns = 1024,
    .lowered_bytes = 4 * MB,
    .weight_prefetch_bytes = 8 * KB,
};

// A larger last-level cache is spread over many cores, which each use only a part of it.
enum { MOST_USABLE_L3 = 32 * MB };

enum { ZEN_3_AND_4 = 25, ZEN_5 = 26 };

static const struct {
  int family;
  int prefetch_bytes;
  int relay_bytes;
  int weight_prefetch_bytes;
} BY_X86_FAMILY[] = {
    {.family = ZEN_3_AND_4, .prefetch_bytes = 384, .relay_bytes = 1152, .weight_prefetch_bytes = 2 * KB},
    {.family = ZEN_5, .prefetch_bytes = 6 * KB, .relay_bytes = 0, .weight_prefetch_bytes = 8 * KB},
};

static int x86_family(const qk_cpu_report *cpu) {
  const int base = cpu->leaf1_eax >> 8 & 0xf;
  const int extension = cpu->leaf1_eax >> 20 & 0xff;
  return base + extension;
}

qk_tuning qk_tune(const qk_cpu_report *cpu) {
  qk_tuning tuning = DEFAULTS;
  if (cpu->l1_bytes) tuning.l1_bytes = cpu->l1_bytes;
  if (cpu->l2_bytes) tuning.l2_bytes = cpu->l2_bytes;
  if (cpu->l3_bytes) tuning.l3_bytes = QK_MIN(cpu->l3_bytes, MOST_USABLE_L3);
  for (size_t row = 0; row < sizeof BY_X86_FAMILY / sizeof *BY_X86_FAMILY; row++) {
    if (BY_X86_FAMILY[row].family != x86_family(cpu)) continue;
    tuning.prefetch_bytes = BY_X86_FAMILY[row].prefetch_bytes;
    tuning.relay_bytes = BY_X86_FAMILY[row].relay_bytes;
    tuning.weight_prefetch_bytes = BY_X86_FAMILY[row].weight_prefetch_bytes;
  }
  return tuning;
}
