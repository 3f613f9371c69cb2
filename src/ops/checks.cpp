#include "ops/checks.h"

#include <algorithm>
#include <cstdlib>
#include <string>

#include "base/require.h"
#include "formats/list.h"
#include "ops/overlap.h"

namespace qmill {
namespace {

std::string describe(std::initializer_list<DType> types, std::initializer_list<int64_t> shape) {
  std::string text;
  for (const DType type : types) text += concat(text.empty() ? "" : " or ", type);
  std::string extents;
  for (const int64_t extent : shape) {
    extents += concat(extents.empty() ? "" : ", ", extent == Checks::kAny ? "any" : concat(extent));
  }
  return concat(text, " [", extents, "]");
}

bool same_elements(const TensorView& a, const TensorView& b) {
  if (a.data != b.data || size_of(a.dtype) != size_of(b.dtype) || a.rank != b.rank) return false;
  for (int axis = 0; axis < a.rank; ++axis) {
    if (a.shape[axis] != b.shape[axis]) return false;
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

}  // namespace

void Checks::tensor(std::string_view name, const TensorView& view,
                    std::initializer_list<DType> types,
                    std::initializer_list<int64_t> shape) const {
  const auto fits = [](int64_t wanted, int64_t extent) {
    return extent >= 0 && (wanted == kAny || wanted == extent);
  };
  if (view.rank != static_cast<int>(shape.size()) ||
      !std::equal(shape.begin(), shape.end(), view.shape.begin(), fits) ||
      std::ranges::find(types, view.dtype) == types.end()) {
    fail(op_, ": ", name, " is ", view, ", and must be ", describe(types, shape));
  }
  require(view.device == device_, op_, ": ", name, " is on ", view.device, ", the context on ",
          device_);
  if (view.elements() == 0) return;
  const int last = view.rank - 1;
  require(view.shape[last] == 1 || view.strides[last] == 1, op_, ": the last axis of ", name,
          " has stride ", view.strides[last], ", and must be contiguous");
  pointer(name, view.data, size_of(view.dtype));
}

void Checks::output(std::string_view name, const TensorView& view,
                    std::initializer_list<DType> types,
                    std::initializer_list<int64_t> shape) const {
  tensor(name, view, types, shape);
  if (view.elements() == 0) return;
  // An axis must step over all that the axes of smaller stride span.
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] == 1) continue;
    const int64_t stride = std::abs(view.strides[axis]);
    int64_t span = 1;
    for (int other = 0; other < view.rank; ++other) {
      const int64_t step = std::abs(view.strides[other]);
      if (other != axis && step <= stride) span += step * (view.shape[other] - 1);
    }
    require(stride >= span, op_, ": ", name, " overlaps itself: axis ", axis, " of ", view,
            " has stride ", view.strides[axis]);
  }
}

void Checks::apart(Named output, std::initializer_list<Named> others) const {
  const auto empty = [](const TensorView& view) { return !view.present() || view.elements() == 0; };
  if (scope_ == Scope::kShapes || empty(output.view)) return;
  for (const auto& [name, view] : others) {
    require(empty(view) || !overlap(output.view, view), op_, ": ", output.name, " overlaps ", name);
  }
}

void Checks::apart_or_same(Named output, Named input) const {
  if (!same_elements(output.view, input.view)) apart(output, {input});
}

void check_weight_shape(std::string_view op, const Weight& weight) {
  constexpr int64_t kMaxRows = int64_t{1} << 29;
  constexpr int64_t kMaxCols = int64_t{1} << 24;  // Kernels count the bytes of 16 rows in an int.
  require(weight.rows >= 0 && weight.rows <= kMaxRows && weight.cols > 0 && weight.cols <= kMaxCols,
          op, ": the weight has the impossible shape [", weight.rows, ", ", weight.cols, "]");
  if (is_grouped(weight.format)) {
    const Grouping& grouping = weight.grouping;
    const int64_t cols = grouping.reordered_cols == 0 ? weight.cols : grouping.reordered_cols;
    bool known = false;
    for_each_format<format::Grouped>([&]<class F>(F) {
      known |= F::Encoding::kBits == grouping.bits && F::kValues == grouping.block_cols;
    });
    return require(known && grouping.group_size > 0 && cols >= weight.cols && cols <= kMaxCols &&
                       cols % grouping.block_cols == 0,
                   op, ": this ", weight.format, " weight did not come from describe_weight");
  }
  const int block_values = visit_format(weight.format, []<class F>(F) { return F::kValues; });
  require(weight.cols % block_values == 0, op, ": the weight has ", weight.cols, " columns, and ",
          weight.format, " needs a multiple of ", block_values);
}

void Checks::weight(const Weight& weight) const {
  check_weight_shape(op_, weight);
  require(weight.device == device_, op_, ": the weight is on ", weight.device, ", the context on ",
          device_);
  if (weight.rows > 0) pointer("the weight", weight.data, 16);
}

void Checks::workspace(Workspace workspace, size_t needed) const {
  require(workspace.bytes >= needed, op_, ": the workspace has ", workspace.bytes,
          " bytes, and this call needs ", needed);
  if (needed > 0) pointer("the workspace", workspace.data, 256);
}

void Checks::pointer(std::string_view name, const void* data, size_t alignment) const {
  if (scope_ == Scope::kShapes) return;
  require(data != nullptr, op_, ": ", name, " has no data");
  require(reinterpret_cast<uintptr_t>(data) % alignment == 0, op_, ": ", name, " is at ", data,
          ", and must be aligned to ", alignment, " bytes");
}

}  // namespace qmill
