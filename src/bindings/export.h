// Exports a function to Python, with qmill's exceptions turned into Python's.
#pragma once

#include <tvm/ffi/function.h>

#include <utility>

namespace qmill::bindings {

namespace ffi = tvm::ffi;

/// Throws the exception being handled again, as an `ffi::Error` of the matching Python class.
[[noreturn]] void rethrow_for_python();

/// How Python passes a parameter of type `T`. records.h specializes it.
template <class T>
struct Parameter {
  using Passed = T;
  static T&& read(T&& value) { return std::forward<T>(value); }
};

template <auto kFunction>
struct Translated;

template <class Result, class... Args, Result (*kFunction)(Args...)>
struct Translated<kFunction> {
  static Result call(typename Parameter<Args>::Passed... args) {
    try {
      return kFunction(Parameter<Args>::read(std::forward<decltype(args)>(args))...);
    } catch (...) {
      rethrow_for_python();
    }
  }
};

}  // namespace qmill::bindings

/// Python sees `function` as `name`, and releases the GIL while it runs. tvm-ffi's macro leaves a
/// parameter unused, which Clang blames on the line that expands it.
// clang-format off
#define QMILL_EXPORT(name, function)                                                 \
  _Pragma("GCC diagnostic push")                                                     \
  _Pragma("GCC diagnostic ignored \"-Wunused-parameter\"")                           \
  TVM_FFI_DLL_EXPORT_TYPED_FUNC(name, ::qmill::bindings::Translated<function>::call) \
  _Pragma("GCC diagnostic pop")
// clang-format on
