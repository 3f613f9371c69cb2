#pragma once

#include <algorithm>
#include <string>
#include <string_view>

namespace qmill::io {

/// Text from a file, made fit for a one-line message: short, and in printable ASCII.
inline std::string printable(std::string_view text) {
  constexpr size_t kMaxLength = 120;
  std::string result(text.substr(0, kMaxLength));
  std::ranges::replace_if(
      result, [](char c) { return c < ' ' || c > '~'; }, '?');
  return text.size() > kMaxLength ? result + "..." : result;
}

}  // namespace qmill::io
