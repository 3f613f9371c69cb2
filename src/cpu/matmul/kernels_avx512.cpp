#ifdef __x86_64__

#include <algorithm>
#include <cstring>

#include "cpu/matmul/kernels.h"
#include "formats/list.h"

#include "cpu/simd/avx512.h"

#include "cpu/matmul/loops.h"

QMILL_END_TARGET

namespace qmill::cpu {

const MatmulKernels kAvx512Kernels = {"AVX-512", quantize_runs<Avx512>, panel_kernel<Avx512>};

}  // namespace qmill::cpu

#endif
