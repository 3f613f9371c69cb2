#include "bindings/contexts.h"

#include <tvm/ffi/extra/c_env_api.h>

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "bindings/tensors.h"
#include "runtime/runtime.h"

namespace qmill::bindings {
namespace {

using GpuAndStream = std::pair<int, uintptr_t>;

/// GPU contexts whose thread has ended. Freeing one would wait for the whole GPU, so the next
/// thread takes it over.
struct RetiredContexts {
  std::mutex mutex;
  std::multimap<GpuAndStream, Context> contexts;
};

RetiredContexts& retired() {
  static auto* const kInstance = new RetiredContexts;
  return *kInstance;
}

class ThreadContexts {
 public:
  ThreadContexts() = default;
  ThreadContexts(const ThreadContexts&) = delete;
  ThreadContexts& operator=(const ThreadContexts&) = delete;

  ~ThreadContexts() {
    if (gpus_.empty()) return;
    const std::lock_guard lock(retired().mutex);
    retired().contexts.merge(gpus_);
  }

  Context& cpu() {
    if (!cpu_) cpu_ = std::make_unique<Context>(Device::cpu());
    return *cpu_;
  }

  Context& gpu(int index, void* stream) {
    const GpuAndStream key{index, reinterpret_cast<uintptr_t>(stream)};
    if (const auto found = gpus_.find(key); found != gpus_.end()) return found->second;
    {
      const std::lock_guard lock(retired().mutex);
      if (auto node = retired().contexts.extract(key)) {
        return gpus_.insert(std::move(node)).position->second;
      }
    }
    Context context(Device::cuda(index));
    context.set_stream(stream);
    return gpus_.emplace(key, std::move(context)).first->second;
  }

 private:
  std::unique_ptr<Context> cpu_;
  std::map<GpuAndStream, Context> gpus_;
};

ffi::Tensor borrow(int gpu, size_t bytes) {
  return ffi::Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, ffi::Shape{static_cast<int64_t>(bytes)},
                                   kByte, DLDevice{kDLCUDA, gpu});
}

/// Borrowing takes the host as long as a launch does, so a thread keeps a small workspace. It does
/// so only on the default stream, which no graph can capture.
ffi::Tensor workspace_for(const Context& ctx, size_t bytes) {
  constexpr size_t kMostKeptBytes = size_t{32} << 20;
  const int gpu = ctx.device().index;
  if (ctx.stream() != nullptr || bytes > kMostKeptBytes) return borrow(gpu, bytes);
  thread_local std::map<int, ffi::Tensor> kept;
  ffi::Tensor& own = kept[gpu];
  if (!own.defined() || std::cmp_less(own.numel(), bytes)) own = borrow(gpu, bytes);
  return own;
}

}  // namespace

Context& current_context(Device device) {
  thread_local ThreadContexts contexts;
  if (!device.is_cuda()) return contexts.cpu();
  return contexts.gpu(device.index, TVMFFIEnvGetStream(kDLCUDA, device.index));
}

void run_op(Context& ctx, size_t workspace_bytes, const std::function<void(Workspace)>& op) {
  if (!ctx.device().is_cuda() || TVMFFIEnvGetDLPackManagedTensorAllocator() == nullptr) {
    const Buffer scratch(ctx.device(), workspace_bytes);
    op(scratch.workspace());
    synchronize(ctx);
  } else if (workspace_bytes == 0) {
    op(Workspace{});
  } else {
    const ffi::Tensor scratch = workspace_for(ctx, workspace_bytes);
    op(Workspace{scratch.data_ptr(), workspace_bytes});
  }
}

}  // namespace qmill::bindings
