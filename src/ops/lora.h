#pragma once

#include <array>
#include <cstddef>

#include "qmill/matmul.h"

namespace qmill {

/// A product with an adapter as three without one: through `a`, through `b`, and the main product,
/// which takes what those give as a bias for each token. Their results start the workspace.
struct LoraProducts {
  /// `args` has been checked, and must outlive this.
  explicit LoraProducts(const MatmulArgs& args, void* workspace = nullptr);

  std::array<MatmulArgs, 3> products;
  size_t bytes = 0;  ///< Of the results.
};

}  // namespace qmill
