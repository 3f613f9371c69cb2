// The argument checks that the ops' front doors share.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string_view>

#include "qmill/context.h"
#include "qmill/tensor.h"
#include "qmill/weight.h"

namespace qmill {

inline constexpr std::initializer_list<DType> kFloatTypes = {DType::kF32, DType::kF16,
                                                             DType::kBF16};
/// With bytes, which stand for INT8 or FP8.
inline constexpr std::initializer_list<DType> kConvertibleTypes = {DType::kF32, DType::kF16,
                                                                   DType::kBF16, DType::kU8};

/// The part of `Checks::weight` that needs no context.
void check_weight_shape(std::string_view op, const Weight& weight);

/// Checks one call's arguments. Each failure throws `InvalidArgument` with the op's name, the
/// argument's name and its value.
class Checks {
 public:
  /// An extent that may have any value.
  static constexpr int64_t kAny = -1;

  /// Queries about a call, which come before its memory exists, check shapes alone.
  enum class Scope : uint8_t { kShapes, kShapesAndPointers };

  struct Named {
    std::string_view name;
    const TensorView& view;
  };

  Checks(std::string_view op, const Context& ctx, Scope scope = Scope::kShapesAndPointers)
      : op_(op), device_(ctx.device()), scope_(scope) {}
  /// For tensors that are on `device` whatever the context.
  Checks(std::string_view op, Device device)
      : op_(op), device_(device), scope_(Scope::kShapesAndPointers) {}

  /// `view` is on the context's device, has one of `types` and this shape, and its last axis is
  /// contiguous.
  void tensor(std::string_view name, const TensorView& view, std::initializer_list<DType> types,
              std::initializer_list<int64_t> shape) const;

  /// As `tensor`, and no two of its elements share an address.
  void output(std::string_view name, const TensorView& view, std::initializer_list<DType> types,
              std::initializer_list<int64_t> shape) const;

  /// `output` shares no byte with any of `others`. All have passed `tensor`, or are absent.
  void apart(Named output, std::initializer_list<Named> others) const;

  /// As `apart`, for an op that can work in place: the two may also be the same elements.
  void apart_or_same(Named output, Named input) const;

  bool has_pointers() const { return scope_ == Scope::kShapesAndPointers; }

  void weight(const Weight& weight) const;
  void workspace(Workspace workspace, size_t needed) const;

 private:
  void pointer(std::string_view name, const void* data, size_t alignment) const;

  std::string_view op_;
  Device device_;
  Scope scope_;
};

}  // namespace qmill
