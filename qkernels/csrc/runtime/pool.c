// A lazy thread pool. The caller never waits for a worker to arrive, only for tasks that one has begun,
// so sleeping, descheduled or missing workers cost little.
#include <stdatomic.h>

#include "qkernels/float_mode.h"
#include "qkernels/runtime.h"
#include "threads.h"

// In nanoseconds: how long idle workers spin, and the least work that pays for waking them.
enum { SPIN = 150000, WORTH_WAKING = 150000 };

static struct {
  atomic_bool busy;  // its holder owns the plain fields
  int workers;
  int64_t last_finished;
  qk_task *task;
  void *context;
  _Alignas(QK_LINE) atomic_uint round;  // odd while workers may join
  atomic_int threads;
  _Alignas(QK_LINE) atomic_int joined;
  // A thread starts with its own share, which its cache may hold from the last call, and then helps with the others.
  struct {
    _Alignas(QK_LINE) atomic_ptrdiff_t next;
    ptrdiff_t end;
  } shares[QK_MAX_THREADS];
} pool;

// Each worker sleeps by itself, so that a job wakes only those that it has room for.
typedef struct {
  _Alignas(QK_LINE) atomic_bool is_asleep;
  gate gate;
} bed;

static bed beds[QK_MAX_THREADS];

static void forget_workers(void) {
  pool.workers = 0;
  pool.joined = 0;
  pool.round = 0;
  pool.busy = false;
}

__attribute__((constructor)) static void register_fork_handler(void) { after_fork(forget_workers); }

static void pause_briefly(unsigned spins) {
  if (spins % 64 == 0 && spins > 512)
    yield();  // with more threads than cores, the one that we wait for needs this core
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

static void take_tasks(int worker, int threads) {
  for (int i = 0; i < threads; i++) {
    __typeof__(&pool.shares[0]) share = &pool.shares[(worker + i) % threads];
    for (ptrdiff_t index; share->next < share->end && (index = share->next++) < share->end;)
      pool.task(pool.context, index, worker);
  }
}

static void await_change(bed *own, unsigned seen, int64_t spin_until) {
  for (unsigned spins = 1; pool.round == seen; spins++) {
    pause_briefly(spins);
    if (spins % 64 || nanoseconds_now() < spin_until) continue;
    lock(&own->gate);
    own->is_asleep = true;
    while (pool.round == seen) wait_at(&own->gate);
    own->is_asleep = false;
    unlock(&own->gate);
  }
}

static bool add_worker(void) {
  const int worker = pool.workers + 1;
  beds[worker].is_asleep = false;
  beds[worker].gate = (gate)GATE_INITIALIZER;
  if (!start_thread(worker)) return false;
  pool.workers++;
  return true;
}

// A short job wakes workers only in a run of calls, whose later members will find them spinning.
static void wake_workers(int threads, double nanoseconds) {
  for (int worker = 1; worker < threads; worker++) {
    if (!beds[worker].is_asleep) continue;
    if (nanoseconds < WORTH_WAKING && nanoseconds_now() - pool.last_finished >= SPIN / 2) return;
    lock(&beds[worker].gate);
    wake_all(&beds[worker].gate);
    unlock(&beds[worker].gate);
  }
}

static void work_forever(int worker) {
  qk_enter_default_mode();
  for (int64_t spin_until = 0;;) {
    const unsigned round = pool.round;
    if (worker < pool.threads) {
      if (round % 2) {
        pool.joined++;
        if (pool.round == round && worker < pool.threads) take_tasks(worker, pool.threads);
        pool.joined--;
      }
      spin_until = nanoseconds_now() + SPIN;
    }
    await_change(&beds[worker], round, spin_until);
  }
}

static void share_tasks(ptrdiff_t tasks, int threads) {
  for (int i = 0; i < threads; i++) {
    atomic_store_explicit(&pool.shares[i].next, tasks * i / threads, memory_order_relaxed);
    pool.shares[i].end = tasks * (i + 1) / threads;
  }
}

static _Thread_local qk_team *borrowed_team;

void qk_borrow_team(qk_team *team) { borrowed_team = team; }

typedef struct {
  atomic_int arrived;
  int threads;
} team_members;

static void work_in_team(void *argument) {
  team_members *members = argument;
  const uint64_t own_mode = qk_enter_default_mode();
  take_tasks(members->arrived++, members->threads);
  qk_restore_mode(own_mode);
}

static int run_in_pool(ptrdiff_t tasks, int threads, double nanoseconds) {
  while (pool.workers + 1 < threads && add_worker()) continue;
  threads = QK_MIN(threads, pool.workers + 1);
  share_tasks(tasks, threads);
  pool.threads = threads;
  pool.round++;
  wake_workers(threads, nanoseconds);
  take_tasks(0, threads);
  pool.round++;
  for (unsigned spins = 1; pool.joined; spins++) pause_briefly(spins);
  pool.last_finished = nanoseconds_now();
  return threads;
}

int qk_parallel(qk_task *task, void *context, ptrdiff_t tasks, int threads, double nanoseconds) {
  threads = (int)QK_MIN(QK_MIN(threads, QK_MAX_THREADS), tasks);
  if (threads < 2 || atomic_exchange(&pool.busy, true)) {
    for (ptrdiff_t index = 0; index < tasks; index++) task(context, index, 0);
    return 1;
  }
  pool.task = task;
  pool.context = context;
  if (borrowed_team) {
    share_tasks(tasks, threads);
    borrowed_team(work_in_team, &(team_members){.threads = threads}, threads, 0);
  } else {
    threads = run_in_pool(tasks, threads, nanoseconds);
  }
  pool.busy = false;
  return threads;
}
