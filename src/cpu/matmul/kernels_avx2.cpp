#ifdef __x86_64__

#include <algorithm>
#include <cstring>

#include "cpu/matmul/kernels.h"
#include "formats/list.h"

#include "cpu/simd/avx2.h"

#include "cpu/matmul/loops.h"

QMILL_END_AVX2

namespace qmill::cpu {

const MatmulKernels kAvx2Kernels = {"AVX2", quantize_runs<Avx2>, [](Format format) {
                                      return visit_format(format, []<class F>(F) -> PanelKernel {
                                        return multiply_panel<Avx2, F>;
                                      });
                                    }};

}  // namespace qmill::cpu

#endif
