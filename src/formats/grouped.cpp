#include "formats/grouped.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "base/integer.h"
#include "base/rows.h"
#include "formats/list.h"

namespace qmill::grouped {
namespace {

/// A code or a zero point, within a word of a tensor.
struct Field {
  uint32_t& word;
  int shift;
  uint32_t mask;

  uint32_t get() const { return word >> shift & mask; }
  void set(uint32_t value) const { word = (word & ~(mask << shift)) | value << shift; }
};

/// An entry of scales in bf16 or f32.
float wide_scale(const TensorView& scales, size_t line, size_t index) {
  return scales.dtype == DType::kF32 ? row_of<float>(scales, line)[index]
                                     : row_of<BFloat16>(scales, line)[index].to_float();
}

Half read_scale(const TensorView& scales, size_t line, size_t index) {
  if (scales.dtype == DType::kF16) return row_of<Half>(scales, line)[index];
  return Half::from_float(wide_scale(scales, line, index));
}

void write_scale(const TensorView& scales, size_t line, size_t index, Half value) {
  if (scales.dtype == DType::kF16) {
    row_of<Half>(scales, line)[index] = value;
  } else if (scales.dtype == DType::kBF16) {
    row_of<BFloat16>(scales, line)[index] = BFloat16::from_float(value.to_float());
  } else {
    row_of<float>(scales, line)[index] = value.to_float();
  }
}

/// Finds the numbers of a GPTQ or AWQ layer. With AWQ, a word's fields hold the rows 0, 2, 4, 6, 1,
/// 3, 5, 7.
template <int Bits, bool Awq>
class Layer {
 public:
  explicit Layer(const GroupedTensors& tensors) : tensors_(tensors) {}

  Field code(size_t column, size_t row) const {
    if constexpr (Awq) return along_rows(tensors_.qweight, column, row);
    return field(row_of<uint32_t>(tensors_.qweight, column / kPerWord)[row], column % kPerWord);
  }
  Field zero(size_t group, size_t row) const { return along_rows(tensors_.qzeros, group, row); }

  Half scale(size_t group, size_t row) const { return read_scale(tensors_.scales, group, row); }
  void set_scale(size_t group, size_t row, Half value) const {
    write_scale(tensors_.scales, group, row, value);
  }

  /// What a zero point is more than its stored value.
  uint32_t zero_bias() const { return tensors_.format == Format::kGptq ? 1 : 0; }

 private:
  static constexpr size_t kPerWord = 32 / Bits;

  static Field field(uint32_t& word, size_t index) {
    return {word, static_cast<int>(index * Bits), (1U << Bits) - 1};
  }
  static Field along_rows(const TensorView& tensor, size_t line, size_t row) {
    const size_t index = row % kPerWord;
    return field(row_of<uint32_t>(tensor, line)[row / kPerWord],
                 Awq ? index / 2 + index % 2 * 4 : index);
  }

  GroupedTensors tensors_;
};

/// The same for compressed-tensors.
template <int Bits>
class CompressedLayer {
 public:
  explicit CompressedLayer(const GroupedTensors& tensors) : tensors_(tensors) {}

  /// Within a byte, which is a whole signed number or holds unsigned ones, or else nowhere.
  struct Number {
    uint8_t* byte = nullptr;
    bool is_signed = false;
    int shift = 0;

    uint32_t get() const {
      if (byte == nullptr) return kMiddle;
      return (is_signed ? *byte + kMiddle : *byte >> shift) & kMask;
    }
    void set(uint32_t value) const {
      if (byte == nullptr) return;
      *byte = static_cast<uint8_t>(is_signed ? value - kMiddle
                                             : (*byte & ~(kMask << shift)) | value << shift);
    }
  };

  Number code(size_t column, size_t row) const {
    const TensorView& codes = tensors_.qweight;
    if (codes.dtype == DType::kU8) return {row_of<uint8_t>(codes, row) + column, true};
    return packed(row_of<uint32_t>(codes, row), column);
  }
  Number zero(size_t group, size_t row) const {
    const TensorView& zeros = tensors_.qzeros;
    if (!zeros.present()) return {};
    if (zeros.dtype == DType::kU8) return {row_of<uint8_t>(zeros, row) + group, true};
    return packed(row_of<uint32_t>(zeros, row / kPerWord) + group, row % kPerWord);
  }

  Half scale(size_t group, size_t row) const { return read_scale(tensors_.scales, row, group); }
  void set_scale(size_t group, size_t row, Half value) const {
    write_scale(tensors_.scales, row, group, value);
  }

  static uint32_t zero_bias() { return 0; }

 private:
  static constexpr size_t kPerWord = 32 / Bits;
  static constexpr uint32_t kMiddle = 1U << (Bits - 1);
  static constexpr uint32_t kMask = (1U << Bits) - 1;

  static Number packed(uint32_t* words, size_t index) {
    return {reinterpret_cast<uint8_t*>(words) + index * Bits / 8, false,
            static_cast<int>(index * Bits % 8)};
  }

