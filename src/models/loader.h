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
#include "qmill/weight.h"

namespace qmill::models {

/// A tensor's name in each container.
struct TensorName {
  std::string gguf;
  std::string hf;
};

/// The weight of a module of one layer: "blk.3.attn_q.weight", "model.layers.3.self_attn...".
TensorName layer_tensor(int layer, std::string_view gguf, std::string_view hf);

/// Moves a checkpoint's tensors into an arena on the device, checking each one's shape. If the
/// arena only measures, nothing is moved: that finds every fault of the file, and the model's size.
class Loader {
 public:
  /// Called with the arena's bytes in use, after each tensor.
  using Progress = std::function<void(size_t)>;

  /// The output head suffers most from rounding, so quantizing leaves it 8 bits.
  enum class Role : uint8_t { kOther, kHead };

  Loader(Context& ctx, const io::Checkpoint& checkpoint, std::optional<Format> quant, Arena arena,
         Progress progress = {});

  const io::Checkpoint& checkpoint() const { return checkpoint_; }
  size_t bytes() const { return arena_.peak(); }
  int64_t parameters() const { return parameters_; }

  /// Null if the checkpoint lacks it, or if it has been used.
  const io::StoredTensor* find(const TensorName& name) const;

  Weight matrix(const TensorName& name, int64_t rows, int64_t cols, Role role = Role::kOther);
  /// Two matrices [rows, cols]: as one weight for a gated product if their formats agree.
  std::vector<Weight> gated(const TensorName& gate, const TensorName& up, int64_t rows,
                            int64_t cols);
  /// f32 [length] on the device.
  TensorView vector(const TensorName& name, int64_t length);
  std::vector<float> host_vector(const TensorName& name, int64_t length);
  /// Something that the model derives, put beside its weights.
  TensorView constant(const void* values, DType dtype, std::initializer_list<int64_t> shape);

  /// Accepts a tensor that cannot affect the output, if the checkpoint has it.
  void skip(const TensorName& name);
  /// Throws if a tensor was neither loaded nor skipped.
  void require_all_used() const;

 private:
  const std::string& spelling(const TensorName& name) const;
  const io::StoredTensor& use(const TensorName& name, std::initializer_list<int64_t> shape);
  Format format_for(const io::StoredTensor& tensor, Role role) const;
  Weight place(Format format, int64_t rows, int64_t cols);
  /// The tensor's rows in `format`. They are the file's bytes, or written to `storage`.
  std::span<const std::byte> blocks(const io::StoredTensor& tensor, Format format, Buffer& storage);
  void report() const;

  Context& ctx_;
  const io::Checkpoint& checkpoint_;
  std::optional<Format> quant_;
  Arena arena_;
  Progress progress_;
  std::map<std::string_view, const io::StoredTensor*> unused_;
  int64_t parameters_ = 0;
};

}  // namespace qmill::models
