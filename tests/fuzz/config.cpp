// An input is {"weights": NAME, "config": {...}, "adapter": {...}}: a config.json and perhaps an
// adapter_config.json, for the tensors in the folder `weights/NAME` that write_seeds.py made.
#include <cstdint>
#include <nlohmann/json.hpp>
#include <random>
#include <string>

#include "harness.h"

using nlohmann::json;

namespace qmill::fuzz {

void try_input(std::string_view input, const std::filesystem::path& folder) {
  const json parts = json::parse(input, nullptr, false);
  if (!parts.contains("config") || !parts.contains("weights")) return;
  for (const auto& weights : std::filesystem::directory_iterator("weights")) {
    if (parts["weights"] != weights.path().filename().string()) continue;
    for (const char* name : {"model.safetensors", "adapter_model.safetensors"}) {
      create_symlink(absolute(weights.path() / name), folder / name);
    }
    write(folder / "config.json", parts["config"].dump());
    if (!parts.contains("adapter")) return try_model(folder);
    write(folder / "adapter_config.json", parts["adapter"].dump());
    try_model(folder, folder);
  }
}

}  // namespace qmill::fuzz

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t capacity);

/// Changing bytes seldom leaves valid JSON, so most mutations replace or drop one value.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t capacity,
                                          unsigned seed) {
  static const json kValues = json::parse(R"([null, true, false, -1, 0, 1, 2, 3, 7, 16, 32, 33, 64,
      256, 4096, 16777216, 2147483648, 9223372036854775807, 18446744073709551615, 0.01, 0.5, 1e-45,
      1e-320, 3e38, 1e300, "", "\u001b", [], [0], [-1, 9999999999], ["attention"], {}, {"a": 1}])");
  std::minstd_rand random(seed);
  json input = json::parse(data, data + size, nullptr, false);
  if (!input.is_object() || input.empty() || random() % 3 == 0) {
    return LLVMFuzzerMutate(data, size, capacity);
  }
  const json leaves = input.flatten();
  const json::json_pointer leaf(std::next(leaves.begin(), random() % leaves.size()).key());
  if (json& parent = input[leaf.parent_pointer()]; parent.is_object() && random() % 6 == 0) {
    parent.erase(leaf.back());
  } else {
    input[leaf] = kValues[random() % kValues.size()];
  }
  return input.dump().copy(reinterpret_cast<char*>(data), capacity);
}
