#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "base/integer.h"
#include "base/require.h"
#include "runtime/runtime.h"

namespace qmill::models {

/// Hands out the pieces of one buffer in order.
///
/// An arena without a buffer hands out null pointers and only counts. Code that runs against one
/// first, and then against a buffer of `peak()` bytes, states its sizes once.
class Arena {
 public:
  explicit Arena(Device device) : device_(device) {}
  explicit Arena(const Buffer& buffer)
      : device_(buffer.device()), data_(buffer.data()), capacity_(buffer.bytes()) {}

  Device device() const { return device_; }
  bool measuring() const { return data_ == nullptr; }
  size_t used() const { return used_; }
  size_t peak() const { return peak_; }

  std::byte* take(size_t bytes) {
    const size_t start = used_;
    used_ += round_up(bytes, Buffer::kAlignment);
    peak_ = std::max(peak_, used_);
    if (measuring()) return nullptr;
    require<Error>(used_ <= capacity_, "an arena of ", capacity_, " bytes was asked for ", used_);
    return data_ + start;
  }

  TensorView tensor(DType dtype, std::initializer_list<int64_t> shape) {
    TensorView view = TensorView::contiguous(nullptr, dtype, device_, shape);
    view.data = take(view.elements() * size_of(dtype));
    return view;
  }

  /// A contiguous tensor of the type and shape of `view`, which has one or two axes.
  TensorView like(const TensorView& view) {
    if (view.rank == 1) return tensor(view.dtype, {view.shape[0]});
    return tensor(view.dtype, {view.shape[0], view.shape[1]});
  }

  /// Counts `bytes` that are needed only until the next piece is taken, as a workspace is.
  void reserve(size_t bytes) {
    const Scope scope(*this);
    take(bytes);
  }

  /// What has not been taken.
  Workspace rest() const { return {data_ + used_, capacity_ - used_}; }

  /// Gives back, when it ends, all that was taken during its life.
  class Scope {
   public:
    explicit Scope(Arena& arena) : arena_(arena), used_(arena.used_) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { arena_.used_ = used_; }

   private:
    Arena& arena_;
    size_t used_;
  };

 private:
  Device device_;
  std::byte* data_ = nullptr;
  size_t capacity_ = 0;
  size_t used_ = 0;
  size_t peak_ = 0;
};

}  // namespace qmill::models
