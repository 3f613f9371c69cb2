#include "models/loader.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/require.h"
#include "io/printable.h"
#include "ops/quantize.h"

namespace qmill::models {
namespace {

std::string printed(std::span<const int64_t> shape) {
  std::string text;
  for (const int64_t extent : shape) text += concat(text.empty() ? "" : ", ", extent);
  return "[" + text + "]";
}

bool is_dense(Format format) { return format_info(format).block_values == 1; }

/// Entry `index` along the first axis.
io::StoredTensor entry_of(io::StoredTensor tensor, int64_t index) {
  const size_t bytes = tensor.data.size() / tensor.shape[0];
  tensor.data = tensor.data.subspan(index * bytes, bytes);
  tensor.shape.erase(tensor.shape.begin());
  return tensor;
}

}  // namespace

Loader::Loader(Context& ctx, const io::Checkpoint& checkpoint, std::optional<Format> quant,
               Arena arena, Progress progress)
    : ctx_(ctx),
      checkpoint_(checkpoint),
      quant_(quant),
      arena_(arena),
      progress_(std::move(progress)) {
  if (quant) require_quantizable(*quant);
  for (const io::StoredTensor& tensor : checkpoint.tensors) unused_[tensor.name] = &tensor;
}

const std::string& Loader::spelling(const Name& name) const {
  return is_gguf() ? name.gguf : name.hf;
}

const io::StoredTensor* Loader::find(const Name& name) const {
  const auto entry = unused_.find(spelling(name));
  return entry == unused_.end() ? nullptr : entry->second;
}

void Loader::skip(const Name& name) { unused_.erase(spelling(name)); }

void Loader::skip_all(std::string_view prefix) {
  std::erase_if(unused_, [&](const auto& entry) { return entry.first.starts_with(prefix); });
}

void Loader::rename_all(std::string_view prefix, std::string_view replacement) {
  for (const io::StoredTensor& tensor : checkpoint_.tensors) {
    if (!tensor.name.starts_with(prefix)) continue;
    const std::string name = concat(replacement, tensor.name.substr(prefix.size()));
    if (unused_.emplace(name, &tensor).second) unused_.erase(tensor.name);
  }
}

void Loader::require_all_used() const {
  if (unused_.empty()) return;
  fail<FileError>(checkpoint_.name, " has tensor ", io::printable(unused_.begin()->first),
                  unused_.size() > 1 ? concat(" and ", unused_.size() - 1, " more") : "",
                  ", which the model that its settings describe does not use");
}

const io::StoredTensor& Loader::use(const Name& name, std::initializer_list<int64_t> shape) {
  const io::StoredTensor* tensor = find(name);
  if (tensor == nullptr) fail<FileError>(checkpoint_.name, " lacks tensor ", spelling(name));
  require<FileError>(std::ranges::equal(tensor->shape, shape), checkpoint_.name, ": tensor ",
                     tensor->name, " is ", printed(tensor->shape), ", and the settings call for ",
                     printed(shape));
  require<FileError>(tensor->format.has_value(), checkpoint_.name, ": tensor ", tensor->name,
                     " has type ", tensor->type, ", which qmill does not implement");
  skip(name);
  parameters_ += tensor->elements();
  return *tensor;
}

Weight Loader::describe(std::span<const io::StoredTensor> sources, Role role) const {
  const io::StoredTensor& first = sources[0];
  Weight weight{*first.format, first.shape[0] * std::ssize(sources), first.shape[1], ctx_.device()};
  if (!quant_ || role == Role::kRouter) return weight;
  require(is_dense(weight.format), "cannot quantize ", checkpoint_.name, " to ", *quant_,
          ": tensor ", first.name, " is already ", weight.format);
  const Format wanted = role == Role::kHead && !is_dense(*quant_) ? Format::kQ8_0 : *quant_;
  if (weight.cols % format_info(wanted).block_values == 0) weight.format = wanted;
  return weight;
}

Weight Loader::place(std::span<const io::StoredTensor> sources, Role role) {
  Weight weight = describe(sources, role);
  weight.data = arena_.take(packed_bytes(weight));
  pack(sources, weight);
  report();
  return weight;
}

void Loader::pack(std::span<const io::StoredTensor> sources, const Weight& weight) {
  if (arena_.measuring()) return;
  std::array<Buffer, 2> storage;
  const auto rows_of = [&](size_t i) { return blocks(sources[i], weight.format, storage[i]); };
  if (sources.size() == 1) {
    pack_weight(ctx_, rows_of(0), weight);
  } else {
    pack_gated_weight(ctx_, rows_of(0), rows_of(1), weight);
  }
}

std::span<const std::byte> Loader::blocks(const io::StoredTensor& tensor, Format format,
                                          Buffer& storage) {
  if (format == *tensor.format) return tensor.data;
  const FormatInfo& info = format_info(format);
  storage = Buffer(Device::cpu(), tensor.elements() / info.block_values * info.block_bytes);
  const std::span result(storage.data(), storage.bytes());
  try {
    quantize(ctx_, *tensor.format, tensor.data, format, result);
  } catch (const InvalidArgument& error) {
    fail<FileError>(checkpoint_.name, ": tensor ", tensor.name, ": ", error.what());
  }
  return result;
}

void Loader::report() const {
  if (progress_ && !arena_.measuring()) progress_(bytes());
}

Weight Loader::matrix(const Name& module, int64_t rows, int64_t cols, Role role) {
  return place({&use(module + ".weight", {rows, cols}), 1}, role);
}

std::vector<Weight> Loader::gated(const Name& gate, const Name& up, int64_t rows, int64_t cols) {
  const std::array sources = {use(gate + ".weight", {rows, cols}),
                              use(up + ".weight", {rows, cols})};
  if (sources[0].format == sources[1].format) return {place(sources, Role::kOther)};
  return {place({&sources[0], 1}, Role::kOther), place({&sources[1], 1}, Role::kOther)};
}

ExpertWeights Loader::experts(const Name& prefix, const std::vector<Name>& modules, int64_t count,
                              int64_t rows, int64_t cols) {
  // GGUF stacks a module's experts in one tensor, and a folder has a tensor for each.
  std::vector<std::vector<io::StoredTensor>> sources(count);
  for (const Name& module : modules) {
    const io::StoredTensor* stack =
        is_gguf() ? &use(prefix + module + ".weight", {count, rows, cols}) : nullptr;
    for (int64_t e = 0; e < count; ++e) {
      const Name own = prefix + Name{{}, concat("experts.", e, ".")} + module + ".weight";
      const io::StoredTensor& source =
          sources[e].emplace_back(stack ? entry_of(*stack, e) : use(own, {rows, cols}));
      require<FileError>(source.format == sources[0][0].format, checkpoint_.name, ": tensor ",
                         source.name, " is ", source.type, " and ", sources[0][0].name, " is ",
                         sources[0][0].type, ", and qmill needs one type for both");
    }
  }
  ExpertWeights experts{describe(sources[0], Role::kOther), count};
  experts.first.data = arena_.take(packed_bytes(experts));
  for (int64_t e = 0; e < count && !arena_.measuring(); ++e) pack(sources[e], experts[e]);
  report();
  return experts;
}

ExpertWeights Loader::derived_experts(std::span<const float> values, Format format, int64_t count,
                                      int64_t rows, int64_t cols) {
  const io::StoredTensor stack{
      "of gates", "F32", Format::kF32, {count, rows, cols}, std::as_bytes(values)};
  ExpertWeights experts{{format, rows, cols, ctx_.device()}, count};
  experts.first.data = arena_.take(packed_bytes(experts));
  for (int64_t e = 0; e < count && !arena_.measuring(); ++e)
    pack(std::array{entry_of(stack, e)}, experts[e]);
  return experts;
}

std::vector<float> Loader::floats(const Name& name, std::initializer_list<int64_t> shape) {
  const io::StoredTensor& tensor = use(name, shape);
  std::vector<float> values(tensor.elements());
  dequantize(ctx_, *tensor.format, tensor.data, values);
  return values;
}

TensorView Loader::constant(const void* values, DType dtype, std::initializer_list<int64_t> shape) {
  const TensorView view = arena_.tensor(dtype, shape);
  if (arena_.measuring()) return view;
  copy_bytes(ctx_, view.data, values, view.elements() * size_of(dtype));
  report();
  return view;
}

}  // namespace qmill::models
