// Linux's control groups, through which containers, systemd and job schedulers limit a process.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>
#include <vector>

namespace qmill {

/// The folders of this process's group for `controller` and of the groups above it, in both
/// versions of cgroups. Each one's limit applies. `root` holds `proc` and `sys`.
std::vector<std::filesystem::path> cgroup_folders(std::string_view controller,
                                                  const std::filesystem::path& root);

/// The number that follows the word `label` in one of the kernel's files, or that opens the file if
/// `label` is empty. "max" and -1, which stand for no limit, give nothing.
std::optional<int64_t> read_number(const std::filesystem::path& path, std::string_view label = {});

/// How many cores' time the control groups allow, rounded up, if they limit it.
std::optional<int64_t> cgroup_cores(const std::filesystem::path& root = "/");

}  // namespace qmill
