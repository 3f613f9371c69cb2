#pragma once

#include <optional>

#include "cuda/device_context.h"
#include "cuda/matmul/operands.h"
#include "plan/matvec.h"
#include "qmill/experts.h"

namespace qmill::cuda {

/// The weight that the next kernel reads, which this kernel prefetches into L2. It takes the first
/// chunk of every slab, then the second chunk, and so on.
struct NextWeight {
  static constexpr int kChunkBytes = 2048;

  NextWeight() = default;
  /// `weight` may be null.
  explicit NextWeight(const Weight* weight);

  const std::byte* data = nullptr;
  int64_t slab_bytes = 0;
  Divisor slabs;
  int chunks = 0;
};

struct MatvecParams {
  /// Selects a branch-free store for the results of a pair of rows. `kAny` is the general epilogue.
  enum class Store { kAny, kAddFloats, kEightBytes, kFourBytes, kTwoBytes };

  Input in;
  WeightList weights;  ///< The weights, in groups of one slab.
  Output out;
  MatvecPlan plan;
  NextWeight next{};
  Store store = Store::kAny;  ///< `launch_matvec` sets it.

  // The remaining members are for products with experts.
  Routing routing{};
  std::optional<Swiglu> swiglu{};
  /// If this has no logits, the experts are already chosen: the kernel reads their ids, and a
  /// `kSum` kernel also their weights. With logits, a `kSum` kernel writes both.
  RouteArgs route{};
  TensorView bias{};  ///< Optional f32 [experts, rows].
};

/// A `Work::kSum` product must directly follow a `Work::kSlots` product. Its input is that
/// product's f32 results, with a row for each slot.
void launch_matvec(const DeviceContext& ctx, MatvecParams params);

/// Launches the kernel. Only `launch_matvec` calls this.
void launch_matvec_kernel(const DeviceContext& ctx, const MatvecParams& params);

}  // namespace qmill::cuda
