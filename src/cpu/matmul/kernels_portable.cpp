#include "cpu/matmul/kernels.h"
#include "cpu/simd/portable.h"
#include "formats/list.h"

#include "cpu/matmul/loops.h"

namespace qmill::cpu {

constinit const MatmulKernels kPortableKernels = kernels_of<Portable>("portable");

}  // namespace qmill::cpu
