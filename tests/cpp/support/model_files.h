// Writes model files for tests, sharing nothing with the library's readers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace qmill::test {

/// A folder that is removed with its contents.
class TempFolder {
 public:
  TempFolder();
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder();

  const std::filesystem::path& path() const { return path_; }
  /// Writes a file in the folder, and returns its path.
  std::filesystem::path write(const std::string& name, std::string_view bytes) const;

 private:
  std::filesystem::path path_;
};

/// The bytes of `value` in memory.
template <class T>
std::string bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

inline std::string bytes_in(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

struct GgufFile {
  /// A value of any type: GGUF's id for the type, and the value's encoding.
  struct Raw {
    uint32_t type;
    std::string bytes;
  };
  struct Tensor {
    uint32_t type;
    std::vector<uint64_t> shape;  ///< Outermost axis first.
    std::string data;
  };

  /// The file, which ends with its last tensor's last byte.
  std::string bytes() const;

  uint32_t version = 3;
  std::map<std::string, std::variant<uint32_t, float, std::string, Raw>> keys{};
  std::map<std::string, Tensor> tensors{};
};

/// A string as GGUF encodes it.
std::string gguf_string(std::string_view text);

/// A safetensors file.
std::string safetensors_bytes(std::string_view header, std::string_view data);

}  // namespace qmill::test
