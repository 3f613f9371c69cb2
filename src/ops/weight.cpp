#include "qmill/weight.h"

#include <algorithm>
#include <array>

#include "base/require.h"
#include "cpu/weights/weights.h"
#include "cuda/weights/weights.h"
#include "formats/list.h"
#include "ops/checks.h"
#include "ops/stored_weight.h"
#include "runtime/dispatch.h"

namespace qmill {
namespace {

void check_blocks(std::string_view op, std::string_view name, size_t bytes, const Weight& weight,
                  int64_t rows) {
  const size_t needed = rows * row_bytes(weight.format, weight.cols);
  require(bytes == needed, op, ": ", name, " has ", bytes, " bytes, and ", weight.format, " [",
          rows, ", ", weight.cols, "] has ", needed);
}

/// Not every kernel would pass a NaN of this format on.
void check_codes(std::string_view op, std::span<const std::byte> blocks, const Weight& weight) {
  if (weight.format != Format::kF8_E4M3) return;
  uint8_t largest = 0;
  for (const std::byte code : blocks)
    largest = std::max<uint8_t>(largest, std::to_integer<uint8_t>(code) & Float8::kNan);
  require(largest != Float8::kNan, op, ": the codes hold a NaN");
}

}  // namespace

size_t packed_bytes(const Weight& weight) {
  check_weight_shape("packed_bytes", weight);
  return StoredWeight(weight).bytes();
}

void pack_weight(Context& ctx, std::span<const std::byte> blocks, const Weight& weight) {
  Checks("pack_weight", ctx).weight(weight);
  check_blocks("pack_weight", "blocks", blocks.size(), weight, weight.rows);
  check_codes("pack_weight", blocks, weight);
  StoredWeight(weight).pack(ctx, std::array{blocks.data()});
}

void pack_gated_weight(Context& ctx, std::span<const std::byte> gate, std::span<const std::byte> up,
                       const Weight& weight) {
  constexpr std::string_view kOp = "pack_gated_weight";
  Checks(kOp, ctx).weight(weight);
  require(weight.rows % 2 == 0, kOp, ": the weight needs an even number of rows, not ",
          weight.rows);
  check_blocks(kOp, "gate", gate.size(), weight, weight.rows / 2);
  check_blocks(kOp, "up", up.size(), weight, weight.rows / 2);
  for (const std::span blocks : {gate, up}) check_codes(kOp, blocks, weight);
  StoredWeight(weight).pack(ctx, std::array{gate.data(), up.data()});
}

void unpack_weight(Context& ctx, const Weight& weight, std::span<std::byte> blocks) {
  Checks("unpack_weight", ctx).weight(weight);
  check_blocks("unpack_weight", "blocks", blocks.size(), weight, weight.rows);
  StoredWeight(weight).unpack(ctx, blocks.data());
}

void gather_rows(Context& ctx, const Weight& weight, const TensorView& ids, const TensorView& out) {
  const Checks checks("gather_rows", ctx);
  checks.weight(weight);
  checks.tensor("ids", ids, {DType::kI32}, {Checks::kAny});
  checks.output("out", out, kFloatTypes, {ids.shape[0], weight.cols});
  if (ids.shape[0] == 0) return;
  const StoredWeight stored(weight);
  dispatch(
      ctx, [&](auto& pool) { cpu::gather_rows(pool, stored.blocks, stored.columns(), ids, out); },
      [&](auto& gpu) { cuda::gather_rows(gpu, stored.blocks, stored.columns(), ids, out); });
}

}  // namespace qmill
