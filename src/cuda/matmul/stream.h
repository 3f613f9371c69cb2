#pragma once

#include <optional>

#include "cuda/device_context.h"
#include "cuda/matmul/operands.h"
#include "plan/matmul_stream.h"
#include "qmill/experts.h"

namespace qmill::cuda {

/// The start of each slab of the weight that the next kernel reads.
struct Prefetch {
  const std::byte* slabs = nullptr;
  int64_t slab_bytes = 0;
  int count = 0;
  int bytes = 0;
};

/// What a low-rank adapter adds to a product: `reduced` times the transpose of an F16 weight.
struct AdapterTerm {
  const float* reduced = nullptr;  ///< [tokens, rank].
  int rank = 0;                    ///< 0 without an adapter.
  const std::byte* slabs = nullptr;
  int64_t slab_bytes = 0;
  uint32_t* counter = nullptr;
  uint32_t* ticket_counter = nullptr;
  int producers = 0;  ///< The blocks with the first tickets, which compute `reduced`.
};

struct StreamProduct {
  Input in;
  WeightList weights;  ///< In slabs.
  Output out;
  StreamPlan plan;
  Prefetch next{};
  AdapterTerm adapter{};
  Routing routing{};
};

struct ExpertStreamParams {
  StreamProduct product;
  /// Without logits, the choice has been made: this has only its ids, and for a sum its weights. A
  /// sum stores the choice that it makes from logits.
  RouteArgs route{};
  TensorView bias{};  ///< Optional f32 [experts, rows].
  std::optional<Swiglu> swiglu{};
};

/// `Width` is the plan's, and each is instantiated in a file of its own. `reduction` gives the
/// adapter's `reduced`, if there is an adapter.
template <int Width>
void launch_stream_kernel(const DeviceContext& ctx, const StreamProduct& product,
                          const StreamProduct* reduction);

void launch_stream_matmul(const DeviceContext& ctx, const StreamProduct& product,
                          const StreamProduct* reduction = nullptr);

/// A product of `Work::kSum` follows one of `Work::kSlot` at once, and takes that one's f32 results
/// as a row for each slot.
void launch_stream_experts(const DeviceContext& ctx, const ExpertStreamParams& params);

}  // namespace qmill::cuda
