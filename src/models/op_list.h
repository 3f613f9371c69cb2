#pragma once

#include <functional>
#include <vector>

#include "qmill/weight.h"

namespace qmill::models {

/// Ops that have been recorded and not yet launched. Knowing what follows each, it tells products
/// which weights to fetch ahead.
class OpList {
 public:
  /// What an op reads besides activations.
  struct Reads {
    const Weight* weight = nullptr;  ///< Of a product, if the op before can fetch that ahead.
    bool other_memory = false;       ///< Other weights, a cache or a state.
  };

  /// Takes the weight to fetch ahead, or null.
  using Launch = std::function<void(const Weight*)>;

  void add(Reads reads, Launch launch) { entries_.push_back({reads, std::move(launch)}); }

  void launch() const;

 private:
  struct Entry : Reads {
    Launch launch;
  };

  std::vector<Entry> entries_;
};

}  // namespace qmill::models
