#include "support/model_files.h"

#include <cstdlib>
#include <fstream>

#include "base/integer.h"
#include "base/require.h"

namespace qmill::test {
namespace {

GgufFile::Raw encode(uint32_t value) { return {4, bytes_of(value)}; }
GgufFile::Raw encode(float value) { return {6, bytes_of(value)}; }
GgufFile::Raw encode(const std::string& value) { return {8, gguf_string(value)}; }
GgufFile::Raw encode(const GgufFile::Raw& value) { return value; }

}  // namespace

TempFolder::TempFolder() {
  std::string name = std::filesystem::temp_directory_path() / "qmill-XXXXXX";
  require<Error>(mkdtemp(name.data()) != nullptr, "cannot make the folder ", name);
  path_ = name;
}

TempFolder::~TempFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::filesystem::path TempFolder::write(const std::string& name, std::string_view bytes) const {
  std::filesystem::remove(path_ / name);  // A mapping of the old file stays valid.
  std::ofstream file(path_ / name, std::ios::binary);
  require<Error>(static_cast<bool>(file << bytes << std::flush), "cannot write ", name);
  return path_ / name;
}

std::string gguf_string(std::string_view text) {
  return bytes_of(uint64_t{text.size()}).append(text);
}

std::string GgufFile::bytes() const {
  const auto stated = keys.find("general.alignment");
  const size_t alignment = stated == keys.end() ? 32 : std::get<uint32_t>(stated->second);
  std::string header = "GGUF" + bytes_of(version) + bytes_of(uint64_t{tensors.size()}) +
                       bytes_of(uint64_t{keys.size()});
  for (const auto& [key, value] : keys) {
    const Raw raw = std::visit([](const auto& held) { return encode(held); }, value);
    header += gguf_string(key) + bytes_of(raw.type) + raw.bytes;
  }
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    data.resize(round_up(data.size(), alignment));
    header += gguf_string(name) + bytes_of(static_cast<uint32_t>(tensor.shape.size()));
    for (auto extent = tensor.shape.rbegin(); extent != tensor.shape.rend(); ++extent) {
      header += bytes_of(*extent);
    }
    header += bytes_of(tensor.type) + bytes_of(uint64_t{data.size()});
    data += tensor.data;
  }
  header.resize(round_up(header.size(), alignment));
  return header + data;
}

std::string safetensors_bytes(std::string_view header, std::string_view data) {
  return bytes_of(uint64_t{header.size()}).append(header).append(data);
}

}  // namespace qmill::test
