#include "support/device_tensor.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>

#include "base/float16.h"
#include "base/require.h"

namespace qmill::test {
namespace {

constexpr uint8_t kPoison = 0xFF;

bool is_poison(std::span<const std::byte> bytes) {
  return std::ranges::count(bytes, std::byte{kPoison}) == std::ssize(bytes);
}

/// Calls `f(T{})` for the type T that stores an element of `type`.
template <class Visitor>
auto visit_type(DType type, const Visitor& f) {
  if (type == DType::kF16) return f(Half{});
  if (type == DType::kBF16) return f(BFloat16{});
  if (type == DType::kI32) return f(int32_t{});
  if (type == DType::kU8) return f(uint8_t{});
  return f(float{});
}

template <class T>
T from_double(double value) {
  if constexpr (std::is_class_v<T>) {
    return T::from_float(static_cast<float>(value));
  } else {
    return static_cast<T>(value);
  }
}

template <class T>
double to_double(T value) {
  if constexpr (std::is_class_v<T>) {
    return value.to_float();
  } else {
    return value;
  }
}

TensorView describe(Device device, DType type, const std::vector<int64_t>& shape, int64_t row_gap) {
  TensorView view{nullptr, type, device, static_cast<int>(shape.size())};
  int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.shape.at(axis) = shape[axis];
    view.strides[axis] = stride;
    stride = stride * shape[axis] + (axis == view.rank - 1 ? row_gap : 0);
  }
  return view;
}

}  // namespace

double rounded(DType type, double value) {
  return visit_type(type, [&]<class T>(T) { return to_double(from_double<T>(value)); });
}

std::vector<double> rounded(DType type, std::vector<double> values) {
  for (double& value : values) value = rounded(type, value);
  return values;
}

double unit_roundoff(DType type) {
  if (type == DType::kF16) return 0x1p-11;
  return type == DType::kBF16 ? 0x1p-8 : 0x1p-24;
}

GuardedBuffer::GuardedBuffer(Context& ctx, size_t bytes)
    : ctx_(&ctx), buffer_(ctx.device(), bytes + 2 * kGuardBytes) {
  fill_bytes(ctx, buffer_.data(), kPoison, buffer_.bytes());
}

GuardedBuffer::~GuardedBuffer() {
  if (buffer_.data() == nullptr) return;
  try {
    std::vector<std::byte> before(kGuardBytes);
    std::vector<std::byte> after(kGuardBytes);
    copy_bytes(*ctx_, before.data(), buffer_.data(), kGuardBytes);
    copy_bytes(*ctx_, after.data(), data() + bytes(), kGuardBytes);
    synchronize(*ctx_);
    EXPECT_TRUE(is_poison(before)) << "a write before a buffer of " << bytes() << " bytes";
    EXPECT_TRUE(is_poison(after)) << "a write after a buffer of " << bytes() << " bytes";
  } catch (const Error& error) {
    ADD_FAILURE() << error.what();
  }
}

void GuardedBuffer::upload(std::span<const std::byte> source) {
  require(source.size() == bytes(), "upload: ", source.size(), " bytes into ", bytes());
  if (bytes() > 0) copy_bytes(*ctx_, data(), source.data(), bytes());
}

std::vector<std::byte> GuardedBuffer::download() const {
  std::vector<std::byte> host(bytes());
  if (bytes() > 0) copy_bytes(*ctx_, host.data(), data(), bytes());
  synchronize(*ctx_);
  return host;
}

DeviceTensor::DeviceTensor(Context& ctx, DType type, const std::vector<int64_t>& shape,
                           Placement placement)
    : placement_(placement),
      view_(describe(ctx.device(), type, shape, placement.row_gap)),
      buffer_(ctx, row_start(view_.elements() / std::max<int64_t>(row_length(), 1))) {
  view_.data = buffer_.data() + row_start(0);
}

DeviceTensor DeviceTensor::of(Context& ctx, DType type, const std::vector<int64_t>& shape,
                              const std::vector<double>& values, Placement placement) {
  DeviceTensor tensor(ctx, type, shape, placement);
  tensor.upload(values);
  return tensor;
}

size_t DeviceTensor::row_start(int64_t row) const {
  return (placement_.offset + row * (row_length() + placement_.row_gap)) * size_of(view_.dtype);
}

void DeviceTensor::upload(const std::vector<double>& values) {
  require(std::ssize(values) == view_.elements(), "upload: ", values.size(), " values into ",
          view_);
  std::vector<std::byte> host(buffer_.bytes(), std::byte{kPoison});
  const int64_t length = row_length();
  visit_type(view_.dtype, [&]<class T>(T) {
    for (int64_t row = 0; row * length < std::ssize(values); ++row) {
      T* elements = reinterpret_cast<T*>(&host[row_start(row)]);
      for (int64_t i = 0; i < length; ++i) elements[i] = from_double<T>(values[row * length + i]);
    }
  });
  buffer_.upload(host);
}

std::vector<double> DeviceTensor::download() const {
  const std::vector<std::byte> host = buffer_.download();
  std::vector<double> values(view_.elements());
  const int64_t length = row_length();
  bool gaps_intact = is_poison(std::span(host).first(row_start(0)));
  visit_type(view_.dtype, [&]<class T>(T) {
    for (int64_t row = 0; row * length < std::ssize(values); ++row) {
      const T* elements = reinterpret_cast<const T*>(&host[row_start(row)]);
      for (int64_t i = 0; i < length; ++i) values[row * length + i] = to_double(elements[i]);
      gaps_intact &= is_poison(std::as_bytes(std::span(elements + length, placement_.row_gap)));
    }
  });
  EXPECT_TRUE(gaps_intact) << "a write between the rows of " << view_;
  return values;
}

}  // namespace qmill::test
