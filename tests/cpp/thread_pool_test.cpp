#include "cpu/thread_pool.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <latch>
#include <memory>
#include <new>
#include <numeric>
#include <thread>
#include <vector>

#include "support/device_test.h"

namespace qmill::test {
namespace {

using namespace std::chrono_literals;

TEST(ThreadPool, RunsEachTaskOnceAndPublishesItsWrites) {
  for (const int threads : {0, 1, 2, 33}) {  // The last outnumbers most machines' cores.
    cpu::ThreadPool pool(threads);
    ASSERT_GE(pool.size(), std::max(threads, 1));
    for (int round = 0; round < 2000; ++round) {
      std::vector<int> calls(round % 70);
      std::vector<int> by_thread(pool.size());
      pool.run(std::ssize(calls), [&](int64_t task, int thread) {
        ++calls[task];
        ++by_thread.at(thread);
      });
      ASSERT_EQ(std::ranges::count(calls, 1), std::ssize(calls));
      ASSERT_EQ(std::reduce(by_thread.begin(), by_thread.end()), std::ssize(calls));
    }
  }
}

TEST(ThreadPool, SleepingThreadsWake) {
  cpu::ThreadPool pool(4);
  for (int round = 0; round < 20; ++round) {
    std::this_thread::sleep_for(round * 100us);
    std::latch everyone(4);  // Opens only if each thread takes a task.
    std::atomic<int> ended = 0;
    pool.run(4, [&](int64_t, int thread) {
      everyone.arrive_and_wait();
      if (thread != 0) std::this_thread::sleep_for(1ms);  // So the caller sleeps too.
      ++ended;
    });
    ASSERT_EQ(ended, 4);
  }
}

TEST(ThreadPool, AnyThreadsExceptionReachesTheCallerOnceAllHaveStopped) {
  cpu::ThreadPool pool(4);
  for (int thrower = 0; thrower < pool.size(); ++thrower) {
    std::latch everyone(4);
    std::atomic<int> ended = 0;
    const auto task = [&](int64_t, int thread) {
      everyone.arrive_and_wait();
      if (thread == thrower) throw std::bad_alloc();
      std::this_thread::sleep_for(1ms);
      ++ended;
    };
    EXPECT_THROW(pool.run(4, task), std::bad_alloc);
    ASSERT_EQ(ended, 3);
  }
}

/// Whether a forked child gets to the end of `body`.
template <class Body>
bool finishes_in_a_child(const Body& body) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);  // Ends a child that hangs.
    body();
    _exit(0);
  }
  int status = -1;
  return waitpid(child, &status, 0) == child && status == 0;
}

TEST(ThreadPool, AForkedChildUsesOrDestroysThePoolThatItInherits) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "ThreadSanitizer cannot follow threads that start after a fork";
#endif
  auto pool = std::make_unique<cpu::ThreadPool>(4);
  const auto use_every_thread = [&] {
    std::latch everyone(4);
    pool->run(4, [&](int64_t, int) { everyone.arrive_and_wait(); });
  };
  const auto destroy = [&] { pool.reset(); };
  for (const auto pause : {0ms, 20ms}) {  // The workers spin, or they sleep.
    use_every_thread();
    std::this_thread::sleep_for(pause);
    EXPECT_TRUE(finishes_in_a_child(destroy));
    EXPECT_TRUE(finishes_in_a_child([&] {
      use_every_thread();
      if (!finishes_in_a_child(use_every_thread)) _exit(1);
      destroy();
    }));
  }
}

TEST(ThreadPool, RefusesAnAbsurdSize) {
  EXPECT_THAT([] { cpu::ThreadPool pool(1000000); }, Rejects("cannot use 1000000 threads"));
}

}  // namespace
}  // namespace qmill::test
