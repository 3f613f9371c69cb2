#include "base/require.h"
#include "cpu/matmul/matmul.h"
#include "cuda/matmul/matmul.h"
#include "formats/int8_rows.h"
#include "ops/matmul_checks.h"
#include "qmill/matmul.h"
#include "runtime/dispatch.h"

namespace qmill {
namespace {

constexpr std::string_view kOp = "quantize_activations";
constexpr int64_t kMaxExtent = int64_t{1} << 24;

}  // namespace

int64_t quantized_row_bytes(Device device, int64_t cols) {
  constexpr int kRun = tiled::Int8Record::kRunCols;
  require(cols > 0 && cols <= kMaxExtent && cols % kRun == 0, kOp, ": there are ", cols,
          " columns, and must be a multiple of ", kRun, " from ", kRun, " to ", kMaxExtent);
  return device.is_cuda() ? tiled::int8_row_bytes(cols) : cpu::quantized_row_bytes(cols);
}

void quantize_activations(Context& ctx, const QuantizeActivationsArgs& args) {
  const Checks checks(kOp, ctx);
  checks.tensor("x", args.x, kFloatTypes, {Checks::kAny, Checks::kAny});
  require(args.x.shape[0] <= kMaxExtent, kOp, ": ", args.x.shape[0],
          " tokens are too many for one call");
  check_quantized_rows(kOp, checks, "out", args.out, args.x.shape[1]);
  checks.output("out", args.out, {DType::kU8}, {args.x.shape[0], Checks::kAny});
  check_norm(kOp, checks, args.norm_weight, args.norm_eps, args.x.shape[1]);
  if (args.x.shape[0] == 0) return;
  checks.apart({"out", args.out}, {{"x", args.x}});
  dispatch(
      ctx, [&](auto& pool) { cpu::quantize_activations(pool, args); },
      [&](auto& gpu) { cuda::quantize_activations(gpu, args); });
}

}  // namespace qmill
