#include "cpu/attention/heads.h"

#include <array>
#include <bit>
#include <cstring>

#include "cpu/float_rows.h"

namespace qmill::cpu {
namespace {

using kv::kBlockChannels;

template <KvType Type>
constexpr auto kCodeValues = [] {
  std::array<float, 256> values{};
  for (uint32_t code = 0; code < values.size(); ++code) values[code] = kv::decode(Type, code);
  return values;
}();

TensorView view_of(const attn::HeadRows& rows, int outer, int token, int head) {
  TensorView view;
  view.data = rows.row(outer, token, head);
  view.dtype = rows.type;
  return view;
}

float largest_magnitude(std::span<const float> values) {
  uint32_t largest = 0;
  for (const float x : values) largest = std::max(largest, kv::magnitude_bits(x));
  return std::bit_cast<float>(largest);
}

void dequantize(const uint8_t* group, kv::Group layout, int slot, std::span<float> to) {
  float scale = 0;
  std::memcpy(&scale, group + kv::Group::scale(slot), sizeof(scale));
  const auto& bytes =
      layout.type == KvType::kInt8 ? kCodeValues<KvType::kInt8> : kCodeValues<KvType::kFp8>;
  for (size_t block = 0; block < to.size() / kBlockChannels; ++block) {
    const uint8_t* codes = group + layout.codes(slot, block);
    float* out = &to[block * kBlockChannels];
    if (layout.type != KvType::kNvfp4) {
      for (int i = 0; i < kBlockChannels; ++i) out[i] = bytes[codes[i]] * scale;
      continue;
    }
    const float unit = bytes[group[layout.block_scale(slot, block)]] * scale;
    for (int i = 0; i < kBlockChannels; i += 2) {
      out[i] = kCodeValues<KvType::kNvfp4>[codes[i / 2] & 15] * unit;
      out[i + 1] = kCodeValues<KvType::kNvfp4>[codes[i / 2] >> 4] * unit;
    }
  }
}

void quantize(std::span<const float> from, float fixed_scale, uint8_t* group, kv::Group layout,
              int slot) {
  const KvType type = layout.type;
  const float scale = kv::head_scale(type, largest_magnitude(from), fixed_scale);
  std::memcpy(group + kv::Group::scale(slot), &scale, sizeof(scale));
  for (size_t block = 0; block < from.size() / kBlockChannels; ++block) {
    uint8_t* codes = group + layout.codes(slot, block);
    const std::span x = from.subspan(block * kBlockChannels, kBlockChannels);
    if (type != KvType::kNvfp4) {
      for (int i = 0; i < kBlockChannels; ++i) codes[i] = kv::encode(type, x[i], scale);
      continue;
    }
    const uint32_t code = kv::encode_block_scale(largest_magnitude(x), scale);
    group[layout.block_scale(slot, block)] = code;
    const float unit = scale * kv::E4M3::decode(code);
    for (int i = 0; i < kBlockChannels; i += 2) {
      codes[i / 2] = kv::encode(type, x[i], unit) | kv::encode(type, x[i + 1], unit) << 4;
    }
  }
}

}  // namespace

void load_head(const attn::HeadRows& rows, int outer, int token, int head, std::span<float> to) {
  if (!rows.quantized())
    return load_floats(view_of(rows, outer, token, head), 0, to.first(rows.dim));
  dequantize(reinterpret_cast<const uint8_t*>(rows.group(outer, token, head)), {rows.encoding},
             token % kv::Group::kTokens, to.first(rows.dim));
}

void store_head(std::span<const float> from, const attn::HeadRows& rows, int outer, int token,
                int head, float fixed_scale) {
  if (!rows.quantized())
    return store_floats(from.first(rows.dim), view_of(rows, outer, token, head), 0);
  quantize(from.first(rows.dim), fixed_scale,
           reinterpret_cast<uint8_t*>(rows.group(outer, token, head)), {rows.encoding},
           token % kv::Group::kTokens);
}

}  // namespace qmill::cpu
