#include "models/load/grouped_layers.h"

#include <bit>

#include "base/integer.h"
#include "models/load/settings.h"

namespace qmill::models {
namespace {

TensorView view_of(const io::Checkpoint& checkpoint, const io::StoredTensor& tensor, DType dtype,
                   size_t rank) {
  const char* type = dtype == DType::kI32 ? "I32" : "F16";
  require<FileError>(tensor.type == type && tensor.shape.size() == rank, checkpoint.name,
                     ": tensor ", tensor.name, " is ", tensor.type, " of rank ",
                     tensor.shape.size(), ", and must be ", type, " of rank ", rank);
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
  Settings settings = Settings(checkpoint.metadata, "").within("quantization_config");
  if (!settings.unread()) return std::nullopt;
  GroupedScheme scheme{Format::kAwq, settings.integer("group_size", 128)};
  settings.expect(scheme.group_size >= -1 && scheme.group_size <= Settings::kMaxSize, "group_size",
                  scheme.group_size, concat("must be from -1 to ", Settings::kMaxSize));
  // Each tool has its own name for the layout.
  if (settings.choice("quant_method", "absent", {"gptq", "awq"}) == "awq") {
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

GroupedTensors use_grouped(TensorSet& tensors, const GroupedScheme& scheme, const Name& module,
                           int64_t rows, int64_t cols) {
  const io::Checkpoint& checkpoint = tensors.checkpoint();
  const auto part = [&](const char* name, DType dtype, size_t rank, int64_t parameters = 0) {
    return view_of(checkpoint, tensors.use_raw(module + name, parameters), dtype, rank);
  };
  GroupedTensors layer{.format = scheme.format,
                       .qweight = part(".qweight", DType::kI32, 2, rows * cols),
                       .qzeros = part(".qzeros", DType::kI32, 2),
                       .scales = part(".scales", DType::kF16, 2)};
  if (scheme.act_order || tensors.find(module + ".g_idx")) {
    layer.g_idx = part(".g_idx", DType::kI32, 1);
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
