#include "cuda/overlap.h"

#include <utility>

#include "cuda/capture.h"
#include "cuda/launch.cuh"

namespace qmill::cuda {

bool Overlap::allows(void* stream, const LaunchShape& shape) {
  // A kernel with one block in half of each multiprocessor starts evenly beside another such, or on
  // an empty GPU. Behind any other it would put two blocks on the first multiprocessors to come
  // free and none on the last, and take twice as long, as would each such kernel after it.
  const bool halves =
      shape.shared_bytes == device_.half_shared_bytes() &&
      shape.grid.x * shape.grid.y * shape.grid.z == static_cast<unsigned>(device_.multiprocessors);
  const bool starts_evenly = std::exchange(last_took_halves_, halves) || !halves;
  const bool allowed = device_.dependent_launch && starts_evenly && follows_an_op(stream);
  continues_op_ = false;
  return allowed;
}

bool Overlap::follows_an_op(void* stream) const {
  return constant_weights_ || continues_op_ || follows_last_launch(stream);
}

void Overlap::note_launch(void* stream) {
  if (!device_.dependent_launch || constant_weights_) return;
  const std::optional<Capture> capture = capture_of(stream);
  last_capture_ = capture ? capture->id : 0;
  last_node_ = capture ? capture->predecessor : nullptr;
}

bool Overlap::follows_last_launch(void* stream) const {
  if (last_node_ == nullptr) return false;
  const std::optional<Capture> capture = capture_of(stream);
  return capture && capture->id == last_capture_ && capture->predecessor == last_node_;
}

}  // namespace qmill::cuda
