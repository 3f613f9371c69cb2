#include "cuda/matmul/stream.h"

namespace qmill::cuda {

void launch_stream_matmul(const DeviceContext& ctx, const StreamProduct& product,
                          const StreamProduct* reduction) {
  const StreamPlan& plan = product.plan;
  if (!plan.alone) return launch_stream_kernel<8, false>(ctx, product, reduction);
  if (plan.width == 8) return launch_stream_kernel<8, true>(ctx, product, reduction);
  launch_stream_kernel<16, true>(ctx, product, reduction);
}

}  // namespace qmill::cuda
