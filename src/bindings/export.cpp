#include "bindings/export.h"

#include <filesystem>
#include <new>
#include <nlohmann/json.hpp>
#include <string>

#include "qmill/error.h"

namespace qmill::bindings {
namespace {

/// A message may quote a path or a file's bytes, and Python accepts only valid UTF-8.
[[noreturn]] void raise(const char* kind, const char* message) {
  using nlohmann::json;
  const std::string quoted = json(message).dump(-1, ' ', false, json::error_handler_t::replace);
  throw ffi::Error(kind, json::parse(quoted).get<std::string>(), "");
}

}  // namespace

void rethrow_for_python() {
  try {
    throw;
  } catch (const InvalidArgument& error) {
    raise("ValueError", error.what());
  } catch (const FileError& error) {
    raise("OSError", error.what());
  } catch (const std::filesystem::filesystem_error& error) {
    raise("OSError", error.what());
  } catch (const OutOfMemory& error) {
    raise("OutOfMemoryError", error.what());
  } catch (const std::bad_alloc&) {
    raise("OutOfMemoryError", "out of host memory");
  } catch (const Error& error) {
    raise("RuntimeError", error.what());
  }
}

}  // namespace qmill::bindings
