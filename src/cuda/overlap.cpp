#include "cuda/overlap.h"

#include "cuda/capture.h"
#include "cuda/launch.cuh"

namespace qmill::cuda {

bool Overlap::follows_an_op(void* stream) const {
  if (constant_weights_ || last_.in_this_op) return true;
  if (last_.node == nullptr) return false;
  const std::optional<Capture> capture = capture_of(stream);
  return capture && capture->id == last_.capture && capture->predecessor == last_.node;
}

bool Overlap::allows(void* stream, const LaunchShape& shape) const {
  // A kernel whose blocks each take half of a multiprocessor is spread evenly if it starts on an
  // idle GPU or beside another such kernel. Behind any other kernel, the first multiprocessors to
  // come free would get two of its blocks and the last ones none. It would then take twice as long,
  // and so would each such kernel after it.
  const bool starts_evenly = last_.takes_halves || !takes_halves(shape);
  return device_.dependent_launch && starts_evenly && follows_an_op(stream);
}

void Overlap::record(void* stream, const LaunchShape& shape) {
  last_ = {.in_this_op = true, .takes_halves = takes_halves(shape)};
  if (!device_.dependent_launch || constant_weights_) return;
  if (const std::optional<Capture> capture = capture_of(stream)) {
    last_.capture = capture->id;
    last_.node = capture->predecessor;
  }
}

bool Overlap::takes_halves(const LaunchShape& shape) const {
  const unsigned blocks = shape.grid.x * shape.grid.y * shape.grid.z;
  return shape.shared_bytes == device_.half_shared_bytes() &&
         blocks == static_cast<unsigned>(device_.multiprocessors);
}

}  // namespace qmill::cuda
