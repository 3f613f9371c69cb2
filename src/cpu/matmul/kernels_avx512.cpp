#ifdef __x86_64__

#include <algorithm>
#include <atomic>
#include <cstring>

#include "cpu/matmul/kernels.h"
#include "formats/list.h"

#include "cpu/simd/avx512.h"

#include "cpu/matmul/amx.h"
#include "cpu/matmul/loops.h"

QMILL_END_TARGET

namespace qmill::cpu {

constinit const MatmulKernels kAvx512Kernels = kernels_of<Avx512>("AVX-512");
constinit const MatmulKernels kAmxKernels = kernels_of<Amx, AmxBlocks>("AMX");

}  // namespace qmill::cpu

#endif
