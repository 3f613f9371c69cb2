#include "support/kv_pages.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "support/attention_rules.h"

namespace qmill::test {

double e4m3_value(int code) {
  const int exponent = code >> 3 & 15;
  const int mantissa = code & 7;
  const double value =
      exponent == 0 ? std::ldexp(mantissa, -9) : std::ldexp(8 + mantissa, exponent - 10);
  return code >= 128 ? -value : value;
}

double e2m1_value(int code) {
  constexpr std::array kValues = {0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
  return code >= 8 ? -kValues[code - 8] : kValues[code];
}

TestPages::TestPages(Context& ctx, const PagesSpec& spec, std::span<const int64_t> used,
                     Random& random)
    : spec_(spec),
      tensor_(ctx, cache_dtype(spec.type),
              {spec.pages, spec.kv_heads, kPageTokens, cache_row_width(spec.type, spec.head_dim)}) {
  std::vector<double> host(tensor_.view().elements(), is_quantized(spec.type) ? 0xFF : NAN);
  for (const int64_t head : used) {
    if (is_quantized(spec.type)) {
      randomize_quantized(host, head, random);
      continue;
    }
    for (int i = 0; i < channels(); ++i)
      host[head * channels() + i] = i < spec.head_dim ? random.normal() : 0;
  }
  tensor_.upload(host);
}

TestPages::Place TestPages::place(int64_t head, int channel) const {
  const int64_t group = head / 16 * 16 * tensor_.view().shape[3];
  const int64_t slot = head % 16;
  const int64_t scale = group + 4 * slot;
  if (spec_.type != KvType::kNvfp4)
    return {group + 64 + channel / 16 * 256 + slot * 16 + channel % 16, 0, scale};
  const int64_t block = group + 64 + channel / 16 * 144;
  return {block + slot * 8 + channel % 16 / 2, block + 128 + slot, scale};
}

void TestPages::randomize_quantized(std::span<double> bytes, int64_t head, Random& random) const {
  const int64_t scale_at = place(head, 0).scale;
  const bool nvfp4 = spec_.type == KvType::kNvfp4;
  const auto code = [&](int channel) -> int64_t {
    if (channel >= spec_.head_dim) return 0;
    if (spec_.type == KvType::kFp8) return random.integer(0, 126) + random.pick({0, 128});
    return random.integer(0, nvfp4 ? 15 : 255);
  };
  for (int i = 0; i < channels(); ++i) {
    if (!nvfp4) {
      bytes[place(head, i).code] = static_cast<double>(code(i));
    } else if (i % 2 == 0) {
      bytes[place(head, i).code] = static_cast<double>(code(i) + 16 * code(i + 1));
      bytes[place(head, i).block_scale] = static_cast<double>(random.integer(100, 126));
    }
  }
  const auto scale =
      std::bit_cast<uint32_t>(static_cast<float>(random.uniform(0.5, 1.5) / (nvfp4 ? 600 : 90)));
  for (int i = 0; i < 4; ++i) bytes[scale_at + i] = scale >> 8 * i & 0xFF;
}

std::vector<double> TestPages::download() const {
  std::vector<double> stored = tensor_.download();
  if (!is_quantized(spec_.type)) return stored;
  const auto byte = [&](int64_t index) { return static_cast<int>(stored[index]); };
  std::vector<double> values;
  for (int64_t head = 0; head < int64_t{spec_.pages} * spec_.kv_heads * kPageTokens; ++head) {
    const int64_t scale_at = place(head, 0).scale;
    uint32_t scale = 0;
    for (int i = 0; i < 4; ++i) scale |= static_cast<uint32_t>(byte(scale_at + i)) << 8 * i;
    for (int i = 0; i < channels(); ++i) {
      double value = 0;
      if (spec_.type == KvType::kNvfp4) {
        value = e2m1_value(byte(place(head, i).code) >> i % 2 * 4 & 15) *
                e4m3_value(byte(place(head, i).block_scale));
      } else {
        const int code = byte(place(head, i).code);
        value = spec_.type == KvType::kFp8 ? e4m3_value(code) : static_cast<int8_t>(code);
      }
      values.push_back(value * std::bit_cast<float>(scale));
    }
  }
  return values;
}

std::vector<double> TestPages::error_bounds(std::span<const double> head) const {
  const double top = largest_magnitude(head);
  const auto scale = [&](double limit) {
    return spec_.fixed_scale > 0 ? spec_.fixed_scale : top / limit;
  };
  std::vector<double> bounds;
  for (size_t i = 0; i < head.size(); ++i) {
    const double size = std::abs(head[i]);
    double bound = 0;
    if (spec_.type == KvType::kInt8) {
      bound = std::max(scale(127) / 2, size - 127 * scale(127));
    } else if (spec_.type == KvType::kFp8) {
      bound = std::max(size / 16, scale(448) * 0x1p-10);
    } else if (spec_.type == KvType::kNvfp4) {
      // The codes are half a unit apart, or at most two fifths of the value between them.
      const double unit = largest_magnitude(head.subspan(i / 16 * 16, 16)) / 6 * (1 + 1.0 / 16);
      bound = std::max(unit / 4, size / 5) + 6 * scale(448 * 6) * 0x1p-10;
    } else {
      bound = rounding_error(cache_dtype(spec_.type), size);
    }
    bounds.push_back(bound + kFloatError * top);
  }
  return bounds;
}

}  // namespace qmill::test
