#include "models/load/scaled_layers.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/require.h"
#include "base/rows.h"
#include "formats/list.h"

namespace qmill::models {
namespace {

/// A matrix over `values`, which `layer` keeps.
template <class T>
TensorView kept(ScaledLayer& layer, std::vector<T> values, DType type, int64_t rows, int64_t cols) {
  const auto copy = std::make_shared<std::vector<T>>(std::move(values));
  layer.copies.push_back(copy);
  return TensorView::contiguous(copy->data(), type, Device::cpu(), {rows, cols});
}

TensorView selected_rows(ScaledLayer& layer, const TensorView& view, int64_t count,
                         const Order& order) {
  const size_t bytes = view.shape[1] * size_of(view.dtype);
  std::vector<std::byte> rows(count * bytes);
  for (int64_t row = 0; row < count; ++row)
    std::copy_n(row_of<std::byte>(view) + order(row) * bytes, bytes, &rows[row * bytes]);
  return kept(layer, std::move(rows), view.dtype, count, view.shape[1]);
}

/// Gives each of `count` rows the scales of the row of `layer` that `order` names.
void select_scales(ScaledLayer& layer, int64_t count, const Order& order) {
  if (layer.scales.shape[0] == 1) return;
  const int64_t share = layer.scales.shape[0] == layer.codes.shape[0] ? 1 : layer.block_rows;
  layer.scales =
      selected_rows(layer, layer.scales, count, [&](int64_t row) { return order(row) / share; });
}

TensorView byte_matrix(const io::StoredTensor& tensor) {
  require(tensor.shape.size() == 2 && tensor.shape[0] > 0, tensor.name, " must be a matrix");
  return TensorView::contiguous(const_cast<std::byte*>(tensor.data.data()), DType::kU8,
                                Device::cpu(),
                                {tensor.shape[0], std::ssize(tensor.data) / tensor.shape[0]});
}

std::vector<float> values_of(const io::StoredTensor& scales) {
  require(scales.type == "F32" || scales.type == "F16" || scales.type == "BF16", scales.name,
          " is ", scales.type, ", and qmill implements scales in F32, F16 and BF16");
  std::vector<float> values(scales.elements());
  for_each_format<std::tuple<format::F32, format::F16, format::BF16>>([&]<class F>(F) {
    for (size_t i = 0; F::kFormat == scales.format && i < values.size(); ++i)
      decode_block<F>(load_block<F>(scales.data.data(), i), &values[i]);
  });
  return values;
}

/// Whether each row of int8 codes has one scale and no zero point. Other integers are held in
/// groups.
bool is_plain_int8(const TensorSet& tensors, const Quantization& quantization, const Name& weight) {
  if (!quantization.grouped || quantization.grouped->act_order) return false;
  const io::StoredTensor* scales = tensors.find(weight + "_scale");
  const io::StoredTensor* zeros = tensors.find(weight + "_zero_point");
  const auto is_zero = [](std::byte byte) { return byte == std::byte{0}; };
  const bool symmetric =
      zeros ? std::ranges::all_of(zeros->data, is_zero) : !quantization.grouped->asymmetric;
  return symmetric && scales && (scales->elements() == 1 || scales->shape.back() == 1) &&
         !tensors.find(weight + "_g_idx");
}

}  // namespace

std::optional<ScaledModule> ScaledModule::find(const TensorSet& tensors,
                                               const Quantization& quantization,
                                               const Name& weight) {
  ScaledModule module(tensors.checkpoint(), quantization);
  const auto part = [&](const Name& name) {
    const io::StoredTensor* tensor = tensors.find(name);
    if (tensor != nullptr) module.names_.push_back(name);
    return tensor;
  };
  const auto needed = [&](const char* suffix) {
    const io::StoredTensor* tensor = part(weight + suffix);
    require<FileError>(tensor != nullptr, tensors.checkpoint().name, " lacks tensor ", weight.hf,
                       suffix);
    return tensor;
  };
  const io::StoredTensor* codes = part(weight);
  if (codes == nullptr && !tensors.is_gguf()) codes = part(weight + "_packed");
  if (codes == nullptr) return std::nullopt;
  module.codes_ = codes;
  if (tensors.is_gguf()) {
    if (codes->format != Format::kF8_E4M3 && codes->format != Format::kNVFP4) return std::nullopt;
    module.scales_ = part({weight.gguf.substr(0, weight.gguf.rfind('.')) + ".scale", {}});
  } else if (codes->format == Format::kF8_E4M3) {
    // Despite its name, `_scale_inv` is a factor. A model that was only cast to FP8 has none.
    module.scales_ = part(weight + "_scale_inv");
    if (module.scales_ == nullptr)
      module.scales_ = quantization.name.empty() ? part(weight + "_scale") : needed("_scale");
  } else if (codes->type == "I8") {
    module.scales_ = part(weight + "_scale");
    if (!is_plain_int8(tensors, quantization, weight)) return std::nullopt;
  } else {
    module.group_scales_ = part(weight + "_scale");
    if (codes->type != "U8" || !module.group_scales_ || module.group_scales_->type != "F8_E4M3")
      return std::nullopt;
    module.divides_ = codes->name.ends_with("_packed");
    module.scales_ = needed(module.divides_ ? "_global_scale" : "_scale_2");
  }
  return module;
}

ScaledLayer ScaledModule::unchecked_layer(std::optional<int64_t> expert, int64_t count) const {
  const auto own = [&](const io::StoredTensor& tensor) {
    if (!expert) return tensor;
    require(!tensor.shape.empty() && tensor.shape[0] == count, tensor.name, " must have ", count,
            " experts on its first axis");
    return tensor.entry(*expert);
  };
  const Format unnamed = codes_->type == "I8" ? Format::kI8 : Format::kNVFP4;
  ScaledLayer layer{{.format = codes_->format.value_or(unnamed),
                     .codes = byte_matrix(own(*codes_)),
                     .block_rows = quantization_->block_rows,
                     .block_cols = quantization_->block_cols}};
  if (group_scales_ != nullptr) layer.group_scales = byte_matrix(own(*group_scales_));
  std::vector<float> scales = {1};
  int64_t down = 1;
  if (scales_ != nullptr) {
    // ModelOpt gives blocks' scales the shape [rows, 1, cols, 1].
    const io::StoredTensor stored = scales_->elements() == 1 ? *scales_ : own(*scales_);
    scales = values_of(stored);
    require(!scales.empty(), stored.name, " is empty");
    if (!stored.shape.empty()) down = stored.shape[0];
  }
  if (divides_) std::ranges::transform(scales, scales.begin(), [](float s) { return 1 / s; });
  const int64_t across = std::ssize(scales) / down;
  layer.scales = kept(layer, std::move(scales), DType::kF32, down, across);
  return layer;
}

ScaledLayer ScaledModule::layer(int64_t rows, int64_t cols, std::optional<int64_t> expert,
                                int64_t count) const {
  try {
    ScaledLayer layer = unchecked_layer(expert, count);
    const Weight weight = describe_weight(layer, Device::cpu());
    require(weight.rows == rows && weight.cols == cols, "it holds [", weight.rows, ", ",
            weight.cols, "], and the settings call for [", rows, ", ", cols, "]");
    return layer;
  } catch (const InvalidArgument& error) {
    fail<FileError>(checkpoint_->name, ": the layer of ", codes_->name, ": ", error.what());
  }
}

void ScaledModule::use(TensorSet& tensors, int64_t parameters) const {
  for (const Name& name : names_) tensors.use_raw(name, std::exchange(parameters, 0));
}

ScaledLayer sliced_rows(const ScaledLayer& layer, int64_t first, int64_t count) {
  ScaledLayer result = layer;
  select_scales(result, count, [&](int64_t row) { return first + row; });
  result.codes = layer.codes.slice(0, first, count);
  if (layer.group_scales.present()) result.group_scales = layer.group_scales.slice(0, first, count);
  return result;
}

ScaledLayer reordered_rows(const ScaledLayer& layer, const Order& order) {
  const int64_t rows = layer.codes.shape[0];
  ScaledLayer result = layer;
  select_scales(result, rows, order);
  result.codes = selected_rows(result, layer.codes, rows, order);
  if (layer.group_scales.present())
    result.group_scales = selected_rows(result, layer.group_scales, rows, order);
  return result;
}

}  // namespace qmill::models
