#pragma once

#include <memory>
#include <span>
#include <string>
#include <utility>

#include "models/load/config.h"
#include "models/load/loader.h"
#include "models/runner.h"
#include "qmill/kv_cache.h"

namespace qmill::models {

/// The tokens that go through a network together.
struct Pass {
  TensorView ids;                   ///< i32 [tokens].
  SequenceBatch batch;              ///< Whose they are.
  std::span<const KvCache> caches;  ///< One for each layer with attention.
  RecurrentBatch recurrent_batch;   ///< The same sequences, if the network is recurrent.
  /// f32 [sequences, conv_width, recurrent_width] for each recurrent layer.
  std::span<const TensorView> states;
};

/// An architecture with its weights. It holds no state, and does nothing but call ops.
class Network {
 public:
  explicit Network(DecoderConfig config) : config_(std::move(config)) {}
  virtual ~Network() = default;

  const DecoderConfig& config() const { return config_; }

  /// Writes the last layer's output to `residual`, f32 [tokens, hidden].
  virtual void forward(Runner& run, const Pass& pass, const TensorView& residual) const = 0;

  /// Turns some rows of that output into `logits`, f32 [rows, vocab].
  virtual void project(Runner& run, const TensorView& rows, const TensorView& logits) const = 0;

  /// What has turned the keys in a cache. A recurrent network, whose tokens never move, need not
  /// say.
  virtual Rope rope(size_t /*cache*/, KvType /*type*/) const { return {}; }

 private:
  DecoderConfig config_;
};

/// GGUF's `general.architecture`, or the `model_type` of a config.json.
std::string architecture_of(const io::Checkpoint& checkpoint);

/// The network of the loader's checkpoint. Throws `FileError` unless it uses every tensor.
std::unique_ptr<Network> load_network(Loader& loader);

}  // namespace qmill::models
