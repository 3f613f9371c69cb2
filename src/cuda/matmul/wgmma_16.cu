#include "cuda/matmul/wgmma.cuh"

namespace qmill::cuda {

template void launch_wgmma_matmul<16>(const DeviceContext&, const WgmmaParams&);

}  // namespace qmill::cuda
