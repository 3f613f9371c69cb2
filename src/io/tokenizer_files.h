// What a Hugging Face folder says about its tokens. Each fault is a `FileError`.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "io/metadata.h"

namespace qmill::io {

struct NamedToken {
  int32_t id = 0;
  std::string text;
  bool control = false;  ///< Hugging Face calls it "special".
};

struct FolderTokens {
  std::vector<NamedToken> added;  ///< One that several files state is listed several times.
  std::optional<int32_t> eos;     ///< The id of `eos_token`.
};

/// Any of the files may be absent. tokenizer.json is parsed only as far as is needed, which is
/// seldom past its first lines.
FolderTokens read_folder_tokens(const std::filesystem::path& folder);

/// The vocabulary of tokenizer.json's model by id, less the added tokens. It is empty without that
/// file, and for a Unigram model.
std::map<int32_t, std::string> read_vocabulary(const std::filesystem::path& folder);

/// A JSON file's settings, or none if there is no such file.
Metadata read_optional_settings(const std::filesystem::path& path);

}  // namespace qmill::io
