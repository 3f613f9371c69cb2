#include "cpu/simd/portable.h"

#include "cpu/attention/loops.h"

namespace qmill::cpu {

const AttentionKernels kPortableAttention = {"portable", PageLoops<Portable, Half>::attend,
                                             PageLoops<Portable, BFloat16>::attend};

}  // namespace qmill::cpu
