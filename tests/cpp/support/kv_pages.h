// The pages of a cache of any type, read back by a decoder written from the formats' definitions.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <vector>

#include "qmill/kv_cache.h"
#include "support/device_tensor.h"
#include "support/random.h"

namespace qmill::test {

inline constexpr std::initializer_list<KvType> kKvTypes = {
    KvType::kF16, KvType::kBF16, KvType::kInt8, KvType::kFp8, KvType::kNvfp4};

double e4m3_value(int code);
double e2m1_value(int code);

struct PagesSpec {
  KvType type;
  float fixed_scale;
  int pages, kv_heads, head_dim;
};

class TestPages {
 public:
  /// The heads numbered `used` hold random values of about unit size, and the others NaN.
  TestPages(Context& ctx, const PagesSpec& spec, std::span<const int64_t> used, Random& random);

  KvPages pages() const { return {tensor_.view(), spec_.type, spec_.fixed_scale}; }
  int channels() const { return cache_channels(spec_.type, spec_.head_dim); }

  /// [pages, kv_heads, kPageTokens, channels()].
  std::vector<double> download() const;

  /// How far storing may move each channel of a head, which is itself computed in fp32.
  std::vector<double> error_bounds(std::span<const double> head) const;

 private:
  /// Where a quantized channel has its code, its block scale and its scale.
  struct Place {
    int64_t code, block_scale, scale;
  };
  Place place(int64_t head, int channel) const;
  void randomize_quantized(std::span<double> bytes, int64_t head, Random& random) const;

  PagesSpec spec_;
  DeviceTensor tensor_;
};

}  // namespace qmill::test
