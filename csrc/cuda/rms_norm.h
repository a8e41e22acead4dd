// One block adds the residual to a row and normalizes it, as specified in
// collective/rms_norm.h.
#pragma once

#include "cuda/arithmetic.h"

namespace allrail::gpu {

// One thread's BytePack of the residual, and the matching weights.
template <class Format>
class RmsNormFragment {
 public:
  template <class Bytes>
  ALLRAIL_DEVICE void load_residual(const Bytes& residual, size_t offset) {
    residual_ = load(residual, offset);
  }

  // `offset` is the pack's byte offset within its row of x.
  template <class Bytes>
  ALLRAIL_DEVICE void load_weights(const RmsNormParameters& parameters, const Bytes& weight,
                                   size_t offset) {
    if (parameters.weight_is_fp32) offset *= 2;
    weights_[0] = load(weight, offset);
    if (parameters.weight_is_fp32 && offset + kPackBytes < weight.size())
      weights_[1] = load(weight, offset + kPackBytes);
  }

  // Returns the new residual.
  ALLRAIL_DEVICE BytePack add_to_residual(BytePack sum) {
    return residual_ = add_packs<Format>(sum, residual_);
  }

  ALLRAIL_DEVICE float sum_squares() const {
    const WideValues<Format> values = widen_pack<Format>(residual_);
    const auto sum_pair = [&](size_t index) {
      return values[index] * values[index] + values[index + 1] * values[index + 1];
    };
    const float sum = sum_pair(0) + sum_pair(2);
    if constexpr (kIs16Bit) return sum + (sum_pair(4) + sum_pair(6));
    return sum;
  }

  ALLRAIL_DEVICE BytePack normalize(const RmsNormParameters& parameters, float scale) const {
    WideValues<Format> values = widen_pack<Format>(residual_);
    WideValues<Format> weights = widen_pack<Format>(weights_[0]);
    if constexpr (kIs16Bit) {
      if (parameters.weight_is_fp32) weights = reinterpret_bits<WideValues<Format>>(weights_);
    }
    ALLRAIL_UNROLL
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = values[i] * scale * (parameters.weight_offset + weights[i]);
    return narrow_pack<Format>(values);
  }

 private:
  static constexpr bool kIs16Bit = sizeof(typename Format::Stored) == 2;

  BytePack residual_{};
  std::array<BytePack, 2> weights_{};
};

struct AddFloats {
  ALLRAIL_PORTABLE float operator()(float low, float high) const { return low + high; }
};

// Normalizes a row that has at most one BytePack per thread. If `is_active`, `fragment` must be
// loaded and `sum` is the all-reduced x at `offset`. Every thread of the block must call it.
template <class Format, class Bytes>
ALLRAIL_DEVICE void normalize_short_row(const RmsNormParameters& parameters, const Bytes& x,
                                        const Bytes& residual, size_t offset, bool is_active,
                                        RmsNormFragment<Format> fragment, BytePack sum) {
  if (is_active) store(residual, offset, fragment.add_to_residual(sum));
  const float scale = parameters.get_scale(block_reduce_sum(fragment.sum_squares()));
  if (is_active) store(x, offset, fragment.normalize(parameters, scale));
}

// `x` holds the row's sum, and the block has passed a barrier since it was written.
template <class Format, class Bytes>
ALLRAIL_DEVICE void normalize_row(const RmsNormParameters& parameters, const Bytes& x,
                                  const Bytes& residual, const Bytes& weight) {
  const size_t thread_offset = get_thread_index() * kPackBytes;
  if (x.size() <= get_thread_count() * kPackBytes) {
    RmsNormFragment<Format> fragment;
    BytePack sum{};
    if (thread_offset < x.size()) {
      sum = load(x, thread_offset);
      fragment.load_residual(residual, thread_offset);
      fragment.load_weights(parameters, weight, thread_offset);
    }
    return normalize_short_row(parameters, x, residual, thread_offset, thread_offset < x.size(),
                               fragment, sum);
  }
  // A longer row takes several passes, each over a power-of-two number of bytes.
  size_t pass_bytes = kPackBytes;
  while (2 * pass_bytes <= get_thread_count() * kPackBytes) pass_bytes *= 2;
  const size_t first_offset = thread_offset < pass_bytes ? thread_offset : x.size();
  PairwiseSum<float, AddFloats> sum_of_squares;
  for (size_t offset = first_offset; offset - first_offset < x.size(); offset += pass_bytes) {
    RmsNormFragment<Format> fragment;
    if (offset < x.size()) {
      fragment.load_residual(residual, offset);
      store(residual, offset, fragment.add_to_residual(load(x, offset)));
    }
    sum_of_squares.push(block_reduce_sum(fragment.sum_squares()));
  }
  const float scale = parameters.get_scale(sum_of_squares.get_total());
  for (size_t offset = first_offset; offset < x.size(); offset += pass_bytes) {
    RmsNormFragment<Format> fragment;
    fragment.load_residual(residual, offset);
    fragment.load_weights(parameters, weight, offset);
    store(x, offset, fragment.normalize(parameters, scale));
  }
}

// Normalizes rows `first_row`, `first_row + row_stride`, ... of `x`.
template <class Format, class Bytes>
ALLRAIL_DEVICE void normalize_rows(const RmsNormParameters& parameters, const Bytes& x,
                                   const Bytes& residual, const Bytes& weight, unsigned first_row,
                                   unsigned row_stride) {
  const size_t row_bytes = parameters.row_length * sizeof(typename Format::Stored);
  for (size_t offset = first_row * row_bytes; offset < x.size(); offset += row_stride * row_bytes) {
    normalize_row<Format>(parameters, x.slice(offset, row_bytes), residual.slice(offset, row_bytes),
                          weight);
  }
}

}  // namespace allrail::gpu
