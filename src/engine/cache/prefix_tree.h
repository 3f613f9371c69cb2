#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <span>
#include <tuple>
#include <vector>

#include "qmill/kv_cache.h"

namespace qmill::engine {

/// Stands for no page and no snapshot.
inline constexpr int32_t kNoUnit = -1;

/// Names every text of whole pages that the cache or a request knows. Tokens are compared in full,
/// so two texts never share a name.
class PrefixTree {
 public:
  struct Node;

 private:
  /// The parent, the last page and the partition.
  using Key = std::tuple<uintptr_t, std::array<int32_t, kPageTokens>, uint32_t>;

 public:
  struct Node {
    Node* parent = nullptr;
    /// What each pool holds for the text: its last page, or the recurrent state after it.
    std::vector<int32_t> units;
    bool likely_start = false;  ///< A later request is likely to start from here.
    int references = 0;         ///< From children, sequences and units.
    const Key* key = nullptr;
  };

  explicit PrefixTree(size_t pools) : pools_(pools) {}

  /// Takes a reference to the text of `parent`, which may be null, followed by a page of `tokens`.
  /// A text has another node in each partition.
  Node* extend(Node* parent, std::span<const int32_t, kPageTokens> tokens, uint32_t partition);
  /// Gives up a reference. A node without any is forgotten.
  void release(Node* node);

  size_t size() const { return nodes_.size(); }

 private:
  size_t pools_;
  std::map<Key, Node> nodes_;
};

using Prefix = PrefixTree::Node;

}  // namespace qmill::engine
