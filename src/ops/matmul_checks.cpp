#include "ops/matmul_checks.h"

#include <cmath>

#include "base/require.h"
#include "formats/list.h"
#include "ops/stored_weight.h"
#include "runtime/context_state.h"

namespace qmill {

void check_path(std::string_view op, const Context& ctx, MatmulPath path, Precision precision) {
  require(precision <= Precision::kInt8, op, ": precision ", static_cast<int>(precision),
          " does not exist");
  require(path <= MatmulPath::kInt8, op, ": path ", static_cast<int>(path), " does not exist");
  if (path == MatmulPath::kAuto) return;
  require(ctx.device().is_cuda(), op, ": a path can be forced on a GPU, not on the CPU");
  require(path != MatmulPath::kWgmma || ctx.state().cuda->info().hopper, op,
          ": the wgmma path needs a Hopper GPU and a build for sm_90a");
}

void check_norm(std::string_view op, const Checks& checks, const TensorView& weight, float eps,
                int64_t cols) {
  if (!weight.present()) return;
  require(std::isfinite(eps) && eps >= 0, op, ": norm_eps is ", eps,
          ", and must be finite and not negative");
  checks.tensor("norm_weight", weight, {DType::kF32}, {cols});
}

void check_quantized_rows(std::string_view op, const Checks& checks, std::string_view name,
                          const TensorView& rows, int64_t cols) {
  checks.tensor(name, rows, {DType::kU8}, {Checks::kAny, quantized_row_bytes(rows.device, cols)});
  const int64_t stride = rows.shape[0] > 1 ? rows.strides[0] : 0;
  require((reinterpret_cast<intptr_t>(rows.data) | stride) % 16 == 0, op, ": each row of ", name,
          " must be aligned to 16 bytes");
}

void check_quantized_input(const Checks& checks, const MatmulArgs& args) {
  for (const Weight& weight : args.weights) {
    const StoredWeight stored(weight);
    require(has_blocks(stored.blocks.format), "matmul: x is quantized, and ", weight.format,
            " weights take floats");
    require(!stored.reordered,
            "matmul: x is quantized, and a weight that reorders or pads its columns takes floats");
  }
  require(!args.norm_weight.present(),
          "matmul: x is quantized, so the norm belongs to quantize_activations");
  require(args.lora == nullptr, "matmul: x is quantized, and an adapter takes floats");
  require(args.path == MatmulPath::kAuto || args.path == MatmulPath::kInt8,
          "matmul: x is quantized, which only the int8 path takes");
  check_quantized_rows("matmul", checks, "x", args.x, args.weights[0].cols);
}

}  // namespace qmill
