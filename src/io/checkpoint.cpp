#include "io/checkpoint.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <string_view>
#include <unordered_set>

#include "base/require.h"
#include "io/limits.h"
#include "io/printable.h"
#include "io/readers.h"

namespace qmill::io {
namespace {

/// Checks what concerns the tensors together. Since none overlap, a small file is a small model.
Checkpoint checked(Checkpoint checkpoint, const std::filesystem::path& path) {
  checkpoint.name = path.string();
  std::unordered_set<std::string_view> names;
  std::vector<const StoredTensor*> placed;
  for (const StoredTensor& tensor : checkpoint.tensors) {
    require<FileError>(names.insert(tensor.name).second, checkpoint.name, " holds tensor ",
                       printable(tensor.name), " twice");
    if (!tensor.data.empty()) placed.push_back(&tensor);
  }
  std::ranges::sort(placed, {}, [](const StoredTensor* tensor) { return tensor->data.data(); });
  const auto overlap = std::ranges::adjacent_find(placed, [](const auto* a, const auto* b) {
    return std::less()(b->data.data(), a->data.data() + a->data.size());
  });
  if (overlap != placed.end()) {
    fail<FileError>(checkpoint.name, " is damaged: tensors ", printable(overlap[0]->name), " and ",
                    printable(overlap[1]->name), " overlap");
  }
  return checkpoint;
}

}  // namespace

int64_t StoredTensor::elements() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

StoredTensor StoredTensor::slice(int64_t first, int64_t count) const {
  const size_t entry_bytes = data.size() / shape[0];
  StoredTensor part = *this;
  part.shape[0] = count;
  part.data = data.subspan(first * entry_bytes, count * entry_bytes);
  return part;
}

StoredTensor StoredTensor::entry(int64_t index) const {
  StoredTensor part = slice(index, 1);
  part.shape.erase(part.shape.begin());
  return part;
}

StoredTensor declare_tensor(const MappedFile& file, std::string name, std::string type,
                            std::span<const uint64_t> shape) {
  const std::string where = file.name() + ": tensor " + printable(name);
  require<FileError>(name.size() <= kMaxNameBytes, where, " has a name of over ", kMaxNameBytes,
                     " bytes");
  require<FileError>(shape.size() <= kMaxRank, where, " has over ", kMaxRank, " axes");
  uint64_t room = kMaxElements;
  for (const uint64_t extent : shape) {
    require<FileError>(extent <= room, where, " has over ", kMaxElements, " elements");
    room /= std::max<uint64_t>(extent, 1);
  }
  const auto known = std::ranges::find(formats(), type, &FormatInfo::name);
  return {.name = std::move(name),
          .type = std::move(type),
          .format = known == formats().end() ? std::nullopt : std::optional(known->format),
          .shape = {shape.begin(), shape.end()},
          .data = {}};
}

Checkpoint open_checkpoint(const std::filesystem::path& path) {
  std::error_code ignored;  // Opening the file reports it.
  const bool folder = std::filesystem::is_directory(path, ignored);
  return checked(folder ? read_safetensors_folder(path) : read_gguf(path), path);
}

Checkpoint open_adapter(const std::filesystem::path& path) {
  std::error_code ignored;
  const bool gguf = std::filesystem::is_regular_file(path, ignored) || path.extension() == ".gguf";
  return checked(gguf ? read_gguf(path) : read_adapter_folder(path), path);
}

}  // namespace qmill::io
