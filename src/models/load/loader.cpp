#include "models/load/loader.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/require.h"
#include "ops/quantize.h"

namespace qmill::models {
namespace {

bool is_dense(Format format) { return format_info(format).block_values == 1; }

/// Entry `index` along the first axis.
io::StoredTensor entry_of(const io::StoredTensor& tensor, int64_t index) {
  io::StoredTensor entry = tensor.slice(index, 1);
  entry.shape.erase(entry.shape.begin());
  return entry;
}

}  // namespace

Loader::Loader(Context& ctx, const io::Checkpoint& checkpoint, const ModelOptions& options,
               Arena arena, Progress progress)
    : TensorSet(ctx, checkpoint),
      context_(options.context),
      quant_(options.quant),
      scheme_(read_grouped_scheme(checkpoint)),
      arena_(arena),
      progress_(std::move(progress)) {
  if (!options.lora.empty()) adapter_.emplace(ctx, options.lora);
  if (!quant_) return;
  require_quantizable(*quant_);
  if (scheme_)
    fail("cannot quantize ", checkpoint.name, " to ", *quant_, ": it is already ", scheme_->format);
}

void Loader::finish() {
  // Some quantizers give every layer a bias, of zeros if it had none.
  skip_if([&](const io::StoredTensor& tensor) {
    return scheme_ && tensor.name.ends_with(".bias") &&
           std::ranges::all_of(tensor.data, [](std::byte byte) { return byte == std::byte{0}; });
  });
  require_all_used("which the model that its settings describe does not use");
  if (adapter_) adapter_->finish();
}

bool Loader::has_matrix(const Name& module) const {
  return find(module + ".weight") || (scheme_ && find(module + ".qweight"));
}

Loader::Source Loader::source(const Name& module, int64_t rows, int64_t cols) {
  const io::StoredTensor* codes = scheme_ ? find(module + ".qweight") : nullptr;
  if (codes == nullptr) return {use(module + ".weight", {rows, cols})};
  return {*codes, use_grouped(*this, *scheme_, module, rows, cols)};
}

bool Loader::can_alternate(const Source& gate, const Source& up) {
  if (gate.grouped && up.grouped) return can_pack_gated(*gate.grouped, *up.grouped);
  return gate.tensor.format == up.tensor.format;
}

Weight Loader::describe(Sources sources, Role role) const {
  const auto& [tensor, grouped, make_data] = sources[0];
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
  weight.data = arena_.take(packed_bytes(weight));
  if (!arena_.measuring()) pack(sources, weight);
  report();
  return weight;
}

ExpertWeights Loader::place_experts(const Weight& first, const ExpertSources& sources) {
  ExpertWeights experts{first, std::ssize(sources)};
  experts.first.data = arena_.take(packed_bytes(experts));
  for (int64_t e = 0; e < experts.count && !arena_.measuring(); ++e) pack(sources[e], experts[e]);
  report();
  return experts;
}

void Loader::pack(Sources sources, const Weight& weight) {
  const auto pack_parts = [&](const auto& part) {
    if (sources.size() == 1) return pack_weight(ctx(), part(0), weight);
    pack_gated_weight(ctx(), part(0), part(1), weight);
  };
  if (sources[0].grouped) {
    try {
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
  if (order && !own.grouped) own.make_data = [&] { return reordered_rows(own.tensor, order); };
  if (order && own.grouped && !arena_.measuring())
    own.grouped = reordered_rows(*own.grouped, order);
  return place({&own, 1}, role);
}

bool Loader::can_stack(const Name& upper, const Name& lower) const {
  const io::StoredTensor* a = find(upper + ".weight");
  const io::StoredTensor* b = find(lower + ".weight");
  return a != nullptr && b != nullptr && a->type == b->type;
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
    const io::StoredTensor& stack = use(fused, {count, parts * rows, cols});
    for (int64_t i = 0; i < count * parts; ++i) {
      sources[i / parts].push_back({entry_of(stack, i / parts).slice(i % parts * rows, rows)});
    }
    return sources;
  }
  // Otherwise a folder has a module for each expert. GGUF stacks them, except in early files.
  for (const Name& module : modules) {
    const auto own = [&](int64_t e) {
      return prefix + Name{concat(module.gguf.substr(0, module.gguf.rfind("_exps")), ".", e),
                           concat("experts.", e, ".", module.hf)};
    };
    const bool stacked = is_gguf() && !has_matrix(own(0));
    const auto* stack = stacked ? &use(prefix + module + ".weight", {count, rows, cols}) : nullptr;
    for (int64_t e = 0; e < count; ++e) {
      sources[e].push_back(stack ? Source{entry_of(*stack, e)} : source(own(e), rows, cols));
      if (auto& grouped = sources[e].back().grouped) grouped->allow_underflow = true;
    }
  }
  return sources;
}

bool Loader::can_append(const ExpertSources& sources, const std::vector<Name>& modules) const {
  return std::ranges::equal(modules, sources[0], [&](const Name& module, const Source& expert) {
    const io::StoredTensor* own = find(module + ".weight");
    return own != nullptr && !expert.grouped && own->type == expert.tensor.type &&
           !(adapter_ && adapter_->covers(module));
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
  for (int64_t e = 0; e < count; ++e) sources.push_back({Source{entry_of(stack, e)}});
  return place_experts({format, rows, cols, device()}, sources);
}

Weight Loader::adapter_matrix(std::span<const float> values, int64_t rows, int64_t cols) {
  const Source source{{"of the adapter", "F32", Format::kF32, {rows, cols}, std::as_bytes(values)}};
  return place({Format::kF16, rows, cols, device()}, {&source, 1});
}

TensorView Loader::constant(const void* values, DType dtype, std::initializer_list<int64_t> shape) {
  const TensorView view = arena_.tensor(dtype, shape);
  if (!arena_.measuring()) copy_bytes(ctx(), view.data, values, view.elements() * size_of(dtype));
  report();
  return view;
}

}  // namespace qmill::models
