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

struct StreamParams {
  Input in;
  WeightList weights;  ///< In slabs.
  Output out;
  StreamPlan plan;  ///< With experts, each slot is a group of one token.
  Prefetch next{};
  Routing routing{};
  /// Whether the ids were complete before the previous kernel let this one start.
  bool ids_settled = false;
};

void launch_stream_matmul(const DeviceContext& ctx, const StreamParams& params);

}  // namespace qmill::cuda
