// A Hugging Face folder: config.json, and model.safetensors or the shards that an index lists.
// A safetensors file is
//
//     header length, 8 bytes | JSON: name -> {dtype, shape, data_offsets} | data
#include <algorithm>
#include <cstring>
#include <map>
#include <set>
#include <string_view>

#include "base/require.h"
#include "io/json.h"
#include "io/limits.h"
#include "io/printable.h"
#include "io/readers.h"

namespace qmill::io {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr std::string_view kSingleFile = "model.safetensors";
constexpr std::string_view kIndexFile = "model.safetensors.index.json";

/// 0 for a type that qmill does not know.
uint64_t element_bytes(const std::string& type) {
  static const std::map<std::string, uint64_t> kBytes = {
      {"BOOL", 1}, {"U8", 1},  {"I8", 1},  {"F8_E4M3", 1}, {"F8_E5M2", 1},
      {"U16", 2},  {"I16", 2}, {"F16", 2}, {"BF16", 2},    {"U32", 4},
      {"I32", 4},  {"F32", 4}, {"U64", 8}, {"I64", 8},     {"F64", 8}};
  const auto entry = kBytes.find(type);
  return entry == kBytes.end() ? 0 : entry->second;
}

/// True of a broken link too, so that opening it reports the fault.
bool is_listed(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

json read_json(const fs::path& path) {
  const MappedFile file(path);
  return parse_json_object(file.bytes(), file.name());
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
  expect(element_bytes(type) > 0, " has the unknown type ", printable(type));

  StoredTensor tensor = declare_tensor(file, name, type, counts("shape"));
  const uint64_t bytes = tensor.elements() * element_bytes(type);
  const std::vector<uint64_t> offsets = counts("data_offsets");
  expect(offsets.size() == 2 && offsets[0] <= INT64_MAX && offsets[1] == offsets[0] + bytes,
         " has data_offsets that do not span its ", bytes, " bytes");
  tensor.data = file.range(data_start + offsets[0], bytes, what);
  return tensor;
}

void add_file(const fs::path& path, Checkpoint& checkpoint) {
  const MappedFile& file = checkpoint.files.emplace_back(path);
  uint64_t length = 0;
  std::memcpy(&length, file.range(0, sizeof(length), "its header").data(), sizeof(length));
  require<FileError>(length <= kMaxHeaderBytes, file.name(), " is not a safetensors file");
  const json header = parse_json_object(file.range(sizeof(length), length, "its header"),
                                        "the header of " + file.name());
  require<FileError>(checkpoint.tensors.size() + header.size() <= kMaxTensors, file.name(),
                     " brings the model to over ", kMaxTensors, " tensors");
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    checkpoint.tensors.push_back(read_tensor(file, sizeof(length) + length, name, entry));
  }
}

/// The files that an index lists, each of which lies beside it.
std::set<std::string> read_shard_names(const fs::path& path) {
  const json index = read_json(path);
  const auto map = index.find("weight_map");
  require<FileError>(map != index.end() && map->is_object(), path.string(), " has no weight_map");
  std::set<std::string> shards;
  for (const auto& [tensor, shard] : map->items()) {
    const std::string name = shard.is_string() ? shard.get<std::string>() : "";
    const auto leaves_folder = [](unsigned char c) { return c == '/' || c < ' '; };
    require<FileError>(!name.empty() && std::ranges::none_of(name, leaves_folder), path.string(),
                       ": tensor ", printable(tensor), " must map to a file in the same folder");
    shards.insert(name);
  }
  return shards;
}

}  // namespace

Checkpoint open_adapter(const fs::path& folder) {
  const fs::path config = folder / "adapter_config.json";
  require<FileError>(is_listed(config), folder.string(),
                     " is not the folder of a PEFT adapter, which holds adapter_config.json");
  Checkpoint checkpoint{.name = folder.string(),
                        .container = Container::kSafetensors,
                        .metadata = to_metadata(read_json(config), config.string())};
  add_file(folder / "adapter_model.safetensors", checkpoint);
  return checkpoint;
}

Checkpoint read_safetensors_folder(const fs::path& folder) {
  const auto holds = [&](std::string_view name) { return is_listed(folder / name); };
  require<FileError>(holds("config.json"), folder.string(),
                     " has no config.json; for a GGUF model, give the file itself");
  const fs::path config = folder / "config.json";
  Checkpoint checkpoint;
  checkpoint.container = Container::kSafetensors;
  checkpoint.metadata = to_metadata(read_json(config), config.string());

  if (holds(kSingleFile)) {  // As in transformers, it wins over an index.
    add_file(folder / kSingleFile, checkpoint);
    return checkpoint;
  }
  require<FileError>(holds(kIndexFile), folder.string(), " has neither ", kSingleFile, " nor ",
                     kIndexFile);
  for (const std::string& shard : read_shard_names(folder / kIndexFile)) {
    add_file(folder / shard, checkpoint);
  }
  return checkpoint;
}

}  // namespace qmill::io
