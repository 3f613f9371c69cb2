#include "models/op_list.h"

#include <algorithm>

namespace qmill::models {

void OpList::launch(
    const std::function<void(std::span<const MatmulArgs>, Workspace)>& chain) const {
  std::vector<MatmulArgs> products;
  for (auto op = entries_.begin(); op != entries_.end();) {
    if (!op->product) {
      op++->launch();
      continue;
    }
    products.clear();
    Workspace free = op->free;
    for (; op != entries_.end() && op->product; ++op) {
      products.push_back(*op->product);
      if (op->free.bytes < free.bytes) free = op->free;
    }
    // Memory would be idle until the next op that reads much of it. If that is a product, its first
    // weights can fill the gap. Any other op would only find its own reads queued behind them.
    const auto next = std::ranges::find_if(op, entries_.end(), &Entry::reads_much);
    if (next != entries_.end() && next->product && next->product->weights.size() == 1)
      products.back().prefetch = next->product->weights.data();
    chain(products, free);
  }
}

}  // namespace qmill::models
