#include "engine/logprob_buffer.h"

#include <algorithm>

#include "base/rows.h"
#include "ops/logits.h"

namespace qmill::engine {

void LogprobBuffer::compute(Context& ctx, const TensorView& logits, const TensorView& tokens,
                            const TensorView& alternatives) {
  const int64_t most = std::min<int64_t>(Request::kMaxAlternatives, logits.shape[1]);
  const TensorView words = staging_.words(logits.shape[0], 1 + 2 * most);
  logprobs_ = words.slice(1, 0, 1 + most);
  logprobs_.dtype = DType::kF32;
  ids_ = words.slice(1, 1 + most, most);
  log_probabilities(ctx, {logits, tokens, alternatives, logprobs_, ids_});
}

Logprobs LogprobBuffer::read(int64_t row, int alternatives) const {
  const float* logprobs = row_of<float>(logprobs_, row);
  Logprobs result{logprobs[0]};
  for (int i = 0; i < alternatives; ++i)
    result.top.emplace_back(row_of<int32_t>(ids_, row)[i], logprobs[1 + i]);
  return result;
}

}  // namespace qmill::engine
