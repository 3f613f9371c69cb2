// A record is a struct that crosses from Python as one argument. Python's class for it is a named
// tuple made from the struct's `list_fields`, so the names and their order are written once.
#pragma once

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/string.h>

#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace qmill::bindings {

class Fields;

/// Each record specializes this, to call `field(name, member)` for each of its fields in a fixed
/// order. It runs both to list the names and to read the values.
template <class T>
void list_fields(Fields& field, T& record);

class Fields {
 public:
  using Values = ffi::Array<ffi::Any>;
  using ToView = TensorView (*)(const ArgumentName&, const ffi::Tensor&);

  template <class T>
  static ffi::Array<ffi::String> names_of() {
    Fields field(nullptr, {});
    T record{};
    list_fields(field, record);
    return field.names_;
  }

  /// A field that is None leaves its member at the struct's default.
  template <class T>
  static T read(const Values& values, std::string_view op = {}) {
    Fields field(&values, op);
    T record{};
    list_fields(field, record);
    return record;
  }

  /// Names the op in errors about the fields that follow, those of nested records included.
  void belong_to(std::string_view op) { op_ = op; }
  std::string_view op() const { return op_; }

  /// False while the names are being listed, when there are no values to check.
  bool are_read() const { return values_ != nullptr; }

  /// A number, an enumerator's number, a string, a tensor as it came, or a nested record.
  template <class T>
  void operator()(const char* name, T& member) {
    if (const ffi::AnyView value = next(name); value != nullptr) member = convert<T>(value);
  }

  template <class T>
  void operator()(const char* name, std::optional<T>& member) {
    if (const ffi::AnyView value = next(name); value != nullptr) member = convert<T>(value);
  }

  void operator()(const char* name, TensorView& member, ToView to_view = view_of);

  /// A tensor that may also be INT8 or FP8. See `convertible_view`.
  void operator()(const char* name, TensorView& member, ByteType& bytes);

 private:
  Fields(const Values* values, std::string_view op) : values_(values), op_(op) {}

  /// The value of the field `name`, or None while the names are being listed.
  ffi::AnyView next(const char* name);

  template <class T>
  T convert(ffi::AnyView value) const {
    if constexpr (std::is_aggregate_v<T>) {
      return read<T>(value.cast<Values>(), op_);
    } else if constexpr (std::is_enum_v<T>) {
      return static_cast<T>(value.cast<int>());
    } else {
      return value.cast<T>();
    }
  }

  const Values* values_;
  std::string_view op_;
  int64_t position_ = 0;
  std::vector<ffi::String> names_;
};

/// An exported function takes a record as a reference to its struct.
template <class T>
requires std::is_aggregate_v<T>
struct Parameter<const T&> {
  using Passed = const Fields::Values&;
  static T read(Passed values) { return Fields::read<T>(values); }
};

}  // namespace qmill::bindings

/// Python finds the class for the record `Type` as `records.Type`.
#define QMILL_EXPORT_RECORD(Type) \
  QMILL_EXPORT(fields_of_##Type, ::qmill::bindings::Fields::names_of<Type>)
