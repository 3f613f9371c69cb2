#include "cuda/matmul/stream.h"

namespace qmill::cuda {

void launch_stream_matmul(const DeviceContext& ctx, const StreamProduct& product,
                          const StreamProduct* reduction) {
  if (product.plan.alone) return launch_stream_kernel<16>(ctx, product, reduction);
  launch_stream_kernel<8>(ctx, product, reduction);
}

}  // namespace qmill::cuda
