// The host's side of the kernels for many tokens: which one runs, and what it reads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <variant>

#include "cuda/matmul/prepare.h"
#include "cuda/matmul/tiles.h"
#include "plan/matmul_int8.h"
#include "plan/matmul_wgmma8.h"
#include "qmill/matmul.h"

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

  /// Room for `count` rows of any form.
  Rows take_rows(int64_t count, int64_t cols) {
    const int64_t stride = 2 * round_up(cols, tiled::kStepCols);
    return {take<std::byte>(count * stride), stride, count,
            take<float>(count + WgmmaPlan::kMaxTileTokens)};
  }

  size_t bytes() const { return bytes_; }

 private:
  std::byte* base_;
  size_t bytes_ = 0;
};

/// A launch for weights of one format.
class TiledProduct {
 public:
  static bool takes_wgmma(MatmulPath path, const DeviceInfo& device) {
    return device.hopper && path != MatmulPath::kInt8;
  }

  /// `operands` is what `choose_operands` gave. Weights that it requantizes are `kI8` here.
  TiledProduct(const MatmulShape& shape, MatmulPath path, OperandType operands,
               const DeviceInfo& device);

  const TilePlan& plan() const;
  bool reads(Rows::Form form) const {
    return form == form_ || (form == Rows::Form::kBf16 && form_ == Rows::Form::kFp16);
  }
  /// `rows`, marked with the form that this launch reads.
  Rows in_own_form(Rows rows) const;

  /// `joins_previous` is for the wgmma kernel: see `WgmmaParams`.
  void launch(const DeviceContext& ctx, const Rows& rows, const TileParams& params,
              bool joins_previous = false) const;

  friend std::ostream& operator<<(std::ostream& out, const TiledProduct& product);

 private:
  int64_t cols_;
  OperandType operands_;
  Rows::Form form_;
  std::variant<WgmmaPlan, Int8Plan> plan_;
};

}  // namespace qmill::cuda
