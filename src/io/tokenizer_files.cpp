#include "io/tokenizer_files.h"

#include <algorithm>
#include <charconv>
#include <limits>
#include <utility>

#include "base/require.h"
#include "io/json.h"
#include "io/limits.h"
#include "io/mapped_file.h"
#include "io/printable.h"

namespace qmill::io {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using Vocabulary = std::map<int32_t, std::string>;

constexpr uint64_t kMaxId = std::numeric_limits<int32_t>::max();

json read_optional_json(const fs::path& path) {
  return is_listed(path) ? read_json(path, kMaxConfigBytes) : json::object();
}

/// The text of a token that is given as a string, or as an object with a "content".
std::string text_of(const json& token) {
  const json text = token.is_object() ? token.value("content", json()) : token;
  return text.is_string() ? text.get<std::string>() : "";
}

void find_eos(const std::string& text, FolderTokens& tokens) {
  const auto found = std::ranges::find(tokens.added, text, &NamedToken::text);
  if (!text.empty() && found != tokens.added.end()) tokens.eos = found->id;
}

/// Follows the parser through tokenizer.json, and stops it once it has seen the added tokens and
/// the id of `eos_text`. It holds no more than that, unless it is given a `vocabulary` to fill.
class TokenizerScan : public json::json_sax_t {
 public:
  TokenizerScan(std::string source, std::string eos_text, FolderTokens& tokens,
                Vocabulary* vocabulary)
      : source_(std::move(source)),
        eos_text_(std::move(eos_text)),
        tokens_(tokens),
        vocabulary_(vocabulary) {}

  bool start_object(size_t /*size*/) override { return open(); }
  bool start_array(size_t /*size*/) override { return open(); }
  bool key(std::string& name) override {
    keys_.back() = name;
    return true;
  }

  bool number_unsigned(uint64_t value) override {
    if (value > kMaxId) return true;
    if (in_added_token() && keys_.back() == "id") token_.id = static_cast<int32_t>(value);
    if (in_vocabulary()) {
      const auto id = static_cast<int32_t>(value);
      if (!tokens_.eos && !eos_text_.empty() && keys_.back() == eos_text_) tokens_.eos = id;
      if (vocabulary_ != nullptr) (*vocabulary_)[id] = keys_.back();
    }
    return wants_more();
  }
  bool string(std::string& value) override {
    if (in_added_token() && keys_.back() == "content") token_.text = value;
    return true;
  }
  bool boolean(bool value) override {
    if (in_added_token() && keys_.back() == "special") token_.control = value;
    return true;
  }

  bool end_object() override {
    if (in_added_token()) {
      require<FileError>(tokens_.added.size() < kMaxJsonValues, source_, " has over ",
                         kMaxJsonValues, " added tokens");
      tokens_.added.push_back(std::exchange(token_, {}));
    }
    keys_.pop_back();
    return true;
  }
  bool end_array() override {
    keys_.pop_back();
    if (keys_.size() == 1 && keys_[0] == "added_tokens") {
      saw_added_tokens_ = true;
      find_eos(eos_text_, tokens_);
    }
    return wants_more();
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const json::exception& error) override {
    fail_to_parse(source_, error);
  }

  bool null() override { return true; }
  bool number_integer(int64_t /*value*/) override { return true; }
  bool number_float(double /*value*/, const std::string& /*text*/) override { return true; }
  bool binary(json::binary_t& /*value*/) override { return true; }

 private:
  bool open() {
    require<FileError>(std::ssize(keys_) < kMaxJsonDepth, source_, " nests JSON over ",
                       kMaxJsonDepth, " deep");
    keys_.emplace_back();
    return true;
  }
  bool in_added_token() const { return keys_.size() == 3 && keys_[0] == "added_tokens"; }
  bool in_vocabulary() const { return keys_.size() == 3 && keys_[1] == "vocab"; }
  bool wants_more() const {
    return vocabulary_ != nullptr || !saw_added_tokens_ || (!eos_text_.empty() && !tokens_.eos);
  }

  std::string source_;
  std::string eos_text_;
  FolderTokens& tokens_;
  Vocabulary* vocabulary_;
  std::vector<std::string> keys_;  ///< The latest key at each depth, which is empty in a list.
  NamedToken token_;
  bool saw_added_tokens_ = false;
};

void scan_tokenizer(const fs::path& folder, const std::string& eos_text, FolderTokens& tokens,
                    Vocabulary* vocabulary = nullptr) {
  const fs::path path = folder / "tokenizer.json";
  if (!is_listed(path)) return;
  const MappedFile file(path);
  require<FileError>(file.bytes().size() <= kMaxTokenizerBytes, file.name(), " has over ",
                     kMaxTokenizerBytes, " bytes");
  const auto* text = reinterpret_cast<const char*>(file.bytes().data());
  TokenizerScan scan(file.name(), eos_text, tokens, vocabulary);
  json::sax_parse(text, text + file.bytes().size(), &scan);
}

std::vector<NamedToken> added_in_config(const json& config, const fs::path& path) {
  std::vector<NamedToken> tokens;
  const auto listed = config.find("added_tokens_decoder");
  if (listed == config.end()) return tokens;
  for (const auto& [key, token] : listed->items()) {
    int32_t id = -1;
    std::from_chars(key.data(), key.data() + key.size(), id);
    require<FileError>(id >= 0 && token.is_object(), path.string(),
                       ": added_tokens_decoder has the malformed entry ", printable(key));
    tokens.push_back(
        {.id = id, .text = text_of(token), .control = token.value("special", json()) == true});
  }
  return tokens;
}

}  // namespace

FolderTokens read_folder_tokens(const fs::path& folder) {
  const fs::path config_path = folder / "tokenizer_config.json";
  json config = read_optional_json(folder / "special_tokens_map.json");
  config.update(read_optional_json(config_path));
  const std::string eos_text = text_of(config["eos_token"]);

  FolderTokens tokens{.added = added_in_config(config, config_path), .eos = {}};
  const json older = read_optional_json(folder / "added_tokens.json");
  for (const auto& [text, id] : older.items()) {
    if (id.is_number_unsigned() && id <= kMaxId) tokens.added.push_back({id.get<int32_t>(), text});
  }
  find_eos(eos_text, tokens);
  scan_tokenizer(folder, eos_text, tokens);
  return tokens;
}

Vocabulary read_vocabulary(const fs::path& folder) {
  FolderTokens tokens;
  Vocabulary vocabulary;
  scan_tokenizer(folder, "", tokens, &vocabulary);
  for (const NamedToken& added : tokens.added) vocabulary.erase(added.id);
  return vocabulary;
}

Metadata read_optional_settings(const fs::path& path) {
  return to_metadata(read_optional_json(path), path.string());
}

}  // namespace qmill::io
