#include "models/load/tensor_set.h"

#include <algorithm>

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

}  // namespace

TensorSet::TensorSet(Context& ctx, const io::Checkpoint& checkpoint)
    : ctx_(ctx), checkpoint_(checkpoint) {
  for (const io::StoredTensor& tensor : checkpoint.tensors) unused_[tensor.name] = &tensor;
}

const io::StoredTensor* TensorSet::find(const Name& name) const {
  const auto entry = unused_.find(spelling(name));
  return entry == unused_.end() ? nullptr : entry->second;
}

const io::StoredTensor& TensorSet::use_raw(const Name& name, int64_t parameters) {
  const io::StoredTensor* tensor = find(name);
  if (tensor == nullptr) fail<FileError>(checkpoint_.name, " lacks tensor ", spelling(name));
  skip(name);
  parameters_ += parameters;
  return *tensor;
}

const io::StoredTensor& TensorSet::use(const Name& name, std::initializer_list<int64_t> shape) {
  const io::StoredTensor& tensor = use_raw(name);
  require<FileError>(std::ranges::equal(tensor.shape, shape), checkpoint_.name, ": tensor ",
                     tensor.name, " is ", printed(tensor.shape), ", and the settings call for ",
                     printed(shape));
  require<FileError>(tensor.format.has_value(), checkpoint_.name, ": tensor ", tensor.name,
                     " has type ", tensor.type, ", which qmill does not implement");
  parameters_ += tensor.elements();
  return tensor;
}

std::vector<float> TensorSet::floats(const Name& name, std::initializer_list<int64_t> shape) {
  const io::StoredTensor& tensor = use(name, shape);
  std::vector<float> values(tensor.elements());
  dequantize(ctx_, *tensor.format, tensor.data, values);
  return values;
}

void TensorSet::skip(const Name& name) { unused_.erase(spelling(name)); }

void TensorSet::skip_if(const std::function<bool(const io::StoredTensor&)>& unwanted) {
  std::erase_if(unused_, [&](const auto& entry) { return unwanted(*entry.second); });
}

void TensorSet::rename_all(std::string_view prefix, std::string_view replacement) {
  for (const io::StoredTensor& tensor : checkpoint_.tensors) {
    if (!tensor.name.starts_with(prefix)) continue;
    const std::string name = concat(replacement, tensor.name.substr(prefix.size()));
    if (unused_.emplace(name, &tensor).second) unused_.erase(tensor.name);
  }
}

void TensorSet::require_all_used(std::string_view reason) const {
  if (unused_.empty()) return;
  fail<FileError>(checkpoint_.name, " has tensor ", io::printable(unused_.begin()->second->name),
                  unused_.size() > 1 ? concat(" and ", unused_.size() - 1, " more") : "", ", ",
                  reason);
}

}  // namespace qmill::models
