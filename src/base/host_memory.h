#pragma once

#include <cstddef>
#include <filesystem>

namespace qmill {

/// The bytes that this process could take without swapping, within the limits of its control groups
/// and of `ulimit -v` and `-d`. `root` holds `proc` and `sys`.
size_t free_host_memory(const std::filesystem::path& root = "/");

}  // namespace qmill
