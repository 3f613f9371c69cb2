#include "models/load/order.h"

#include <algorithm>
#include <memory>
#include <numeric>
#include <span>
#include <utility>

#include "base/rows.h"

namespace qmill::models {
namespace {

/// How a tensor of a GPTQ or AWQ layer packs the layer's rows along its last axis.
struct Packing {
  int bits;          ///< Of one row's entry.
  bool awq = false;  ///< Whether a word's fields hold the rows 0, 2, 4, 6, 1, 3, 5, 7.

  int64_t first_bit(int64_t row) const {
    return bits * (awq ? row - row % 8 + row % 8 / 2 + row % 2 * 4 : row);
  }
};

/// Points `view` at a reordered copy, which `layer` keeps.
void reorder(GroupedLayer& layer, TensorView& view, Packing packing, const Order& order) {
  const auto line_bytes = static_cast<int64_t>(view.shape[1] * size_of(view.dtype));
  auto copy = std::make_shared<std::vector<std::byte>>(view.shape[0] * line_bytes);
  std::vector<int64_t> sources(8 * line_bytes / packing.bits);
  for (int64_t row = 0; row < std::ssize(sources); ++row)
    sources[row] = packing.first_bit(order(row));
  for (int64_t line = 0; line < view.shape[0]; ++line) {
    const std::byte* from = static_cast<const std::byte*>(view.data) + line * line_bytes;
    std::byte* to = copy->data() + line * line_bytes;
    for (int64_t row = 0; row < std::ssize(sources); ++row) {
      const int64_t source = sources[row];
      const int64_t target = packing.first_bit(row);
      if (packing.bits == 4) {
        to[target / 8] |= (from[source / 8] >> source % 8 & std::byte{0xF}) << target % 8;
      } else {
        std::copy_n(from + source / 8, packing.bits / 8, to + target / 8);
      }
    }
  }
  view.data = layer.copies.emplace_back(std::move(copy))->data();
}

/// The same for compressed-tensors, whose tensors have the rows on their first axis.
void reorder_lines(GroupedLayer& layer, TensorView& view, const Order& order) {
  if (!view.present() || view.strides[0] == 0) return;
  const io::StoredTensor lines{
      {},
      {},
      {},
      {view.shape[0]},
      {static_cast<const std::byte*>(view.data), view.elements() * size_of(view.dtype)}};
  auto copy = std::make_shared<std::vector<std::byte>>(reordered_rows(lines, order));
  view.data = layer.copies.emplace_back(std::move(copy))->data();
}

/// Gives the zero points of compressed-tensors, which a word holds for several rows, a byte each.
void unpack_zeros(GroupedLayer& layer) {
  const auto [rows, groups] = std::pair{layer.qweight.shape[0], layer.qzeros.shape[1]};
  const int per_word = 32 / layer.bits;
  auto bytes = std::make_shared<std::vector<std::byte>>();
  for (int64_t row = 0; row < rows; ++row) {
    for (const uint32_t word : std::span(row_of<uint32_t>(layer.qzeros, row / per_word), groups)) {
      const uint32_t zero = (word >> row % per_word * layer.bits) % (1U << layer.bits);
      bytes->push_back(static_cast<std::byte>(zero - (1U << (layer.bits - 1))));
    }
  }
  layer.qzeros = TensorView::contiguous(layer.copies.emplace_back(std::move(bytes))->data(),
                                        DType::kU8, Device::cpu(), {rows, groups});
}

}  // namespace

Order by_runs(int64_t groups, std::vector<int64_t> lengths) {
  const int64_t group_rows = std::accumulate(lengths.begin(), lengths.end(), int64_t{0});
  return [=, lengths = std::move(lengths)](int64_t row) {
    int64_t start = 0;
    auto length = lengths.begin();
    for (; row >= groups * *length; ++length) {
      row -= groups * *length;
      start += *length;
    }
    return row / *length * group_rows + start + row % *length;
  };
}

std::vector<std::byte> reordered_rows(const io::StoredTensor& matrix, const Order& order) {
  const size_t row_bytes = matrix.data.size() / matrix.shape[0];
  std::vector<std::byte> bytes(matrix.data.size());
  for (int64_t row = 0; row < matrix.shape[0]; ++row) {
    std::copy_n(&matrix.data[order(row) * row_bytes], row_bytes, &bytes[row * row_bytes]);
  }
  return bytes;
}

GroupedLayer reordered_rows(const GroupedLayer& layer, const Order& order) {
  GroupedLayer result = layer;
  if (layer.format == Format::kCompressedInt) {
    if (layer.qzeros.present() && layer.qzeros.dtype == DType::kI32) unpack_zeros(result);
    for (TensorView* view : {&result.qweight, &result.qzeros, &result.scales})
      reorder_lines(result, *view, order);
    return result;
  }
  const Packing fields{layer.bits, layer.format == Format::kAwq};
  reorder(result, result.qweight, fields.awq ? fields : Packing{32}, order);
  reorder(result, result.qzeros, fields, order);
  reorder(result, result.scales, {8 * static_cast<int>(size_of(layer.scales.dtype))}, order);
  return result;
}

}  // namespace qmill::models
