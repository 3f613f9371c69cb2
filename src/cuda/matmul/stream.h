#pragma once

#include "cuda/device_context.h"
#include "cuda/matmul/operands.h"
#include "plan/matmul_stream.h"

namespace qmill::cuda {

/// What to prefetch of the next kernel's weight: the first `bytes` of each of `count` slabs.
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
  WeightList weights;  ///< The weights, in groups of one slab.
  Output out;
  StreamPlan plan;
  Prefetch next{};
  AdapterTerm adapter{};
};

/// `Width` is the most tokens that a block takes. Each width is instantiated in a file of its own.
/// If there is an adapter, `reduction` is the product that computes its `reduced`.
template <int Width>
void launch_stream_kernel(const DeviceContext& ctx, const StreamProduct& product,
                          const StreamProduct* reduction);

void launch_stream_matmul(const DeviceContext& ctx, const StreamProduct& product,
                          const StreamProduct* reduction = nullptr);

}  // namespace qmill::cuda
