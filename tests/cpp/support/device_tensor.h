// Device memory that shows stray accesses. It starts as bytes of 0xFF, which are NaN in every float
// type, and so does a guard region on either side: a stray read poisons the result, and a stray
// write fails the test.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "qmill/context.h"
#include "qmill/tensor.h"
#include "runtime/runtime.h"

namespace qmill::test {

/// `value` as a tensor of `type` holds it.
double rounded(DType type, double value);
std::vector<double> rounded(DType type, std::vector<double> values);

/// The largest relative error of rounding a normal number to the float type `type`.
double unit_roundoff(DType type);

/// Bytes between guards, aligned to 256. The destructor checks the guards.
class GuardedBuffer {
 public:
  GuardedBuffer(Context& ctx, size_t bytes);
  GuardedBuffer(GuardedBuffer&&) = default;
  ~GuardedBuffer();

  std::byte* data() const { return buffer_.data() + kGuardBytes; }
  size_t bytes() const { return buffer_.bytes() - 2 * kGuardBytes; }
  Workspace workspace() const { return {data(), bytes()}; }

  void upload(std::span<const std::byte> bytes);
  /// Waits for the device.
  std::vector<std::byte> download() const;

 private:
  static constexpr size_t kGuardBytes = 4096;

  Context* ctx_;
  Buffer buffer_;
};

/// Where a tensor lies in its buffer, in elements.
struct Placement {
  int64_t offset = 0;   ///< From an aligned address.
  int64_t row_gap = 0;  ///< After each run of the last axis.
};

/// A row-major tensor. Values on the host are doubles without gaps.
class DeviceTensor {
 public:
  DeviceTensor(Context& ctx, DType type, const std::vector<int64_t>& shape,
               Placement placement = {});
  /// With `values`, rounded to `type`.
  static DeviceTensor of(Context& ctx, DType type, const std::vector<int64_t>& shape,
                         const std::vector<double>& values, Placement placement = {});

  const TensorView& view() const { return view_; }

  void upload(const std::vector<double>& values);
  /// Waits for the device, and fails the test if a gap was written.
  std::vector<double> download() const;

 private:
  int64_t row_length() const { return view_.shape[view_.rank - 1]; }
  size_t row_start(int64_t row) const;

  Placement placement_;
  TensorView view_;
  GuardedBuffer buffer_;
};

}  // namespace qmill::test
