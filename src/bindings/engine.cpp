#include "qmill/engine.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "base/require.h"
#include "bindings/kv_cache.h"
#include "bindings/records.h"

namespace qmill {

// Results cross as JSON: one call then serves a step of any number of requests.

static void to_json(nlohmann::json& out, const StageInfo& stage) {
  out = {{"device", concat(stage.device)}, {"layers", stage.layers}, {"bytes", stage.weight_bytes}};
}
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_ONLY_SERIALIZE(ModelInfo, vocab_size, context, trained_context,
                                                  chunk, sequences, parameters, weight_bytes,
                                                  cache_bytes, cache_tokens, stop_ids, drafter,
                                                  max_drafts, warnings, activations, host_bytes,
                                                  host_layers, host_expert_layers, streams_weights,
                                                  stages)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(EngineStats, running, waiting, cache_use, failed, prompt_tokens,
                                   cached_tokens, generated_tokens, preemptions, steps,
                                   drafted_rows, drafted_tokens, accepted_tokens,
                                   scheduling_seconds)
NLOHMANN_JSON_SERIALIZE_ENUM(Finish, {{Finish::kNone, nullptr},
                                      {Finish::kStop, "stop"},
                                      {Finish::kLength, "length"},
                                      {Finish::kContext, "context"},
                                      {Finish::kCancelled, "cancelled"},
                                      {Finish::kError, "error"}})

namespace bindings {

using nlohmann::json;

class EngineObject : public ffi::Object {
 public:
  EngineObject(const std::string& path, const ModelOptions& options) : engine(path, options) {}

  Engine engine;

  static constexpr bool _type_mutable = true;
  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("qmill.Engine", EngineObject, ffi::Object);
};

class ClientObject : public ffi::Object {
 public:
  explicit ClientObject(Engine::Client connected) : client(std::move(connected)) {}

  Engine::Client client;

