// Packs weights on the host's threads, a batch of slabs at a time, and copies them to the GPU.

#include <algorithm>
#include <vector>

#include "cuda/runtime.h"
#include "cuda/weights/weights.h"
#include "formats/tiled/layout.h"
#include "formats/tiled/repack.h"

namespace qmill::cuda {
namespace {

using tiled::kSlabRows;

/// A weight's slabs, cut into batches that pass through one host buffer.
class Staging {
 public:
  explicit Staging(const Weight& weight)
      : weight_(weight),
        slabs_(ceil_div(weight.rows, kSlabRows)),
        slab_bytes_(tiled::shape_of(weight.format).slab_bytes(weight.cols)),
        batch_slabs_(std::min(ceil_div(kBatchBytes, slab_bytes_), slabs_)),
        buffer_(batch_slabs_ * slab_bytes_ / 2),
        row_scales_(slabs_ * kSlabRows) {}

  /// Calls `body(first_slab, slabs)` for each batch.
  template <class Body>
  void for_each_batch(Body body) const {
    for (int64_t first = 0; first < slabs_; first += batch_slabs_) {
      body(first, std::min(batch_slabs_, slabs_ - first));
    }
  }

  uint16_t* host_slab(int64_t slab) {
    return buffer_.data() + slab % batch_slabs_ * slab_bytes_ / 2;
  }
  std::byte* device_slab(int64_t slab) const {
    return static_cast<std::byte*>(weight_.data) + bytes_of(slab);
  }
  size_t bytes_of(int64_t slabs) const { return slabs * slab_bytes_; }

  float* host_row_scales(int64_t slab) { return row_scales_.data() + slab * kSlabRows; }
  std::byte* device_row_scales() const { return device_slab(slabs_); }
  size_t row_scales_bytes() const { return row_scales_.size() * sizeof(float); }

  int64_t first_outer_scale(int64_t slab) const {
    return slab * kSlabRows * count_outer_scales(weight_.format, weight_.cols);
  }

  /// The addresses that `address_of(row)` gives for the rows of a slab.
  template <class AddressOf>
  auto rows_of(int64_t slab, AddressOf address_of) const {
    std::vector<decltype(address_of(0))> rows;
    const int64_t end = std::min((slab + 1) * kSlabRows, weight_.rows);
    for (int64_t row = slab * kSlabRows; row < end; ++row) rows.push_back(address_of(row));
    return rows;
  }

 private:
  static constexpr int64_t kBatchBytes = 8 << 20;

  const Weight& weight_;
  int64_t slabs_;
  int64_t slab_bytes_;
  int64_t batch_slabs_;
  std::vector<uint16_t> buffer_;
  std::vector<float> row_scales_;
};

}  // namespace

size_t packed_bytes(const Weight& weight) {
  return tiled::shape_of(weight.format).weight_bytes(weight.rows, weight.cols);
}

void pack_weight(DeviceContext& ctx, std::span<const std::byte* const> sources,
                 const float* outer_scales, const Weight& weight, const ParallelFor& parallel_for) {
  Staging staging(weight);
  const size_t stride = row_bytes(weight.format, weight.cols);
  const auto source_row = [&](size_t row) {
    return sources[row % sources.size()] + row / sources.size() * stride;
  };
  staging.for_each_batch([&](int64_t first, int64_t slabs) {
    parallel_for(slabs, [&](int64_t i) {
      tiled::pack_slab(weight.format, weight.cols, staging.rows_of(first + i, source_row),
                       outer_scales + staging.first_outer_scale(first + i),
                       staging.host_slab(first + i), staging.host_row_scales(first + i));
    });
    copy_bytes(ctx, staging.device_slab(first), staging.host_slab(first), staging.bytes_of(slabs));
  });
  copy_bytes(ctx, staging.device_row_scales(), staging.host_row_scales(0),
             staging.row_scales_bytes());
  synchronize(ctx);
}

void unpack_weight(DeviceContext& ctx, const Weight& weight, std::byte* blocks, float* outer_scales,
                   const ParallelFor& parallel_for) {
  Staging staging(weight);
  const size_t stride = row_bytes(weight.format, weight.cols);
  const auto destination_row = [&](size_t row) { return blocks + row * stride; };
  copy_bytes(ctx, staging.host_row_scales(0), staging.device_row_scales(),
             staging.row_scales_bytes());
  staging.for_each_batch([&](int64_t first, int64_t slabs) {
    copy_bytes(ctx, staging.host_slab(first), staging.device_slab(first), staging.bytes_of(slabs));
    synchronize(ctx);
    parallel_for(slabs, [&](int64_t i) {
      tiled::unpack_slab(weight.format, weight.cols, staging.host_slab(first + i),
                         staging.host_row_scales(first + i),
                         staging.rows_of(first + i, destination_row),
                         outer_scales + staging.first_outer_scale(first + i));
    });
  });
}

}  // namespace qmill::cuda
