#include "support/device_test.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>
#include <vector>

#include "runtime/dispatch.h"
#include "runtime/runtime.h"

namespace qmill::test {
namespace {

/// Odd, so that work rarely divides evenly, and the same on every machine.
constexpr int kCpuThreads = 3;

Context& shared_context(Device device) {
  if (!device.is_cuda()) {
    static Context cpu(device, kCpuThreads);
    return cpu;
  }
  static Context gpu(device);
  static const Stream stream(device);
  gpu.set_stream(stream.handle());
  return gpu;
}

}  // namespace

std::string device_name(Device device) { return device.is_cuda() ? "cuda" : "cpu"; }

uint32_t* counters_of(const Context& ctx) {
  return dispatch(
      ctx, [](auto&) -> uint32_t* { return nullptr; }, [](auto& gpu) { return gpu.counters(); });
}

void ContextTest::use(Device device) {
  if (device.is_cuda() && cuda_device_count() == 0) {
    const char* required = std::getenv("QMILL_REQUIRE_GPU");
    if (required != nullptr && std::string_view(required) == "1") {
      FAIL() << "QMILL_REQUIRE_GPU is 1, and this build finds no GPU";
    }
    GTEST_SKIP() << "no GPU";
  }
  ctx_ = &shared_context(device);
}

bool ContextTest::on_hopper() const {
  return device().is_cuda() && ctx().state().cuda->info().hopper;
}

void ContextTest::TearDown() {
  if (ctx_ == nullptr || !device().is_cuda()) return;
  std::vector<uint32_t> counters(cuda::DeviceContext::kCounters + 1);  // The last counts tickets.
  const size_t bytes = counters.size() * sizeof(uint32_t);
  copy_bytes(ctx(), counters.data(), counters_of(ctx()), bytes);
  fill_bytes(ctx(), counters_of(ctx()), 0, bytes);  // Spares the tests that follow.
  synchronize(ctx());
  EXPECT_EQ(std::ranges::count(counters, 0U), std::ssize(counters)) << "counters left set";
}

}  // namespace qmill::test
