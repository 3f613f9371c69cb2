#include "qmill/scaled.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <initializer_list>
#include <utility>
#include <vector>

#include "base/integer.h"
#include "base/require.h"
#include "base/rows.h"
#include "formats/list.h"
#include "ops/checks.h"
#include "ops/stored_weight.h"
#include "runtime/context_state.h"
#include "runtime/runtime.h"

namespace qmill {
namespace {

using format::NVFP4;
/// How a checkpoint's tensor holds NVFP4's codes.
using PlainCodes = Planes<4, 1>;

constexpr int kGroupCols = NVFP4::Encoding::kGroupValues;
constexpr int kFp8ScaleCols = kOuterScaleCols<format::F8_E4M3_128::Encoding>;
constexpr float kScaleLimit = 0x1p64F;

/// A layer whose shapes are checked.
class Layer {
 public:
  Layer(std::string_view op, const ScaledTensors& t, Device device)
      : op_(op), t_(t), weight_{.format = t.format, .device = device} {
    const Checks checks(op, Device::cpu());
    const auto matrix = [&](const char* name, const TensorView& view, DType type) {
      checks.tensor(name, view, {type}, {Checks::kAny, Checks::kAny});
      require(view.shape[0] <= 1 || view.strides[0] == view.shape[1], op, ": ", name,
              " must be contiguous");
    };
    const bool nvfp4 = t.format == Format::kNVFP4;
    require(nvfp4 || t.format == Format::kF8_E4M3 || t.format == Format::kI8, op,
            ": the tensors' format is ", t.format, ", and must be F8_E4M3, I8 or NVFP4");
    require(nvfp4 || !t.group_scales.present(), op, ": ", t.format, " has no group_scales");
    matrix("codes", t.codes, DType::kU8);
    matrix("scales", t.scales, DType::kF32);
    find_shape();
    if (t.group_scales.present()) {
      matrix("group_scales", t.group_scales, DType::kU8);
      checks.tensor("group_scales", t.group_scales, {DType::kU8},
                    {weight_.rows, weight_.cols / kGroupCols});
    }
    find_blocks();
  }

  const Weight& weight() const { return weight_; }

  void require_like(const Weight& other, int64_t copies = 1) const {
    require(other.format == weight_.format && other.rows == copies * weight_.rows &&
                other.cols == weight_.cols,
            op_, ": the weight is ", other.format, " [", other.rows, ", ", other.cols,
            "], and the tensors make ", weight_.format, " [", copies * weight_.rows, ", ",
            weight_.cols, "]");
  }

  /// The entry of `scales` that is outer scale `index` of a row.
  float& scale(int64_t row, int64_t index) const {
    return row_of<float>(t_.scales, row / scale_rows_)[index * kFp8ScaleCols / scale_cols_];
  }

  /// The rows of blocks: `codes` itself, or else `storage`, which this allocates.
  std::byte* blocks(Buffer& storage) const {
    if (!t_.group_scales.present()) return static_cast<std::byte*>(t_.codes.data);
    storage = Buffer(Device::cpu(), weight_.rows * row_bytes(weight_.format, weight_.cols));
    return storage.data();
  }

  /// Calls `body(index, codes, scales)` for each block that the tensors hold in two parts.
  template <class Body>
  void for_each_split_block(Context& ctx, Body body) const {
    if (!t_.group_scales.present()) return;
    const int64_t blocks = weight_.cols / NVFP4::kValues;
    ctx.state().host_pool().run(weight_.rows, [&](int64_t row, int) {
      for (int64_t b = 0; b < blocks; ++b) {
        body(row * blocks + b, row_of<uint8_t>(t_.codes, row) + b * NVFP4::kValues / 2,
             row_of<uint8_t>(t_.group_scales, row) + b * NVFP4::kValues / kGroupCols);
      }
    });
  }

  void check_values(Context& ctx) const {
    for (const float scale : std::span(row_of<float>(t_.scales), t_.scales.elements())) {
      require(std::abs(scale) < kScaleLimit, op_, ": a scale is ", scale,
              ", and must be less than 2^64 in magnitude");
    }
    if (t_.format == Format::kF8_E4M3) {
      require(is_below_nan(ctx, t_.codes, 0x7F), op_, ": the codes hold a NaN");
    } else if (t_.group_scales.present()) {
      require(is_below_nan(ctx, t_.group_scales, 0xFF), op_,
              ": a group's scale is negative or NaN");
    }
  }

 private:
  /// Whether the bits of `mask` in each byte are less than E4M3's NaN.
  static bool is_below_nan(Context& ctx, const TensorView& bytes, uint8_t mask) {
    std::atomic<bool> below = true;
    ctx.state().host_pool().run(bytes.shape[0], [&](int64_t row, int) {
      uint8_t largest = 0;
      for (const uint8_t byte : std::span(row_of<uint8_t>(bytes, row), bytes.shape[1]))
        largest = std::max<uint8_t>(largest, byte & mask);
      if (largest >= Float8::kNan) below = false;
    });
    return below;
  }

