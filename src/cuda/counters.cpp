#include "cuda/counters.h"

#include <cuda.h>

#include <map>
#include <mutex>
#include <type_traits>

#include "cuda/capture.h"
#include "cuda/device_context.h"
#include "cuda/driver.h"
#include "cuda/runtime.h"

namespace qmill::cuda {
namespace {

// A set has `kCounters` counters and the ticket counter.
constexpr size_t kSetBytes = (DeviceContext::kCounters + 1) * sizeof(uint32_t);

/// The counter sets of destroyed graphs, ready for reuse. They are zero, as every kernel leaves
/// them.
///
/// They are listed by the id of their CUDA context, because `cudaDeviceReset` frees them and gives
/// the GPU another id. The list is never destroyed, because graphs may outlive `main`.
struct IdleSets {
  using List = std::multimap<uint64_t, uint32_t*>;

  static IdleSets& get() {
    static auto* const kInstance = new IdleSets;
    return *kInstance;
  }

  /// Null if there is none.
  uint32_t* take(uint64_t context) {
    const std::lock_guard lock(mutex);
    const auto entry = sets.extract(context);
    return entry ? entry.mapped() : nullptr;
  }

  /// Takes over a `List::node_type`. CUDA calls this, and it may neither call CUDA nor throw, so it
  /// allocates nothing.
  static void put(void* pointer) {
    const std::unique_ptr<List::node_type> entry(static_cast<List::node_type*>(pointer));
    const std::lock_guard lock(get().mutex);
    get().sets.insert(std::move(*entry));
  }

  std::mutex mutex;
  List sets;
};

uint64_t current_context_id() {
  static const auto get_id = driver_function<decltype(cuCtxGetId)>("cuCtxGetId");
  unsigned long long id = 0;
  const CUresult status = get_id(nullptr, &id);
  require<DeviceError>(status == CUDA_SUCCESS, "could not find the GPU's context: driver error ",
                       status);
  return id;
}

}  // namespace

void Counters::Free::operator()(uint32_t* set) const {
  const RelaxedCapture relaxed;
  cudaFree(set);
}

Counters::Set Counters::allocate() const {
  const DeviceGuard guard(device_);
  const RelaxedCapture relaxed;
  uint32_t* memory = nullptr;
  check(cudaMalloc(reinterpret_cast<void**>(&memory), kSetBytes), "allocate counters on the GPU");
  Set set(memory);
  // This needs a stream of its own: the caller's may be capturing, which also forbids the default
  // one.
  const std::unique_ptr<std::remove_pointer_t<cudaStream_t>, void (*)(void*)> side(
      static_cast<cudaStream_t>(create_stream(device_)), destroy_stream);
  check(cudaMemsetAsync(memory, 0, kSetBytes, side.get()), "clear counters on the GPU");
  check(cudaStreamSynchronize(side.get()), "clear counters on the GPU");
  return set;
}

uint32_t* Counters::give_to(void* graph) const {
  const DeviceGuard guard(device_);
  const RelaxedCapture relaxed;
  const uint64_t context = current_context_id();
  Set set(IdleSets::get().take(context));
  if (!set) set = allocate();
  auto entry = std::make_unique<IdleSets::List::node_type>(
      IdleSets::List{{context, set.get()}}.extract(context));
  uint32_t* const counters = set.release();
  give_to_graph(static_cast<cudaGraph_t>(graph), entry, IdleSets::put);
  return counters;
}

void Counters::add_stream(void* stream) {
  if (!streams_.contains(stream)) streams_.emplace(stream, StreamSets{.own = allocate()});
}

uint32_t* Counters::of(void* stream) {
  StreamSets& sets = streams_.at(stream);
  const std::optional<Capture> capture = capture_of(stream);
  if (!capture) return sets.own.get();
  if (sets.capture != capture->id) {
    sets.captured = give_to(capture->graph);
    sets.capture = capture->id;
  }
  return sets.captured;
}

}  // namespace qmill::cuda
