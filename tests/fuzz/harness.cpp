#include "harness.h"

#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <string>
#include <vector>

#include "engine/fit.h"
#include "io/printable.h"
#include "qmill/error.h"

namespace qmill::fuzz {
namespace {

namespace fs = std::filesystem;

constexpr size_t kPadding = 1 << 20;
constexpr size_t kFreeMemory = 50 << 20;

/// A tensor lies within a file, and has the bytes that its shape and format call for.
bool is_sound(const io::StoredTensor& tensor, const io::Checkpoint& checkpoint) {
  const auto holds = [&](const io::MappedFile& file) {
    return tensor.data.begin() >= file.bytes().begin() && tensor.data.end() <= file.bytes().end();
  };
  if (std::ranges::none_of(checkpoint.files, holds)) return false;
  if (!tensor.format) return true;
  const FormatInfo& info = format_info(*tensor.format);
  return tensor.elements() * info.block_bytes == std::ssize(tensor.data) * info.block_values;
}

void require_fit_for_a_terminal(const Error& error) {
  if (!std::ranges::all_of(std::string_view(error.what()), io::is_printable)) std::abort();
}

void run(const fs::path& path, ModelOptions options) {
  const io::Checkpoint checkpoint = io::open_checkpoint(path);
  for (const io::StoredTensor& tensor : checkpoint.tensors) {
    if (!is_sound(tensor, checkpoint)) std::abort();
  }
  // For the file's own context.
  engine::plan_memory(checkpoint, options, {[](Device) { return kFreeMemory; }});

  options.context = 8;
  Model model(path, options);
  const std::vector<int32_t> prompt(3, model.info().vocab_size - 1);
  model.submit(std::vector<Input>{{0, prompt}});
  model.submit(std::vector<Input>{{0, std::span(prompt).first(1)}});
}

}  // namespace

void write(const fs::path& path, std::string_view bytes, bool padded) {
  std::ofstream(path, std::ios::binary) << bytes;
  if (padded) fs::resize_file(path, bytes.size() + kPadding);
}

void try_model(const fs::path& path, const fs::path& adapter) {
  try {
    run(path, {.lora = adapter, .chunk = 2, .threads = 1});
  } catch (const FileError& error) {
    require_fit_for_a_terminal(error);
  } catch (const OutOfMemory& error) {
    require_fit_for_a_terminal(error);
  }
}

}  // namespace qmill::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  namespace fs = std::filesystem;
  const fs::path folder = fs::temp_directory_path() / ("qmill-fuzz-" + std::to_string(getpid()));
  fs::create_directory(folder);
  qmill::fuzz::try_input({reinterpret_cast<const char*>(data), size}, folder);
  fs::remove_all(folder);
  return 0;
}
