#include "cuda/attention/decode.cuh"

void qmill::attn::launch_large_decode(const cuda::DeviceContext& ctx, const Plan& plan,
                                      const DecodeParams& params) {
  if (plan.decode_shape().wide) return launch_decode_of<kMaxHeadDim, true>(ctx, plan, params);
  launch_decode_of<kMaxHeadDim, false>(ctx, plan, params);
}