  GroupedTensors tensors_;
};

std::pair<int64_t, int64_t> rows_and_cols(const GroupedTensors& tensors) {
  const int64_t per_word = tensors.qweight.dtype == DType::kU8 ? 1 : 32 / tensors.bits;
  const auto [lines, width] = std::pair{tensors.qweight.shape[0], tensors.qweight.shape[1]};
  if (tensors.format == Format::kCompressedInt) return {lines, width * per_word};
  if (tensors.format == Format::kAwq) return {width * per_word, lines};
  return {width, lines * per_word};
}

/// Calls `body(F{}, layer, block, row, index)` for each block of a task's rows. `index` counts all
/// blocks. Neighbouring rows follow each other, as they share the tensors' cache lines.
template <class Body>
void for_each_block(const GroupedTensors& tensors, const ColumnOrder& order, int64_t task,
                    Body body) {
  const auto first = static_cast<size_t>(task * kTaskRows);
  const auto end = static_cast<size_t>(std::min((task + 1) * kTaskRows, Extents(tensors).rows));
  const auto walk = [&](auto format, const auto& layer) {
    for (size_t block = 0; block < order.groups.size(); ++block) {
      for (size_t row = first; row < end; ++row)
        body(format, layer, block, row, row * order.groups.size() + block);
    }
  };
  for_each_format<format::Grouped>([&]<class F>(F format) {
    constexpr int kBits = F::Encoding::kBits;
    if (kBits != tensors.bits || F::kValues != order.block_cols) return;
    if (tensors.format == Format::kCompressedInt)
      return walk(format, CompressedLayer<kBits>(tensors));
    if constexpr (kBits == 4) {
      if (tensors.format == Format::kAwq) return walk(format, Layer<kBits, true>(tensors));
    }
    walk(format, Layer<kBits, false>(tensors));
  });
}

}  // namespace

Extents::Extents(const GroupedTensors& tensors)
    : per_word(32 / tensors.bits),
      rows(rows_and_cols(tensors).first),
      cols(rows_and_cols(tensors).second),
      group_size(tensors.group_size < 0 ? cols : std::min(tensors.group_size, cols)),
      groups(ceil_div(cols, group_size)) {}

float largest_wide_scale(const TensorView& scales) {
  float largest = 0;
  for (int64_t line = 0; line < scales.shape[0]; ++line) {
    for (int64_t index = 0; index < scales.shape[1]; ++index) {
      largest = std::max(largest, std::abs(wide_scale(scales, line, index)));
    }
  }
  return largest;
}

ColumnOrder order_of(const GroupedTensors& tensors) {
  const Extents extents(tensors);
  std::vector<std::vector<int32_t>> members(extents.groups);
  for (int32_t k = 0; k < extents.cols; ++k) {
    members[tensors.g_idx.present() ? *row_of<int32_t>(tensors.g_idx, k) : k / extents.group_size]
        .push_back(k);
  }

  ColumnOrder best;
  for_each_format<format::Grouped>([&]<class F>(F) {
    if (F::Encoding::kBits != tensors.bits) return;
    ColumnOrder order{F::kValues, {}, {}};
    for (int32_t group = 0; group < extents.groups; ++group) {
      // A group without columns still gets a block, which keeps its scales for unpacking.
      const size_t blocks = std::max<size_t>(ceil_div(members[group].size(), F::kValues), 1);
      order.groups.insert(order.groups.end(), blocks, group);
      order.columns.insert(order.columns.end(), members[group].begin(), members[group].end());
      order.columns.resize(order.groups.size() * F::kValues, ColumnOrder::kFiller);
    }
    if (best.columns.empty() || order.columns.size() <= best.columns.size())
      best = std::move(order);
  });
  return best;
}

ColumnOrder plain_order(int64_t cols, int64_t group_size, int block_cols) {
  ColumnOrder order{block_cols, std::vector<int32_t>(cols), {}};
  std::iota(order.columns.begin(), order.columns.end(), 0);
  for (int64_t k = 0; k < cols; k += block_cols)
    order.groups.push_back(static_cast<int32_t>(k / group_size));
  return order;
}

void to_blocks(const GroupedTensors& tensors, const ColumnOrder& order, int64_t task,
               std::byte* blocks) {
  for_each_block(
      tensors, order, task, [&]<class F>(F, const auto& layer, size_t b, size_t row, size_t index) {
        typename F::Block block;
        block.d = layer.scale(order.groups[b], row);
        block.zero =
            static_cast<uint16_t>(layer.zero(order.groups[b], row).get() + layer.zero_bias());
        for (int i = 0; i < F::kValues; ++i) {
          const int32_t column = order.columns[b * F::kValues + i];
          block.codes[i] = column == ColumnOrder::kFiller
                               ? 0
                               : static_cast<uint8_t>(layer.code(column, row).get());
        }
        store_block<F>(blocks, index, block);
      });
}

void from_blocks(const std::byte* blocks, const ColumnOrder& order, int64_t task,
                 const GroupedTensors& tensors) {
  for_each_block(tensors, order, task,
                 [&]<class F>(F, const auto& layer, size_t b, size_t row, size_t index) {
                   const auto block = load_block<F>(blocks, index);
                   layer.set_scale(order.groups[b], row, block.d);
                   layer.zero(order.groups[b], row).set(block.zero - layer.zero_bias());
                   for (int i = 0; i < F::kValues; ++i) {
                     const int32_t column = order.columns[b * F::kValues + i];
                     if (column != ColumnOrder::kFiller)
                       layer.code(column, row).set(block.codes[i]);
                   }
                 });
}

}  // namespace qmill::grouped
