#include "base/host_memory.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <string>
#include <string_view>

namespace qmill {
namespace {

/// The number that follows the word `label` in a file, or that opens the file if `label` is empty.
std::optional<size_t> read_number(const char* path, std::string_view label = {}) {
  std::ifstream file(path);
  for (std::string word; word != label && file >> word;) continue;
  size_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

}  // namespace

size_t free_host_memory() {
  size_t bytes = static_cast<size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  if (const auto kib = read_number("/proc/meminfo", "MemAvailable:")) bytes = *kib * 1024;
  if (const auto limit = read_number("/sys/fs/cgroup/memory.max")) {
    // Cached files count against the limit too, but give way.
    const size_t used = read_number("/sys/fs/cgroup/memory.stat", "anon").value_or(0);
    bytes = std::min(bytes, *limit - std::min(used, *limit));
  }
  return bytes;
}

}  // namespace qmill
