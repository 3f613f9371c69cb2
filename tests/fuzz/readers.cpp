// A libFuzzer target for the file readers. Any bytes must open, or be refused with a `FileError`.
//
// An input that starts with "GGUF" is such a file. Any other is a Hugging Face folder: config.json,
// a line break, the shards' index or nothing, a line break, and a safetensors file.
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>

#include "io/checkpoint.h"
#include "qmill/error.h"

namespace qmill {
namespace {

namespace fs = std::filesystem;

void write(const fs::path& path, std::string_view bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

std::string_view take_line(std::string_view& input) {
  const std::string_view line = input.substr(0, input.find('\n'));
  input.remove_prefix(std::min(line.size() + 1, input.size()));
  return line;
}

/// Returns the path to open.
fs::path write_checkpoint(const fs::path& folder, std::string_view input) {
  if (input.starts_with("GGUF")) {
    write(folder / "model.gguf", input);
    return folder / "model.gguf";
  }
  write(folder / "config.json", take_line(input));
  const std::string_view index = take_line(input);
  if (!index.empty()) write(folder / "model.safetensors.index.json", index);
  write(folder / (index.empty() ? "model.safetensors" : "shard"), input);
  return folder;
}

/// A tensor lies within the input, and has the bytes that its shape and format call for.
bool is_sound(const io::StoredTensor& tensor, std::string_view input) {
  const std::string_view data(reinterpret_cast<const char*>(tensor.data.data()),
                              tensor.data.size());
  if (input.find(data) == std::string_view::npos) return false;
  if (!tensor.format) return true;
  const FormatInfo& info = format_info(*tensor.format);
  return tensor.elements() * info.block_bytes == std::ssize(data) * info.block_values;
}

void read(std::string_view input) {
  const fs::path folder = fs::temp_directory_path() / ("qmill-fuzz-" + std::to_string(getpid()));
  fs::create_directory(folder);
  try {
    const io::Checkpoint checkpoint = io::open_checkpoint(write_checkpoint(folder, input));
    for (const io::StoredTensor& tensor : checkpoint.tensors) {
      if (!is_sound(tensor, input)) std::abort();
    }
  } catch (const FileError& error) {
    if (std::string_view(error.what()).find('\n') != std::string_view::npos) std::abort();
  }
  fs::remove_all(folder);
}

}  // namespace
}  // namespace qmill

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  qmill::read({reinterpret_cast<const char*>(data), size});
  return 0;
}
