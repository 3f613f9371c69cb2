#pragma once

#include "cuda/device_context.h"
#include "cuda/matmul/group.h"

namespace qmill::cuda {

struct PrepareParams {
  Input in;
  void* activations;  ///< fp16, a row for each token or slot.
  int64_t stride;
  float* token_scales;  ///< What each row's sums must be multiplied by.

  // With experts. No tile holds a slot without one, so this kernel writes its zeros.
  Routing routing{};
  Groups groups{};
  std::byte* y = nullptr;
  int64_t y_stride = 0;
  int64_t y_row_bytes = 0;
};

void launch_prepare_activations(const DeviceContext& ctx, const PrepareParams& params);

}  // namespace qmill::cuda
