#include "cuda/attention/decode.cuh"

template void qmill::attn::launch_decode<false>(const cuda::DeviceContext&, const Plan&,
                                                const DecodeParams&);
