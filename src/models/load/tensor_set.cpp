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

int TensorSet::rows_of(const Name& name, int64_t most) const {
  const io::StoredTensor* tensor = find(name);
  if (tensor == nullptr) fail<FileError>(checkpoint_.name, " lacks tensor ", spelling(name));
  const int64_t rows = tensor->shape.size() < 2 ? 0 : tensor->shape.rbegin()[1];
  require<FileError>(rows >= 1 && rows <= most, checkpoint_.name, ": tensor ", tensor->name, " is ",
                     printed(tensor->shape), ", and must have from 1 to ", most, " rows");
  return static_cast<int>(rows);
}

void TensorSet::require_implemented(const io::StoredTensor& tensor) const {
  if (tensor.format) return;
  fail<FileError>(checkpoint_.name, ": tensor ", io::printable(tensor.name), " is stored as ",
                  tensor.type, ", which qmill does not implement");
}

void TensorSet::require_shape(const io::StoredTensor& tensor,
                              std::initializer_list<int64_t> shape) const {
  require<FileError>(std::ranges::equal(tensor.shape, shape), checkpoint_.name, ": tensor ",
                     tensor.name, " is ", printed(tensor.shape), ", and the settings call for ",
                     printed(shape));
}

const io::StoredTensor& TensorSet::use_bytes(const Name& name, std::initializer_list<int64_t> shape,
                                             int64_t parameters) {
  const io::StoredTensor& tensor = use_raw(name, parameters);
  require<FileError>(tensor.type == "U8", checkpoint_.name, ": tensor ", tensor.name, " is ",
                     tensor.type, ", and must be U8");
  require_shape(tensor, shape);
  return tensor;
}

const io::StoredTensor& TensorSet::use(const Name& name, std::initializer_list<int64_t> shape) {
  const io::StoredTensor& tensor = use_raw(name);
  require_implemented(tensor);
  require_shape(tensor, shape);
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

void TensorSet::skip_module(const Name& module) {
  // The character after the dot ends the run of names that have that prefix.
  unused_.erase(unused_.lower_bound(spelling(module) + "."),
                unused_.lower_bound(spelling(module) + "/"));
}

void TensorSet::skip_if(const std::function<bool(const io::StoredTensor&)>& unwanted) {
  std::erase_if(unused_, [&](const auto& entry) { return unwanted(*entry.second); });
}

void TensorSet::rename(
    const std::function<std::optional<std::string>(std::string_view)>& new_name) {
  std::vector<std::pair<std::string, std::string>> changes;
  for (const auto& [name, tensor] : unused_) {
    if (const auto renamed = new_name(name)) changes.emplace_back(name, *renamed);
  }
  for (const auto& [name, renamed] : changes) {
    if (unused_.emplace(renamed, unused_.at(name)).second) unused_.erase(name);
  }
}

void TensorSet::rename_all(std::string_view prefix, std::string_view replacement) {
  rename([&](std::string_view name) -> std::optional<std::string> {
    if (!name.starts_with(prefix)) return {};
    return concat(replacement, name.substr(prefix.size()));
  });
}

void TensorSet::rename_endings(std::string_view suffix, std::string_view replacement) {
  rename([&](std::string_view name) -> std::optional<std::string> {
    if (!name.ends_with(suffix)) return {};
    return concat(name.substr(0, name.size() - suffix.size()), replacement);
  });
}

void TensorSet::make_row(const Name& name) {
  const io::StoredTensor* vector = find(name);
  if (vector == nullptr || vector->shape.size() != 1) return;
  io::StoredTensor& row = parts_.emplace_back(*vector);
  row.shape.insert(row.shape.begin(), 1);
  unused_[spelling(name)] = &row;
}

void TensorSet::split(const Name& whole, std::initializer_list<int64_t> shape,
                      std::initializer_list<std::pair<Name, int64_t>> parts) {
  const io::StoredTensor& tensor = use(whole, shape);
  parameters_ -= tensor.elements();  // The parts count instead.
  require<FileError>(shape.size() > 1 || format_info(*tensor.format).block_values == 1,
                     checkpoint_.name, ": tensor ", tensor.name, " cannot be ", tensor.type);
  int64_t first = 0;
  for (const auto& [name, rows] : parts) {
    require<FileError>(!find(name), checkpoint_.name, " has both ", tensor.name, " and ",
                       spelling(name));
    unused_[spelling(name)] = &parts_.emplace_back(tensor.slice(first, rows));
    first += rows;
  }
}

void TensorSet::split_rest(const Name& module,
                           std::initializer_list<std::pair<Name, int64_t>> parts) {
  const std::string prefix = spelling(module) + ".";
  int64_t total = 0;
  for (const auto& [name, rows] : parts) total += rows;
  for (auto entry = unused_.lower_bound(prefix);
       entry != unused_.end() && entry->first.starts_with(prefix); entry = unused_.erase(entry)) {
    const io::StoredTensor& tensor = *entry->second;
    const bool shared = tensor.elements() <= 1 || tensor.name.ends_with("_g_idx") ||
                        tensor.name.ends_with("_shape");
    int64_t first = 0;
    for (const auto& [name, rows] : parts) {
      // An entry of the first axis may stand for several rows.
      const int64_t entries = shared ? 0 : rows * tensor.shape[0] / total;
      require<FileError>(
          shared || (total % tensor.shape[0] == 0 && entries * total == rows * tensor.shape[0]),
          checkpoint_.name, ": tensor ", io::printable(tensor.name), " is ", printed(tensor.shape),
          ", and cannot be cut after ", rows, " of ", total, " rows");
      const io::StoredTensor* part =
          shared ? &tensor : &parts_.emplace_back(tensor.slice(first, entries));
      const std::string own = concat(spelling(name), ".", entry->first.substr(prefix.size()));
      require<FileError>(unused_.emplace(own, part).second, checkpoint_.name, " has both ",
                         io::printable(tensor.name), " and ", io::printable(own));
      first += entries;
    }
  }
}

void TensorSet::require_all_used(std::string_view reason) const {
  if (unused_.empty()) return;
  fail<FileError>(checkpoint_.name, " has tensor ", io::printable(unused_.begin()->second->name),
                  unused_.size() > 1 ? concat(" and ", unused_.size() - 1, " more") : "", ", ",
                  reason);
}

}  // namespace qmill::models
