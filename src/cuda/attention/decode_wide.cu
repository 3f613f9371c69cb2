#include "cuda/attention/decode.cuh"

template void qmill::attn::launch_decode<true>(const cuda::DeviceContext&, const Plan&,
                                               const DecodeParams&);
