// Runs a test of attention on each kernel.
#pragma once

#include <ostream>
#include <string>

#include "qmill/attention.h"
#include "support/device_test.h"

namespace qmill::test {

/// What makes a call take one kernel.
struct AttentionKernel {
  const char* name;
  Device device;
  AttentionPath path = AttentionPath::kAuto;
  bool decodes = false;  ///< Whether each sequence keeps its last query alone.
  bool f32 = false;
};

inline void PrintTo(const AttentionKernel& kernel, std::ostream* out) { *out << kernel.name; }

class AttentionFixture : public ContextTest, public testing::WithParamInterface<AttentionKernel> {
 public:
  static std::string name(const testing::TestParamInfo<ParamType>& info) { return info.param.name; }

 protected:
  void SetUp() override {
    use(GetParam().device);
    if (IsSkipped() || HasFatalFailure()) return;
    if (GetParam().path == AttentionPath::kWgmma && !on_hopper()) GTEST_SKIP() << "needs sm_90a";
  }
};

}  // namespace qmill::test
