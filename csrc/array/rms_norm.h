// The epilogue of all_reduce_rms_norm, bitwise identical on every CPU and GPU. In fp32, with every
// operation rounded to nearest even and none fused:
//
//   residual = round(x + residual)
//   scale    = 1 / sqrt(sum(residual * residual) / row_length + eps)
//   x        = round(residual * scale * (weight_offset + weight))
//
// The sum is pairwise: adjacent elements, then adjacent pairs, and so on, with the row padded with
// zeros to a power of two. That order does not depend on vector width or thread count.
#pragma once

#include <cmath>

#include "array/array.h"

namespace allrail {

struct RmsNormParameters {
  [[gnu::always_inline]] ALLRAIL_PORTABLE float get_scale(float sum_of_squares) const {
    return 1 / ::sqrtf(sum_of_squares / static_cast<float>(row_length) + eps);
  }

  size_t row_length = 0;
  float eps = 0;
  float weight_offset = 0;
  bool weight_is_fp32 = false;  // Otherwise the weight has the dtype of x.
};

// Adds the operands other than x. `Bytes` is ArrayBlocks, or a contiguous range in the specialized
// kernels.
template <class Bytes>
struct RmsNorm : RmsNormParameters {
  Bytes residual;
  Bytes weight;
};

// Pairwise summation of a sequence of partial sums that each cover the same power-of-two number of
// elements. `Add` combines two adjacent partial sums.
template <class T, class Add>
class PairwiseSum {
 public:
  ALLRAIL_PORTABLE void push(T value) {
    size_t level = 0;
    for (; (count_ >> level & 1) != 0; ++level) value = Add()(pending_[level], value);
    pending_[level] = value;
    ++count_;
  }

  ALLRAIL_PORTABLE T get_total() const {
    T total{};
    for (size_t level = 0; count_ >> level != 0; ++level)
      total = (count_ >> level & 1) != 0 ? Add()(pending_[level], total) : Add()(total, T{});
    return total;
  }

 private:
  size_t count_ = 0;
  T pending_[48];  // NOLINT(modernize-avoid-c-arrays): entry i is set if bit i of count_ is.
};

// Normalizes `row_count` contiguous rows. Pointers may be unaligned.
using RmsNormKernel = void (*)(std::byte* x, std::byte* residual, const std::byte* weight,
                               size_t row_count, const RmsNormParameters& parameters);

// Defined in rms_norm_kernels.cpp, which is compiled once per instruction set.
RmsNormKernel get_avx512_rms_norm_kernel(ScalarType scalar);
RmsNormKernel get_avx2_rms_norm_kernel(ScalarType scalar);
RmsNormKernel get_baseline_rms_norm_kernel(ScalarType scalar);

// Runs on the CPU. `x` must already hold the all-reduce result. Strided arrays are copied one row
// at a time.
void apply_rms_norm(RmsNormKernel kernel, const ArraySlice& x, size_t element_size,
                    const RmsNorm<ArrayBlocks>& norm);

}  // namespace allrail
