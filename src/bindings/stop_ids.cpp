#include "models/load/stop_ids.h"

#include <tvm/ffi/container/array.h>

#include <string>

#include "bindings/export.h"

namespace qmill::bindings {
namespace {

ffi::Array<int32_t> stop_ids(const ffi::Bytes& path) {
  const std::vector<int32_t> ids = models::read_stop_ids(std::string(path));
  return {ids.begin(), ids.end()};
}

}  // namespace

QMILL_EXPORT(stop_ids, stop_ids);

}  // namespace qmill::bindings
