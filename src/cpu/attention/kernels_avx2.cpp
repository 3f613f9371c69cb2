#ifdef __x86_64__

#include <algorithm>
#include <cmath>

#include "cpu/attention/kernels.h"

#include "cpu/simd/avx2.h"

#include "cpu/attention/loops.h"

QMILL_END_AVX2

namespace qmill::cpu {

const AttentionKernels kAvx2Attention = {"AVX2", PageLoops<Avx2, Half>::attend,
                                         PageLoops<Avx2, BFloat16>::attend};

}  // namespace qmill::cpu

#endif
