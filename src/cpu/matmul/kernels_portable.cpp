#include "cpu/matmul/kernels.h"
#include "cpu/simd/portable.h"
#include "formats/list.h"

#include "cpu/matmul/loops.h"

namespace qmill::cpu {

const MatmulKernels kPortableKernels = {
    "portable", quantize_runs<Portable>, [](Format format) {
      return visit_format(format,
                          []<class F>(F) -> PanelKernel { return multiply_panel<Portable, F>; });
    }};

}  // namespace qmill::cpu
