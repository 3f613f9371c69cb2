#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime/runtime.h"

namespace qmill {

/// A thread that calls functions on behalf of GPUs, in the middle of their work.
///
/// A stream raises a flag in pinned memory, and waits until it is lowered (`await_host`). The
/// thread sees the flag, calls the next function that it was told to expect, and lowers the flag.
/// So streams must ask one at a time, in the order in which the calls were announced.
///
/// The thread never calls CUDA, and so cannot deadlock with one that waits for a GPU. It polls only
/// while a call is expected, and otherwise sleeps.
class HostCalls {
 public:
  /// Functions that neither throw nor use a GPU.
  using Batch = std::vector<std::function<void()>>;

  explicit HostCalls(Device device);
  HostCalls(const HostCalls&) = delete;
  HostCalls& operator=(const HostCalls&) = delete;
  /// Waits for a call in progress, and drops the others. No stream may still be able to ask.
  ~HostCalls();

  uint32_t* flag() const { return flag_.data<uint32_t>(); }

  /// Announces `batch`, and calls `enqueue` to enqueue the work that asks for it. If that throws,
  /// it must have enqueued no request.
  void expect(std::shared_ptr<const Batch> batch, const std::function<void()>& enqueue);

 private:
  struct Expected {
    std::shared_ptr<const Batch> batch;
    std::atomic<bool> withdrawn = false;
  };

  void serve();
  /// Null if the thread is to end.
  std::shared_ptr<Expected> next();
  /// False if the request will never come.
  bool await_request(const Expected& expected) const;

  Buffer flag_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::shared_ptr<Expected>> queue_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace qmill
