#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>

namespace qmill {

enum class DType : uint8_t { kF32, kF16, kBF16, kI32, kU8 };

constexpr size_t size_of(DType type) {
  if (type == DType::kU8) return 1;
  return type == DType::kF16 || type == DType::kBF16 ? 2 : 4;
}

enum class DeviceKind : uint8_t { kCpu, kCuda };

struct Device {
  DeviceKind kind = DeviceKind::kCpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {DeviceKind::kCuda, index}; }
  constexpr bool is_cuda() const { return kind == DeviceKind::kCuda; }
  constexpr bool operator==(const Device&) const = default;
};

/// A strided view of memory that someone else owns. A default-constructed view has rank 0 and
/// stands for an optional argument that is absent.
struct TensorView {
  static constexpr int kMaxRank = 6;

  void* data = nullptr;
  DType dtype = DType::kF32;
  Device device;
  int rank = 0;
  std::array<int64_t, kMaxRank> shape{};
  std::array<int64_t, kMaxRank> strides{};  ///< In elements.

  /// A row-major view without gaps.
  static TensorView contiguous(void* data, DType dtype, Device device,
                               std::initializer_list<int64_t> shape);

  /// Entries [start, start + length) along `axis`.
  TensorView slice(int axis, int64_t start, int64_t length) const;

  int64_t elements() const;
  bool present() const { return rank > 0; }
};

std::ostream& operator<<(std::ostream& out, DType type);
std::ostream& operator<<(std::ostream& out, Device device);
/// Prints a description such as "f16[4, 576] on cuda:0".
std::ostream& operator<<(std::ostream& out, const TensorView& view);

}  // namespace qmill
