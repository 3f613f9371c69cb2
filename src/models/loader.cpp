#include "models/loader.h"

#include <algorithm>
#include <utility>

#include "base/require.h"
#include "io/printable.h"
#include "ops/quantize.h"

namespace qmill::models {
namespace {

std::string describe(std::span<const int64_t> shape) {
  std::string text;
  for (const int64_t extent : shape) text += concat(text.empty() ? "" : ", ", extent);
  return "[" + text + "]";
}

bool is_dense(Format format) { return format_info(format).block_values == 1; }

}  // namespace

TensorName layer_tensor(int layer, std::string_view gguf, std::string_view hf) {
  return {concat("blk.", layer, ".", gguf, ".weight"),
          concat("model.layers.", layer, ".", hf, ".weight")};
}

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

const std::string& Loader::spelling(const TensorName& name) const {
  return checkpoint_.container == io::Container::kGguf ? name.gguf : name.hf;
}

const io::StoredTensor* Loader::find(const TensorName& name) const {
  const auto entry = unused_.find(spelling(name));
  return entry == unused_.end() ? nullptr : entry->second;
}

void Loader::skip(const TensorName& name) { unused_.erase(spelling(name)); }

void Loader::require_all_used() const {
  if (unused_.empty()) return;
  fail<FileError>(checkpoint_.name, " has tensor ", io::printable(unused_.begin()->first),
                  unused_.size() > 1 ? concat(" and ", unused_.size() - 1, " more") : "",
                  ", which the model that its settings describe does not use");
}

const io::StoredTensor& Loader::use(const TensorName& name, std::initializer_list<int64_t> shape) {
  const io::StoredTensor* tensor = find(name);
  if (tensor == nullptr) fail<FileError>(checkpoint_.name, " lacks tensor ", spelling(name));
  require<FileError>(std::ranges::equal(tensor->shape, shape), checkpoint_.name, ": tensor ",
                     tensor->name, " is ", describe(tensor->shape), ", and the settings call for ",
                     describe(shape));
  require<FileError>(tensor->format.has_value(), checkpoint_.name, ": tensor ", tensor->name,
                     " has type ", tensor->type, ", which qmill does not implement");
  skip(name);
  parameters_ += tensor->elements();
  return *tensor;
}

Format Loader::format_for(const io::StoredTensor& tensor, Role role) const {
  const Format stored = *tensor.format;
  if (!quant_) return stored;
  require(is_dense(stored), "cannot quantize ", checkpoint_.name, " to ", *quant_, ": tensor ",
          tensor.name, " is already ", stored);
  const Format wanted = role == Role::kHead && !is_dense(*quant_) ? Format::kQ8_0 : *quant_;
  return tensor.shape.back() % format_info(wanted).block_values == 0 ? wanted : stored;
}

Weight Loader::place(Format format, int64_t rows, int64_t cols) {
  Weight weight{.format = format, .rows = rows, .cols = cols, .device = ctx_.device()};
  weight.data = arena_.take(packed_bytes(weight));
  return weight;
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
  if (progress_) progress_(bytes());
}

Weight Loader::matrix(const TensorName& name, int64_t rows, int64_t cols, Role role) {
  const io::StoredTensor& tensor = use(name, {rows, cols});
  const Weight weight = place(format_for(tensor, role), rows, cols);
  if (arena_.measuring()) return weight;
  Buffer storage;
  pack_weight(ctx_, blocks(tensor, weight.format, storage), weight);
  report();
  return weight;
}

std::vector<Weight> Loader::gated(const TensorName& gate, const TensorName& up, int64_t rows,
                                  int64_t cols) {
  if (!find(gate) || !find(up) || find(gate)->format != find(up)->format) {
    return {matrix(gate, rows, cols), matrix(up, rows, cols)};
  }
  const io::StoredTensor& gate_tensor = use(gate, {rows, cols});
  const io::StoredTensor& up_tensor = use(up, {rows, cols});
  const Weight weight = place(format_for(gate_tensor, Role::kOther), 2 * rows, cols);
  if (arena_.measuring()) return {weight};
  Buffer gate_storage;
  Buffer up_storage;
  pack_gated_weight(ctx_, blocks(gate_tensor, weight.format, gate_storage),
                    blocks(up_tensor, weight.format, up_storage), weight);
  report();
  return {weight};
}

std::vector<float> Loader::host_vector(const TensorName& name, int64_t length) {
  const io::StoredTensor& tensor = use(name, {length});
  std::vector<float> values(length);
  dequantize(ctx_, *tensor.format, tensor.data, values);
  return values;
}

TensorView Loader::vector(const TensorName& name, int64_t length) {
  return constant(host_vector(name, length).data(), DType::kF32, {length});
}

TensorView Loader::constant(const void* values, DType dtype, std::initializer_list<int64_t> shape) {
  const TensorView view = arena_.tensor(dtype, shape);
  if (arena_.measuring()) return view;
  copy_bytes(ctx_, view.data, values, view.elements() * size_of(dtype));
  report();
  return view;
}

}  // namespace qmill::models
