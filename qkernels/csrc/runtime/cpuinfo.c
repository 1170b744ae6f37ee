// Reads what the CPU offers and, separately so that it can be tested, decides what is safe to use.
#include <stdio.h>

#include "qkernels/runtime.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#define X(name) #name,
const char *const qk_feature_names[QK_FEATURE_COUNT] = {QK_FEATURES(X)};
#undef X

enum { OSXSAVE = 27, AVX = 28 };                             // bits of CPUID leaf 1, ECX
enum { YMM_STATE = 0x06, ZMM_STATE = 0xe6 };                 // masks of XCR0: the registers that the OS saves
enum { ASIMD = 1, ASIMDRDM = 12, ASIMDDP = 20, I8MM = 13 };  // bits of Linux's HWCAP, and the last of HWCAP2

static bool bit(uint64_t word, int index) { return word >> index & 1; }

#if defined(__APPLE__)
// 0 if the system has no such value. A narrower value fills the low bytes.
static uint64_t system_value(const char *name) {
  uint64_t value = 0;
  size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, NULL, 0) == 0 ? value : 0;
}

static uint64_t is_set(const char *name) { return system_value(name) != 0; }
#endif

#if defined(__x86_64__) && defined(__APPLE__)
static uint32_t darwin_release(void) {
  char text[64] = "";
  size_t size = sizeof text - 1;
  unsigned major = 0, minor = 0;
  if (sysctlbyname("kern.osrelease", text, &size, NULL, 0) == 0) sscanf(text, "%u.%u", &major, &minor);
  return 100 * major + minor;
}
#endif

// Where a level has a cache for instructions too, that comes after the one for data.
__attribute__((unused)) static void note_cache(qk_cpu_report *report, unsigned level, ptrdiff_t bytes) {
  if (level == 1 && !report->l1_bytes) report->l1_bytes = bytes;
  if (level == 2 && !report->l2_bytes) report->l2_bytes = bytes;
  if (level == 3 && !report->l3_bytes) report->l3_bytes = bytes;
}

enum { MOST_CACHES = 8 };

#if defined(__x86_64__)
// Intel and AMD list their caches in the same form, but in different leaves.
static void read_caches(qk_cpu_report *report) {
  const unsigned leaves[] = {4, 0x8000001d};
  for (int leaf = 0; leaf < 2; leaf++) {
    for (unsigned index = 0; index < MOST_CACHES; index++) {
      unsigned eax = 0, ebx, ecx, edx;
      __get_cpuid_count(leaves[leaf], index, &eax, &ebx, &ecx, &edx);
      const bool list_has_ended = (eax & 0x1f) == 0;
      if (list_has_ended) break;
      const ptrdiff_t ways = (ebx >> 22) + 1;
      const ptrdiff_t partitions = (ebx >> 12 & 0x3ff) + 1;
      const ptrdiff_t line_bytes = (ebx & 0xfff) + 1;
      const ptrdiff_t sets = (ptrdiff_t)ecx + 1;
      note_cache(report, eax >> 5 & 7, ways * partitions * line_bytes * sets);
    }
  }
}
#elif defined(__APPLE__)
static void read_caches(qk_cpu_report *report) {
  report->l1_bytes = (ptrdiff_t)system_value("hw.l1dcachesize");
  report->l2_bytes = (ptrdiff_t)system_value("hw.l2cachesize");
}
#else
// Linux's. Where the file is missing, this gives 0.
static unsigned cache_number(int index, const char *name) {
  char path[80];
  snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu0/cache/index%d/%s", index, name);
  FILE *file = fopen(path, "r");
  if (!file) return 0;
  unsigned number;
  if (fscanf(file, "%u", &number) != 1) number = 0;
  fclose(file);
  return number;
}

static void read_caches(qk_cpu_report *report) {
  for (int index = 0; index < MOST_CACHES; index++) {
    const ptrdiff_t kilobytes = cache_number(index, "size");
    note_cache(report, cache_number(index, "level"), kilobytes << 10);
  }
}
#endif

