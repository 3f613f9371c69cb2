// Seeded random inputs that are the same on every platform. Free of GoogleTest, for benchmarks.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <vector>

#include "formats/kv_codes.h"
#include "formats/list.h"

namespace qmill::test {

/// SplitMix64.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t bits() {
    uint64_t z = state_ += 0x9E3779B97F4A7C15;
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB;
    return z ^ (z >> 31);
  }

  /// In [low, high].
  int64_t integer(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(bits() % static_cast<uint64_t>(high - low + 1));
  }

  /// As `integer`, for the sizes that are ints.
  int count(int low, int high) { return static_cast<int>(integer(low, high)); }

  bool coin() { return (bits() & 1) != 0; }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[bits() % choices.size()];
  }

  double uniform(double low, double high) {
    return low + (high - low) * static_cast<double>(bits() >> 11) * 0x1p-53;
  }

  /// Mean 0 and variance 1, and close to normal: the sum of four uniform numbers.
  double normal() {
    const uint64_t word = bits();
    int64_t sum = -2 * 0xFFFF;
    for (int shift = 0; shift < 64; shift += 16) sum += static_cast<uint16_t>(word >> shift);
    return static_cast<double>(sum) * (std::sqrt(3.0) / 0x10000);
  }

  std::vector<double> normals(int64_t count, double deviation = 1, double mean = 0) {
    std::vector<double> values(count);
    for (double& value : values) value = mean + deviation * normal();
    return values;
  }

 private:
  uint64_t state_;
};

inline uint8_t nearest_e4m3(double value) {
  return static_cast<uint8_t>(kv::E4M3::encode(static_cast<float>(value)));
}

/// The root mean square of the values of random bits when `d` is 1, offsets centring them.
template <BlockFormat F>
double spread_of_values() {
  using E = typename F::Encoding;
  if constexpr (VectorFormat<F>) {
    const double levels = E::kFlips ? 0.52 * E::Codebook::kLevels.back() : 6.4;
    return E::Codebook::kUnit * levels * (1.15 * (1 << F::scale(0).width));
  } else {
    const double levels = MappedEncoding<E> ? 0.52 * std::abs(E::level(15)) : 0.3 * (1 << E::kBits);
    if (E::kScaling == Scaling::kLongBlock) return 1;
    if (E::kScaling == Scaling::kFloat8) return levels / 2;
    if (E::kScaling == Scaling::kScale16) return levels * (E::kBits == 6 ? 74 : 18);
    if (E::kScaling == Scaling::kScale32) return levels * 18;
    if (E::kScaling == Scaling::kScaleMin16) return levels * 13;
    return E::kScaling == Scaling::kScaleMin32 ? levels * 56 : levels;
  }
}

/// A block of random bits, apart from `d` and `m`. Those have either sign, and a size that puts the
/// values' root mean square near `scale`. An offset roughly centres the values, as in real files.
template <BlockFormat F>
typename F::Block random_block(Random& random, double scale) {
  using E = typename F::Encoding;
  std::array<uint64_t, (sizeof(typename F::Block) + 7) / 8> words;
  for (uint64_t& word : words) word = random.bits();
  auto block = load_block<F>(reinterpret_cast<const std::byte*>(words.data()), 0);

  const double d =
      scale / spread_of_values<F>() * random.uniform(0.5, 1.5) * (random.coin() ? 1 : -1);
  if constexpr (requires { block.d; }) {
    block.d = Half::from_float(static_cast<float>(d));
  } else if constexpr (requires { block.e; }) {
    if (d == 0) return {};
    block.e = static_cast<uint8_t>(128 + std::lround(std::log2(std::abs(d))));
  } else if constexpr (ScaledBy<E, Scaling::kFloat8>) {
    for (uint8_t& byte : block.scales) byte = nearest_e4m3(std::abs(d) * random.uniform(0.5, 1.5));
  } else {
    auto parts = F::split(block);
    parts.d = Half::from_float(static_cast<float>(d));
    block = F::join(parts);
  }
  if constexpr (requires { block.m; }) {
    const double mid = E::kScaling == Scaling::kBlockOffset ? E::level(0) : -E::level(0);
    block.m = Half::from_float(static_cast<float>(d * mid * random.uniform(0.5, 1.25)));
  }
  if constexpr (requires { block.zero; }) {
    block.zero = static_cast<uint16_t>(random.integer(0, 1 << E::kBits));
    for (uint8_t& code : block.codes) code %= 1 << E::kBits;
  }
  // TQ1_0 has several bytes for some codes.
  if constexpr (F::kFormat == Format::kTQ1_0) block = F::join(F::split(block));
  return block;
}

/// `rows` rows of valid blocks, whose values have a root mean square near `scale`.
template <class F>
std::vector<std::byte> random_blocks(int64_t rows, int64_t cols, Random& random,
                                     double scale = 0.05) {
  using Block = typename F::Block;
  std::vector<std::byte> blocks(rows * cols / F::kValues * sizeof(Block));
  for (size_t i = 0; i < blocks.size() / sizeof(Block); ++i) {
    if constexpr (BlockFormat<F>) {
      store_block<F>(blocks.data(), i, random_block<F>(random, scale));
    } else if constexpr (std::is_same_v<Block, Float8>) {
      store_block<F>(blocks.data(), i, {nearest_e4m3(scale * random.normal())});
    } else if constexpr (std::is_same_v<Block, Int8>) {  // They take their whole range.
      store_block<F>(blocks.data(), i, {static_cast<uint8_t>(random.bits())});
    } else if constexpr (std::is_same_v<Block, float>) {
      store_block<F>(blocks.data(), i, static_cast<float>(scale * random.normal()));
    } else {
      const auto value = static_cast<float>(scale * random.normal());
      store_block<F>(blocks.data(), i, Block::from_float(value));
    }
  }
  return blocks;
}

inline std::vector<std::byte> random_blocks(Format format, int64_t rows, int64_t cols,
                                            Random& random, double scale = 0.05) {
  return visit_format(format,
                      [&]<class F>(F) { return random_blocks<F>(rows, cols, random, scale); });
}

}  // namespace qmill::test
