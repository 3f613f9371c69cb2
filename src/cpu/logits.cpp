#include "cpu/logits.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <ranges>
#include <span>

#include "base/has_index.h"
#include "base/ranked.h"
#include "base/rows.h"

namespace qmill::cpu {

void edit_logits(const EditLogitsArgs& args) {
  for (int64_t i = 0; i < args.edits.shape[0]; ++i) {
    LogitEdit edit;
    std::memcpy(static_cast<void*>(&edit), row_of<int32_t>(args.edits, i), sizeof(edit));
    if (!has_index(args.logits, 0, edit.row) || !has_index(args.logits, 1, edit.token)) continue;
    float& logit = row_of<float>(args.logits, edit.row)[edit.token];
    logit = edit.apply(logit);
  }
}

void mask_logits(const MaskLogitsArgs& args) {
  for (int64_t i = 0; i < args.masks.shape[0]; ++i) {
    const int32_t* mask = row_of<int32_t>(args.masks, i);
    if (!has_index(args.logits, 0, mask[0])) continue;
    float* logits = row_of<float>(args.logits, mask[0]);
    for (int64_t token = 0; token < args.logits.shape[1]; ++token) {
      if ((mask[1 + token / 32] >> token % 32 & 1) == 0) logits[token] = -INFINITY;
    }
  }
}

void log_probabilities(ThreadPool& pool, const LogprobArgs& args) {
  const auto vocab = static_cast<int32_t>(args.logits.shape[1]);
  pool.run(args.logits.shape[0], [&](int64_t row, int) {
    const int64_t wanted = *row_of<int32_t>(args.alternatives, row);
    if (wanted < 0) return;
    const std::span logits(row_of<const float>(args.logits, row), vocab);
    const float best = std::ranges::max(logits);
    double total = 0;
    for (const float logit : logits) total += std::exp(logit - best);
    const auto logprob_of = [&, log_total = static_cast<float>(std::log(total))](int32_t token) {
      return has_index(args.logits, 1, token) ? logits[token] - best - log_total : NAN;
    };

    const std::span ids(row_of<int32_t>(args.ids, row), std::min(wanted, args.ids.shape[1]));
    std::ranges::partial_sort_copy(std::views::iota(0, vocab), ids, [&](int32_t a, int32_t b) {
      return ranked(logits[a], a) > ranked(logits[b], b);
    });
    float* out = row_of<float>(args.logprobs, row);
    out[0] = logprob_of(*row_of<int32_t>(args.tokens, row));
    std::ranges::transform(ids, out + 1, logprob_of);
  });
}

}  // namespace qmill::cpu
