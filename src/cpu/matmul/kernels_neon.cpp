#ifdef __aarch64__

#include <algorithm>
#include <cstring>

#include "cpu/matmul/kernels.h"
#include "formats/list.h"

#include "cpu/simd/neon.h"

#include "cpu/matmul/loops.h"

QMILL_END_TARGET

namespace qmill::cpu {

const MatmulKernels kNeonKernels = {"NEON", quantize_runs<Neon>, panel_kernel<Neon>};

}  // namespace qmill::cpu

#endif