  void find_shape() {
    weight_.rows = t_.codes.shape[0];
    const int64_t width = t_.codes.shape[1];
    if (t_.format != Format::kNVFP4) {
      weight_.cols = width;
    } else if (t_.group_scales.present()) {
      weight_.cols = 2 * width;
    } else {
      const FormatInfo& info = format_info(t_.format);
      require(width % info.block_bytes == 0, op_, ": codes has rows of ", width,
              " bytes, which is not a whole number of ", t_.format, " blocks");
      weight_.cols = width / info.block_bytes * info.block_values;
    }
    check_weight_shape(op_, weight_);
  }

  void find_blocks() {
    require(std::min(t_.block_rows, t_.block_cols) > 0 &&
                std::max(t_.block_rows, t_.block_cols) <= kWholeRow,
            op_, ": a block cannot be ", t_.block_rows, " x ", t_.block_cols);
    const auto [down, across] = std::pair{t_.scales.shape[0], t_.scales.shape[1]};
    scale_rows_ = down == weight_.rows ? 1 : down == 1 ? INT32_MAX : t_.block_rows;
    scale_cols_ = across == 1 ? kWholeRow : t_.block_cols;
    require((down == 1 || down == ceil_div(weight_.rows, scale_rows_)) &&
                across == ceil_div(weight_.cols, scale_cols_),
            op_, ": the scales are [", down, ", ", across, "], which is not one for the tensor [",
            weight_.rows, ", ", weight_.cols, "], for each row or for each block of ",
            t_.block_rows, " x ", t_.block_cols);
    if (across == 1) return;
    require(t_.format == Format::kF8_E4M3 && scale_cols_ % kFp8ScaleCols == 0, op_, ": ", t_.format,
            " with a scale for each ", scale_cols_, " columns is not implemented");
    weight_.format = Format::kF8_E4M3_128;
  }

  std::string_view op_;
  const ScaledTensors& t_;
  Weight weight_;
  int64_t scale_rows_ = 0;  // That share an entry of `scales`.
  int64_t scale_cols_ = 0;
};

/// Interleaves the rows of `parts`.
void pack(std::string_view op, Context& ctx, std::initializer_list<const ScaledTensors*> parts,
          const Weight& weight) {
  Checks(op, ctx).weight(weight);
  std::vector<Buffer> storage(parts.size());
  std::vector<const std::byte*> sources;
  std::vector<Layer> layers;
  for (const ScaledTensors* part : parts) {
    const Layer& layer = layers.emplace_back(op, *part, ctx.device());
    layer.require_like(weight, std::ssize(parts));
    layer.check_values(ctx);
    std::byte* const blocks = layer.blocks(storage[sources.size()]);
    layer.for_each_split_block(ctx, [&](size_t index, const uint8_t* codes, const uint8_t* scales) {
      Parts<NVFP4::kValues> block;
      Bytes<NVFP4::kValues / 2> bytes;
      std::memcpy(&bytes, codes, sizeof(bytes));
      std::memcpy(&block.scale, scales, sizeof(block.scale));
      PlainCodes::read(bytes, block.code);
      store_block<NVFP4>(blocks, index, NVFP4::join(block));
    });
    sources.push_back(blocks);
  }
  const int64_t count = count_outer_scales(weight.format, weight.cols);
  std::vector<float> scales;
  scales.reserve(weight.rows * count);
  for (int64_t row = 0; row < layers[0].weight().rows; ++row) {
    for (const Layer& layer : layers) {
      for (int64_t i = 0; i < count; ++i) scales.push_back(layer.scale(row, i));
    }
  }
  StoredWeight(weight).pack(ctx, sources, std::move(scales));
}

}  // namespace

Weight describe_weight(const ScaledTensors& tensors, Device device) {
  return Layer("describe_weight", tensors, device).weight();
}

void pack_weight(Context& ctx, const ScaledTensors& tensors, const Weight& weight) {
  pack("pack_weight", ctx, {&tensors}, weight);
}

void pack_gated_weight(Context& ctx, const ScaledTensors& gate, const ScaledTensors& up,
                       const Weight& weight) {
  pack("pack_gated_weight", ctx, {&gate, &up}, weight);
}

void unpack_weight(Context& ctx, const Weight& weight, const ScaledTensors& tensors) {
  constexpr std::string_view kOp = "unpack_weight";
  Checks(kOp, ctx).weight(weight);
  const Layer layer(kOp, tensors, ctx.device());
  layer.require_like(weight);
  Buffer storage;
  std::byte* const blocks = layer.blocks(storage);
  const std::vector<float> outer = StoredWeight(weight).unpack(ctx, blocks);
  const int64_t count = count_outer_scales(weight.format, weight.cols);
  for (int64_t i = 0; i < std::ssize(outer); ++i) layer.scale(i / count, i % count) = outer[i];
  layer.for_each_split_block(ctx, [&](size_t index, uint8_t* codes, uint8_t* scales) {
    const auto block = NVFP4::split(load_block<NVFP4>(blocks, index));
    std::ranges::copy(PlainCodes::write(block.code), codes);
    std::memcpy(scales, &block.scale, sizeof(block.scale));
  });
}

}  // namespace qmill
