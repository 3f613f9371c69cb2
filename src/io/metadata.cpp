#include "io/metadata.h"

#include <cmath>
#include <type_traits>

#include "base/require.h"
#include "io/printable.h"

namespace qmill::io {

template <class T>
T Metadata::get(std::string_view key, const std::optional<T>& fallback, const char* kind) const {
  const auto entry = entries_.find(key);
  if (entry == entries_.end()) {
    const std::string nested = concat(key, ".");
    const auto next = entries_.lower_bound(nested);
    require<FileError>(next == entries_.end() || !next->first.starts_with(nested), source_,
                       ": the setting ", key, " must be ", kind);
    require<FileError>(fallback.has_value(), source_, " lacks the setting ", key);
    return *fallback;
  }
  if constexpr (std::is_same_v<T, double>) {
    if (const auto* whole = std::get_if<int64_t>(&entry->second)) return static_cast<T>(*whole);
  }
  if constexpr (std::is_same_v<T, int64_t>) {
    const auto* real = std::get_if<double>(&entry->second);
    if (real && std::abs(*real) < 0x1p53 && *real == std::trunc(*real))
      return static_cast<T>(*real);
  }
  const T* value = std::get_if<T>(&entry->second);
  if (value == nullptr)
    fail<FileError>(source_, ": the setting ", printable(key), " must be ", kind);
  return *value;
}

bool Metadata::is_list(std::string_view key) const {
  const auto entry = entries_.find(key);
  const auto holds_list = []<class T>(const T&) {
    return !std::is_arithmetic_v<T> && !std::is_same_v<T, std::string>;
  };
  return entry != entries_.end() && std::visit(holds_list, entry->second);
}

bool Metadata::flag(std::string_view key, std::optional<bool> fallback) const {
  return get(key, fallback, "true or false");
}

int64_t Metadata::integer(std::string_view key, std::optional<int64_t> fallback) const {
  return get(key, fallback, "one integer");
}

double Metadata::number(std::string_view key, std::optional<double> fallback) const {
  return get(key, fallback, "one number");
}

std::string Metadata::text(std::string_view key, std::optional<std::string> fallback) const {
  return get(key, fallback, "a string");
}

std::vector<int64_t> Metadata::integers(std::string_view key) const {
  return get(key, std::optional(std::vector<int64_t>()), "a list of integers");
}

std::vector<std::string> Metadata::texts(std::string_view key) const {
  return get(key, std::optional(std::vector<std::string>()), "a list of strings");
}

}  // namespace qmill::io
