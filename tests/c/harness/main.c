// Checks each vocabulary, and each kernel of each back end, that this CPU can run.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "check.h"
#include "families/families.h"
#include "vocabulary/vocabularies.h"

static const char USAGE[] =
    "usage: check_kernels [--bench] [--seed NUMBER] [PATTERN]\n"
    "PATTERN is a regular expression, to find in names such as avx2/qmul/add.\n";

static bool parse_options(int argc, char **argv, check_options *options) {
  for (int i = 1; i < argc; i++) {
    if (strcmp(argv[i], "--bench") == 0) {
      options->benchmarks = true;
    } else if (strcmp(argv[i], "--seed") == 0 && i + 1 < argc) {
      const char *number = argv[++i];
      char *end;
      options->seed = strtoull(number, &end, 10);
      if (end == number || *end) return false;
    } else if (argv[i][0] != '-' && !options->pattern) {
      options->pattern = argv[i];
    } else {
      return false;
    }
  }
  if (!options->pattern) options->pattern = ".";
  return true;
}

static bool can_run(uint32_t needed) {
  const qk_cpu_report cpu = qk_read_cpu();
  return (qk_cpu_features(&cpu) & needed) == needed;
}

static void check_vocabularies(void) {
  for (int i = 0; i < COUNT_OF(VOCABULARIES); i++) {
    if (!can_run(VOCABULARIES[i].features)) continue;
    start_family(VOCABULARIES[i].name, "vocabulary");
    VOCABULARIES[i].check();
    end_family();
  }
}

static void check_backends(void) {
  const char *last_name = "";
  for (const qk_backend *backend = qk_backends; backend->name; backend++) {
    const bool is_lesser_row = strcmp(backend->name, last_name) == 0;  // which the library would not use either
    if (is_lesser_row || !can_run(backend->features)) continue;
    last_name = backend->name;
    for (int i = 0; i < COUNT_OF(FAMILIES); i++) {
      start_family(backend->name, FAMILIES[i].name);
      FAMILIES[i].check(backend);
      end_family();
    }
  }
}

int main(int argc, char **argv) {
  enum { WRONG_USAGE = 2 };
  check_options options = {0};
  if (!parse_options(argc, argv, &options) || !start_checks(options)) {
    fputs(USAGE, stderr);
    return WRONG_USAGE;
  }
  check_vocabularies();
  check_backends();
  return end_checks() ? EXIT_SUCCESS : EXIT_FAILURE;
}
