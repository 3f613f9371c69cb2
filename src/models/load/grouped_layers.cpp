#include "models/load/grouped_layers.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/integer.h"
#include "base/require.h"
#include "base/rows.h"

namespace qmill::models {
namespace {

using Types = std::initializer_list<std::pair<std::string_view, DType>>;

TensorView view_of(const io::Checkpoint& checkpoint, const io::StoredTensor& tensor, Types types,
                   size_t rank) {
  const auto* type = std::ranges::find(types, tensor.type, &Types::value_type::first);
  std::string allowed;
  for (const auto& [name, unused] : types) allowed += concat(allowed.empty() ? "" : " or ", name);
  require<FileError>(type != types.end() && tensor.shape.size() == rank, checkpoint.name,
                     ": tensor ", tensor.name, " is ", tensor.type, " of rank ",
                     tensor.shape.size(), ", and must be ", allowed, " of rank ", rank);
  const DType dtype = type->second;
  void* data = const_cast<std::byte*>(tensor.data.data());
  const std::vector<int64_t>& shape = tensor.shape;
  return rank == 1 ? TensorView::contiguous(data, dtype, Device::cpu(), {shape[0]})
                   : TensorView::contiguous(data, dtype, Device::cpu(), {shape[0], shape[1]});
}

/// The stated size if it makes that many groups, and otherwise the power of two that does.
int64_t group_size_for(int64_t stated, int64_t cols, int64_t groups) {
  if (groups <= 1) return -1;
  if (stated > 0 && ceil_div(cols, stated) == groups) return stated;
  return static_cast<int64_t>(std::bit_ceil<uint64_t>(ceil_div(cols, groups)));
}

/// Takes a module's tensors into a layer.
struct LayerReader {
  static constexpr std::pair<std::string_view, DType> kWords = {"I32", DType::kI32};
  static constexpr std::pair<std::string_view, DType> kBytes = {"I8", DType::kU8};

  TensorView part(const char* name, Types types, size_t rank = 2, int64_t parameters = 0) {
    io::StoredTensor stored = tensors.use_raw(module + name, parameters);
    if (stored.elements() == 1) stored.shape.assign(rank, 1);
    TensorView view = view_of(tensors.checkpoint(), stored, types, rank);
    if (reinterpret_cast<uintptr_t>(view.data) % size_of(view.dtype) != 0) {
      auto copy = std::make_shared<std::vector<std::byte>>(stored.data.begin(), stored.data.end());
      view.data = layer.copies.emplace_back(std::move(copy))->data();
    }
    return view;
  }

  TensorView floats(const char* name) {
    return part(name, {{"F16", DType::kF16}, {"BF16", DType::kBF16}, {"F32", DType::kF32}});
  }

  /// Absent if the module lacks it and can do without.
  TensorView optional(const char* name, Types types, size_t rank, bool needed) {
    return needed || tensors.find(module + name) ? part(name, types, rank) : TensorView{};
  }

  TensorSet& tensors;
  const Name& module;
  GroupedLayer& layer;
};

void read_gptq_or_awq(LayerReader& in, const GroupedScheme& scheme, int64_t parameters) {
  in.layer.qweight = in.part(".qweight", {in.kWords}, 2, parameters);
  in.layer.qzeros = in.part(".qzeros", {in.kWords});
  in.layer.scales = in.floats(".scales");
  in.layer.g_idx = in.optional(".g_idx", {in.kWords}, 1, scheme.act_order);
}

void read_compressed(LayerReader& in, const GroupedScheme& scheme, int64_t rows, int64_t cols) {
  GroupedLayer& layer = in.layer;
  layer.qweight = in.tensors.find(in.module + ".weight_packed")
                      ? in.part(".weight_packed", {in.kWords}, 2, rows * cols)
                      : in.part(".weight", {in.kBytes}, 2, rows * cols);
  layer.qzeros = in.optional(".weight_zero_point", {in.kWords, in.kBytes}, 2, scheme.asymmetric);
  layer.scales = in.floats(".weight_scale");
  layer.g_idx = in.optional(".weight_g_idx", {in.kWords}, 1, scheme.act_order);
  in.tensors.skip(in.module + ".weight_shape");
  // An order that was never set is -1 throughout.
  if (!scheme.act_order && layer.g_idx.elements() == cols && *row_of<int32_t>(layer.g_idx) == -1)
    layer.g_idx = {};
  // Every row shares what is given for the tensor.
  for (TensorView* view : {&layer.scales, &layer.qzeros}) {
    if (!view->present() || view->elements() != 1 || view->dtype == DType::kI32) continue;
    view->shape[0] = rows;
    view->strides[0] = 0;
  }
}

}  // namespace

const io::StoredTensor* find_grouped(const TensorSet& tensors, const GroupedScheme& scheme,
                                     const Name& module) {
  if (scheme.format != Format::kCompressedInt) return tensors.find(module + ".qweight");
  if (const io::StoredTensor* packed = tensors.find(module + ".weight_packed")) return packed;
  const io::StoredTensor* plain = tensors.find(module + ".weight");
  return plain != nullptr && plain->type == "I8" ? plain : nullptr;
}

GroupedLayer use_grouped(TensorSet& tensors, const GroupedScheme& scheme, const Name& module,
                         int64_t rows, int64_t cols) {
  GroupedLayer layer{{.format = scheme.format}};
  LayerReader reader{tensors, module, layer};
  const bool compressed = scheme.format == Format::kCompressedInt;
  compressed ? read_compressed(reader, scheme, rows, cols)
             : read_gptq_or_awq(reader, scheme, rows * cols);
  const auto bits =
      static_cast<int64_t>(8 * size_of(layer.qweight.dtype)) * layer.qweight.elements();
  layer.bits = static_cast<int>(std::min<int64_t>(bits / (rows * cols), 32));
  layer.group_size =
      group_size_for(scheme.group_size, cols, layer.scales.shape[compressed ? 1 : 0]);
  try {
    const Weight weight = describe_weight(layer, Device::cpu());
    require(weight.rows == rows && weight.cols == cols, "it holds [", weight.rows, ", ",
            weight.cols, "], and the settings call for [", rows, ", ", cols, "]");
  } catch (const InvalidArgument& error) {
    fail<FileError>(tensors.checkpoint().name, ": layer ", module.hf, ": ", error.what());
  }
  return layer;
}

}  // namespace qmill::models
