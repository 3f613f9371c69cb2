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
  HostWeights(Context& device, const Placement& placement, int threads, bool measuring)
      : device_(device),
        cpu_(Device::cpu(), threads),
        placement_(placement),
        measuring_(measuring) {}

  const Placement& placement() const { return placement_; }
  Context& cpu() { return cpu_; }
  /// Those that the CPU reads, and those of the copies for streaming.
  size_t bytes() const { return bytes_; }
  size_t copy_bytes() const { return copy_bytes_; }

  /// Takes a stack that is described for the device, and returns it as the CPU holds it.
  ExpertWeights add(const ExpertWeights& stack, Site site, const Pack& pack);

  bool holds(const Weight& weight) const { return stacks_.contains(weight.data); }
  /// A streamed stack's bytes in the device's layout, in pinned memory.
  const std::byte* copy_of(const ExpertWeights& stack) const {
    return stacks_.at(stack.first.data).copy.data();
  }

 private:
  struct Memory {
    Buffer own, copy;
  };

  Context& device_;
  Context cpu_;
  Placement placement_;
  bool measuring_;
  size_t bytes_ = 0;
  size_t copy_bytes_ = 0;
  std::unordered_map<const void*, Memory> stacks_;
};

}  // namespace qmill::models
