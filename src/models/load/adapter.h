#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "io/checkpoint.h"
#include "models/load/module_setting.h"
#include "models/load/tensor_set.h"

namespace qmill::models {

/// What an adapter adds to a module's weight [rows, cols]: the product b * a.
struct LowRank {
  int64_t rank = 0;
  std::vector<float> a{};  ///< [rank, cols].
  std::vector<float> b{};  ///< [rows, rank], times the adapter's scale.
};

/// A LoRA adapter, as PEFT saves it. Each fault is a `FileError`.
class Adapter {
 public:
  Adapter(Context& ctx, const std::filesystem::path& folder);
  Adapter(const Adapter&) = delete;
  Adapter& operator=(const Adapter&) = delete;

  bool covers(const Name& module) const;
  /// The rank is 0 for a module that the adapter leaves alone.
  LowRank take(const Name& module, int64_t rows, int64_t cols);
  /// Throws if a tensor was not taken.
  void finish() const;

 private:
  io::Checkpoint checkpoint_;
  TensorSet tensors_;
  ModuleSetting rank_;
  ModuleSetting alpha_;
};

}  // namespace qmill::models
