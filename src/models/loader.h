#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "io/checkpoint.h"
#include "models/arena.h"
#include "models/name.h"
#include "qmill/experts.h"
#include "qmill/weight.h"

namespace qmill::models {

/// Moves a checkpoint's tensors into an arena on the device, checking each one's shape. If the
/// arena only measures, nothing is moved: that finds every fault of the file, and the model's size.
class Loader {
 public:
  /// Called with the arena's bytes in use, after each tensor.
  using Progress = std::function<void(size_t)>;

  /// Rounding costs most in the output head, which quantizing leaves 8 bits, and in a router, which
  /// it leaves alone.
  enum class Role : uint8_t { kOther, kHead, kRouter };

  Loader(Context& ctx, const io::Checkpoint& checkpoint, std::optional<Format> quant, Arena arena,
         Progress progress = {});

  const io::Checkpoint& checkpoint() const { return checkpoint_; }
  bool is_gguf() const { return checkpoint_.container == io::Container::kGguf; }
  size_t bytes() const { return arena_.peak(); }
  int64_t parameters() const { return parameters_; }

  /// Null if the checkpoint lacks it, or if it has been used.
  const io::StoredTensor* find(const Name& name) const;

  /// A module's weight.
  Weight matrix(const Name& module, int64_t rows, int64_t cols, Role role = Role::kOther);
  /// Two modules of [rows, cols]: as one weight for a gated product if their formats agree.
  std::vector<Weight> gated(const Name& gate, const Name& up, int64_t rows, int64_t cols);
  /// One module of each expert under `prefix`, or two as the weight of a gated product.
  ExpertWeights experts(const Name& prefix, const std::vector<Name>& modules, int64_t count,
                        int64_t rows, int64_t cols);
  /// Matrices [count, rows, cols] that the model has rearranged, in the dense format that they had.
  ExpertWeights derived_experts(std::span<const float> values, Format format, int64_t count,
                                int64_t rows, int64_t cols);
  /// A tensor's values on the host.
  std::vector<float> floats(const Name& name, std::initializer_list<int64_t> shape);
  /// Something that the model derives, put beside its weights.
  TensorView constant(const void* values, DType dtype, std::initializer_list<int64_t> shape);
  TensorView constant(const std::vector<float>& values) {
    return constant(values.data(), DType::kF32, {std::ssize(values)});
  }

  /// Accepts a tensor that cannot affect the output, if the checkpoint has it.
  void skip(const Name& name);
  void skip_all(std::string_view prefix);
  /// Finds the tensors whose names start with `prefix` as if they started with `replacement`.
  void rename_all(std::string_view prefix, std::string_view replacement);
  /// Throws if a tensor was neither loaded nor skipped.
  void require_all_used() const;

 private:
  const std::string& spelling(const Name& name) const;
  const io::StoredTensor& use(const Name& name, std::initializer_list<int64_t> shape);
  /// The descriptor of the weight whose rows alternate between `sources`.
  Weight describe(std::span<const io::StoredTensor> sources, Role role) const;
  Weight place(std::span<const io::StoredTensor> sources, Role role);
  void pack(std::span<const io::StoredTensor> sources, const Weight& weight);
  /// The tensor's rows in `format`. They are the file's bytes, or written to `storage`.
  std::span<const std::byte> blocks(const io::StoredTensor& tensor, Format format, Buffer& storage);
  void report() const;

  Context& ctx_;
  const io::Checkpoint& checkpoint_;
  std::optional<Format> quant_;
  Arena arena_;
  Progress progress_;
  std::map<std::string, const io::StoredTensor*> unused_;
  int64_t parameters_ = 0;
};

}  // namespace qmill::models
