#include "base/host_memory.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>

#include "base/cgroup.h"

namespace qmill {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kKiB = 1024;
constexpr int64_t kUnlimited = INT64_MAX;
/// The address space that glibc's malloc reserves for a thread when the thread first allocates.
constexpr int64_t kThreadArenaBytes = int64_t{64} << 20;

int64_t room_in_cgroup(const fs::path& folder) {
  const fs::path usage = folder / "memory.stat";
  // Version 2's names, then version 1's. The last also covers groups that a container cannot see.
  const int64_t limit =
      std::min({read_number(folder / "memory.max").value_or(kUnlimited),
                read_number(folder / "memory.high").value_or(kUnlimited),
                read_number(folder / "memory.limit_in_bytes").value_or(kUnlimited),
                read_number(usage, "hierarchical_memory_limit").value_or(kUnlimited)});
  // Cached files count against the limit too, but give way.
  const auto used = [&](const char* version_1, const char* version_2) {
    return read_number(usage, version_1).value_or(read_number(usage, version_2).value_or(0));
  };
  return limit - used("total_rss", "anon") - used("total_shmem", "shmem");
}

/// `counter` is the entry of `status` that the kernel holds against the limit.
int64_t room_under_rlimit(decltype(RLIMIT_AS) resource, const fs::path& status,
                          const char* counter) {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0) return kUnlimited;
  const auto most = static_cast<int64_t>(std::min<rlim_t>(limit.rlim_cur, kUnlimited));
  return most - read_number(status, counter).value_or(0) * kKiB;
}

int64_t room_in_address_space(const fs::path& status) {
  const int64_t room = room_under_rlimit(RLIMIT_AS, status, "VmSize:");
  // Some threads have their arena already, so this estimate may not take all of the room.
  const int64_t arenas = read_number(status, "Threads:").value_or(1) * kThreadArenaBytes;
  return room - std::min(arenas, room / 2);
}

}  // namespace

size_t free_host_memory(const fs::path& root) {
  const fs::path status = root / "proc/self/status";
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  if (const auto kib = read_number(root / "proc/meminfo", "MemAvailable:")) bytes = *kib * kKiB;
  for (const fs::path& folder : cgroup_folders("memory", root)) {
    bytes = std::min(bytes, room_in_cgroup(folder));
  }
  bytes = std::min(
      {bytes, room_in_address_space(status), room_under_rlimit(RLIMIT_DATA, status, "VmData:")});
  return static_cast<size_t>(std::max<int64_t>(bytes, 0));
}

}  // namespace qmill
