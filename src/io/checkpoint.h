// A model's files, mapped and validated. Opening them reads no weights.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "io/mapped_file.h"
#include "io/metadata.h"
#include "qmill/weight.h"

namespace qmill::io {

struct StoredTensor {
  std::string name;
  std::string type;              ///< As the file's format spells it: "Q4_K", "BF16".
  std::optional<Format> format;  ///< Absent for a type that qmill does not compute with.
  std::vector<int64_t> shape;    ///< Outermost axis first, so a matrix is [rows, cols].
  std::span<const std::byte> data;

  int64_t elements() const;
  /// Entries [first, first + count) along the first axis, each of which is whole bytes.
  StoredTensor slice(int64_t first, int64_t count) const;
  /// One such entry, without that axis.
  StoredTensor entry(int64_t index) const;
};

enum class Container : uint8_t { kGguf, kSafetensors };

struct Checkpoint {
  std::string name{};  ///< The path that it was opened by.
  Container container = Container::kGguf;
  Metadata metadata;
  std::vector<StoredTensor> tensors{};  ///< Their names and their bytes are distinct.
  std::vector<MappedFile> files{};      ///< What `tensors` point into.
};

/// Opens a GGUF file (any part of a split one) or a Hugging Face folder. Throws `FileError`.
Checkpoint open_checkpoint(const std::filesystem::path& path);

/// Opens a GGUF file, or the folder of a PEFT adapter, whose adapter_config.json gives the
/// metadata.
Checkpoint open_adapter(const std::filesystem::path& path);

}  // namespace qmill::io
