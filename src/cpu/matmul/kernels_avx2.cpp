#ifdef __x86_64__

#include <algorithm>
#include <cstring>

#include "cpu/matmul/kernels.h"
#include "formats/list.h"

#include "cpu/simd/avx2.h"

#include "cpu/matmul/loops.h"

QMILL_END_TARGET

namespace qmill::cpu {

constinit const MatmulKernels kAvx2Kernels = kernels_of<Avx2>("AVX2");

}  // namespace qmill::cpu

#endif
