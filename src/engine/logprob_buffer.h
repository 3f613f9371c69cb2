#pragma once

#include <cstdint>

#include "engine/staging.h"
#include "qmill/engine.h"

namespace qmill::engine {

/// Computes log-probabilities on the device, straight into the host's memory.
class LogprobBuffer {
 public:
  explicit LogprobBuffer(Device device) : staging_(device) {}

  /// Enqueues the op. `tokens` and `alternatives` are as `LogprobArgs` takes them.
  void compute(Context& ctx, const TensorView& logits, const TensorView& tokens,
               const TensorView& alternatives);
  /// A row's result, once the op has ended.
  Logprobs read(int64_t row, int alternatives) const;

 private:
  Staging staging_;
  TensorView logprobs_;
  TensorView ids_;
};

}  // namespace qmill::engine
