// Tasks are claimed one at a time from a shared count, and `run` waits for the tasks, not for the
// threads. So a thread that is asleep or has lost its core delays nothing that it has not claimed.
#include "cpu/thread_pool.h"

#include <pthread.h>
#ifdef __linux__
#include <sched.h>
#endif
#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#include "base/cgroup.h"
#include "base/require.h"

namespace qmill::cpu {
namespace {

using namespace std::chrono_literals;

constexpr int kMaxThreads = 4096;
constexpr size_t kCacheLine = 64;
/// Longer than the gaps between the ops of a model's step, so that workers sleep only after it.
constexpr auto kSpinTime = 200us;

int usable_cores() {
  auto cores = static_cast<int64_t>(std::thread::hardware_concurrency());
#ifdef __linux__
  if (cpu_set_t set; sched_getaffinity(0, sizeof(set), &set) == 0) cores = CPU_COUNT(&set);
  cores = std::min(cores, cgroup_cores().value_or(cores));
#endif
  return static_cast<int>(std::clamp<int64_t>(cores, 1, kMaxThreads));
}

/// Changes in the child of each fork.
int fork_generation() {
  static int generation = 0;  // Written only while the child has a single thread.
  [[maybe_unused]] static const int kRegistered =
      pthread_atfork(nullptr, nullptr, [] { ++generation; });
  return generation;
}

void relax() {
#ifdef __x86_64__
  _mm_pause();
#endif
}

/// Where threads wait for a condition on sequentially consistent atomics: first awake, then asleep.
class Waiters {
 public:
  /// With `yield`, a waiter offers its core to any thread that has work for it.
  template <class Condition>
  void wait(bool yield, const Condition& ready) {
    if (ready()) return;
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    do {
      for (int i = 0; i < 256; ++i) {
        relax();
        if (ready()) return;
      }
      if (yield) std::this_thread::yield();
    } while (std::chrono::steady_clock::now() < deadline);

    std::unique_lock lock(mutex_);
    ++sleepers_;
    wake_.wait(lock, ready);
    --sleepers_;
  }

  /// Call after making the condition true. A waiter has either seen that or counted itself.
  void notify() {
    if (sleepers_ == 0) return;
    { const std::lock_guard lock(mutex_); }
    wake_.notify_all();
  }

 private:
  std::atomic<int> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace

struct ThreadPool::Workers {
  ~Workers() {
    stopping = true;
    idle.notify();
    for (std::thread& thread : threads) thread.join();
  }

  /// Runs tasks until none is left to claim. A claim keeps `body` and `tasks` from changing.
  void drain(int thread) {
    int64_t done = 0;
    int64_t left = unclaimed;
    while (left > 0) {
      if (!unclaimed.compare_exchange_weak(left, left - 1)) continue;
      try {
        if (!failed) (*body)(tasks - left, thread);
      } catch (...) {
        if (!failed.exchange(true)) failure = std::current_exception();
      }
      ++done;
      left = unclaimed;
    }
    if (done > 0 && (unfinished -= done) == 0) caller.notify();
  }

  void serve(int thread) {
    while (!stopping) {
      drain(thread);
      idle.wait(/*yield=*/true, [&] { return unclaimed > 0 || stopping; });
    }
  }

  alignas(kCacheLine) std::atomic<int64_t> unclaimed = 0;
  const std::function<void(int64_t, int)>* body = nullptr;
  int64_t tasks = 0;
  std::atomic<bool> stopping = false;
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  alignas(kCacheLine) std::atomic<int64_t> unfinished = 0;
  alignas(kCacheLine) Waiters idle;
  Waiters caller;
  std::vector<std::thread> threads;
  const int generation = fork_generation();
};

ThreadPool::ThreadPool(int threads) : size_(threads == 0 ? usable_cores() : threads) {
  require(threads <= kMaxThreads, "cannot use ", threads, " threads: the limit is ", kMaxThreads);
  start_workers();
}

ThreadPool::~ThreadPool() { abandon_inherited_workers(); }

int ThreadPool::size() const { return size_; }

void ThreadPool::start_workers() {
  auto workers = std::make_unique<Workers>();
  try {
    for (int thread = 1; thread < size_; ++thread) {
      workers->threads.emplace_back(&Workers::serve, workers.get(), thread);
    }
  } catch (const std::system_error& error) {
    fail<DeviceError>("could not start ", size_, " threads: ", error.what());
  }
  workers_ = std::move(workers);
}

// A forked child has the workers' state without their threads. To join them, or to use a lock or a
// condition variable that they were in, would wait for ever, so the child leaks that state.
void ThreadPool::abandon_inherited_workers() {
  if (workers_ && workers_->generation != fork_generation()) std::ignore = workers_.release();
}

void ThreadPool::run(int64_t tasks, const std::function<void(int64_t, int)>& body) {
  if (tasks <= 1 || size() == 1) {
    for (int64_t task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
  abandon_inherited_workers();
  if (!workers_) start_workers();
  Workers& workers = *workers_;
  workers.body = &body;
  workers.tasks = tasks;
  workers.unfinished = tasks;
  workers.unclaimed = tasks;
  workers.idle.notify();
  workers.drain(0);
  // Yielding here would hand another process a whole time slice, just as the last task ends.
  workers.caller.wait(/*yield=*/false, [&] { return workers.unfinished == 0; });
  if (!workers.failed) return;
  workers.failed = false;
  std::rethrow_exception(std::exchange(workers.failure, nullptr));
}

}  // namespace qmill::cpu
