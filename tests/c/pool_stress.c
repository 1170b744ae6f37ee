// For ThreadSanitizer: several callers share the pool, with changing thread counts and pauses that let it sleep.
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "qkernels/runtime.h"

enum { CALLERS = 3, ROUNDS = 4000, TASKS = 37, MOST_THREADS = 6 };

// Plain fields, so that any two tasks that wrongly share one are a data race.
typedef struct {
  int runs[TASKS], by_worker[MOST_THREADS];
} tally;

static void count(void *context, ptrdiff_t index, int worker) {
  tally *t = context;
  t->runs[index]++;
  t->by_worker[worker]++;
  if (index == 3) usleep(20);  // lets the others take a share
}

static void *call_repeatedly(void *helped) {
  for (int round = 0; round < ROUNDS; round++) {
    tally t = {0};
    const int threads = 1 + round % MOST_THREADS;
    qk_parallel(count, &t, TASKS, threads, round % 2 * 1e6);
    for (int i = 0; i < TASKS; i++) assert(t.runs[i] == 1);
    for (int i = threads; i < MOST_THREADS; i++) assert(!t.by_worker[i]);
    *(int *)helped += t.by_worker[0] < TASKS;
    if (round % 100 == 0) usleep(1000);
  }
  return NULL;
}

int main(void) {
  pthread_t callers[CALLERS];
  int helped[CALLERS] = {0}, total = 0;
  for (int i = 0; i < CALLERS; i++) pthread_create(&callers[i], NULL, call_repeatedly, &helped[i]);
  for (int i = 0; i < CALLERS; i++) {
    pthread_join(callers[i], NULL);
    total += helped[i];
  }
  printf("the pool helped in %d of %d calls\n", total, CALLERS * ROUNDS);
  return !total;
}
