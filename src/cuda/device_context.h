// The CUDA back end's share of a `Context`. Includes no CUDA header, so the layers above can.
#pragma once

#include <cstdint>
#include <unordered_set>
#include <utility>

#include "plan/device_info.h"

namespace qmill::cuda {

/// 0 when there is no driver.
int device_count();

/// Makes a GPU current, and restores the one that was current before.
class DeviceGuard {
 public:
  explicit DeviceGuard(int index);
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  int index_;
  int previous_ = 0;
};

class DeviceContext {
 public:
  static constexpr int kCounters = 16384;

  /// May be called while a stream is being captured.
  explicit DeviceContext(int index);
  DeviceContext(const DeviceContext&) = delete;
  DeviceContext& operator=(const DeviceContext&) = delete;
  ~DeviceContext();

  int index() const { return index_; }
  const DeviceInfo& info() const { return info_; }
  void* stream() const { return stream_; }
  void set_stream(void* stream) { stream_ = stream; }

  /// `kCounters` words of device memory through which the blocks of a kernel signal each other.
  /// A kernel finds them zero once its predecessor has ended, and leaves them zero.
  uint32_t* counters() const { return counters_; }

  /// Notes whether a kernel takes half of each multiprocessor, and returns whether the last did.
  bool exchange_takes_halves(bool halves) const { return std::exchange(last_took_halves_, halves); }

  /// The kernels that have been given their shared memory.
  std::unordered_set<const void*>& ready_kernels() const { return ready_kernels_; }

 private:
  int index_;
  DeviceInfo info_;
  void* stream_ = nullptr;
  uint32_t* counters_ = nullptr;
  mutable bool last_took_halves_ = true;
  mutable std::unordered_set<const void*> ready_kernels_;
};

}  // namespace qmill::cuda
