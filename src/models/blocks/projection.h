// A linear layer with all that `matmul` fuses into it.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "models/load/config.h"
#include "models/load/loader.h"
#include "models/runner.h"

namespace qmill::models {

/// An RMS norm. By default there is none.
struct Norm {
  Norm() = default;
  Norm(Loader& loader, const DecoderConfig& config, const Name& module, int64_t width);
  /// With `factor` times these weights.
  Norm(Loader& loader, std::vector<float> weights, float factor, float epsilon);

  /// As an op of its own.
  void operator()(Runner& run, const TensorView& x, const TensorView& y) const {
    run.rms_norm({x, weight, y, eps});
  }

  TensorView weight{};
  float eps = 0;
  float largest = 0;         ///< The greatest magnitude in `weight`.
  float residual_scale = 1;  ///< Multiplies a residual once the norm's result has been added to it.
};

class Projection {
 public:
  struct Part {
    Name module;
    int64_t rows;
    Order order{};  ///< Of its rows.
    Loader::Role role = Loader::Role::kOther;
  };

  struct Spec {
    /// Modules with the same input, whose outputs lie side by side. There may be one more than
    /// `matmul` takes, if the last two have the same shape and the loader can stack them.
    std::vector<Part> parts;
    int64_t cols;
    bool bias = false;
    Norm norm{};  ///< Of the input.
    /// With an activation there are two parts, and the output is act(first) * second.
    Activation gate = Activation::kNone;
    /// The same outputs as modules of an adapter, which follows transformers where GGUF does not.
    /// By default these are `parts`. A part without a name takes no adapter.
    std::vector<Part> adapted_parts{};
    Order adapted_cols{};  ///< For each input, the adapter's.
    /// The furthest that it may round, whatever the user allows. Rounding weights again to int8
    /// pays only in a feed-forward. In attention it costs much accuracy and saves little time.
    Precision coarsest = Precision::kNative;
  };

  Projection(Loader& loader, const Spec& spec);

  int64_t rows() const { return rows_; }
  /// The greatest magnitude in a part's bias.
  float largest_bias(size_t part) const { return largest_biases_[part]; }

  /// y = the projection of x.
  void operator()(Runner& run, const TensorView& x, const TensorView& y) const;
  /// residual += norm(the projection of x). Without a norm, that is still one op.
  void add_to(Runner& run, const TensorView& x, const TensorView& residual,
              const Norm& norm = {}) const;

 private:
  void load_bias(Loader& loader, const Spec& spec);
  void load_adapter(Loader& loader, const Spec& spec);
  /// Where a part's row lies among the rows of `weights_`.
  int64_t place_of(std::span<const Part> parts, size_t part, int64_t row) const;
  void multiply(Runner& run, const TensorView& x, const TensorView& y, bool accumulate) const;
  /// Whether the rows of a gate's two parts alternate in one weight.
  bool interleaved() const { return gate_ != Activation::kNone && weights_.size() == 1; }

  int64_t rows_ = 0;
  Norm norm_;
  Activation gate_;
  Precision precision_;
  std::vector<Weight> weights_;
  TensorView bias_{};
  std::vector<float> largest_biases_;
  /// Each part has its own rows of a, and its own columns of b.
  std::optional<Lora> lora_;
};

}  // namespace qmill::models
