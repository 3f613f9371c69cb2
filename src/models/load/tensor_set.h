#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "io/checkpoint.h"
#include "models/load/name.h"
#include "qmill/context.h"

namespace qmill::models {

/// Hands out each of a checkpoint's tensors once, so that none is silently left over. Each fault is
/// a `FileError` that names the tensor.
class TensorSet {
 public:
  TensorSet(Context& ctx, const io::Checkpoint& checkpoint);

  const io::Checkpoint& checkpoint() const { return checkpoint_; }
  bool is_gguf() const { return checkpoint_.container == io::Container::kGguf; }
  /// The values of the tensors that have been used.
  int64_t parameters() const { return parameters_; }

  /// Null if the checkpoint lacks it, or if it has been used.
  const io::StoredTensor* find(const Name& name) const;
  /// The length of a tensor's axis before the last, which must be from 1 to `most`.
  int rows_of(const Name& name, int64_t most) const;
  /// Throws unless qmill computes with the tensor's type.
  void require_implemented(const io::StoredTensor& tensor) const;
  /// A tensor of this shape, in a format that qmill computes with.
  const io::StoredTensor& use(const Name& name, std::initializer_list<int64_t> shape);
  /// Its values, on the host.
  std::vector<float> floats(const Name& name, std::initializer_list<int64_t> shape);
  /// A tensor of U8 with this shape, which stands for `parameters` values.
  const io::StoredTensor& use_bytes(const Name& name, std::initializer_list<int64_t> shape,
                                    int64_t parameters = 0);
  /// A tensor of any shape and type, which stands for `parameters` values.
  const io::StoredTensor& use_raw(const Name& name, int64_t parameters = 0);

  /// Accepts a tensor that cannot affect the output, if the checkpoint has it.
  void skip(const Name& name);
  /// Likewise for all the tensors of a module.
  void skip_module(const Name& module);
  void skip_if(const std::function<bool(const io::StoredTensor&)>& unwanted);
  /// Finds the tensors whose names start with `prefix` as if they started with `replacement`.
  void rename_all(std::string_view prefix, std::string_view replacement);
  /// Likewise, for those whose names end with `suffix`.
  void rename_endings(std::string_view suffix, std::string_view replacement);
  /// Finds a vector, if the checkpoint has it as one, as a matrix of one row.
  void make_row(const Name& name);
  /// Finds runs of a tensor's rows, in order, as tensors of their own. The whole has this shape.
  void split(const Name& whole, std::initializer_list<int64_t> shape,
             std::initializer_list<std::pair<Name, int64_t>> parts);

  /// Likewise for those of a module's tensors that are left, whatever their shapes: its quantized
  /// codes and scales. The parts share a tensor that has no axis for the rows.
  void split_rest(const Name& module, std::initializer_list<std::pair<Name, int64_t>> parts);

  /// The tensors that were neither used nor skipped, by the names that `find` takes.
  const std::map<std::string, const io::StoredTensor*>& unused() const { return unused_; }
  /// Throws if a tensor was neither used nor skipped, giving `reason`.
  void require_all_used(std::string_view reason) const;

 protected:
  Context& ctx() const { return ctx_; }

 private:
  void require_shape(const io::StoredTensor& tensor, std::initializer_list<int64_t> shape) const;
  /// A tensor keeps its name if `new_name` gives none, or one that is taken.
  void rename(const std::function<std::optional<std::string>(std::string_view)>& new_name);
  const std::string& spelling(const Name& name) const { return is_gguf() ? name.gguf : name.hf; }

  Context& ctx_;
  const io::Checkpoint& checkpoint_;
  std::map<std::string, const io::StoredTensor*> unused_;
  std::deque<io::StoredTensor> parts_;  ///< What `make_row` and splitting have made.
  int64_t parameters_ = 0;
};

}  // namespace qmill::models