  static constexpr bool _type_mutable = true;
  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("qmill.Client", ClientObject, ffi::Object);
};

namespace {

/// Reads a field that Python gives as a contiguous NumPy array.
template <class T>
std::vector<T> array_field(Fields& field, const char* name) {
  std::optional<ffi::Tensor> array;
  field(name, array);
  if (!array) return {};
  const std::span<std::byte> bytes = host_bytes(name, *array);
  const auto* values = reinterpret_cast<const T*>(bytes.data());
  return {values, values + bytes.size() / sizeof(T)};
}

/// `fill(last)` writes `bits`, and returns None or the reason why it could not.
TokenMask mask_of(const ffi::Function& fill, const ffi::Tensor& bits) {
  return [fill, bits](std::optional<int32_t> last, std::span<uint32_t> allowed) {
    const ffi::Any error = last ? fill(*last) : fill(nullptr);
    if (error != nullptr) throw Error(error.cast<std::string>());
    const std::span<std::byte> bytes = host_bytes("mask_bits", bits);
    require(bytes.size() == allowed.size_bytes(), "mask_bits has the wrong size");
    std::ranges::copy(bytes, std::as_writable_bytes(allowed).begin());
  };
}

}  // namespace

template <>
void list_fields(Fields& field, ModelOptions& options) {
  std::optional<std::string> quant, kv_type;
  std::optional<ffi::Bytes> lora, draft;
  std::optional<ffi::Array<DLDevice>> others;
  ffi::Array<double> shares;
  field("quant", quant);
  field("lora", lora);
  field("kv_type", kv_type);
  field("activations", options.activations);
  field("gpu_layers", options.gpu_layers);
  field("cpu_expert_layers", options.cpu_expert_layers);
  field("other_devices", others);
  field("tensor_split", shares);
  field("context", options.context);
  field("chunk", options.chunk);
  field("sequences", options.sequences);
  field("cache_tokens", options.cache_tokens);
  field("threads", options.threads);
  field("fill_memory", options.fill_memory);
  field("spec_type", options.speculation.drafter);
  field("draft_model", draft);
  field("max_drafts", options.speculation.max_drafts);
  field("fixed_drafts", options.speculation.fixed);
  field("synthetic_length", options.speculation.synthetic_length);
  for (const double share : shares) options.tensor_split.push_back(static_cast<float>(share));
  if (others) {
    std::vector<Device>& devices = options.other_devices.emplace();
    for (const DLDevice device : *others) devices.push_back(device_of(device));
  }
  if (draft) options.speculation.model = std::string(*draft);
  if (quant) options.quant = format_info(*quant).format;
  if (lora) options.lora = std::string(*lora);
  if (kv_type) options.kv_type = kv_type_of(*kv_type);
}

template <>
void list_fields(Fields& field, Request& request) {
  request.prompt = array_field<int32_t>(field, "prompt");
  field("max_tokens", request.max_tokens);
  field("temperature", request.sampling.temperature);
  field("top_k", request.sampling.top_k);
  field("top_p", request.sampling.top_p);
  field("min_p", request.sampling.min_p);
  field("seed", request.sampling.seed);
  field("repetition_penalty", request.penalties.repetition);
  field("presence_penalty", request.penalties.presence);
  field("frequency_penalty", request.penalties.frequency);
  field("penalty_window", request.penalties.window);
  for (const auto& [token, bias] : array_field<std::array<double, 2>>(field, "logit_bias")) {
    request.logit_bias[static_cast<int32_t>(token)] = static_cast<float>(bias);
  }
  request.stop_ids = array_field<int32_t>(field, "stop_ids");
  field("ignore_eos", request.ignore_eos);
  field("keep", request.keep);
  field("logprobs", request.logprobs);
  field("prompt_output", request.prompt_output);
  field("scored_from", request.scored_from);
  field("use_cache", request.use_cache);
  field("cache_partition", request.cache_partition);
  std::optional<ffi::Function> fill;
  std::optional<ffi::Tensor> bits;
  field("mask", fill);
  field("mask_bits", bits);
  if (fill && bits) request.mask = mask_of(*fill, *bits);
}

namespace {

/// JSON has no infinity.
json json_of(const std::vector<Logprobs>& list) {
  const auto finite = [](float value) {
    return std::max(value, std::numeric_limits<float>::lowest());
  };
  json entries = json::array();
  for (const Logprobs& entry : list) {
    json top = json::array();
    for (const auto& [token, logprob] : entry.top) top.push_back({token, finite(logprob)});
    entries.push_back({finite(entry.logprob), std::move(top)});
  }
  return entries;
}

ffi::ObjectRef load(const ffi::Bytes& path, DLDevice device, const ModelOptions& given,
                    const ffi::Function& progress) {
  ModelOptions options = given;
  options.device = device_of(device);
  options.progress = [&](size_t done, size_t total) {
    progress(static_cast<int64_t>(done), static_cast<int64_t>(total));
  };
  return ffi::ObjectRef(ffi::make_object<EngineObject>(std::string(path), options));
}

std::string info(EngineObject* self) { return json(self->engine.info()).dump(); }
std::string stats(EngineObject* self) { return json(self->engine.stats()).dump(); }
void wait_until_idle(EngineObject* self, double timeout) {
  self->engine.wait_until_idle(std::chrono::duration<double>(timeout));
}
void close(EngineObject* self) { self->engine.close(); }

ffi::ObjectRef connect(EngineObject* self, int64_t max_unread) {
  return ffi::ObjectRef(ffi::make_object<ClientObject>(self->engine.connect(max_unread)));
}

std::string submit(ClientObject* self, const ffi::Array<Fields::Values>& records) {
  std::vector<Request> requests;
  for (const Fields::Values& record : records) requests.push_back(Fields::read<Request>(record));
  return json(self->client.submit_all(std::move(requests))).dump();
}

void cancel(ClientObject* self, RequestId request) { self->client.cancel(request); }
void cancel_all(ClientObject* self) { self->client.cancel_all(); }

/// Prompts' logits go to `logits`, one after the other, and an update tells how many it brought.
std::string receive(ClientObject* self, double timeout, const OptionalTensor& logits) {
  std::span<std::byte> room =
      logits.has_value() ? host_bytes("logits", *logits) : std::span<std::byte>();
  json updates = json::array();
  for (const Update& update : self->client.receive(std::chrono::duration<double>(timeout))) {
    const std::span values = std::as_bytes(std::span(update.prompt_logits));
    require(values.size() <= room.size(), "there is no room for a prompt's logits");
    std::ranges::copy(values, room.begin());
    room = room.subspan(values.size());
    updates.push_back({update.request, update.tokens, json_of(update.logprobs),
                       json_of(update.prompt_logprobs), update.cached_tokens, update.finish,
                       update.error, update.prompt_seconds, update.answer_seconds,
                       update.prompt_logits.size(), update.out_of_memory, update.drafted_tokens,
                       update.accepted_tokens});
  }
  return updates.dump(-1, ' ', false, json::error_handler_t::replace);
}

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() {
  EngineObject::_GetOrAllocRuntimeTypeIndex();
  ClientObject::_GetOrAllocRuntimeTypeIndex();
}

QMILL_EXPORT_RECORD(ModelOptions);
QMILL_EXPORT_RECORD(Request);
QMILL_EXPORT(engine_load, load);
QMILL_EXPORT(engine_info, info);
QMILL_EXPORT(engine_stats, stats);
QMILL_EXPORT(engine_wait_until_idle, wait_until_idle);
QMILL_EXPORT(engine_close, close);
QMILL_EXPORT(engine_connect, connect);
QMILL_EXPORT(client_submit, submit);
QMILL_EXPORT(client_cancel, cancel);
QMILL_EXPORT(client_cancel_all, cancel_all);
QMILL_EXPORT(client_receive, receive);

}  // namespace bindings
}  // namespace qmill
