#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "models/arena.h"
#include "models/load/adapter.h"
#include "models/load/grouped_layers.h"
#include "models/load/host_weights.h"
#include "models/load/order.h"
#include "models/load/quantization.h"
#include "models/load/scaled_layers.h"
#include "models/load/tensor_set.h"
#include "qmill/experts.h"
#include "qmill/model.h"
#include "qmill/weight.h"

namespace qmill::models {

/// Moves a checkpoint's tensors into an arena on each stage. If the arenas only measure, nothing is
/// moved: that finds every fault of the file, and the model's size.
class Loader : public TensorSet {
 public:
  /// Called with the arenas' bytes in use, after each tensor.
  using Progress = std::function<void(size_t)>;

  /// Rounding costs most in the output head, which quantizing leaves 8 bits, and in the few rows
  /// that steer others, such as a router's, which it leaves alone.
  enum class Role : uint8_t { kOther, kHead, kSteering };

  /// A matrix as the checkpoint stores it.
  struct Source {
    io::StoredTensor tensor;  ///< With `grouped`, its codes. With `scaled`, it has no data.
    std::optional<GroupedLayer> grouped{};
    std::optional<ScaledLayer> scaled{};
    /// For a matrix that the file lays out otherwise: makes its bytes, once they are needed.
    std::function<std::vector<std::byte>()> make_data{};
  };
  /// For each expert, one matrix or the two of a gated product.
  using ExpertSources = std::vector<std::vector<Source>>;

  /// While it lives, the loader's matrices go to this site.
  class Placing {
   public:
    Placing(Loader& loader, Site site)
        : loader_(loader), before_(std::exchange(loader.site_, site)) {}
    Placing(const Placing&) = delete;
    Placing& operator=(const Placing&) = delete;
    ~Placing() { loader_.site_ = before_; }

   private:
    Loader& loader_;
    Site before_;
  };

  /// Without `host`, all matrices go to the device.
  Loader(Context& ctx, const io::Checkpoint& checkpoint, const ModelOptions& options, Arena arena,
         Progress progress = {}, HostWeights* host = nullptr);

  Placement placement() const { return host_ != nullptr ? host_->placement() : Placement{}; }

  /// Adds a stage after the others, for the layers from `first_layer` on.
  void add_stage(Context& ctx, Arena arena, size_t first_layer);
  size_t stages() const { return targets_.size(); }
  /// Where tensors go now. At first that is stage 0.
  size_t stage() const { return stage_; }
  /// Sends the tensors that follow to the stage of `layer`, and counts them as that layer's.
  void begin_layer(size_t layer);

  Device device() const { return targets_[stage_].ctx->device(); }
  size_t bytes(size_t stage) const { return targets_[stage].arena.peak(); }
  size_t bytes() const;
  /// What each layer takes of its stage.
  const std::vector<size_t>& layer_bytes() const { return layer_bytes_; }
  /// The context that the caller asked for, or 0.
  int context() const { return context_; }
  /// How far the layers' products may round their operands.
  Precision precision() const { return precision_; }

  /// Whether the checkpoint holds a module's weight, in any form.
  bool has_matrix(const Name& module) const;
  Weight matrix(const Name& module, int64_t rows, int64_t cols, Role role = Role::kOther,
                const Order& order = {});
  /// Whether two modules are stored alike, so that `stacked` takes them.
  bool can_stack(const Name& upper, const Name& lower) const;
  /// Two modules of [rows, cols] as one weight of [2 * rows, cols].
  Weight stacked(const Name& upper, const Name& lower, int64_t rows, int64_t cols, Role role);
  /// Two modules of [rows, cols]: as one weight for a gated product if they are stored alike.
  std::vector<Weight> gated(const Name& gate, const Name& up, int64_t rows, int64_t cols);
  /// One or two modules of each expert under `prefix`.
  ExpertSources expert_sources(const Name& prefix, const std::vector<Name>& modules, int64_t count,
                               int64_t rows, int64_t cols);
  /// Whether these modules are stored as the experts' are, and have no adapter.
  bool can_append(const ExpertSources& sources, const std::vector<Name>& modules) const;
  /// Makes them one more expert.
  void append(ExpertSources& sources, const std::vector<Name>& modules);
  ExpertWeights experts(const ExpertSources& sources);
  /// Matrices [count, rows, cols] that the model has rearranged, in the format that they had.
  ExpertWeights derived_experts(std::span<const float> values, Format format, int64_t count,
                                int64_t rows, int64_t cols);

  /// Whether an adapter has the modules of a GGUF file, in that file's order of rows and columns.
  bool has_gguf_adapter() const { return adapter_ && adapter_->is_gguf(); }
  /// What the adapter, if there is one, adds to a module.
  LowRank low_rank(const Name& module, int64_t rows, int64_t cols) {
    return adapter_ ? adapter_->take(module, rows, cols) : LowRank{};
  }
  /// A matrix that is made of such terms.
  Weight adapter_matrix(std::span<const float> values, int64_t rows, int64_t cols);

  /// Something that the model derives, put beside its weights.
  TensorView constant(const void* values, DType dtype, std::initializer_list<int64_t> shape);
  TensorView constant(const std::vector<float>& values) {
    return constant(values.data(), DType::kF32, {std::ssize(values)});
  }
  /// One that layers share: a copy for each stage.
  std::vector<TensorView> shared_constant(const void* values, DType dtype,
                                          std::initializer_list<int64_t> shape);

  /// Throws if a tensor that could affect the output was neither loaded nor skipped.
  void finish();
  void warn(std::string text) { warnings_.push_back(std::move(text)); }
  /// After `finish`: what the checkpoint states and the model may not follow.
  const std::vector<std::string>& warnings() const { return warnings_; }

 private:
  struct Target {
    Context* ctx;
    Arena arena;
    size_t first_layer = 0;
  };

  /// One matrix, or two whose rows alternate.
  using Sources = std::span<const Source>;

  Source source(const Name& module, int64_t rows, int64_t cols);
  /// For each of `count` experts in one tensor, its `parts` matrices, which lie above each other.
  std::vector<Source> stacked_sources(const Name& name, int64_t count, int64_t parts, int64_t rows,
                                      int64_t cols);
  static bool can_alternate(const Source& gate, const Source& up);
  Weight describe(Sources sources, Role role) const;
  Weight place(Weight weight, Sources sources);
  Weight place(Sources sources, Role role) { return place(describe(sources, role), sources); }
  ExpertWeights place_experts(const Weight& first, const ExpertSources& sources);
  /// Finds memory for `stack` at the current site, and unless it only measures fills that.
  ExpertWeights place_stack(ExpertWeights stack, const HostWeights::Pack& fill);
  void pack(Context& packer, Sources sources, const Weight& weight);
  /// The tensor's rows in `format`. They are the file's bytes, or written to `storage`.
  std::span<const std::byte> blocks(const io::StoredTensor& tensor, Format format, Buffer& storage);
  bool measuring() const { return targets_[0].arena.measuring(); }
  /// Memory on the current stage.
  std::byte* take(size_t bytes);
  void report() const;

  int context_;
  std::optional<Format> quant_;
  Quantization quantization_;
  Precision precision_;
  bool has_scaled_layers_ = false;
  std::vector<std::string> warnings_;
  std::optional<Adapter> adapter_;
  std::vector<Target> targets_;
  size_t stage_ = 0;
  std::vector<size_t> layer_bytes_;
  Progress progress_;
  HostWeights* host_;
  Site site_ = Site::kDevice;
};

}  // namespace qmill::models
