#include "models/load/loader.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/require.h"
#include "formats/list.h"
#include "ops/quantize.h"

namespace qmill::models {
namespace {

/// How the names end of what quantizes activations, and of what quantizes the KV cache. Kernels
/// find their own scales for both.
constexpr std::string_view kActivationScales[] = {
    ".input_scale",      ".input_zero_point", ".input_global_scale",
    ".activation_scale", ".output_scale",     ".output_zero_point",
    ".q_scale",          ".prob_scale"};
constexpr std::string_view kCacheScales[] = {
    ".k_scale", ".v_scale", ".kv_scale", ".k_zero_point", ".v_zero_point", ".k_bias", ".v_bias"};

bool ends_in(const io::StoredTensor& tensor, std::span<const std::string_view> ends) {
  return std::ranges::any_of(ends,
                             [&](std::string_view end) { return tensor.name.ends_with(end); });
}

Loader::Source scaled_source(const io::StoredTensor& codes, ScaledLayer layer) {
  const Weight weight = describe_weight(layer, Device::cpu());
  return {
      .tensor = {codes.name, concat(weight.format), weight.format, {weight.rows, weight.cols}, {}},
      .scaled = std::move(layer)};
}

}  // namespace

Loader::Loader(Context& ctx, const io::Checkpoint& checkpoint, const ModelOptions& options,
               Arena arena, Progress progress, HostWeights* host)
    : TensorSet(ctx, checkpoint),
      context_(options.context),
      quant_(options.quant),
      quantization_(read_quantization(checkpoint)),
      precision_(options.activations.value_or(
          quantization_.native_activations ? Precision::kNative : Precision::k16Bit)),
      targets_{{&ctx, arena}},
      progress_(std::move(progress)),
      host_(host) {
  if (!options.lora.empty()) adapter_.emplace(ctx, options.lora, checkpoint);
  if (!quant_) return;
  require_quantizable(*quant_);
  require(quantization_.name.empty(), "cannot quantize ", checkpoint.name, " to ", *quant_,
          ": it is already ", quantization_.name);
}

void Loader::add_stage(Context& ctx, Arena arena, size_t first_layer) {
  targets_.push_back({&ctx, arena, first_layer});
}

void Loader::begin_layer(size_t layer) {
  while (stage_ + 1 < stages() && targets_[stage_ + 1].first_layer <= layer) ++stage_;
  layer_bytes_.resize(layer + 1);
}

size_t Loader::bytes() const {
  size_t total = 0;
  for (const Target& target : targets_) total += target.arena.peak();
  return total;
}

std::byte* Loader::take(size_t bytes) {
  Arena& arena = targets_[stage_].arena;
  const size_t before = arena.used();
  std::byte* const memory = arena.take(bytes);
  if (!layer_bytes_.empty()) layer_bytes_.back() += arena.used() - before;
  return memory;
}

void Loader::finish() {
  bool scales_cache = quantization_.scales_cache;
  if (!quantization_.name.empty() || has_scaled_layers_) {
    skip_if([&](const io::StoredTensor& tensor) {
      scales_cache |= ends_in(tensor, kCacheScales);
      if (ends_in(tensor, kActivationScales) || ends_in(tensor, kCacheScales)) return true;
      // Some quantizers give every layer a bias or zero points, of zeros if it had none.
      return (tensor.name.ends_with(".bias") || tensor.name.ends_with(".weight_zero_point")) &&
             std::ranges::all_of(tensor.data, [](std::byte byte) { return byte == std::byte{0}; });
    });
  }
  if (scales_cache) {
    warn(
        "the checkpoint's scales for a quantized KV cache are not used: the cache has the type "
        "that kv_type names, and a quantized one finds a scale for each token");
  }
  require_all_used("which the model that its settings describe does not use");
  if (adapter_) adapter_->finish();
}

bool Loader::has_matrix(const Name& module) const {
  return find(module + ".weight") || find(module + ".weight_packed") ||
         (quantization_.grouped && find_grouped(*this, *quantization_.grouped, module));
}

Loader::Source Loader::source(const Name& module, int64_t rows, int64_t cols) {
  if (const auto scaled = ScaledModule::find(*this, quantization_, module + ".weight")) {
    has_scaled_layers_ = true;
    scaled->use(*this, rows * cols);
    return scaled_source(scaled->codes(), scaled->layer(rows, cols));
  }
  const std::optional<GroupedScheme>& scheme = quantization_.grouped;
  const io::StoredTensor* codes = scheme ? find_grouped(*this, *scheme, module) : nullptr;
  if (codes == nullptr) return {use(module + ".weight", {rows, cols})};
  return {*codes, use_grouped(*this, *scheme, module, rows, cols)};
}

std::vector<Loader::Source> Loader::stacked_sources(const Name& name, int64_t count, int64_t parts,
                                                    int64_t rows, int64_t cols) {
  std::vector<Source> sources;
  if (const auto scaled = ScaledModule::find(*this, quantization_, name)) {
    has_scaled_layers_ = true;
    scaled->use(*this, count * parts * rows * cols);
    for (int64_t e = 0; e < count; ++e) {
      const ScaledLayer layer = scaled->layer(parts * rows, cols, e, count);
      for (int64_t part = 0; part < parts; ++part) {
        sources.push_back(scaled_source(
            scaled->codes(), parts == 1 ? layer : sliced_rows(layer, part * rows, rows)));
      }
    }
    return sources;
  }
  const io::StoredTensor& stack = use(name, {count, parts * rows, cols});
  for (int64_t i = 0; i < count * parts; ++i)
    sources.push_back({stack.entry(i / parts).slice(i % parts * rows, rows)});
  return sources;
}

bool Loader::can_alternate(const Source& gate, const Source& up) {
  if (gate.grouped && up.grouped) return can_pack_gated(*gate.grouped, *up.grouped);
  return gate.tensor.format == up.tensor.format;
}

Weight Loader::describe(Sources sources, Role role) const {
  const auto& [tensor, grouped, scaled, make_data] = sources[0];
  Weight weight = grouped ? describe_weight(*grouped, device())
                          : Weight{*tensor.format, tensor.shape[0], tensor.shape[1], device()};
  weight.rows *= std::ssize(sources);
  if (!quant_ || role == Role::kSteering) return weight;
  require(is_dense(weight.format), "cannot quantize ", checkpoint().name, " to ", *quant_,
          ": tensor ", tensor.name, " is already ", weight.format);
  const Format wanted = role == Role::kHead && !is_dense(*quant_) ? Format::kQ8_0 : *quant_;
  if (weight.cols % format_info(wanted).block_values == 0) weight.format = wanted;
  return weight;
}

Weight Loader::place(Weight weight, Sources sources) {
  const auto fill = [&](Context& packer, const ExpertWeights& one) {
    pack(packer, sources, one[0]);
  };
  return place_stack({weight, 1}, fill).first;
}

ExpertWeights Loader::place_experts(const Weight& first, const ExpertSources& sources) {
  return place_stack({first, std::ssize(sources)}, [&](Context& packer, const ExpertWeights& all) {
    for (int64_t e = 0; e < all.count; ++e) pack(packer, sources[e], all[e]);
  });
}

ExpertWeights Loader::place_stack(ExpertWeights stack, const HostWeights::Pack& fill) {
  Context& own = *targets_[stage_].ctx;
  if (site_ == Site::kDevice) {
    stack.first.data = take(packed_bytes(stack));
    if (!measuring()) fill(own, stack);
  } else {
    stack = host_->add(own, stack, site_, fill);
  }
  report();
  return stack;
}

void Loader::pack(Context& packer, Sources sources, const Weight& weight) {
  const auto pack_parts = [&](const auto& part) {
    if (sources.size() == 1) return pack_weight(packer, part(0), weight);
    pack_gated_weight(packer, part(0), part(1), weight);
  };
  if (sources[0].grouped || sources[0].scaled) {
    try {
      if (sources[0].scaled)
        return pack_parts([&](int i) -> const ScaledTensors& { return *sources[i].scaled; });
      return pack_parts([&](int i) -> const GroupedTensors& { return *sources[i].grouped; });
    } catch (const InvalidArgument& error) {
      fail<FileError>(checkpoint().name, ": the layer of ", sources[0].tensor.name, ": ",
                      error.what());
    }
  }
  std::array<std::vector<std::byte>, 2> made;
  std::array<Buffer, 2> storage;
  pack_parts([&](int i) {
    io::StoredTensor tensor = sources[i].tensor;
    if (sources[i].make_data) tensor.data = made[i] = sources[i].make_data();
    return blocks(tensor, weight.format, storage[i]);
  });
}

std::span<const std::byte> Loader::blocks(const io::StoredTensor& tensor, Format format,
                                          Buffer& storage) {
  if (format == *tensor.format) return tensor.data;
  const FormatInfo& info = format_info(format);
  storage = Buffer(Device::cpu(), tensor.elements() / info.block_values * info.block_bytes);
  const std::span result(storage.data(), storage.bytes());
  try {
    quantize(ctx(), *tensor.format, tensor.data, format, result);
  } catch (const InvalidArgument& error) {
    fail<FileError>(checkpoint().name, ": tensor ", tensor.name, ": ", error.what());
  }
  return result;
}

void Loader::report() const {
  if (progress_) progress_(bytes());
}

Weight Loader::matrix(const Name& module, int64_t rows, int64_t cols, Role role,
                      const Order& order) {
  Source own = source(module, rows, cols);
  if (order && !measuring()) {
    if (own.grouped) {
      own.grouped = reordered_rows(*own.grouped, order);
    } else if (own.scaled) {
      own.scaled = reordered_rows(*own.scaled, order);
    } else {
      own.make_data = [&] { return reordered_rows(own.tensor, order); };
    }
  }
  return place({&own, 1}, role);
}

bool Loader::can_stack(const Name& upper, const Name& lower) const {
  const io::StoredTensor* a = find(upper + ".weight");
  const io::StoredTensor* b = find(lower + ".weight");
  return a != nullptr && b != nullptr && a->type == b->type && a->format &&
         !ScaledModule::find(*this, quantization_, upper + ".weight");
}

Weight Loader::stacked(const Name& upper, const Name& lower, int64_t rows, int64_t cols,
                       Role role) {
  Source both{use(upper + ".weight", {rows, cols})};
  const std::span rest = use(lower + ".weight", {rows, cols}).data;
  both.tensor.shape[0] *= 2;
  both.make_data = [&] {
    std::vector<std::byte> bytes(both.tensor.data.begin(), both.tensor.data.end());
    bytes.insert(bytes.end(), rest.begin(), rest.end());
    return bytes;
  };
  return place({&both, 1}, role);
}

std::vector<Weight> Loader::gated(const Name& gate, const Name& up, int64_t rows, int64_t cols) {
  const std::array both = {source(gate, rows, cols), source(up, rows, cols)};
  if (can_alternate(both[0], both[1])) return {place(both, Role::kOther)};
  return {place({&both[0], 1}, Role::kOther), place({&both[1], 1}, Role::kOther)};
}

Loader::ExpertSources Loader::expert_sources(const Name& prefix, const std::vector<Name>& modules,
                                             int64_t count, int64_t rows, int64_t cols) {
  ExpertSources sources(count);
  // Either container may hold them as transformers 5 does: stacked, with gate's rows above up's.
  const int64_t parts = std::ssize(modules);
  const Name fused = prefix + (parts == 2 ? Name{"ffn_gate_up_exps.weight", "experts.gate_up_proj"}
                                          : Name{"ffn_down_exps.weight", "experts.down_proj"});
  if (find(fused)) {
    std::vector<Source> stack = stacked_sources(fused, count, parts, rows, cols);
    for (int64_t i = 0; i < count * parts; ++i) sources[i / parts].push_back(std::move(stack[i]));
    return sources;
  }
  // Otherwise a folder has a module for each expert. GGUF stacks them, except in early files.
  for (const Name& module : modules) {
    const auto own = [&](int64_t e) {
      return prefix + Name{concat(module.gguf.substr(0, module.gguf.rfind("_exps")), ".", e),
                           concat("experts.", e, ".", module.hf)};
    };
    const bool stacked = is_gguf() && !has_matrix(own(0));
    std::vector<Source> stack;
    if (stacked) stack = stacked_sources(prefix + module + ".weight", count, 1, rows, cols);
    for (int64_t e = 0; e < count; ++e) {
      sources[e].push_back(stacked ? std::move(stack[e]) : source(own(e), rows, cols));
      if (auto& grouped = sources[e].back().grouped) grouped->allow_underflow = true;
    }
  }
  return sources;
}

bool Loader::can_append(const ExpertSources& sources, const std::vector<Name>& modules) const {
  return std::ranges::equal(modules, sources[0], [&](const Name& module, const Source& expert) {
    if (expert.grouped || (adapter_ && adapter_->covers(module))) return false;
    if (const auto scaled = ScaledModule::find(*this, quantization_, module + ".weight")) {
      const ScaledLayer layer = scaled->layer(expert.tensor.shape[0], expert.tensor.shape[1]);
      return describe_weight(layer, device()).format == expert.tensor.format;
    }
    const io::StoredTensor* own = find(module + ".weight");
    return own != nullptr && own->type == expert.tensor.type;
  });
}

void Loader::append(ExpertSources& sources, const std::vector<Name>& modules) {
  const std::vector<int64_t> shape = sources[0][0].tensor.shape;
  std::vector<Source>& expert = sources.emplace_back();
  for (const Name& module : modules) expert.push_back(source(module, shape[0], shape[1]));
}

ExpertWeights Loader::experts(const ExpertSources& sources) {
  const Weight first = describe(sources[0], Role::kOther);
  const auto require_alike = [&](bool alike, const io::StoredTensor& a, const io::StoredTensor& b) {
    require<FileError>(alike, checkpoint().name, ": tensor ", a.name, " is ", a.type, " and ",
                       b.name, " is ", b.type, ", and qmill needs one type and grouping for both");
  };
  for (const std::vector<Source>& expert : sources) {
    const Weight own = describe(expert, Role::kOther);
    require_alike(own.format == first.format && own.grouping == first.grouping, expert[0].tensor,
                  sources[0][0].tensor);
    if (expert.size() == 1) continue;
    require_alike(can_alternate(expert[0], expert[1]), expert[1].tensor, expert[0].tensor);
  }
  return place_experts(first, sources);
}

ExpertWeights Loader::derived_experts(std::span<const float> values, Format format, int64_t count,
                                      int64_t rows, int64_t cols) {
  const io::StoredTensor stack{
      "of gates", "F32", Format::kF32, {count, rows, cols}, std::as_bytes(values)};
  ExpertSources sources;
  for (int64_t e = 0; e < count; ++e) sources.push_back({Source{stack.entry(e)}});
  return place_experts({format, rows, cols, device()}, sources);
}

Weight Loader::adapter_matrix(std::span<const float> values, int64_t rows, int64_t cols) {
  const Source source{{"of the adapter", "F32", Format::kF32, {rows, cols}, std::as_bytes(values)}};
  return place({Format::kF16, rows, cols, device()}, {&source, 1});
}

TensorView Loader::constant(const void* values, DType dtype, std::initializer_list<int64_t> shape) {
  TensorView view = TensorView::contiguous(nullptr, dtype, device(), shape);
  const size_t bytes = view.elements() * size_of(dtype);
  view.data = take(bytes);
  if (!measuring()) copy_bytes(*targets_[stage_].ctx, view.data, values, bytes);
  if (!measuring() && host_ != nullptr) host_->add_constant(view, values);
  report();
  return view;
}

std::vector<TensorView> Loader::shared_constant(const void* values, DType dtype,
                                                std::initializer_list<int64_t> shape) {
  const size_t current = stage_;
  std::vector<TensorView> copies;
  for (stage_ = 0; stage_ < stages(); ++stage_) copies.push_back(constant(values, dtype, shape));
  stage_ = current;
  return copies;
}

}  // namespace qmill::models
