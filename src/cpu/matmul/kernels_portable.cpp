#include "cpu/matmul/kernels.h"
#include "cpu/simd/portable.h"
#include "formats/list.h"

#include "cpu/matmul/loops.h"

namespace qmill::cpu {

const MatmulKernels kPortableKernels = {"portable", quantize_runs<Portable>,
                                        panel_kernel<Portable>};

}  // namespace qmill::cpu
