#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace qmill::io {

/// A checkpoint's settings: a GGUF file's key-values, or a config.json. A key of a nested JSON
/// object is joined to its parent's with a dot, and a null counts as absent.
class Metadata {
 public:
  /// Arrays of booleans are held as integers. Other JSON arrays than these are held as their text.
  using Value = std::variant<bool, int64_t, double, std::string, std::vector<int64_t>,
                             std::vector<double>, std::vector<std::string>>;
  using Entries = std::map<std::string, Value, std::less<>>;

  Metadata() = default;
  /// `source` is the file that errors name.
  Metadata(std::string source, Entries entries)
      : source_(std::move(source)), entries_(std::move(entries)) {}

  const std::string& source() const { return source_; }
  const Entries& entries() const { return entries_; }
  bool contains(std::string_view key) const { return entries_.contains(key); }

  /// Each returns the value of `key`, or `fallback` if it is absent. They throw `FileError` if
  /// there is neither, or if the value has another type.
  bool flag(std::string_view key, std::optional<bool> fallback = {}) const;
  int64_t integer(std::string_view key, std::optional<int64_t> fallback = {}) const;
  double number(std::string_view key, std::optional<double> fallback = {}) const;
  std::string text(std::string_view key, std::optional<std::string> fallback = {}) const;

 private:
  template <class T>
  T get(std::string_view key, const std::optional<T>& fallback, const char* kind) const;

  std::string source_;
  Entries entries_;
};

/// One JSON object with every entry. Bytes that are not UTF-8 become U+FFFD.
std::string to_json(const Metadata& metadata);

}  // namespace qmill::io
