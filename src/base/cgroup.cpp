#include "base/cgroup.h"

#include <algorithm>
#include <fstream>
#include <string>

#include "base/integer.h"
#include "base/require.h"

namespace qmill {

namespace fs = std::filesystem;

std::vector<fs::path> cgroup_folders(std::string_view controller, const fs::path& root) {
  std::vector<fs::path> folders;
  std::ifstream file(root / "proc/self/cgroup");
  // A line is "ID:CONTROLLER,CONTROLLER:PATH". Version 2 has one hierarchy, and lists none.
  for (std::string id, controllers, path;
       getline(file, id, ':') && getline(file, controllers, ':') && getline(file, path);) {
    fs::path folder = root / "sys/fs/cgroup";
    if (!controllers.empty()) {
      if (concat(',', controllers, ',').find(concat(',', controller, ',')) == std::string::npos) {
        continue;
      }
      folder /= controller;
    }
    // A container may mount its own group at the top. The path's folders then do not exist.
    folders.push_back(folder);
    for (const fs::path& name : fs::path(path).relative_path()) folders.push_back(folder /= name);
  }
  return folders;
}

std::optional<int64_t> read_number(const fs::path& path, std::string_view label) {
  std::ifstream file(path);
  for (std::string word; word != label && file >> word;) continue;
  int64_t number = 0;
  return file >> number && number >= 0 ? std::optional(number) : std::nullopt;
}

std::optional<int64_t> cgroup_cores(const fs::path& root) {
  std::optional<int64_t> cores;
  for (const fs::path& folder : cgroup_folders("cpu", root)) {
    int64_t quota = 0;
    int64_t period = 0;
    if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
      quota = read_number(folder / "cpu.cfs_quota_us").value_or(0);
      period = read_number(folder / "cpu.cfs_period_us").value_or(0);
    }
    if (quota <= 0 || period <= 0) continue;
    cores = std::min(cores.value_or(INT64_MAX), ceil_div(quota, period));
  }
  return cores;
}

}  // namespace qmill
