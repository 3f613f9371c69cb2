#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <span>
#include <vector>

#include "runtime/runtime.h"

namespace qmill::engine {

/// Host memory that kernels read and write in place, so that no copy stands between two steps. It
/// grows as needed. Each call reuses it, so the kernels that had it before must have ended.
class Staging {
 public:
  explicit Staging(Device device) : device_(device) {}

  /// Room for i32 [rows, cols].
  TensorView words(int64_t rows, int64_t cols) {
    const size_t bytes = rows * cols * sizeof(int32_t);
    if (bytes > memory_.bytes())
      memory_ = Buffer::pinned(device_, std::bit_ceil(bytes + kLeastBytes));
    return TensorView::contiguous(memory_.data(), DType::kI32, device_, {rows, cols});
  }

  /// A copy of `values`, as rows of `cols` words.
  template <class T>
  TensorView put(const std::vector<T>& values, int64_t cols) {
    const std::span bytes = std::as_bytes(std::span(values));
    const TensorView view = words(std::ssize(bytes) / (cols * int64_t{sizeof(int32_t)}), cols);
    std::ranges::copy(bytes, memory_.data());
    return view;
  }

 private:
  static constexpr size_t kLeastBytes = 1 << 15;

  Device device_;
  Buffer memory_;
};

}  // namespace qmill::engine
