#include "cpu/simd/portable.h"

#include "cpu/attention/loops.h"

namespace qmill::cpu {

constinit const AttentionKernels kPortableAttention = attention_kernels<Portable>("portable");

}  // namespace qmill::cpu
