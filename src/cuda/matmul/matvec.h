#pragma once

#include <optional>

#include "cuda/device_context.h"
#include "cuda/matmul/operands.h"
#include "plan/matvec.h"
#include "qmill/experts.h"

namespace qmill::cuda {

/// The weight that the next kernel reads, for this one to prefetch in chunks: the first of every
/// slab, then the second, and so on.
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
  /// How a pair of rows' results are stored, if nothing but a gate comes before that.
  enum class Store { kAny, kAddFloats, kEightBytes, kFourBytes, kTwoBytes };

  Input in;
  WeightList weights;  ///< In slabs.
  Output out;
  MatvecPlan plan;
  NextWeight next{};
  Store store = Store::kAny;  ///< `launch_matvec` sets it.

  // With experts.
  Routing routing{};
  std::optional<Swiglu> swiglu{};
  /// Without logits, the choice has been made: this has only its ids, and for a sum its weights. A
  /// sum stores the choice that it makes from logits.
  RouteArgs route{};
  TensorView bias{};  ///< Optional f32 [experts, rows].
};

/// A product of `Work::kSum` follows one of `Work::kSlots` at once, and takes that one's f32
/// results as a row for each slot.
void launch_matvec(const DeviceContext& ctx, MatvecParams params);

/// For `launch_matvec`.
void launch_matvec_kernel(const DeviceContext& ctx, const MatvecParams& params);

}  // namespace qmill::cuda
