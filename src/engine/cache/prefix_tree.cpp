#include "engine/cache/prefix_tree.h"

#include <algorithm>

namespace qmill::engine {

Prefix* PrefixTree::extend(Node* parent, std::span<const int32_t, kPageTokens> tokens,
                           uint32_t partition) {
  Key key{reinterpret_cast<uintptr_t>(parent), {}, partition};
  std::ranges::copy(tokens, std::get<1>(key).begin());
  const auto [entry, is_new] = nodes_.try_emplace(key, Node{parent, std::vector(pools_, kNoUnit)});
  if (is_new) {
    entry->second.key = &entry->first;
    if (parent != nullptr) ++parent->references;
  }
  ++entry->second.references;
  return &entry->second;
}

void PrefixTree::release(Node* node) {
  while (node != nullptr && --node->references == 0) {
    const auto entry = nodes_.find(*node->key);
    node = node->parent;
    nodes_.erase(entry);
  }
}

}  // namespace qmill::engine
