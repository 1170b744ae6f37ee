// Loops that do nothing but move memory or multiply. limits.py compiles them for the CPU that it runs on.
#if defined(__AVX512BW__)
#include "qkernels/simd/avx512.h"
#elif defined(__AVX2__)
#include "qkernels/simd/avx2.h"
#elif defined(__aarch64__)
#include "qkernels/simd/neon.h"
#else
#include "qkernels/simd/scalar.h"
#endif

// Each loop takes `bytes`, a multiple of 4096, in one of these ways, and repeats that. It returns false, at once, for a
// way that it does not have. A relay prefetches through the second-level cache.
enum { CACHED, STREAMED, PREFETCHED, RELAYED, BY_LIBC };

QK_INLINE void prefetch(const char *line, int way, int ahead) {
  if (way == RELAYED) __builtin_prefetch(line + 1536, 0, 2);
  if (way == RELAYED || way == PREFETCHED) __builtin_prefetch(line + (way == RELAYED ? 384 : ahead));
}

QK_INLINE vi32 read_streams(const char *from, long bytes, int streams, int way) {
  vi32 seen[4] = {0};
  const long length = bytes / streams,
             skew = length < 65536 ? 0 : 5 * QK_LINE;  // keeps streams in different cache sets
  for (long at = 0; at < length; at += 4 * VBYTES)
    for (int s = 0; s < streams; s++) {
      const char *block = from + s * (length + skew) + at;
      QK_UNROLL for (int i = 0; i < 4; i++) {
        if (i * VBYTES % QK_LINE == 0) prefetch(block + i * VBYTES, way, 1536);
        seen[i] ^= v_load(block + i * VBYTES);
      }
    }
  return seen[0] ^ seen[1] ^ seen[2] ^ seen[3];
}

bool read_memory(char *memory, long bytes, int way, long repeats) {
  if (way > RELAYED) return false;
  while (repeats--)
    v_store(memory, way == CACHED       ? read_streams(memory, bytes, 1, CACHED)
                    : way == STREAMED   ? read_streams(memory, bytes, 4, STREAMED)
                    : way == PREFETCHED ? read_streams(memory, bytes, 4, PREFETCHED)
                                        : read_streams(memory, bytes, 8, RELAYED));
  return true;
}

// A block reads `reads` lines and writes `writes`; unless CACHED, around the caches.
QK_INLINE void move_blocks(char *to, const char *from, long blocks, int way, int reads, int writes) {
  QK_UNROLL_4 for (long block = 0; block < blocks; block++) {
    vi32 seen = v_int(1);
    QK_UNROLL for (int at = 0, size = reads * QK_LINE; at < size; at += VBYTES) {
      if (at % QK_LINE == 0) prefetch(from + at, way, 6144);
      seen += v_load(from + at);
    }
    QK_UNROLL for (int at = 0, size = writes * QK_LINE; at < size; at += VBYTES) way ? v_stream(to + at, seen)
                                                                                     : v_store(to + at, seen);
    from += reads * QK_LINE;
    to += writes * QK_LINE;
  }
}

QK_INLINE void mix(char *from, long bytes, int way, int reads, int writes) {
  const long blocks = bytes / QK_LINE / (reads + writes);
  char *to = from + blocks * reads * QK_LINE + 5 * QK_LINE;
  if (way == BY_LIBC) return (void)(reads ? memcpy(to, from, bytes / 2) : memset(to, 1, bytes));
  if (way == STREAMED) return move_blocks(to, from, blocks, STREAMED, reads, writes);
  if (way == PREFETCHED) return move_blocks(to, from, blocks, PREFETCHED, reads, writes);
  if (way == RELAYED) return move_blocks(to, from, blocks, RELAYED, reads, writes);
  move_blocks(to, from, blocks, CACHED, reads, writes);
}

#define MIX(name, reads, writes) \
  bool name##_memory(char *memory, long bytes, int way, long repeats) { \
    if (reads ? way == BY_LIBC && reads != writes : way == PREFETCHED || way == RELAYED) return false; \
    for (; repeats--; v_fence()) mix(memory, bytes, way, reads, writes); \
    return true; \
  }
MIX(mix_4_1, 4, 1)
MIX(mix_2_1, 2, 1)
MIX(copy, 1, 1)
MIX(mix_1_4, 1, 4)
MIX(write, 0, 1)

#ifdef __aarch64__
#define REGISTER "+w"
#else
#define REGISTER "+v"
#endif

// Each returns the number of products that it made. The operands are random, as real ones are, since that costs power.
#define PEAK(name, type, per_lane, product) \
  long name(char *memory, long repeats) { \
    type sum[SUMS]; \
    const vi32 a = v_load(memory), b = v_load(memory + VBYTES); \
    QK_UNROLL for (int i = 0; i < SUMS; i++) sum[i] = (type)v_load(memory + i * VBYTES); \
    for (long r = 0; r < repeats; r++) QK_UNROLL for (int i = 0; i < SUMS; i++) { \
        sum[i] = (type)product; \
        __asm__ volatile("" : REGISTER(sum[i])); \
      } \
    QK_UNROLL for (int i = 0; i < SUMS; i++) __asm__ volatile("" : REGISTER(sum[i])); \
    QK_UNROLL for (int i = 0; i < SUMS; i++) v_store(memory + (SUMS + i) * VBYTES, (vi32)sum[i]); \
    return repeats * SUMS * LANES * per_lane; \
  }
enum { SUMS = VBYTES == 32 ? 12 : 16 };

PEAK(peak_f32, vf32, 1, v_fma((vf32)a, (vf32)b, sum[i]))
#if defined(__AVX512BF16__)
PEAK(peak_bf16, __m512, 2, _mm512_dpbf16_ps(sum[i], (__m512bh)a, (__m512bh)b))
#endif
#if defined(__AVX512VNNI__)
PEAK(peak_int8, vi32, 4, _mm512_dpbusd_epi32((native)sum[i], (native)a, (native)b))
#elif defined(__AVXVNNI__)
PEAK(peak_int8, vi32, 4, _mm256_dpbusd_avx_epi32((native)sum[i], (native)a, (native)b))
#elif defined(__AVX2__)  // the fastest way, which saturates on codes of 8 bits
QK_INLINE vi32 unknown(vi32 v) {  // so that no product is left out as a repetition
  PIN(v);
  return v;
}
PEAK(peak_int8, vi32, 4, (sum[i] + MM2(madd_epi16, MM2(maddubs_epi16, unknown(a), b), b)))
#elif defined(__ARM_FEATURE_DOTPROD)
PEAK(peak_int8, vi32, 4, vdotq_s32(sum[i], (int8x16_t)a, (int8x16_t)b))
#endif
