// The few things that the pool needs from the OS.
#pragma once
#include "qkernels/array.h"

static void work_forever(int worker);

#ifdef _WIN32
#include <windows.h>

typedef struct {
  SRWLOCK lock;
  CONDITION_VARIABLE changed;
} gate;
#define GATE_INITIALIZER {SRWLOCK_INIT, CONDITION_VARIABLE_INIT}

static void lock(gate *g) { AcquireSRWLockExclusive(&g->lock); }
static void unlock(gate *g) { ReleaseSRWLockExclusive(&g->lock); }
static void wait_at(gate *g) { SleepConditionVariableSRW(&g->changed, &g->lock, INFINITE, 0); }
static void wake_all(gate *g) { WakeAllConditionVariable(&g->changed); }
static void yield(void) { SwitchToThread(); }
static void after_fork(void (*in_child)(void)) {}

static int64_t nanoseconds_now(void) {
  LARGE_INTEGER ticks, per_second;
  QueryPerformanceCounter(&ticks);
  QueryPerformanceFrequency(&per_second);
  return (int64_t)(1e9 * ticks.QuadPart / per_second.QuadPart);
}

static DWORD WINAPI thread_main(void *worker) {
  work_forever((int)(intptr_t)worker);
  return 0;
}

static bool start_thread(int worker) {
  const HANDLE thread = CreateThread(NULL, 0, thread_main, (void *)(intptr_t)worker, 0, NULL);
  return thread && CloseHandle(thread);
}
#else
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

typedef struct {
  pthread_mutex_t lock;
  pthread_cond_t changed;
} gate;
#define GATE_INITIALIZER {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER}

static void lock(gate *g) { pthread_mutex_lock(&g->lock); }
static void unlock(gate *g) { pthread_mutex_unlock(&g->lock); }
static void wait_at(gate *g) { pthread_cond_wait(&g->changed, &g->lock); }
static void wake_all(gate *g) { pthread_cond_broadcast(&g->changed); }
static void yield(void) { sched_yield(); }
static void after_fork(void (*in_child)(void)) { pthread_atfork(NULL, NULL, in_child); }

static int64_t nanoseconds_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ll + now.tv_nsec;
}

static void *thread_main(void *worker) {
  work_forever((int)(intptr_t)worker);
  return NULL;
}

// The thread inherits a full signal mask, so that signals reach threads that can act on them.
static bool start_thread(int worker) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread;
  const bool started = pthread_create(&thread, NULL, thread_main, (void *)(intptr_t)worker) == 0;
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  if (started) pthread_detach(thread);
  return started;
}
#endif
