#ifdef __aarch64__

#include <algorithm>
#include <cstring>

#include "cpu/matmul/kernels.h"
#include "formats/list.h"

#include "cpu/simd/neon.h"

#include "cpu/matmul/loops.h"

QMILL_END_TARGET

namespace qmill::cpu {

constinit const MatmulKernels kNeonKernels = kernels_of<Neon>("NEON");

}  // namespace qmill::cpu

#endif
