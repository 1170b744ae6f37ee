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

QK_INLINE vi32 read_streams(const char *from, long bytes, int streams, int ahead) {
  vi32 seen[4] = {0};
  const long length = bytes / streams,
             skew = length < 65536 ? 0 : 5 * QK_LINE;  // keeps streams in different cache sets
  for (long at = 0; at < length; at += 4 * VBYTES)
    for (int s = 0; s < streams; s++) {
      const char *block = from + s * (length + skew) + at;
      QK_UNROLL for (int i = 0; i < 4; i++) {
        if (ahead && i * VBYTES % QK_LINE == 0) __builtin_prefetch(block + i * VBYTES + ahead);
        seen[i] ^= v_load(block + i * VBYTES);
      }
    }
  return seen[0] ^ seen[1] ^ seen[2] ^ seen[3];
}

// Each takes `bytes`, a multiple of 4096, in one of three ways, and repeats that.
void read_memory(char *memory, long bytes, int way, long repeats) {
  while (repeats--)
    v_store(memory, way == 0 ? read_streams(memory, bytes, 1, 0) : read_streams(memory, bytes, 4 * way, 1536));
}

void copy_memory(char *memory, long bytes, int way, long repeats) {
  for (char *to = memory + bytes / 2; repeats--; v_fence()) {
    if (way == 0) QK_UNROLL_4 for (long at = 0; at < bytes / 2; at += VBYTES) v_store(to + at, v_load(memory + at) + 1);
    if (way == 1) QK_UNROLL_4 for (long at = 0; at < bytes / 2; at += VBYTES) v_stream(to + at, v_load(memory + at));
    if (way == 2) memcpy(to, memory, bytes / 2);
  }
}

void write_memory(char *memory, long bytes, int way, long repeats) {
  for (; repeats--; v_fence()) {
    if (way == 0) QK_UNROLL_4 for (long at = 0; at < bytes; at += VBYTES) v_store(memory + at, v_int((int)repeats));
    if (way == 1) QK_UNROLL_4 for (long at = 0; at < bytes; at += VBYTES) v_stream(memory + at, v_int(1));
    if (way == 2) memset(memory, (int)repeats, bytes);
  }
}

// Reads `reads` lines for each `writes` that it writes.
QK_INLINE void mix(char *memory, long bytes, int way, int reads, int writes) {
  const long blocks = bytes / QK_LINE / (reads + writes);
  char *to = memory + blocks * reads * QK_LINE + 5 * QK_LINE;
  for (long block = 0; block < blocks; block++, memory += reads * QK_LINE, to += writes * QK_LINE) {
    vi32 seen = v_int(1);
    QK_UNROLL for (int at = 0, end = reads * QK_LINE; at < end; at += VBYTES) {
      if (way == 2 && at % QK_LINE == 0) __builtin_prefetch(memory + at + 6144);
      seen += v_load(memory + at);
    }
    QK_UNROLL for (int at = 0, end = writes * QK_LINE; at < end; at += VBYTES) way ? v_stream(to + at, seen)
                                                                                   : v_store(to + at, seen);
  }
}

#define MIX(reads, writes) \
  void mix_##reads##_##writes##_memory(char *memory, long bytes, int way, long repeats) { \
    for (; repeats--; v_fence()) \
      way == 0 ? mix(memory, bytes, 0, reads, writes) \
      : way == 1 ? mix(memory, bytes, 1, reads, writes) : mix(memory, bytes, 2, reads, writes); \
  }
MIX(4, 1)
MIX(2, 1)
MIX(1, 4)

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
#elif defined(__ARM_FEATURE_DOTPROD)
PEAK(peak_int8, vi32, 4, vdotq_s32(sum[i], (int8x16_t)a, (int8x16_t)b))
#endif
