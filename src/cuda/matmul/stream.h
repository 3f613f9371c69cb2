#pragma once

#include "cuda/device_context.h"
#include "cuda/matmul/operands.h"
#include "plan/matmul_stream.h"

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
};

/// `Width` is the plan's, and each is instantiated in a file of its own. `reduction` gives the
/// adapter's `reduced`, if there is an adapter.
template <int Width>
void launch_stream_kernel(const DeviceContext& ctx, const StreamProduct& product,
                          const StreamProduct* reduction);

void launch_stream_matmul(const DeviceContext& ctx, const StreamProduct& product,
                          const StreamProduct* reduction = nullptr);

}  // namespace qmill::cuda
