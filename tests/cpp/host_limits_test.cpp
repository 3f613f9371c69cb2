// The memory and cores that a process may use, read from made-up /proc and /sys folders.
#include <gtest/gtest.h>
#include <sys/resource.h>

#include <filesystem>
#include <string>

#include "base/cgroup.h"
#include "base/host_memory.h"
#include "support/model_files.h"

namespace qmill::test {
namespace {

class HostLimits : public testing::Test {
 protected:
  HostLimits() { write("proc/meminfo", "MemTotal: 900 kB\nMemAvailable: 500 kB\n"); }

  void write(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories((root() / name).parent_path());
    folder_.write(name, text);
  }
  void write_group(const std::string& name, const std::string& text) const {
    write("sys/fs/cgroup/" + name, text);
  }
  const std::filesystem::path& root() const { return folder_.path(); }

 private:
  TempFolder folder_;
};

TEST_F(HostLimits, WithoutALimitTheAvailableMemoryIsFree) {
  write("proc/self/cgroup", "4:memory:/\n1:cpu:/\n0::/\n");
  write_group("memory.max", "max\n");
  write_group("cpu.max", "max 100000\n");
  write_group("memory/memory.limit_in_bytes", "9223372036854771712\n");
  write_group("cpu/cpu.cfs_quota_us", "-1\n");
  write_group("cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(free_host_memory(root()), 512000);
  EXPECT_EQ(cgroup_cores(root()), std::nullopt);
}

TEST_F(HostLimits, TheTightestOfNestedGroupsHolds) {
  write("proc/self/cgroup", "0::/jobs/job:1/step\n");
  write_group("jobs/job:1/step/memory.max", "8000\n");
  write_group("jobs/job:1/step/memory.stat", "anon 1000\nfile 6000\nshmem 0\n");
  EXPECT_EQ(free_host_memory(root()), 7000);
  write_group("jobs/memory.max", "9000\n");
  write_group("jobs/memory.stat", "anon 4000\nfile 5000\nshmem 500\n");
  EXPECT_EQ(free_host_memory(root()), 4500);
  write_group("jobs/memory.high", "4000\n");
  EXPECT_EQ(free_host_memory(root()), 0);

  write_group("jobs/job:1/step/cpu.max", "800000 100000\n");
  write_group("jobs/job:1/cpu.max", "250000 100000\n");
  EXPECT_EQ(cgroup_cores(root()), 3);
}

TEST_F(HostLimits, AVersion1ContainerHasItsGroupAtTheTop) {
  write("proc/self/cgroup", "5:cpuset:/other\n4:memory:/docker/id\n2:cpu,cpuacct:/docker/id\n");
  write_group("memory/memory.limit_in_bytes", "8000\n");
  write_group("memory/memory.stat",
              "rss 1\nshmem 1\nhierarchical_memory_limit 7000\ntotal_rss 2000\ntotal_shmem 300\n");
  EXPECT_EQ(free_host_memory(root()), 4700);

  write_group("cpu/cpu.cfs_quota_us", "200000\n");
  write_group("cpu/cpu.cfs_period_us", "100000\n");
  write_group("cpu/other/cpu.cfs_quota_us", "100000\n");
  write_group("cpu/other/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(cgroup_cores(root()), 2);
}

TEST_F(HostLimits, WhatTheProcessHasMappedCountsAgainstItsRlimits) {
  constexpr rlim_t kLimit = rlim_t{1} << 60;  // More than the real process can map.
  const auto free_under = [&](auto resource, const std::string& counter) {
    write("proc/self/status", counter + std::to_string(kLimit / 1024 - 100) + " kB\nThreads: 1\n");
    rlimit before{};
    getrlimit(resource, &before);
    const rlimit lowered{kLimit, before.rlim_max};
    EXPECT_EQ(setrlimit(resource, &lowered), 0);
    const size_t bytes = free_host_memory(root());
    setrlimit(resource, &before);
    return bytes;
  };
  EXPECT_EQ(free_under(RLIMIT_DATA, "VmData: "), 102400);
  EXPECT_EQ(free_under(RLIMIT_AS, "VmSize: "), 51200);  // Half is left for malloc's arenas.
}

}  // namespace
}  // namespace qmill::test
