#include "qmill/tensor.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <ostream>

#include "base/require.h"

namespace qmill {

TensorView TensorView::contiguous(void* data, DType dtype, Device device,
                                  std::initializer_list<int64_t> shape) {
  require(shape.size() <= kMaxRank, "a tensor has at most ", kMaxRank, " axes, not ", shape.size());
  TensorView view{data, dtype, device, static_cast<int>(shape.size())};
  std::ranges::copy(shape, view.shape.begin());
  int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.strides[axis] = stride;
    stride *= view.shape[axis];
  }
  return view;
}

TensorView TensorView::slice(int axis, int64_t start, int64_t length) const {
  require(axis >= 0 && axis < rank && start >= 0 && length >= 0 && length <= shape[axis] - start,
          "slice: ", length, " entries from ", start, " along axis ", axis, " lie outside ", *this);
  TensorView view = *this;
  view.shape[axis] = length;
  if (data != nullptr) {
    const int64_t stride_bytes = strides[axis] * static_cast<int64_t>(size_of(dtype));
    view.data = static_cast<std::byte*>(data) + start * stride_bytes;
  }
  return view;
}

int64_t TensorView::elements() const {
  if (!present()) return 0;
  return std::accumulate(shape.begin(), shape.begin() + rank, int64_t{1}, std::multiplies<>());
}

std::ostream& operator<<(std::ostream& out, DType type) {
  constexpr std::array kNames = {"f32", "f16", "bf16", "i32", "u8"};
  return out << kNames.at(static_cast<size_t>(type));
}

std::ostream& operator<<(std::ostream& out, Device device) {
  return device.is_cuda() ? out << "cuda:" << device.index : out << "cpu";
}

std::ostream& operator<<(std::ostream& out, const TensorView& view) {
  out << view.dtype << '[';
  for (int axis = 0; axis < view.rank; ++axis) out << (axis > 0 ? ", " : "") << view.shape[axis];
  return out << "] on " << view.device;
}

}  // namespace qmill
