// A product over weights as they are stored.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "args/reorder.h"
#include "qmill/matmul.h"

namespace qmill {

/// Walks the calls to a back end that make up a checked product. That is one call, except that a
/// weight with reordered columns is multiplied on its own, by a reordered copy of the inputs.
/// Back ends see no weight without rows.
class StoredProducts {
 public:
  /// `workspace` may be null if the calls are only looked at.
  explicit StoredProducts(const MatmulArgs& whole, void* workspace = nullptr)
      : whole_(whole), workspace_(static_cast<std::byte*>(workspace)) {}

  /// Moves to the next call, and returns whether there is one.
  bool next();

  const MatmulArgs& args() const { return args_; }
  /// What must run before the call, or null.
  const ReorderArgs* reorder() const { return reorder_bytes_ > 0 ? &reorder_ : nullptr; }
  /// How much of the workspace's start that takes.
  size_t reorder_bytes() const { return reorder_bytes_; }

 private:
  void read_reordered_inputs(const Weight& weight);

  const MatmulArgs& whole_;
  std::byte* workspace_;
  size_t next_weight_ = 0;
  int64_t next_row_ = 0;

  std::array<Weight, MatmulArgs::kMaxWeights> weights_;
  Weight prefetch_;
  MatmulArgs args_;
  ReorderArgs reorder_;
  size_t reorder_bytes_ = 0;
};

}  // namespace qmill
