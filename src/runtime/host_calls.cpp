#include "runtime/host_calls.h"

#include <chrono>
#include <utility>

namespace qmill {
namespace {

using namespace std::chrono_literals;

/// A request that takes longer than this is polled between naps, which then delay it by little.
constexpr auto kSpinTime = 5ms;
constexpr auto kNap = 100us;

}  // namespace

HostCalls::HostCalls(Device device) : flag_(Buffer::pinned(device, sizeof(uint32_t))) {
  *flag() = 0;
  thread_ = std::thread(&HostCalls::serve, this);
}

HostCalls::~HostCalls() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

// The announcement comes first, because `enqueue` may wait for the GPU, which waits for the call.
void HostCalls::expect(std::shared_ptr<const Batch> batch, const std::function<void()>& enqueue) {
  const auto expected = std::make_shared<Expected>();
  expected->batch = std::move(batch);
  {
    const std::lock_guard lock(mutex_);
    queue_.push_back(expected);
  }
  wake_.notify_one();
  try {
    enqueue();
  } catch (...) {
    expected->withdrawn = true;
    throw;
  }
}

void HostCalls::serve() {
  while (const std::shared_ptr<Expected> expected = next()) {
    for (const std::function<void()>& call : *expected->batch) {
      if (!await_request(*expected)) break;
      call();
      std::atomic_ref(*flag()).store(0);
    }
  }
}

std::shared_ptr<HostCalls::Expected> HostCalls::next() {
  std::unique_lock lock(mutex_);
  wake_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
  if (stopping_) return nullptr;
  std::shared_ptr<Expected> first = std::move(queue_.front());
  queue_.pop_front();
  return first;
}

bool HostCalls::await_request(const Expected& expected) const {
  const auto naps_from = std::chrono::steady_clock::now() + kSpinTime;
  for (;;) {
    // The flag is read first, because after a withdrawal it is raised for the next batch.
    const bool raised = std::atomic_ref(*flag()).load() != 0;
    if (expected.withdrawn || stopping_) return false;
    if (raised) return true;
    if (std::chrono::steady_clock::now() < naps_from) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(kNap);
    }
  }
}

}  // namespace qmill
