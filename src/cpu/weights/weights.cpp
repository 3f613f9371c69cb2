#include "cpu/weights/weights.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

#include <algorithm>
#include <array>
#include <cstring>

#include "base/integer.h"
#include "cpu/float_rows.h"
#include "cpu/weights/panel.h"
#include "formats/list.h"

namespace qmill::cpu {
namespace {

/// The columns that `gather_rows` decodes at a time: a whole number of blocks in every format.
constexpr int64_t kGatherColumns = 256;

template <class F>
size_t panel_bytes(int64_t cols) {
  return cols / F::kValues * sizeof(PanelBlock<F>) +
         count_outer_scales<F>(cols) * sizeof(PerRow<float>);
}

template <class F>
PanelBlock<F>* panel_of(const Weight& weight, int64_t row) {
  return reinterpret_cast<PanelBlock<F>*>(static_cast<std::byte*>(weight.data) +
                                          row / kPanelRows * panel_bytes<F>(weight.cols));
}

template <class F>
float& outer_scale(const Weight& weight, int64_t row, int64_t index) {
  auto* scales =
      reinterpret_cast<PerRow<float>*>(panel_of<F>(weight, row) + weight.cols / F::kValues);
  return scales[index][row % kPanelRows];
}

template <class F>
void pack_row(const std::byte* blocks, const float* outer_scales, const Weight& weight,
              int64_t row) {
  PanelBlock<F>* panel = panel_of<F>(weight, row);
  const int lane = static_cast<int>(row % kPanelRows);
  for (int64_t i = 0; i < weight.cols / F::kValues; ++i)
    panel[i].set(lane, load_block<F>(blocks, i));
  const int64_t count = count_outer_scales<F>(weight.cols);
  for (int64_t i = 0; i < count; ++i)
    outer_scale<F>(weight, row, i) = outer_scales[row * count + i];
}

template <class F>
void unpack_row(const Weight& weight, int64_t row, std::byte* blocks, float* outer_scales) {
  const PanelBlock<F>* panel = panel_of<F>(weight, row);
  const int lane = static_cast<int>(row % kPanelRows);
  for (int64_t i = 0; i < weight.cols / F::kValues; ++i)
    store_block<F>(blocks, i, panel[i].get(lane));
  const int64_t count = count_outer_scales<F>(weight.cols);
  for (int64_t i = 0; i < count; ++i)
    outer_scales[row * count + i] = outer_scale<F>(weight, row, i);
}

template <class F>
void decode_columns(const Weight& weight, int64_t row, int64_t first, std::span<float> values) {
  const PanelBlock<F>* panel = panel_of<F>(weight, row) + first / F::kValues;
  const int lane = static_cast<int>(row % kPanelRows);
  for (size_t i = 0; i < values.size() / F::kValues; ++i) {
    decode_block<F>(panel[i].get(lane), &values[i * F::kValues]);
  }
  if constexpr (OuterScaledFormat<F>) {
    for (int64_t i = 0; i < std::ssize(values); ++i)
      values[i] *= outer_scale<F>(weight, row, (first + i) / kOuterScaleCols<typename F::Encoding>);
  }
}

/// Products stream through a weight, which on Zen 3 is about 10% faster from huge pages.
void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef __linux__
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t begin = round_up(reinterpret_cast<uintptr_t>(data), kHugePage);
  const uintptr_t end = (reinterpret_cast<uintptr_t>(data) + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

int64_t count_panels(const Weight& weight) { return ceil_div(weight.rows, kPanelRows); }

}  // namespace

size_t panel_bytes(const Weight& weight) {
  return visit_format(weight.format, [&]<class F>(F) { return panel_bytes<F>(weight.cols); });
}

size_t packed_bytes(const Weight& weight) { return count_panels(weight) * panel_bytes(weight); }

void pack_weight(ThreadPool& pool, std::span<const std::byte* const> sources,
                 const float* outer_scales, const Weight& weight) {
  const size_t source_stride = row_bytes(weight.format, weight.cols);
  const size_t stride = panel_bytes(weight);
  prefer_huge_pages(weight.data, cpu::packed_bytes(weight));
  pool.run(count_panels(weight), [&](int64_t panel, int) {
    const int64_t end = std::min((panel + 1) * kPanelRows, weight.rows);
    if (end % kPanelRows != 0) {
      std::memset(static_cast<std::byte*>(weight.data) + panel * stride, 0, stride);
    }
    for (int64_t row = panel * kPanelRows; row < end; ++row) {
      const std::byte* blocks =
          sources[row % sources.size()] + row / sources.size() * source_stride;
      visit_format(weight.format,
                   [&]<class F>(F) { pack_row<F>(blocks, outer_scales, weight, row); });
    }
  });
}

void unpack_weight(ThreadPool& pool, const Weight& weight, std::byte* blocks, float* outer_scales) {
  const size_t stride = row_bytes(weight.format, weight.cols);
  pool.run(weight.rows, [&](int64_t row, int) {
    visit_format(weight.format, [&]<class F>(F) {
      unpack_row<F>(weight, row, blocks + row * stride, outer_scales);
    });
  });
}

void gather_rows(ThreadPool& pool, const Weight& weight, const int32_t* columns,
                 const TensorView& ids, const TensorView& out) {
  pool.run(ids.shape[0], [&](int64_t index, int) {
    const int64_t row = static_cast<const int32_t*>(ids.data)[index];
    std::array<float, kGatherColumns> buffer{};
    for (int64_t first = 0; first < weight.cols; first += kGatherColumns) {
      const std::span values(buffer.data(), std::min(kGatherColumns, weight.cols - first));
      if (row >= 0 && row < weight.rows) {
        visit_format(weight.format,
                     [&]<class F>(F) { decode_columns<F>(weight, row, first, values); });
      }
      const int64_t offset = index * out.strides[0];
      if (columns == nullptr) {
        store_floats(values, out, offset + first);
        continue;
      }
      for (size_t i = 0; i < values.size(); ++i) {
        if (columns[first + i] >= 0)
          store_floats(values.subspan(i, 1), out, offset + columns[first + i]);
      }
    }
  });
}

}  // namespace qmill::cpu
