// Random GPTQ and AWQ layers, packed here from their numbers with nothing of the library's.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <ostream>
#include <vector>

#include "base/integer.h"
#include "qmill/grouped.h"
#include "support/random.h"

namespace qmill::test {

struct GroupedSpec {
  enum class Order : uint8_t {
    kNoIndex,
    kPlain,     ///< g_idx is present, and says what its absence would.
    kShuffled,  ///< Act-order.
    kUneven,    ///< Any column may be in any group but the first, which is empty.
  };

  Format format = Format::kGptq;
  int bits = 4;
  int64_t group_size = 128;
  Order order = Order::kNoIndex;
  int64_t rows = 72;
  int64_t cols = 384;
};

inline std::ostream& operator<<(std::ostream& out, const GroupedSpec& spec) {
  constexpr std::array kOrders = {"", "_plain", "_shuffled", "_uneven"};
  out << spec.format << '_' << spec.bits << "bit_";
  if (spec.group_size > 0) out << "group" << spec.group_size << '_';
  return out << spec.rows << 'x' << spec.cols << kOrders[static_cast<int>(spec.order)];
}

struct GroupedLayer {
  /// Layers of one `spec` have the same g_idx, whatever their `seed`.
  explicit GroupedLayer(const GroupedSpec& layer_spec, uint64_t seed = 1)
      : spec(layer_spec),
        per_word(32 / spec.bits),
        group_size(spec.group_size < 0 ? spec.cols : spec.group_size),
        groups(ceil_div(spec.cols, group_size)),
        qweight(spec.rows * spec.cols / per_word),
        qzeros(groups * spec.rows / per_word) {
    draw_groups();
    Random random(seed);
    const int64_t largest = (1 << spec.bits) - 1;
    std::vector<int64_t> zeros;
    for (int64_t i = 0; i < groups * spec.rows; ++i) {
      const int64_t stored =
          random.pick({int64_t{0}, largest, largest / 2, random.integer(0, largest)});
      put_along_rows(qzeros, i, stored);
      zeros.push_back(stored + (spec.format == Format::kGptq ? 1 : 0));
      scales.push_back(
          Half::from_float(static_cast<float>(0.1 * random.normal() / static_cast<double>(largest)))
              .bits);
    }
    for (int64_t n = 0; n < spec.rows; ++n) {
      for (int64_t k = 0; k < spec.cols; ++k) {
        const int64_t code = random.integer(0, largest);
        if (spec.format == Format::kAwq) {
          put_along_rows(qweight, k * spec.rows + n, code);
        } else {
          qweight[k / per_word * spec.rows + n] |= code << spec.bits * (k % per_word);
        }
        const int64_t group = g_idx[k] * spec.rows + n;
        const double scale = Half{scales[group]}.to_float();
        values.push_back(scale * static_cast<double>(code - zeros[group]));
        magnitudes.push_back(std::abs(scale) * static_cast<double>(code + zeros[group]));
      }
    }
  }

  GroupedTensors tensors() {
    const auto view = [](auto& data, DType type, std::initializer_list<int64_t> shape) {
      return TensorView::contiguous(data.data(), type, Device::cpu(), shape);
    };
    const int64_t words = spec.rows / per_word;
    return {spec.format,
            spec.bits,
            spec.group_size,
            spec.format == Format::kAwq
                ? view(qweight, DType::kI32, {spec.cols, words})
                : view(qweight, DType::kI32, {spec.cols / per_word, spec.rows}),
            view(qzeros, DType::kI32, {groups, words}),
            view(scales, DType::kF16, {groups, spec.rows}),
            spec.order == GroupedSpec::Order::kNoIndex ? TensorView{}
                                                       : view(g_idx, DType::kI32, {spec.cols})};
  }

  GroupedSpec spec;
  int per_word;
  int64_t group_size;
  int64_t groups;
  std::vector<uint32_t> qweight;
  std::vector<uint32_t> qzeros;
  std::vector<uint16_t> scales;
  std::vector<int32_t> g_idx;
  std::vector<double> values;      ///< [rows, cols], exact.
  std::vector<double> magnitudes;  ///< What rounding errors are relative to.

 private:
  void draw_groups() {
    Random random(0);
    for (int64_t k = 0; k < spec.cols; ++k) {
      const bool uneven = spec.order == GroupedSpec::Order::kUneven;
      g_idx.push_back(
          static_cast<int32_t>(uneven ? random.integer(1, groups - 1) : k / group_size));
      if (spec.order == GroupedSpec::Order::kShuffled)
        std::swap(g_idx[k], g_idx[random.integer(0, k)]);
    }
  }

  void put_along_rows(std::vector<uint32_t>& words, int64_t index, int64_t value) const {
    constexpr std::array kAwqRows = {0, 2, 4, 6, 1, 3, 5, 7};
    int64_t field = index % per_word;
    if (spec.format == Format::kAwq) field = std::ranges::find(kAwqRows, field) - kAwqRows.begin();
    words[index / per_word] |= value << spec.bits * field;
  }
};

}  // namespace qmill::test
