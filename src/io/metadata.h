#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace qmill::io {

/// A checkpoint's settings: a GGUF file's key-values, or a config.json. A key of a nested JSON
/// object is joined to its parent's with a dot, and a null or an empty object counts as absent.
class Metadata {
 public:
  /// Arrays of booleans are held as integers. Other JSON arrays than these are held as their text.
  using Value = std::variant<bool, int64_t, double, std::string, std::vector<int64_t>,
                             std::vector<double>, std::vector<std::string>>;
  using Entries = std::map<std::string, Value, std::less<>>;
  using Keys = std::set<std::string, std::less<>>;

  Metadata() = default;
  /// `source` is the file that errors name.
  Metadata(std::string source, Entries entries, Keys nulls = {})
      : source_(std::move(source)), entries_(std::move(entries)), nulls_(std::move(nulls)) {}

  const std::string& source() const { return source_; }
  const Entries& entries() const { return entries_; }
  bool contains(std::string_view key) const { return entries_.contains(key); }
  /// Whether the key is absent because the file gives it as null.
  bool is_null(std::string_view key) const { return nulls_.contains(key); }
  bool is_list(std::string_view key) const;

  /// Each returns the value of `key`, or `fallback` if it is absent. They throw `FileError` if
  /// there is neither, or if the value has another type. A whole number such as 4096.0 is an
  /// integer.
  bool flag(std::string_view key, std::optional<bool> fallback = {}) const;
  int64_t integer(std::string_view key, std::optional<int64_t> fallback = {}) const;
  double number(std::string_view key, std::optional<double> fallback = {}) const;
  std::string text(std::string_view key, std::optional<std::string> fallback = {}) const;
  /// A list that is absent is empty.
  std::vector<int64_t> integers(std::string_view key) const;
  std::vector<std::string> texts(std::string_view key) const;

 private:
  template <class T>
  T get(std::string_view key, const std::optional<T>& fallback, const char* kind) const;

  std::string source_;
  Entries entries_;
  Keys nulls_;
};

/// One JSON object with every entry. Bytes that are not UTF-8 become U+FFFD.
std::string to_json(const Metadata& metadata);

}  // namespace qmill::io
