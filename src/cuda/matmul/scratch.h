#pragma once

#include <cstddef>
#include <cstdint>

#include "base/integer.h"
#include "formats/tiled/shape.h"
#include "plan/matmul_wgmma.h"
#include "qmill/context.h"

namespace qmill::cuda {

/// Cuts a workspace into arrays, or without one counts the bytes that they need.
class Scratch {
 public:
  explicit Scratch(Workspace workspace = {}) : base_(static_cast<std::byte*>(workspace.data)) {}

  template <class T>
  T* take(int64_t count) {
    T* const array = base_ == nullptr ? nullptr : reinterpret_cast<T*>(base_ + bytes_);
    bytes_ += round_up(count * sizeof(T), 256);
    return array;
  }

  size_t bytes() const { return bytes_; }

 private:
  std::byte* base_;
  size_t bytes_ = 0;
};

/// Room for activations as the wgmma kernel reads them.
struct PreparedRows {
  PreparedRows(Scratch& scratch, int64_t rows, int64_t cols)
      : stride(round_up(cols, tiled::kStepCols)),
        values(scratch.take<uint16_t>(rows * stride)),
        scales(scratch.take<float>(rows + WgmmaPlan::kMaxTileTokens)) {}

  int64_t stride;
  void* values;
  float* scales;
};

}  // namespace qmill::cuda
