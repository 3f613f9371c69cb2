#include "cuda/matmul/experts.h"

#include "base/require.h"

namespace qmill::cuda {

size_t expert_matmul_workspace_bytes(const DeviceContext&, const ExpertMatmulArgs&) {
  fail("expert_matmul is not supported on a GPU");
}

void expert_matmul(const DeviceContext&, const ExpertMatmulArgs&, Workspace) {
  fail("expert_matmul is not supported on a GPU");
}

}  // namespace qmill::cuda
