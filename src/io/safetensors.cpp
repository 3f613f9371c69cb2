// A Hugging Face folder: config.json, and model.safetensors or the shards that an index lists.
// A safetensors file is
//
//     header length, 8 bytes | JSON: name -> {dtype, shape, data_offsets} | data
#include <algorithm>
#include <cstring>
#include <map>
#include <set>
#include <utility>

#include "base/require.h"
#include "io/json.h"
#include "io/limits.h"
#include "io/printable.h"
#include "io/readers.h"

namespace qmill::io {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";

/// 0 for a type that qmill does not know.
uint64_t element_bytes(const std::string& type) {
  static const std::map<std::string, uint64_t> kBytes = {
      {"BOOL", 1}, {"U8", 1},  {"I8", 1},  {"F8_E4M3", 1}, {"F8_E5M2", 1},
      {"U16", 2},  {"I16", 2}, {"F16", 2}, {"BF16", 2},    {"U32", 4},
      {"I32", 4},  {"F32", 4}, {"U64", 8}, {"I64", 8},     {"F64", 8}};
  const auto entry = kBytes.find(type);
  return entry == kBytes.end() ? 0 : entry->second;
}

Checkpoint with_settings(const fs::path& config) {
  return {.container = Container::kSafetensors,
          .metadata = to_metadata(read_json(config, kMaxConfigBytes), config.string())};
}

/// Early versions of AutoGPTQ and AutoAWQ wrote their settings only to a file of their own. These
/// become the `quantization_config` that later versions write. Beside dense weights, that file is
/// a leftover.
void add_quantizers_settings(const fs::path& config, Checkpoint& checkpoint) {
  const auto is_codes = [](const StoredTensor& tensor) {
    return tensor.name.ends_with(".qweight");
  };
  if (std::ranges::none_of(checkpoint.tensors, is_codes)) return;
  for (const auto& [name, method] :
       {std::pair{"quantize_config.json", "gptq"}, {"quant_config.json", "awq"}}) {
    const fs::path own = config.parent_path() / name;
    if (!is_listed(own)) continue;
    json settings = read_json(config, kMaxConfigBytes);
    if (settings.contains("quantization_config")) return;
    settings["quantization_config"] = read_json(own, kMaxConfigBytes);
    settings["quantization_config"].emplace("quant_method", method);
    checkpoint.metadata = to_metadata(settings, config.string());
    return;
  }
}

StoredTensor read_tensor(const MappedFile& file, uint64_t data_start, const std::string& name,
                         const json& entry) {
  const std::string what = "tensor " + printable(name);
  const auto expect = [&](bool condition, const auto&... parts) {
    require<FileError>(condition, file.name(), ": ", what, parts...);
  };
  const auto counts = [&](const char* field) {
    const auto list = entry.find(field);
    expect(list != entry.end() && list->is_array() &&
               std::all_of(list->begin(), list->end(), std::mem_fn(&json::is_number_unsigned)),
           " has no valid ", field);
    return list->get<std::vector<uint64_t>>();
  };
  expect(entry.contains("dtype") && entry["dtype"].is_string(), " has no valid dtype");
  const auto type = entry["dtype"].get<std::string>();

  StoredTensor tensor = declare_tensor(file, name, printable(type), counts("shape"));
  if (element_bytes(type) == 0) tensor.format.reset();  // GGUF's names mean nothing here.
  const std::vector<uint64_t> offsets = counts("data_offsets");
  expect(offsets.size() == 2 && offsets[0] <= offsets[1] && offsets[1] <= INT64_MAX,
         " has no valid data_offsets");
  // A tensor of an unknown type is listed with the bytes that it claims.
  const uint64_t claimed = offsets[1] - offsets[0];
  const uint64_t bytes = tensor.elements() * element_bytes(type);
  expect(element_bytes(type) == 0 || claimed == bytes, " has data_offsets that do not span its ",
         bytes, " bytes");
  tensor.data = file.range(data_start + offsets[0], claimed, what);
  return tensor;
}

std::span<const std::byte> header_of(const MappedFile& file) {
  uint64_t length = 0;
  std::memcpy(&length, file.range(0, sizeof(length), "its header").data(), sizeof(length));
  require<FileError>(length <= kMaxHeaderBytes, file.name(),
                     " is not a safetensors file, or its header has over ", kMaxHeaderBytes,
                     " bytes");
  return file.range(sizeof(length), length, "its header");
}

/// Measures every header before it parses one.
void add_files(const fs::path& folder, const std::set<std::string>& names, Checkpoint& checkpoint) {
  size_t bytes = 0;
  size_t objects = 0;
  for (const std::string& name : names) {
    const MappedFile& file = checkpoint.files.emplace_back(folder / name);
    const auto header = header_of(file);
    bytes += header.size();
    require<FileError>(bytes <= kMaxHeaderBytes, file.name(), " brings the model to over ",
                       kMaxHeaderBytes, " bytes of headers");
    objects += measure_json(header, "the header of " + file.name()).objects;
    // Each header is an object itself, and its metadata is another.
    require<FileError>(objects <= kMaxFolderTensors + 2 * checkpoint.files.size(), file.name(),
                       " brings the model to over ", kMaxFolderTensors, " tensors");
  }
  for (const MappedFile& file : checkpoint.files) {
    const auto header = header_of(file);
    const uint64_t data_start = sizeof(uint64_t) + header.size();
    const auto add = [&](const std::string& name, const json& entry) {
      if (name == "__metadata__") return;
      checkpoint.tensors.push_back(read_tensor(file, data_start, name, entry));
    };
    for_each_member(header, "the header of " + file.name(), add);
  }
}

/// Whether a name stays in its folder, and is fit for a message.
bool is_plain_file_name(const std::string& name) {
  return !name.empty() && name.size() <= kMaxNameBytes &&
         std::ranges::all_of(name, [](char c) { return c != '/' && is_printable(c); });
}

/// The files that an index lists, each of which lies beside it.
std::set<std::string> read_shard_names(const fs::path& path) {
  const json index = read_json(path, kMaxHeaderBytes);
  const auto map = index.find("weight_map");
  require<FileError>(map != index.end() && map->is_object(), path.string(), " has no weight_map");
  std::set<std::string> shards;
  for (const auto& [tensor, shard] : map->items()) {
    const std::string name = shard.is_string() ? shard.get<std::string>() : "";
    require<FileError>(is_plain_file_name(name), path.string(), ": tensor ", printable(tensor),
                       " must map to a file in the same folder, with a name in ASCII");
    shards.insert(name);
    require<FileError>(std::ssize(shards) <= kMaxFiles, path.string(), " lists over ", kMaxFiles,
                       " files");
  }
  return shards;
}

}  // namespace