qk_cpu_report qk_read_cpu(void) {
  qk_cpu_report report = {0};
  read_caches(&report);
#if defined(__x86_64__)
  unsigned last_subleaf = 0, unused;
  __get_cpuid(1, &report.leaf1_eax, &unused, &report.leaf1_ecx, &unused);
  __get_cpuid_count(7, 0, &last_subleaf, &report.leaf7_ebx, &report.leaf7_ecx, &unused);
  if (last_subleaf >= 1) __get_cpuid_count(7, 1, &report.leaf7_1_eax, &unused, &unused, &unused);
  if (bit(report.leaf1_ecx, OSXSAVE)) __asm__ volatile("xgetbv" : "=a"(report.xcr0), "=d"(unused) : "c"(0));
#if defined(__APPLE__)
  report.darwin_release = darwin_release();
  report.darwin_avx512 = (uint32_t)is_set("hw.optional.avx512f");
#endif
#elif defined(__aarch64__) && defined(__APPLE__)
  report.hwcap = 1 << ASIMD | 1 << ASIMDRDM | is_set("hw.optional.arm.FEAT_DotProd") << ASIMDDP;
  report.hwcap2 = is_set("hw.optional.arm.FEAT_I8MM") << I8MM;
#elif defined(__aarch64__) && defined(__linux__)
  report.hwcap = getauxval(AT_HWCAP);
  report.hwcap2 = getauxval(AT_HWCAP2);
#elif defined(__aarch64__)
  report.hwcap = 1 << ASIMD;
#endif
  return report;
}

// macOS starts to save a thread's AVX-512 registers at their first use, and until then XCR0 hides them.
// Before Darwin 21.3, a signal could corrupt the mask registers.
static bool saves_zmm(const qk_cpu_report *cpu) {
  enum { FIRST_SAFE_DARWIN = 2103 };
  if (cpu->darwin_release) return cpu->darwin_avx512 && cpu->darwin_release >= FIRST_SAFE_DARWIN;
  return (cpu->xcr0 & ZMM_STATE) == ZMM_STATE;
}

uint32_t qk_cpu_features(const qk_cpu_report *cpu) {
  const bool ymm = bit(cpu->leaf1_ecx, OSXSAVE) && bit(cpu->leaf1_ecx, AVX) && (cpu->xcr0 & YMM_STATE) == YMM_STATE;
  const bool zmm = ymm && saves_zmm(cpu);
  const bool armv8_1 = bit(cpu->hwcap, ASIMDRDM);  // the dot-product files are compiled for a later version than 8.0
  const bool present[QK_FEATURE_COUNT] = {
      [QK_FEATURE_avx2] = ymm && bit(cpu->leaf7_ebx, 5),
      [QK_FEATURE_fma] = ymm && bit(cpu->leaf1_ecx, 12),
      [QK_FEATURE_f16c] = ymm && bit(cpu->leaf1_ecx, 29),
      [QK_FEATURE_avx_vnni] = ymm && bit(cpu->leaf7_1_eax, 4),
      [QK_FEATURE_avx512f] = zmm && bit(cpu->leaf7_ebx, 16),
      [QK_FEATURE_avx512dq] = zmm && bit(cpu->leaf7_ebx, 17),
      [QK_FEATURE_avx512bw] = zmm && bit(cpu->leaf7_ebx, 30),
      [QK_FEATURE_avx512vl] = zmm && bit(cpu->leaf7_ebx, 31),
      [QK_FEATURE_avx512_vnni] = zmm && bit(cpu->leaf7_ecx, 11),
      [QK_FEATURE_avx512_bf16] = zmm && bit(cpu->leaf7_1_eax, 5),
      [QK_FEATURE_avx512vbmi] = zmm && bit(cpu->leaf7_ecx, 1),
      [QK_FEATURE_neon] = bit(cpu->hwcap, ASIMD),
      [QK_FEATURE_dotprod] = armv8_1 && bit(cpu->hwcap, ASIMDDP),
      [QK_FEATURE_i8mm] = armv8_1 && bit(cpu->hwcap2, I8MM),
  };
  uint32_t features = 0;
  for (int i = 0; i < QK_FEATURE_COUNT; i++) features |= (uint32_t)present[i] << i;
  return features;
}
