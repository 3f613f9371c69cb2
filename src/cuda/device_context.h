// The CUDA back end's share of a `Context`. Includes no CUDA header, so the layers above can.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <unordered_set>

#include "plan/device_info.h"

namespace qmill::cuda {

class Counters;
class Overlap;

/// 0 when there is no usable driver.
int device_count();

/// Explains why there is no usable driver, and which driver would do. Empty if there is one.
std::string driver_problem();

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
  void set_stream(void* stream);

  /// `kCounters` words of device memory through which the blocks of a kernel signal each other.
  /// A kernel finds them zero once its predecessor has ended, and leaves them zero.
  /// Each stream has its own, and so has each graph that is captured on it, so ask at each launch.
  uint32_t* counters() const;

  /// A further counter for drawing tickets, under the rules of cuda/tile/ticket.cuh.
  uint32_t* ticket_counter() const { return counters() + kCounters; }

  Overlap& overlap() const { return *overlap_; }

  /// The kernels whose limit of dynamic shared memory has been raised.
  std::unordered_set<const void*>& ready_kernels() const { return ready_kernels_; }

 private:
  int index_;
  DeviceInfo info_;
  void* stream_ = nullptr;
  std::unique_ptr<Counters> counters_;
  std::unique_ptr<Overlap> overlap_;
  mutable std::unordered_set<const void*> ready_kernels_;
};

}  // namespace qmill::cuda
