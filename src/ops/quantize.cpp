#include "ops/quantize.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <string>

#include "base/integer.h"
#include "base/require.h"
#include "formats/encode.h"
#include "formats/list.h"
#include "runtime/context_state.h"

namespace qmill {
namespace {

/// The values of one task: a whole number of blocks in every format.
constexpr size_t kChunk = 8192;

size_t count_values(std::string_view op, Format format, size_t bytes) {
  const FormatInfo& info = format_info(format);
  require(bytes % info.block_bytes == 0, op, ": ", bytes, " bytes are not a whole number of ",
          format, " blocks");
  return bytes / info.block_bytes * info.block_values;
}

/// Calls `body(first, count)` for chunks that cover [0, values).
template <class Body>
void for_each_chunk(Context& ctx, size_t values, const Body& body) {
  const auto chunks = static_cast<int64_t>(ceil_div(values, kChunk));
  ctx.state().host_pool().run(chunks, [&](int64_t chunk, int) {
    const size_t first = static_cast<size_t>(chunk) * kChunk;
    body(first, std::min(kChunk, values - first));
  });
}

void decode_values(Format format, const std::byte* blocks, size_t first, std::span<float> values) {
  visit_format(format, [&]<class F>(F) {
    for (size_t i = 0; i < values.size() / F::kValues; ++i) {
      decode_block<F>(load_block<F>(blocks, first / F::kValues + i), &values[i * F::kValues]);
    }
  });
}

/// Returns false if the block at `values` is too large for F.
template <class F>
bool encode_block(const float* values, std::byte* blocks, size_t index) {
  if constexpr (EncodableFormat<F>) {
    std::array<float, F::kValues> copy;
    std::copy_n(values, F::kValues, copy.begin());
    const auto parts = encode<typename F::Encoding>(copy);
    store_block<F>(blocks, index, F::join(parts));
    return std::isfinite(parts.d.to_float()) && std::isfinite(parts.m.to_float());
  } else if constexpr (std::is_same_v<typename F::Block, float>) {
    store_block<F>(blocks, index, *values);
    return true;
  } else {
    const auto rounded = F::Block::from_float(*values);
    store_block<F>(blocks, index, rounded);
    return std::isfinite(rounded.to_float());
  }
}

template <class F>
constexpr bool kQuantizable = EncodableFormat<F> || (!BlockFormat<F> && !OuterScaledFormat<F>);

/// Returns false if `values` are too large for `format`.
bool encode_values(Format format, std::span<const float> values, std::byte* blocks, size_t first) {
  bool fits = true;
  visit_format(format, [&]<class F>(F) {
    if constexpr (kQuantizable<F>) {
      for (size_t i = 0; i < values.size() / F::kValues; ++i) {
        fits &= encode_block<F>(&values[i * F::kValues], blocks, first / F::kValues + i);
      }
    }
  });
  return fits;
}

}  // namespace

void require_quantizable(Format format) {
  if (visit_format(format, []<class F>(F) { return kQuantizable<F>; })) return;
  std::string choices;
  for_each_format([&]<class F>(F) {
    if (kQuantizable<F>) choices += concat(choices.empty() ? "" : ", ", F::kName);
  });
  fail("cannot quantize to ", format, ": choose one of ", choices, ", or load a ", format,
       " GGUF file");
}

void quantize(Context& ctx, Format from, std::span<const std::byte> source, Format to,
              std::span<std::byte> blocks) {
  require_quantizable(to);
  require(format_info(from).block_values == 1, "quantize: the source is already ", from);
  const size_t total = count_values("quantize", from, source.size());
  const size_t room = count_values("quantize", to, blocks.size());
  require(total == room, "quantize: the source has ", total, " values, the ", to, " blocks ", room);

  std::atomic<bool> finite = true;
  std::atomic<bool> fits = true;
  for_each_chunk(ctx, total, [&](size_t first, size_t count) {
    std::array<float, kChunk> buffer;
    const std::span values(buffer.data(), count);
    decode_values(from, source.data(), first, values);
    if (std::ranges::count_if(values, [](float x) { return !std::isfinite(x); }) > 0) {
      finite = false;
    } else if (!encode_values(to, values, blocks.data(), first)) {
      fits = false;
    }
  });
  require(finite, "quantize: the weights hold a NaN or an infinity");
  require(fits, "quantize: the weights hold a value that is too large for ", to);
}

void dequantize(Context& ctx, Format format, std::span<const std::byte> blocks,
                std::span<float> values) {
  const size_t total = count_values("dequantize", format, blocks.size());
  require(total == values.size(), "dequantize: the blocks have ", total, " values, the output ",
          values.size());
  for_each_chunk(ctx, total, [&](size_t first, size_t count) {
    decode_values(format, blocks.data(), first, values.subspan(first, count));
  });
}

}  // namespace qmill
