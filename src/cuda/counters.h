#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <unordered_map>

namespace qmill::cuda {

/// The memory behind `DeviceContext::counters`. Kernels that may run at the same time must not
/// share it, so each stream has a set of counters, and so has each graph that is captured on it.
///
/// A graph owns its set, which takes no node. When CUDA has destroyed the graph and its executable
/// copies, and their last replay has ended, the set goes to a later graph.
class Counters {
 public:
  explicit Counters(int device) : device_(device) {}

  /// Allocates the set of a stream that has none yet.
  void add_stream(void* stream);

  /// The set for the next kernel on a stream that was added.
  uint32_t* of(void* stream);

 private:
  struct Free {
    void operator()(uint32_t* set) const;
  };
  using Set = std::unique_ptr<uint32_t, Free>;

  struct StreamSets {
    Set own;
    std::optional<uint64_t> capture{};  ///< The latest, whose graph owns `captured`.
    uint32_t* captured = nullptr;
  };

  Set allocate() const;
  uint32_t* give_to(void* graph) const;

  int device_;
  std::unordered_map<void*, StreamSets> streams_;
};

}  // namespace qmill::cuda
