// Rearranges the rows of stored matrices, without loss.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "io/checkpoint.h"
#include "models/load/grouped_layers.h"

namespace qmill::models {

/// A permutation: for each row or column that is wanted, the one that is stored. An empty function
/// leaves them as they are.
using Order = std::function<int64_t(int64_t)>;

/// For rows that are stored in `groups` groups, each with runs of these lengths: the first run of
/// every group, then the second run of every group, and so on.
Order by_runs(int64_t groups, std::vector<int64_t> lengths);

std::vector<std::byte> reordered_rows(const io::StoredTensor& matrix, const Order& order);
GroupedLayer reordered_rows(const GroupedLayer& layer, const Order& order);

}  // namespace qmill::models
