// Runs a `MatmulCase` on each kernel that can compute it.
#pragma once

#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "support/device_test.h"
#include "support/device_weight.h"
#include "support/matmul_problem.h"

namespace qmill::test {

struct MatmulKernel {
  const char* name;
  Device device;
  MatmulPath path = MatmulPath::kAuto;
  bool portable = false;  ///< The CPU's fallback, in place of its best instruction set.
  Precision precision = Precision::k16Bit;
};

inline constexpr MatmulKernel kCpuBest = {"cpu", Device::cpu()};
inline constexpr MatmulKernel kCpuPortable = {"portable", Device::cpu(), MatmulPath::kAuto, true};
inline constexpr MatmulKernel kCudaAuto = {"cuda_auto", Device::cuda()};
inline constexpr MatmulKernel kCudaStream = {"cuda_stream", Device::cuda(), MatmulPath::kStream};
inline constexpr MatmulKernel kCudaWgmma = {"cuda_wgmma", Device::cuda(), MatmulPath::kWgmma};
inline constexpr MatmulKernel kCudaInt8 = {"cuda_int8", Device::cuda(), MatmulPath::kInt8};

inline void PrintTo(const MatmulKernel& kernel, std::ostream* out) { *out << kernel.name; }

/// A problem's operands on a device. y and the workspace start as NaN.
class MatmulCall {
 public:
  MatmulCall(Context& ctx, const MatmulProblem& problem, const MatmulKernel& kernel);

  void enqueue();
  Arithmetic arithmetic() const { return {ctx_.device(), describe_matmul(ctx_, args)}; }

  MatmulArgs args;
  DeviceTensor x;
  DeviceTensor y;

 private:
  Context& ctx_;
  bool portable_;
  std::vector<DeviceWeight> buffers_;
  std::vector<Weight> weights_;
  std::optional<DeviceTensor> norm_weight_;
  std::optional<DeviceTensor> bias_;
  std::optional<GuardedBuffer> workspace_;
};

class MatmulFixture : public ContextTest,
                      public testing::WithParamInterface<std::tuple<MatmulKernel, Format>> {
 public:
  static std::string name(const testing::TestParamInfo<ParamType>& info);

 protected:
  void SetUp() override;

  const MatmulKernel& kernel() const { return std::get<0>(GetParam()); }
  Format format() const { return std::get<1>(GetParam()); }
  /// `cols` rounded up to whole blocks.
  int64_t whole_blocks(int64_t cols) const;

  /// Runs `c` and fails the test with one line unless the result matches.
  void check(const MatmulCase& c);

 private:
  int failures_ = 0;
};

}  // namespace qmill::test
