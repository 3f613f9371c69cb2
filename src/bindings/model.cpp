#include "qmill/model.h"

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/optional.h>

#include <string>
#include <vector>

#include "base/require.h"
#include "bindings/kv_cache.h"
#include "bindings/tensors.h"

namespace qmill::bindings {

class ModelObject : public ffi::Object {
 public:
  ModelObject(const std::string& path, const ModelOptions& options) : model(path, options) {}

  Model model;

  static constexpr bool _type_mutable = true;
  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("qmill.Model", ModelObject, ffi::Object);
};

namespace {

/// Token ids for sequences 0, 1 and so on, which Python has checked against the vocabulary.
using Batch = ffi::Array<ffi::Array<int32_t>>;

class Inputs {
 public:
  explicit Inputs(const Batch& batch) {
    tokens_.reserve(batch.size());
    for (const ffi::Array<int32_t>& ids : batch) {
      tokens_.emplace_back(ids.begin(), ids.end());
      inputs_.push_back({static_cast<int>(inputs_.size()), tokens_.back()});
    }
  }

  std::span<const Input> span() const { return inputs_; }

 private:
  std::vector<std::vector<int32_t>> tokens_;
  std::vector<Input> inputs_;
};

ffi::ObjectRef load(const ffi::Bytes& path, DLDevice device,
                    const ffi::Optional<ffi::String>& quant, const ffi::Bytes& lora,
                    const ffi::String& kv_type, int context, int chunk, int sequences, int threads,
                    const ffi::Function& progress) {
  ModelOptions options{.device = device_of(device),
                       .lora = std::string(lora),
                       .kv_type = kv_type_of(kv_type),
                       .context = context,
                       .chunk = chunk,
                       .sequences = sequences,
                       .threads = threads,
                       .progress = [&](size_t done, size_t total) {
                         progress(static_cast<int64_t>(done), static_cast<int64_t>(total));
                       }};
  if (quant.has_value()) options.quant = format_info(std::string(*quant)).format;
  return ffi::ObjectRef(ffi::make_object<ModelObject>(std::string(path), options));
}

ffi::Map<ffi::String, ffi::Any> info(ModelObject* self) {
  const ModelInfo& about = self->model.info();
  return {{"vocab_size", about.vocab_size},
          {"context", about.context},
          {"trained_context", about.trained_context},
          {"chunk", about.chunk},
          {"recurrent", about.recurrent},
          {"parameters", about.parameters},
          {"weight_bytes", static_cast<int64_t>(about.weight_bytes)},
          {"cache_bytes", static_cast<int64_t>(about.cache_bytes)}};
}

int length(ModelObject* self, int sequence) { return self->model.length(sequence); }

void discard(ModelObject* self, int sequence, int first, int count) {
  self->model.discard(sequence, first, count);
}

void truncate(ModelObject* self, int sequence, int length) {
  self->model.truncate(sequence, length);
}

void set_sampling(ModelObject* self, int sequence, int top_k, float top_p, float min_p,
                  float temperature, int64_t seed) {
  self->model.set_sampling(sequence,
                           {top_k, top_p, min_p, temperature, static_cast<uint64_t>(seed)});
}

void submit(ModelObject* self, const Batch& batch) { self->model.submit(Inputs(batch).span()); }

int pending(ModelObject* self) { return self->model.pending(); }

ffi::Array<int32_t> collect(ModelObject* self) {
  const std::vector<int32_t> tokens = self->model.collect();
  return {tokens.begin(), tokens.end()};
}

void logits(ModelObject* self, const Batch& batch, bool every_row, const ffi::Tensor& out) {
  const std::span<std::byte> bytes = host_bytes("logits", out);
  self->model.logits(Inputs(batch).span(), every_row ? LogitRows::kAll : LogitRows::kLast,
                     {reinterpret_cast<float*>(bytes.data()), bytes.size() / sizeof(float)});
}

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() { ModelObject::_GetOrAllocRuntimeTypeIndex(); }

QMILL_EXPORT(model_load, load);
QMILL_EXPORT(model_info, info);
QMILL_EXPORT(model_length, length);
QMILL_EXPORT(model_discard, discard);
QMILL_EXPORT(model_truncate, truncate);
QMILL_EXPORT(model_set_sampling, set_sampling);
QMILL_EXPORT(model_submit, submit);
QMILL_EXPORT(model_pending, pending);
QMILL_EXPORT(model_collect, collect);
QMILL_EXPORT(model_logits, logits);

}  // namespace qmill::bindings
