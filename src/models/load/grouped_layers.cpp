#include "models/load/grouped_layers.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/integer.h"
#include "models/load/settings.h"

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

}  // namespace

std::optional<GroupedScheme> read_grouped_scheme(const io::Checkpoint& checkpoint) {
  const Settings all(checkpoint.metadata, "");
  const bool outermost = all.within("quantization_config").unread().has_value();
  Settings settings =
      all.within(outermost ? "quantization_config" : "text_config.quantization_config");
  if (!settings.unread()) return std::nullopt;
  const std::string method = settings.choice("quant_method", "absent", {"gptq", "awq", "mxfp4"});
  if (method == "mxfp4") return std::nullopt;  // The names of its tensors tell all.
  settings.nullable({"group_size", "version", "format", "checkpoint_format", "rotation"});
  GroupedScheme scheme{Format::kAwq, settings.integer("group_size", 128)};
  settings.expect(scheme.group_size >= -1 && scheme.group_size <= Settings::kMaxSize, "group_size",
                  scheme.group_size, concat("must be from -1 to ", Settings::kMaxSize));
  // Each tool has its own name for the layout.
  if (method == "awq") {
    for (const char* name : {"version", "format", "checkpoint_format"}) {
      settings.choice(name, "gemm", {"gemm", "GEMM"});
    }
  } else {
    const Settings::Choices layouts = {"gptq", "gptq_v2"};
    const std::string layout =
        settings.choice("checkpoint_format", settings.choice("format", "gptq", layouts), layouts);
    scheme.format = layout == "gptq" ? Format::kGptq : Format::kGptqV2;
    scheme.act_order = settings.flag("desc_act", false);
    settings.only("is_marlin_format", false);
  }
  settings.choice("rotation", "", {""});
  settings.within("adapter").refuse_unread();
  return scheme;
}

GroupedLayer use_grouped(TensorSet& tensors, const GroupedScheme& scheme, const Name& module,
                         int64_t rows, int64_t cols) {
  const io::Checkpoint& checkpoint = tensors.checkpoint();
  GroupedLayer layer{{.format = scheme.format}};
  const auto part = [&](const char* name, Types types, size_t rank, int64_t parameters = 0) {
    const io::StoredTensor& stored = tensors.use_raw(module + name, parameters);
    TensorView view = view_of(checkpoint, stored, types, rank);
    if (reinterpret_cast<uintptr_t>(view.data) % size_of(view.dtype) != 0) {
      auto copy = std::make_shared<std::vector<std::byte>>(stored.data.begin(), stored.data.end());
      view.data = layer.copies.emplace_back(std::move(copy))->data();
    }
    return view;
  };
  const Types words = {{"I32", DType::kI32}};
  const Types floats = {{"F16", DType::kF16}, {"BF16", DType::kBF16}, {"F32", DType::kF32}};
  layer.qweight = part(".qweight", words, 2, rows * cols);
  layer.qzeros = part(".qzeros", words, 2);
  layer.scales = part(".scales", floats, 2);
  if (scheme.act_order || tensors.find(module + ".g_idx")) {
    layer.g_idx = part(".g_idx", words, 1);
  }
  layer.bits =
      static_cast<int>(std::min<int64_t>(32 * layer.qweight.elements() / (rows * cols), 32));
  layer.group_size = group_size_for(scheme.group_size, cols, layer.scales.shape[0]);
  try {
    const Weight weight = describe_weight(layer, Device::cpu());
    require(weight.rows == rows && weight.cols == cols, "it holds [", weight.rows, ", ",
            weight.cols, "], and the settings call for [", rows, ", ", cols, "]");
  } catch (const InvalidArgument& error) {
    fail<FileError>(checkpoint.name, ": layer ", module.hf, ": ", error.what());
  }
  return layer;
}

}  // namespace qmill::models
