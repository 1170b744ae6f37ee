#include "buffers.h"

#include <assert.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "check.h"
#include "random.h"

enum {
  MOST_BUFFERS = 32,
  REGION_BYTES = 4 << 20,
  MARGIN_BYTES = 256,  // of canaries
  CANARY = 0xa5,
};

// Regions are mapped once and then reused, since mapping is slow under an emulator.
typedef struct {
  char *region;
  char *start, *end;
} buffer;

static buffer buffers[MOST_BUFFERS];
static int buffers_in_use;

static char *map_between_guard_pages(void) {
  const long page = sysconf(_SC_PAGESIZE);
  char *mapped = mmap(NULL, REGION_BYTES + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  assert(mapped != MAP_FAILED);
  const int error = mprotect(mapped + page, REGION_BYTES, PROT_READ | PROT_WRITE);
  assert(!error);
  return mapped + page;
}

static char *first_canary(const buffer *b) { return b->start - QK_MIN(MARGIN_BYTES, b->start - b->region); }
static char *end_of_canaries(const buffer *b) {
  return b->end + QK_MIN(MARGIN_BYTES, b->region + REGION_BYTES - b->end);
}

static ptrdiff_t choose_offset(ptrdiff_t bytes) {
  // Buffers that start at the same place in a page would slow each other down.
  if (is_timing()) return buffers_in_use * 5 * QK_LINE;
  const ptrdiff_t gap = one_in(3) ? random_between(1, QK_LINE - 1) : 0;
  return one_in(2) ? gap : REGION_BYTES - bytes - gap;
}

void *guarded(ptrdiff_t bytes, int alignment) {
  assert(buffers_in_use < MOST_BUFFERS && bytes <= REGION_BYTES / 2);
  buffer *b = &buffers[buffers_in_use++];
  if (!b->region) b->region = map_between_guard_pages();
  b->start = b->region + choose_offset(bytes) / alignment * alignment;
  b->end = b->start + bytes;
  memset(first_canary(b), CANARY, end_of_canaries(b) - first_canary(b));
  return b->start;
}

void *copy_of(const void *original, ptrdiff_t bytes) { return memcpy(guarded(bytes, QK_LINE), original, bytes); }

static void check_canaries(const buffer *b, const char *from, const char *to) {
  for (const char *at = from; at < to; at++)
    if ((uint8_t)*at != CANARY) return fail("wrote byte %td of a buffer of %td", at - b->start, b->end - b->start);
}

void release_buffers(void) {
  for (const buffer *b = buffers; b < buffers + buffers_in_use; b++) {
    check_canaries(b, first_canary(b), b->start);
    check_canaries(b, b->end, end_of_canaries(b));
  }
  buffers_in_use = 0;
}
