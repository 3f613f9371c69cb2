#include "models/op_list.h"

#include <algorithm>

namespace qmill::models {

void OpList::launch() const {
  const auto reads_memory = [](const Reads& op) { return op.weight != nullptr || op.other_memory; };
  for (auto op = entries_.begin(); op != entries_.end(); ++op) {
    // Memory would be idle until the next op that reads much of it. If that is a product, its first
    // weights can fill the gap. Any other op would only find its own reads queued behind them.
    const auto next = std::find_if(op + 1, entries_.end(), reads_memory);
    op->launch(next != entries_.end() ? next->weight : nullptr);
  }
}

}  // namespace qmill::models
