// Fixtures that run one test body on every back end:
//
//   class Rope : public DeviceTest {};
//   QMILL_TEST_ON_EVERY_DEVICE(Rope);
//   TEST_P(Rope, RotatesPairs) { rope(ctx(), ...); }
//
// The name of a test that needs a GPU contains "cuda", and no other test's does.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <string>

#include "qmill/context.h"
#include "qmill/error.h"

namespace qmill::test {

/// "cpu" or "cuda", for the names of tests.
std::string device_name(Device device);

/// The counters that a GPU context's next kernel gets.
uint32_t* counters_of(const Context& ctx);

/// The base of a fixture with a parameter of its own, whose `SetUp` calls `use`.
class ContextTest : public testing::Test {
 protected:
  /// Skips the test if `device` is absent, or fails it if QMILL_REQUIRE_GPU is 1.
  void use(Device device);

  /// Shared by all tests on the device. On a GPU it has a stream of its own.
  Context& ctx() const { return *ctx_; }
  Device device() const { return ctx_->device(); }
  /// Whether the kernels for sm_90a can run.
  bool on_hopper() const;

  /// Fails the test if its kernels left an error or a counter behind.
  void TearDown() override;

 private:
  Context* ctx_ = nullptr;
};

class DeviceTest : public ContextTest, public testing::WithParamInterface<Device> {
 protected:
  void SetUp() override { use(GetParam()); }
};

#define QMILL_TEST_ON_EVERY_DEVICE(Fixture)                                          \
  INSTANTIATE_TEST_SUITE_P(                                                          \
      , Fixture, ::testing::Values(::qmill::Device::cpu(), ::qmill::Device::cuda()), \
      [](const auto& test_info) { return ::qmill::test::device_name(test_info.param); })

/// EXPECT_THAT([&] { op(...); }, Rejects("words of the message"));
template <class E = InvalidArgument>
auto Rejects(const std::string& words) {
  return testing::ThrowsMessage<E>(testing::HasSubstr(words));
}

}  // namespace qmill::test
