// Runs checks, times them, and keeps the score.
#include "check.h"

#include <inttypes.h>
#include <math.h>
#include <regex.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "buffers.h"
#include "random.h"

enum { LONGEST_TEXT = 1024 };

typedef struct {
  int passed, failed;
} score;

static check_options options;
static regex_t pattern;
static score total;

static struct {
  char name[LONGEST_TEXT];  // with its back end
  score score;
} family;

static struct {
  char name[2 * LONGEST_TEXT];  // with its family
  char description[LONGEST_TEXT];
  int trial;
  bool is_timing;
  bool has_failed;
} current;

int trial_number(void) { return current.trial; }
bool is_timing(void) { return current.is_timing; }

void describe(const char *format, ...) {
  const size_t used = strlen(current.description);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(current.description + used, sizeof current.description - used, format, arguments);
  va_end(arguments);
}

void fail(const char *format, ...) {
  if (current.has_failed) return;
  current.has_failed = true;
  printf("FAILED %s\n  seed %" PRIu64 ", trial %d: %s\n  ", current.name, options.seed, current.trial,
         current.description);
  va_list arguments;
  va_start(arguments, format);
  vprintf(format, arguments);
  va_end(arguments);
  printf("\n");
}

static double nanoseconds_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e9 + now.tv_nsec;
}

void call_kernel(void (*call)(const void *arguments), const void *arguments, ptrdiff_t elements) {
  enum { ROUNDS = 30, CALLS_PER_ROUND = 100 };
  call(arguments);
  if (!current.is_timing) return;
  double fastest = INFINITY;  // interruptions only ever add time
  for (int round = 0; round < ROUNDS; round++) {
    const double start = nanoseconds_now();
    for (int i = 0; i < CALLS_PER_ROUND; i++) call(arguments);
    fastest = fmin(fastest, nanoseconds_now() - start);
  }
  printf("%9.4f ns per element  %s\n", fastest / CALLS_PER_ROUND / elements, current.name);
}

static void run_trial(trial_function *trial, const void *subject) {
  current.description[0] = '\0';
  trial(subject);
  release_buffers();
}

void check(trial_function *trial, const void *subject, int trials, const char *name, ...) {
  char own_name[LONGEST_TEXT];
  va_list arguments;
  va_start(arguments, name);
  vsnprintf(own_name, sizeof own_name, name, arguments);
  va_end(arguments);
  snprintf(current.name, sizeof current.name, "%s/%s", family.name, own_name);
  if (regexec(&pattern, current.name, 0, NULL, 0) == REG_NOMATCH) return;

  seed_random(options.seed, current.name);
  current.has_failed = false;
  for (current.trial = 0; current.trial < trials && !current.has_failed; current.trial++) run_trial(trial, subject);
  if (options.benchmarks && !current.has_failed) {
    current.is_timing = true;
    run_trial(trial, subject);
    current.is_timing = false;
  }
  family.score.passed += !current.has_failed;
  family.score.failed += current.has_failed;
}

static struct sigaction earlier_actions[NSIG];

// The instruction then faults again, so that a sanitizer or a debugger still sees it.
static void report_crash(int signal_number) {
  const char *const parts[] = {"CRASHED ", current.name, "\n  ", current.description, "\n"};
  for (int i = 0; i < COUNT_OF(parts); i++)
    if (write(STDOUT_FILENO, parts[i], strlen(parts[i])) < 0) break;
  sigaction(signal_number, &earlier_actions[signal_number], NULL);
}

bool start_checks(check_options chosen) {
  options = chosen;
  setvbuf(stdout, NULL, _IOLBF, 0);  // so that a crash loses no line
  const int faults[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE};
  const struct sigaction action = {.sa_handler = report_crash};
  for (int i = 0; i < COUNT_OF(faults); i++) sigaction(faults[i], &action, &earlier_actions[faults[i]]);
  return regcomp(&pattern, options.pattern, REG_EXTENDED | REG_NOSUB) == 0;
}

void start_family(const char *backend, const char *name) {
  snprintf(family.name, sizeof family.name, "%s/%s", backend, name);
  family.score = (score){0};
}

void end_family(void) {
  const int count = family.score.passed + family.score.failed;
  if (count)
    printf("%-24s %s, %d of %d\n", family.name, family.score.failed ? "FAILED" : "ok", family.score.passed, count);
  total.passed += family.score.passed;
  total.failed += family.score.failed;
}

bool end_checks(void) {
  regfree(&pattern);
  printf("%d passed, %d failed\n", total.passed, total.failed);
  return total.passed && !total.failed;
}
