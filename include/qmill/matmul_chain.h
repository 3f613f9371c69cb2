#pragma once

#include <cstddef>
#include <span>

#include "qmill/matmul.h"

namespace qmill {

/// The size of the workspace that `matmul_chain` needs: the largest that one of its products does.
size_t matmul_chain_workspace_bytes(const Context& ctx, std::span<const MatmulArgs> products);

/// The products in order, each as `matmul` would compute it, but for rounding. All are checked
/// before the first runs.
///
/// Knowing what follows, a product prefetches the next one's weight. And where one reads the f32 y
/// of the one before, as a transformer's do with the residual, a Hopper GPU ends the first and
/// begins the second in one kernel.
void matmul_chain(Context& ctx, std::span<const MatmulArgs> products, Workspace workspace);

}  // namespace qmill
