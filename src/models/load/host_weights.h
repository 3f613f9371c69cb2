#pragma once

#include <cstddef>
#include <functional>
#include <unordered_map>

#include "models/load/placement.h"
#include "qmill/experts.h"
#include "runtime/runtime.h"

namespace qmill::models {

/// Owns the matrices that a placement keeps on the host, and the threads that compute with them. A
/// single matrix counts as a stack of one.
class HostWeights {
 public:
  /// Fills a stack on the context's device.
  using Pack = std::function<void(Context&, const ExpertWeights&)>;

  /// With `measuring`, it only counts bytes.
  HostWeights(Placement placement, int threads, bool measuring)
      : cpu_(Device::cpu(), threads), placement_(std::move(placement)), measuring_(measuring) {}

  const Placement& placement() const { return placement_; }
  Context& cpu() { return cpu_; }
  /// Those that the CPU reads, and those of the copies for streaming.
  size_t bytes() const { return bytes_; }
  size_t copy_bytes() const { return copy_bytes_; }

  /// Takes a stack that is described for `device`, and returns it as the CPU holds it.
  ExpertWeights add(Context& device, const ExpertWeights& stack, Site site, const Pack& pack);

  /// Keeps a copy of one of the device's constants, such as a norm's weights, so that the CPU need
  /// not fetch it at each step.
  void add_constant(const TensorView& view, const void* values);
  /// The copy of `view`, which is absent if that is no constant.
  TensorView constant(TensorView view) const;

  bool holds(const Weight& weight) const { return stacks_.contains(weight.data); }
  /// A streamed stack's bytes in the device's layout, in pinned memory.
  const std::byte* copy_of(const ExpertWeights& stack) const {
    return stacks_.at(stack.first.data).copy.data();
  }

 private:
  struct Memory {
    Buffer own, copy;
  };

  Context cpu_;
  Placement placement_;
  bool measuring_;
  size_t bytes_ = 0;
  size_t copy_bytes_ = 0;
  std::unordered_map<const void*, Memory> stacks_;
  std::unordered_map<const void*, Buffer> constants_;  ///< By the device's address.
};

}  // namespace qmill::models
