#include "models/load/stop_ids.h"

#include <algorithm>
#include <array>
#include <limits>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <variant>

#include "base/require.h"
#include "io/tokenizer_files.h"

namespace qmill::models {
namespace {

using Ids = std::set<int32_t>;

constexpr int64_t kMaxId = std::numeric_limits<int32_t>::max();

// Files often name only one of the tokens that a model ends with, so these are known by their text.
// They are the ones that llama.cpp stops at.
constexpr auto kEndTexts = std::to_array<std::string_view>(
    {"<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>",
     "<|end|>", "<|return|>", "<|call|>", "<eos>", "<end_of_turn>", "<end_of_utterance>", "<turn|>",
     "<|tool_response>", "<｜end▁of▁sentence｜>", "<|fim_pad|>", "<|fim_repo|>", "<|repo_name|>",
     "<|file_sep|>"});
/// These end an answer only as control tokens. To Gemma and Qwen, `</s>` is an HTML tag.
constexpr auto kControlEndTexts =
    std::to_array<std::string_view>({"</s>", "<EOT>", "[EOT]", "[EOS]", "<PAD>", "[PAD]", "<REPO>",
                                     "<fim-pad>", "<fim_pad>", "<fim-repo>", "<reponame>"});

bool is_among(std::span<const std::string_view> texts, std::string_view text) {
  return std::ranges::find(texts, text) != texts.end();
}

Ids known_by_text(std::span<const io::NamedToken> tokens) {
  const auto has = [&](std::string_view text) {
    return std::ranges::find(tokens, text, &io::NamedToken::text) != tokens.end();
  };
  // In the Harmony format, <|end|> ends one message of an answer that has several.
  const bool harmony = has("<|return|>") && has("<|call|>");
  Ids ids;
  for (const auto& [id, text, control] : tokens) {
    if (harmony && text == "<|end|>") continue;
    if (is_among(kEndTexts, text) || (control && is_among(kControlEndTexts, text))) ids.insert(id);
  }
  return ids;
}

/// The value of a key that holds one id or a list of them.
std::vector<int64_t> listed_ids(const io::Metadata& metadata, const std::string& key) {
  const auto entry = metadata.entries().find(key);
  if (entry == metadata.entries().end()) return metadata.integers(key);  // It refuses an object.
  if (const auto* id = std::get_if<int64_t>(&entry->second)) return {*id};
  require<FileError>(std::holds_alternative<std::vector<int64_t>>(entry->second), metadata.source(),
                     ": ", key, " must be an integer or a list of them");
  return metadata.integers(key);
}

Ids of_gguf(const io::Metadata& metadata) {
  constexpr int64_t kControlType = 3;
  const std::vector<std::string> texts = metadata.texts("tokenizer.ggml.tokens");
  const std::vector<int64_t> types = metadata.integers("tokenizer.ggml.token_type");
  std::vector<io::NamedToken> tags;
  for (size_t id = 0; id < texts.size(); ++id) {
    if (!texts[id].ends_with('>') && !texts[id].ends_with(']')) continue;
    tags.push_back({.id = static_cast<int32_t>(id),
                    .text = texts[id],
                    .control = id < types.size() && types[id] == kControlType});
  }

  Ids ids = known_by_text(tags);
  const int64_t last = texts.empty() ? kMaxId : std::ssize(texts) - 1;
  for (const char* name : {"eos_token_id", "eos_token_ids", "eot_token_id", "eom_token_id",
                           "fim_pad_token_id", "fim_rep_token_id", "fim_sep_token_id"}) {
    const std::string key = concat("tokenizer.ggml.", name);
    for (const int64_t id : listed_ids(metadata, key)) {
      require<FileError>(0 <= id && id <= last, metadata.source(), ": ", key, " is ", id,
                         ", which is no token");
      ids.insert(static_cast<int32_t>(id));
    }
  }
  return ids;
}

Ids of_folder(const std::filesystem::path& folder) {
  const io::FolderTokens tokens = io::read_folder_tokens(folder);
  Ids ids = known_by_text(tokens.added);
  if (tokens.eos) ids.insert(*tokens.eos);
  for (const char* file : {"config.json", "generation_config.json"}) {
    const io::Metadata settings = io::read_optional_settings(folder / file);
    for (const char* key : {"eos_token_id", "text_config.eos_token_id"}) {
      for (const int64_t id : listed_ids(settings, key)) {
        // Some configurations write -1 for none.
        if (0 <= id && id <= kMaxId) ids.insert(static_cast<int32_t>(id));
      }
    }
  }
  return ids;
}

std::vector<int32_t> sorted(const Ids& ids) { return {ids.begin(), ids.end()}; }

}  // namespace

std::vector<int32_t> stop_ids(const io::Checkpoint& checkpoint) {
  const bool gguf = checkpoint.container == io::Container::kGguf;
  return sorted(gguf ? of_gguf(checkpoint.metadata) : of_folder(checkpoint.name));
}

std::vector<int64_t> suppressed_ids(const io::Checkpoint& checkpoint) {
  if (checkpoint.container == io::Container::kGguf)
    return listed_ids(checkpoint.metadata, "tokenizer.ggml.suppress_tokens");
  const std::filesystem::path folder = checkpoint.name;
  return listed_ids(io::read_optional_settings(folder / "generation_config.json"),
                    "suppress_tokens");
}

std::vector<int32_t> read_stop_ids(const std::filesystem::path& path) {
  std::error_code ignored;  // Opening the file reports it.
  if (std::filesystem::is_directory(path, ignored)) return sorted(of_folder(path));
  return stop_ids(io::open_checkpoint(path));
}

}  // namespace qmill::models
