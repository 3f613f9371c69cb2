// An input is three lines: config.json, the shards' index or nothing, and a safetensors header.
// If the third does not start with a brace, it is the whole file.
#include <algorithm>
#include <cstdint>
#include <string>

#include "harness.h"

namespace qmill::fuzz {
namespace {

std::string_view take_line(std::string_view& input) {
  const std::string_view line = input.substr(0, input.find('\n'));
  input.remove_prefix(std::min(line.size() + 1, input.size()));
  return line;
}

}  // namespace

void try_input(std::string_view input, const std::filesystem::path& folder) {
  write(folder / "config.json", take_line(input));
  const std::string_view index = take_line(input);
  if (!index.empty()) write(folder / "model.safetensors.index.json", index);
  const auto file = folder / (index.empty() ? "model.safetensors" : "shard");
  if (input.starts_with('{')) {
    const uint64_t length = input.size();
    write(file, std::string(reinterpret_cast<const char*>(&length), sizeof(length)).append(input),
          true);
  } else {
    write(file, input);
  }
  try_model(folder);
}

}  // namespace qmill::fuzz
