#include "models/load/transposed_experts.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "base/require.h"
#include "formats/mxfp4.h"

namespace qmill::models {
namespace {

using format::MXFP4;

constexpr int kCodeBytes = MXFP4::kValues / 2;

/// From [cols, rows] to [rows, cols], in tiles that stay in the cache.
template <size_t ElementBytes>
std::vector<std::byte> transposed(std::span<const std::byte> from, int64_t rows, int64_t cols) {
  constexpr int64_t kTile = 64;
  std::vector<std::byte> to(from.size());
  for (int64_t first = 0; first < cols; first += kTile) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t col = first; col < std::min(first + kTile, cols); ++col) {
        std::memcpy(&to[(row * cols + col) * ElementBytes],
                    &from[(col * rows + row) * ElementBytes], ElementBytes);
      }
    }
  }
  return to;
}

/// A folder's byte holds two neighbouring codes. GGUF's holds codes i and i + 16.
std::vector<std::byte> mxfp4_blocks(std::span<const std::byte> codes,
                                    std::span<const std::byte> scales) {
  std::vector<std::byte> blocks(scales.size() * sizeof(MXFP4::Block));
  std::byte* to = blocks.data();
  for (size_t block = 0; block < scales.size(); ++block) {
    *to++ = scales[block];
    for (int i = 0; i < kCodeBytes / 2; ++i) {
      const std::byte low = codes[block * kCodeBytes + i];
      const std::byte high = codes[block * kCodeBytes + kCodeBytes / 2 + i];
      *to++ = (low & std::byte{0x0F}) | high << 4;
      *to++ = low >> 4 | (high & std::byte{0xF0});
    }
  }
  return blocks;
}

Loader::ExpertSources mxfp4_experts(TensorSet& tensors, const Name& name, int64_t count,
                                    int64_t rows, int64_t cols) {
  const int64_t row_blocks = cols / MXFP4::kValues;
  const io::StoredTensor& codes = tensors.use_bytes(
      name + "_blocks", {count, rows, row_blocks, kCodeBytes}, count * rows * cols);
  const io::StoredTensor& scales = tensors.use_bytes(name + "_scales", {count, rows, row_blocks});
  require<FileError>(cols % MXFP4::kValues == 0, tensors.checkpoint().name, ": tensor ", codes.name,
                     " cannot hold rows of ", cols, " values");
  Loader::ExpertSources sources;
  for (int64_t e = 0; e < count; ++e) {
    sources.push_back({{.tensor = {codes.name, "MXFP4", Format::kMXFP4, {rows, cols}, {}},
                        .make_data = [&codes, &scales, e] {
                          return mxfp4_blocks(codes.slice(e, 1).data, scales.slice(e, 1).data);
                        }}});
  }
  return sources;
}

}  // namespace

Loader::ExpertSources transposed_experts(TensorSet& tensors, const Name& name, int64_t count,
                                         int64_t rows, int64_t cols) {
  if (tensors.find(name + "_blocks")) return mxfp4_experts(tensors, name, count, rows, cols);
  const io::StoredTensor& stack = tensors.use(name, {count, cols, rows});
  const int bytes = format_info(*stack.format).block_bytes;
  const auto transpose = bytes == 4 ? transposed<4> : bytes == 2 ? transposed<2> : transposed<1>;
  Loader::ExpertSources sources;
  for (int64_t e = 0; e < count; ++e) {
    sources.push_back(
        {{.tensor = {stack.name, stack.type, stack.format, {rows, cols}, {}},
          .make_data = [=, &stack] { return transpose(stack.slice(e, 1).data, rows, cols); }}});
  }
  return sources;
}

}  // namespace qmill::models
