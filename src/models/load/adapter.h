#pragma once

#include <cstdint>
#include <filesystem>
#include <utility>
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

/// A LoRA adapter, as PEFT saves it or as llama.cpp converts that to GGUF. Each fault is a
/// `FileError`.
class Adapter {
 public:
  Adapter(Context& ctx, const std::filesystem::path& path, const io::Checkpoint& model);
  Adapter(const Adapter&) = delete;
  Adapter& operator=(const Adapter&) = delete;

  bool is_gguf() const { return tensors_.is_gguf(); }
  bool covers(const Name& module) const;
  /// The rank is 0 for a module that the adapter leaves alone.
  LowRank take(const Name& module, int64_t rows, int64_t cols);
  /// Throws if a tensor was not taken.
  void finish() const;

 private:
  /// The rank of the pair whose first matrix is `a`, and the factor of its product.
  std::pair<int64_t, double> rank_and_scale(const Name& a) const;

  io::Checkpoint checkpoint_;
  TensorSet tensors_;
  ModuleSetting rank_;
  ModuleSetting alpha_;
};

}  // namespace qmill::models
