#include "bindings/records.h"

namespace qmill::bindings {

void Fields::operator()(const char* name, TensorView& member, ToView to_view) {
  if (const ffi::AnyView value = next(name); value != nullptr) {
    member = to_view({op_, name}, value.cast<ffi::Tensor>());
  }
}

void Fields::operator()(const char* name, TensorView& member, ByteType& bytes) {
  if (const ffi::AnyView value = next(name); value != nullptr) {
    member = convertible_view({op_, name}, value.cast<ffi::Tensor>(), bytes);
  }
}

ffi::AnyView Fields::next(const char* name) {
  if (values_ != nullptr) return values_->GetArrayObj()->at(position_++);
  names_.emplace_back(name);
  return nullptr;
}

}  // namespace qmill::bindings
