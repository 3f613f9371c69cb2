#include "cuda/matmul/stream.cuh"

namespace qmill::cuda {

template void launch_stream_kernel<16>(const DeviceContext&, const StreamProduct&,
                                       const StreamProduct*);

}  // namespace qmill::cuda
