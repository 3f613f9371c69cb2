#include "qmill/norm.h"

#include "bindings/contexts.h"
#include "bindings/tensors.h"

namespace qmill::bindings {
namespace {

void normalize(const ffi::Tensor& x, const ffi::Tensor& weight, const ffi::Tensor& y, double eps,
               bool accumulate) {
  const RmsNormArgs args{matrix_of("rms_norm: x", x), view_of("rms_norm: weight", weight),
                         matrix_of("rms_norm: the output", y), static_cast<float>(eps), accumulate};
  Context& ctx = current_context(args.x.device);
  run_op(ctx, 0, [&](Workspace) { rms_norm(ctx, args); });
}

}  // namespace

QMILL_EXPORT(rms_norm, normalize);

}  // namespace qmill::bindings
