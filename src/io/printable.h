#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <string_view>

namespace qmill::io {

inline bool is_printable(char c) { return c >= ' ' && c <= '~'; }

/// Text from a file, made fit for a one-line message: short, and in printable ASCII.
inline std::string printable(std::string_view text) {
  constexpr size_t kMaxLength = 160;
  std::string result(text.substr(0, kMaxLength));
  std::ranges::replace_if(result, std::not_fn(is_printable), '?');
  return text.size() > kMaxLength ? result + "..." : result;
}

}  // namespace qmill::io
