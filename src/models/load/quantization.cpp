#include "models/load/quantization.h"

#include <algorithm>
#include <set>
#include <vector>

#include "io/printable.h"
#include "models/load/settings.h"

namespace qmill::models {
namespace {

/// The names of the objects in `parent` that have the setting `member`.
std::set<std::string> objects_with(const io::Metadata& metadata, const Settings& parent,
                                   std::string_view member) {
  const std::string end = concat(".", member);
  std::set<std::string> names;
  for (const auto& [key, unused] : metadata.entries()) {
    if (!key.starts_with(parent.prefix())) continue;
    const std::string rest = key.substr(parent.prefix().size());
    if (rest.ends_with(end)) names.insert(rest.substr(0, rest.size() - end.size()));
  }
  return names;
}

/// Whether a setting is present, be it a value or an object.
bool states(const Settings& settings, std::string_view name) {
  return settings.has(name) || settings.within(name).unread();
}

int64_t read_group_size(Settings& settings, int64_t fallback) {
  settings.nullable({"group_size"});
  const int64_t size = settings.integer("group_size", fallback);
  settings.expect(size >= -1 && size <= Settings::kMaxSize, "group_size", size,
                  concat("must be from -1 to ", Settings::kMaxSize));
  return size;
}

void read_block(Settings& settings, std::string_view name, Quantization& quantization) {
  if (!settings.has(name)) return;
  const std::vector<int64_t> block = settings.integers(name);
  settings.expect(block.size() == 2, name, concat("a list of ", block.size()),
                  "must have two sizes");
  quantization.block_rows = block[0];
  quantization.block_cols = block[1];
}

GroupedScheme read_gptq_or_awq(Settings& settings, bool awq) {
  settings.nullable({"version", "format", "checkpoint_format", "rotation"});
  GroupedScheme scheme{Format::kAwq, read_group_size(settings, 128)};
  // Each tool has its own name for the layout.
  if (awq) {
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

void read_fp8(Settings& settings, Quantization& quantization) {
  settings.nullable({"fmt"});
  settings.choice("fmt", "e4m3", {"e4m3"});
  read_block(settings, "weight_block_size", quantization);
  quantization.native_activations =
      quantization.name == "fbgemm_fp8" || settings.has("activation_scheme");
}

void read_modelopt(const io::Metadata& metadata, Settings& settings, Quantization& quantization) {
  // Its layers may each name an algorithm, and early versions nest all their settings.
  std::set<std::string> names = {"quant_algo"};
  for (const std::string& object : objects_with(metadata, settings, "quant_algo"))
    names.insert(object + ".quant_algo");
  for (const std::string& name : names) {
    if (!settings.has(name) || name.find("kv_cache") != name.npos) continue;
    const std::string algorithm =
        settings.choice(name, "",
                        {"FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4",
                         "W4A8_NVFP4_FP8", "MIXED_PRECISION"});
    quantization.native_activations |=
        algorithm == "FP8" || algorithm == "FP8_PER_CHANNEL_PER_TOKEN";
  }
  quantization.scales_cache |=
      settings.has("kv_cache_quant_algo") || settings.has("quantization.kv_cache_quant_algo");
}

/// Rotations that were multiplied into the weights need nothing more. Those of activations would.
void refuse_online_transforms(const io::Metadata& metadata, const Settings& transforms) {
  for (const std::string& object : objects_with(metadata, transforms, "apply")) {
    const std::string name = object + ".apply";
    const auto* text = std::get_if<std::string>(&metadata.entries().at(transforms.prefix() + name));
    for (const char* location : {"input", "output", "k_cache", "q_attn"}) {
      transforms.expect(!text || text->find(concat(R"("location":")", location, '"')) == text->npos,
                        io::printable(name), concat("a transform at the location ", location));
    }
  }
}

/// Whether a group states symmetric 8-bit activations. Others would need a zero point.
bool has_native_activations(const Settings& group) {
  Settings activations = group.within("input_activations");
  activations.nullable({"symmetric"});
  return activations.has("num_bits") && activations.flag("symmetric", true);
}

void read_compressed(const io::Metadata& metadata, Settings& settings, Quantization& quantization) {
  const auto read_format = [](Settings& object) {
    object.nullable({"format"});
    object.choice("format", "dense",
                  {"dense", "int-quantized", "float-quantized", "naive-quantized", "pack-quantized",
                   "nvfp4-pack-quantized", "mixed-precision"});
  };
  read_format(settings);
  settings.within("sparsity_config").choice("format", "dense", {"dense"});
  refuse_online_transforms(metadata, settings.within("transform_config"));

  const Settings groups = settings.within("config_groups");
  for (const std::string& name : objects_with(metadata, groups, "weights.num_bits")) {
    Settings group = groups.within(name);
    read_format(group);
    Settings weights = group.within("weights");
    weights.nullable({"strategy"});
    weights.choice("strategy", "tensor", {"tensor", "channel", "group", "tensor_group", "block"});
    const int bits = weights.size("num_bits");
    weights.expect(bits == 4 || bits == 8, "num_bits", bits);
    const int64_t size = read_group_size(weights, -1);
    quantization.native_activations |= bits == 8 && has_native_activations(group);
    if (weights.choice("type", "int", {"int", "float"}) == "float") {
      weights.only("symmetric", true);
      weights.expect(bits == 4 ? size == 16 : size <= 0 || size % 128 == 0, "group_size", size);
      if (bits == 8 && size > 0) quantization.block_cols = size;
      read_block(weights, "block_structure", quantization);
      continue;
    }
    weights.expect(!weights.has("block_structure"), "block_structure", "set for integers");
    // What every group needs, a layer cannot do without.
    const auto order = metadata.entries().find(weights.prefix() + "actorder");
    const bool ordered = order != metadata.entries().end() &&
                         (order->second == io::Metadata::Value{true} ||
                          order->second == io::Metadata::Value{std::string("group")});
    if (!quantization.grouped) quantization.grouped = {Format::kCompressedInt, size, true, true};
    quantization.grouped->act_order &= ordered;
    quantization.grouped->asymmetric &= !weights.flag("symmetric", true);
  }
}

}  // namespace

Quantization read_quantization(const io::Checkpoint& checkpoint) {
  const io::Metadata& metadata = checkpoint.metadata;
  const Settings all(metadata, "");
  for (const char* place :
       {"quantization_config", "text_config.quantization_config", "compression_config"}) {
    Settings settings = all.within(place);
    if (!settings.unread()) continue;
    const bool modelopt = settings.has("quant_algo") || settings.has("quantization.quant_algo");
    const std::string method =
        settings.choice("quant_method", modelopt ? "modelopt" : "absent",
                        {"gptq", "awq", "mxfp4", "fp8", "fbgemm_fp8", "compressed-tensors",
                         "modelopt", "modelopt_fp4", "modelopt_mixed"});
    if (method == "mxfp4") return {};  // The names of its tensors tell all.
    Quantization quantization{.name = method, .scales_cache = states(settings, "kv_cache_scheme")};
    if (method == "gptq" || method == "awq") {
      quantization.grouped = read_gptq_or_awq(settings, method == "awq");
      quantization.name = concat(quantization.grouped->format);
    } else if (method == "compressed-tensors") {
      read_compressed(metadata, settings, quantization);
    } else if (method.starts_with("modelopt")) {
      read_modelopt(metadata, settings, quantization);
    } else {
      read_fp8(settings, quantization);
    }
    return quantization;
  }
  return {};
}

}  // namespace qmill::models
