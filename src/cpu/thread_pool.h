#pragma once

#include <cstdint>
#include <functional>
#include <memory>

namespace qmill::cpu {

/// The threads of a CPU context. The thread that calls `run` is one of them. A forked child may
/// use or destroy a pool that it inherits, and starts its own threads when it first needs them.
class ThreadPool {
 public:
  /// 0 takes one thread for each core that the process may use.
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int size() const;

  /// Calls `body(task, thread)` for each task in [0, tasks), and returns when all have ended.
  /// `thread` is in [0, size()), for indexing scratch. If a task throws, those not yet started are
  /// left out, and this throws the same.
  void run(int64_t tasks, const std::function<void(int64_t task, int thread)>& body);

 private:
  struct Workers;

  void start_workers();
  void abandon_inherited_workers();

  int size_;
  std::unique_ptr<Workers> workers_;
};

}  // namespace qmill::cpu
