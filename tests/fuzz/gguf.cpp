// An input is a GGUF file. If it ends in a zero byte, its weights follow.
#include "harness.h"

namespace qmill::fuzz {

void try_input(std::string_view input, const std::filesystem::path& folder) {
  const auto path = folder / "m-00001-of-00002.gguf";  // It may say that it is a part.
  write(path, input, input.ends_with('\0'));
  try_model(path);
}

}  // namespace qmill::fuzz