Checkpoint read_adapter_folder(const fs::path& folder) {
  const fs::path config = folder / "adapter_config.json";
  require<FileError>(is_listed(config), folder.string(),
                     " is not the folder of a PEFT adapter, which holds adapter_config.json");
  Checkpoint checkpoint = with_settings(config);
  add_files(folder, {"adapter_model.safetensors"}, checkpoint);
  return checkpoint;
}

Checkpoint read_safetensors_folder(const fs::path& folder) {
  const auto holds = [&](const char* name) { return is_listed(folder / name); };
  require<FileError>(holds("config.json"), folder.string(),
                     " has no config.json; for a GGUF model, give the file itself");
  const fs::path config = folder / "config.json";
  Checkpoint checkpoint = with_settings(config);
  require<FileError>(!checkpoint.metadata.contains("transformers_weights"), config.string(),
                     " names its weights' file in transformers_weights, which qmill does not read");

  if (holds(kSingleFile)) {  // As in transformers, it wins over an index.
    add_files(folder, {kSingleFile}, checkpoint);
  } else {
    require<FileError>(holds(kIndexFile), folder.string(), " has neither ", kSingleFile, " nor ",
                       kIndexFile, "; weights in another form, such as pytorch_model.bin, must be ",
                       "saved again with transformers' save_pretrained");
    add_files(folder, read_shard_names(folder / kIndexFile), checkpoint);
  }
  add_quantizers_settings(config, checkpoint);
  return checkpoint;
}

}  // namespace qmill::io
