#include "cpu/thread_pool.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <latch>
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

TEST(ThreadPool, RefusesAnAbsurdSize) {
  EXPECT_THAT([] { cpu::ThreadPool pool(1000000); }, Rejects("cannot use 1000000 threads"));
}

}  // namespace
}  // namespace qmill::test
