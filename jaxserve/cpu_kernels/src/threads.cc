// Each thread starts on a range of neighbouring tasks, so that it reads memory in a straight line, and then takes
// from the far ends of the others' ranges. The caller waits only for tasks that a helper has begun, so a helper that
// is asleep, or has no processor, delays nothing.

#include "threads.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

#include <atomic>

#include "simd.h"

namespace {

constexpr int kMostThreads = 256;
// Longer than the gap between two kernels of a step, and short enough to cost nothing when idle.
constexpr int64_t kHelperSpinNanoseconds = 200'000;
// A task that is this late has probably lost its processor, and could use the caller's.
constexpr int64_t kCallerSpinNanoseconds = 100'000;

int64_t nanoseconds() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

// Subnormal numbers count as zero, as in XLA's own threads. All threads must agree, and processors are slow with them.
class FlushingSubnormals {
 public:
  FlushingSubnormals() : before_(read()) { write(before_ | kFlags); }
  ~FlushingSubnormals() { write(before_); }

 private:
#if NEON
  static constexpr uint64_t kFlags = 1 << 24;
  static uint64_t read() { return __builtin_arm_rsr64("fpcr"); }
  static void write(uint64_t control) { __builtin_arm_wsr64("fpcr", control); }
#else
  static constexpr uint64_t kFlags = _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON;
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t control) { _mm_setcsr(control); }
#endif
  uint64_t before_;
};

// Lets threads wait until something is true: spinning at first, and then asleep.
class Signal {
 public:
  template <class Condition>
  void wait(int64_t spin_nanoseconds, Condition is_met) {
    for (int64_t end = nanoseconds() + spin_nanoseconds; nanoseconds() < end;) {
      for (int turn = 0; turn < 64; turn++) {
        if (is_met()) return;
        pause();
      }
      sched_yield();  // Beside a busy process, this keeps half again as much speed as spinning alone.
    }
    pthread_mutex_lock(&mutex_);
    sleepers_++;
    while (!is_met()) pthread_cond_wait(&condition_, &mutex_);
    sleepers_--;
    pthread_mutex_unlock(&mutex_);
  }

  void notify() {
    if (!sleepers_) return;
    pthread_mutex_lock(&mutex_);  // Whoever was about to sleep is asleep once this returns.
    pthread_mutex_unlock(&mutex_);
    pthread_cond_broadcast(&condition_);
  }

 private:
  static void pause() {
#if NEON
    __builtin_arm_yield();
#else
    _mm_pause();
#endif
  }

  pthread_mutex_t mutex_ = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t condition_ = PTHREAD_COND_INITIALIZER;
  std::atomic<int> sleepers_ = 0;
};

class alignas(2 * kCacheLine) Range {
 public:
  void assign(uint32_t begin, uint32_t end) { bounds_.store({begin, end}, std::memory_order_release); }

  // A task, or -1 if none is left.
  int64_t take(bool from_the_front) {
    Bounds seen = bounds_.load(std::memory_order_relaxed);
    while (seen.begin < seen.end) {
      Bounds left = {seen.begin + from_the_front, seen.end - !from_the_front};
      if (bounds_.compare_exchange_weak(seen, left)) return from_the_front ? seen.begin : left.end;
    }
    return -1;
  }

 private:
  struct alignas(8) Bounds {
    uint32_t begin, end;
  };
  std::atomic<Bounds> bounds_;
};

struct Pool {
  int size = 1;
  bool has_started = false;
  std::atomic<bool> is_taken = false;
  // A thread reads these only while it holds a task, which keeps the job from ending.
  void (*run)(void*, int64_t, int) = nullptr;
  void* context = nullptr;
  alignas(2 * kCacheLine) std::atomic<uint64_t> jobs = 0;
  alignas(2 * kCacheLine) std::atomic<int64_t> unfinished = 0;
  Signal job_posted, job_finished;
  Range ranges[kMostThreads];
};

constinit Pool pool;

void work(int thread) {
  int64_t finished = 0;
  for (int distance = 0; distance < pool.size; distance++) {
    Range& range = pool.ranges[(thread + distance) % pool.size];
    for (int64_t task; (task = range.take(distance == 0)) >= 0; finished++) pool.run(pool.context, task, thread);
  }
  if (finished && (pool.unfinished -= finished) == 0) pool.job_finished.notify();
}

void* help(void* thread) {
  FlushingSubnormals flushing;
  for (uint64_t seen = 0;;) {
    pool.job_posted.wait(kHelperSpinNanoseconds, [&] { return pool.jobs != seen; });
    seen = pool.jobs;
    work(reinterpret_cast<intptr_t>(thread));
  }
}

// A helper that cannot be started leaves its ranges to the others.
void start_helpers() {
  sigset_t all, before;
  sigfillset(&all);
  for (int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&all, fault);
  pthread_sigmask(SIG_BLOCK, &all, &before);  // The application's signals are for its own threads.
  for (intptr_t thread = 1; thread < pool.size; thread++) {
    pthread_t handle;
    if (pthread_create(&handle, nullptr, help, reinterpret_cast<void*>(thread)) == 0) pthread_detach(handle);
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  pool.has_started = true;
}

}  // namespace

// To be called once, before any kernel.
extern "C" [[gnu::visibility("default")]] void set_num_threads(int count) {
  pool.size = std::clamp(count, 1, kMostThreads);
}

int num_threads() { return pool.size; }

void run_tasks(int64_t count, void (*run)(void*, int64_t, int), void* context) {
  FlushingSubnormals flushing;
  // With several CPU devices, kernels run side by side, and only one of them has the helpers.
  if (count <= 1 || pool.size == 1 || pool.is_taken.exchange(true)) {
    for (int64_t task = 0; task < count; task++) run(context, task, 0);
    return;
  }
  if (!pool.has_started) start_helpers();
  pool.run = run;
  pool.context = context;
  pool.unfinished = count;
  for (int thread = 0; thread < pool.size; thread++) {
    pool.ranges[thread].assign(divide_up(count * thread, pool.size), divide_up(count * (thread + 1), pool.size));
  }
  pool.jobs++;
  pool.job_posted.notify();
  work(0);
  pool.job_finished.wait(kCallerSpinNanoseconds, [] { return pool.unfinished == 0; });
  pool.is_taken = false;
}
