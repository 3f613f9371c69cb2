#ifdef __x86_64__

#include <algorithm>
#include <cmath>

#include "cpu/attention/kernels.h"

#include "cpu/simd/avx2.h"

#include "cpu/attention/loops.h"

QMILL_END_TARGET

namespace qmill::cpu {

constinit const AttentionKernels kAvx2Attention = attention_kernels<Avx2>("AVX2");

}  // namespace qmill::cpu

#endif
