#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "qmill/matmul.h"

namespace qmill::models {

/// Ops that have been recorded and not yet launched. Knowing what follows each, it joins
/// neighbouring products into chains, and tells the last of each which weight to fetch ahead.
class OpList {
 public:
  /// `reads_much` is whether the op reads weights, a cache or a state, and not just activations.
  void add(bool reads_much, std::function<void()> launch) {
    entries_.push_back({.reads_much = reads_much, .launch = std::move(launch)});
  }

  /// `free` is the end of a buffer that all products share, from where it is free during this one.
  void add_product(const MatmulArgs& args, Workspace free) {
    entries_.push_back({.reads_much = true, .product = args, .free = free});
  }

  /// `chain` launches neighbouring products, with a workspace that is free during all of them.
  void launch(const std::function<void(std::span<const MatmulArgs>, Workspace)>& chain) const;

 private:
  struct Entry {
    bool reads_much;
    std::function<void()> launch{};
    std::optional<MatmulArgs> product{};
    Workspace free{};
  };

  std::vector<Entry> entries_;
};

}  // namespace qmill::models
