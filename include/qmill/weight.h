#pragma once

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <span>
#include <string_view>

#include "qmill/context.h"
#include "qmill/tensor.h"

namespace qmill {

/// How a file stores a weight. The values below 1000 are GGUF's type ids.
enum class Format : int32_t {
  kF32 = 0,
  kF16 = 1,
  kQ4_0 = 2,
  kQ4_1 = 3,
  kQ5_0 = 6,
  kQ5_1 = 7,
  kQ8_0 = 8,
  kQ2_K = 10,
  kQ3_K = 11,
  kQ4_K = 12,
  kQ5_K = 13,
  kQ6_K = 14,
  kIQ2_XXS = 16,
  kIQ2_XS = 17,
  kIQ3_XXS = 18,
  kIQ1_S = 19,
  kIQ4_NL = 20,
  kIQ3_S = 21,
  kIQ2_S = 22,
  kIQ4_XS = 23,
  kIQ1_M = 29,
  kBF16 = 30,
  kTQ1_0 = 34,
  kTQ2_0 = 35,
  kMXFP4 = 39,
  /// Its scale for the tensor, if it has one, is not in its blocks: see qmill/scaled.h.
  kNVFP4 = 40,
  kQ1_0 = 41,
  kQ2_0 = 42,
  kF8_E4M3 = 43,  ///< Likewise its scale for the tensor or for each row.
  // These come as several tensors: see qmill/grouped.h.
  kGptq = 1000,  ///< Stores each zero point less one.
  kGptqV2 = 1001,
  kAwq = 1002,
  kCompressedInt = 1003,  ///< The integers of compressed-tensors.
  // So do these: see qmill/scaled.h.
  kF8_E4M3_128 = 1010,  ///< FP8 with a scale for each 128 columns of a row.
  kI8 = 1011,           ///< int8 with a scale for each row.
};

struct FormatInfo {
  Format format;
  std::string_view name;  ///< As GGUF spells it: "Q4_K".
  int block_values;       ///< A row's length is a multiple of this.
  int block_bytes;
};

/// Every GGUF format that qmill reads.
std::span<const FormatInfo> formats();
/// These throw `InvalidArgument` for a format that is not in `formats()`. Case is ignored.
const FormatInfo& format_info(Format format);
const FormatInfo& format_info(std::string_view name);

std::ostream& operator<<(std::ostream& out, Format format);

/// What a weight of qmill/grouped.h adds to its descriptor. `describe_weight` fills it in.
struct Grouping {
  int32_t bits = 0;
  int64_t group_size = 0;  ///< At most the weight's columns.
  // These two describe the private layout.
  int32_t block_cols = 0;
  int64_t reordered_cols = 0;

  bool operator==(const Grouping&) const = default;
};

/// A matrix [rows, cols] in its device's layout: a plain descriptor and one buffer, which the
/// caller owns. The buffer holds no pointers, so it may be copied to any device of the same kind.
/// The layout is private and may change between releases: store what `unpack_weight` gives.
struct Weight {
  Format format = Format::kF32;
  int64_t rows = 0;  ///< Outputs.
  int64_t cols = 0;  ///< Inputs.
  Device device;
  void* data = nullptr;  ///< `packed_bytes(*this)` bytes, aligned to 16.
  Grouping grouping{};
};

/// The size of `weight`'s buffer. Does not look at `weight.data`.
size_t packed_bytes(const Weight& weight);

/// Rearranges `blocks`, which are `weight.rows` rows of GGUF blocks in host memory, into
/// `weight.data`. Nothing is lost. Unlike an op, this allocates and waits for the device.
void pack_weight(Context& ctx, std::span<const std::byte> blocks, const Weight& weight);

/// As `pack_weight`, for the two matrices of a gated product, each of `weight.rows / 2` rows:
/// row 2i of `weight` is row i of `gate`, and row 2i + 1 is row i of `up`.
void pack_gated_weight(Context& ctx, std::span<const std::byte> gate, std::span<const std::byte> up,
                       const Weight& weight);

/// The inverse of `pack_weight`, which is exact for any blocks that ggml's quantizers write.
void unpack_weight(Context& ctx, const Weight& weight, std::span<std::byte> blocks);

/// out[i, :] = row ids[i] of `weight`, decoded exactly and then rounded to `out`'s type. An id
/// outside [0, rows) gives a row of zeros.
///
/// ids: i32 [count], contiguous. out: f32, f16 or bf16 [count, cols], last axis contiguous.
void gather_rows(Context& ctx, const Weight& weight, const TensorView& ids, const TensorView& out);

}  // namespace qmill
