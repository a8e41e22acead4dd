// Compiled once per instruction set, with ALLRAIL_GET_RMS_NORM_KERNEL naming the entry point.
#include <utility>

#include "array/rms_norm.h"
#include "array/simd_formats.h"

namespace allrail {
namespace {

constexpr size_t kLaneCount = kVectorBytes / sizeof(float);

// The even or the odd lanes of `low` followed by those of `high`.
template <size_t kParity>
FloatVector deinterleave(FloatVector low, FloatVector high) {
  return [&]<size_t... kLane>(std::index_sequence<kLane...>) -> FloatVector {
    return __builtin_shufflevector(low, high, (2 * kLane + kParity)...);
  }(std::make_index_sequence<kLaneCount>());
}

struct AddAdjacentLanes {
  FloatVector operator()(FloatVector low, FloatVector high) const {
    return deinterleave<0>(low, high) + deinterleave<1>(low, high);
  }
};

// Every method takes pointers to one whole vector of x's elements.
template <class Format>
struct RowKernel {
  static constexpr bool kInterleaved = std::is_same_v<Format, Bfloat16>;
  static constexpr size_t kElementSize = sizeof(float) / Format::kParts;

  // Returns kLaneCount adjacent partial sums of the new residual's squares.
  static FloatVector add_residual(const std::byte* x, std::byte* residual) {
    FloatVector parts[Format::kParts];  // NOLINT(modernize-avoid-c-arrays)
    for (int part = 0; part < Format::kParts; ++part)
      parts[part] = Format::decode(x, part) + Format::decode(residual, part);
    Uint32Vector rounded;
    auto* bytes = reinterpret_cast<std::byte*>(&rounded);
    Format::encode(bytes, parts);
    store(residual, rounded);
    const auto square = [&](int part) {
      const FloatVector value = Format::decode(bytes, part);
      return value * value;
    };
    if constexpr (Format::kParts == 1) return square(0);
    return kInterleaved ? square(0) + square(1) : AddAdjacentLanes()(square(0), square(1));
  }

  static FloatVector decode_weight(const std::byte* weight, int part, bool is_fp32) {
    if (Format::kParts == 1 || !is_fp32) return Format::decode(weight, part);
    const auto low = load<FloatVector>(weight);
    const auto high = load<FloatVector>(weight + kVectorBytes);
    if (!kInterleaved) return part == 0 ? low : high;
    return part == 0 ? deinterleave<0>(low, high) : deinterleave<1>(low, high);
  }

  static void apply_scale(std::byte* x, const std::byte* residual, const std::byte* weight,
                          float scale, const RmsNormParameters& parameters) {
    FloatVector parts[Format::kParts];  // NOLINT(modernize-avoid-c-arrays)
    for (int part = 0; part < Format::kParts; ++part) {
      parts[part] =
          Format::decode(residual, part) * scale *
          (parameters.weight_offset + decode_weight(weight, part, parameters.weight_is_fp32));
    }
    Format::encode(x, parts);
  }
};

// A copy of a row's last, partial vector, padded with zeros.
struct PaddedTail {
  PaddedTail(const std::byte* source, size_t size) { __builtin_memcpy(bytes, source, size); }

  std::byte bytes[2 * kVectorBytes]{};  // NOLINT(modernize-avoid-c-arrays)
};

template <class Format>
[[gnu::flatten]] void normalize_rows(std::byte* x, std::byte* residual, const std::byte* weight,
                                     size_t row_count, const RmsNormParameters& shared_parameters) {
  using Kernel = RowKernel<Format>;
  const RmsNormParameters parameters = shared_parameters;  // No store can alias the copy.
  const size_t row_bytes = parameters.row_length * Kernel::kElementSize;
  const size_t tail_bytes = row_bytes % kVectorBytes;
  const size_t end = row_bytes - tail_bytes;
  const size_t weight_ratio = parameters.weight_is_fp32 ? Format::kParts : 1;
  for (size_t row = 0; row < row_count; ++row, x += row_bytes, residual += row_bytes) {
    PairwiseSum<FloatVector, AddAdjacentLanes> squares;
    for (size_t offset = 0; offset < end; offset += kVectorBytes)
      squares.push(Kernel::add_residual(x + offset, residual + offset));
    PaddedTail x_tail(x + end, tail_bytes);
    PaddedTail residual_tail(residual + end, tail_bytes);
    squares.push(Kernel::add_residual(x_tail.bytes, residual_tail.bytes));
    FloatVector total = squares.get_total();
    for (size_t lane_count = kLaneCount; lane_count > 1; lane_count /= 2)
      total = AddAdjacentLanes()(total, FloatVector{});
    const float scale = parameters.get_scale(total[0]);

    for (size_t offset = 0; offset < end; offset += kVectorBytes) {
      Kernel::apply_scale(x + offset, residual + offset, weight + offset * weight_ratio, scale,
                          parameters);
    }
    if (tail_bytes == 0) continue;
    const PaddedTail weight_tail(weight + end * weight_ratio, tail_bytes * weight_ratio);
    Kernel::apply_scale(x_tail.bytes, residual_tail.bytes, weight_tail.bytes, scale, parameters);
    __builtin_memcpy(x + end, x_tail.bytes, tail_bytes);
    __builtin_memcpy(residual + end, residual_tail.bytes, tail_bytes);
  }
}

}  // namespace

RmsNormKernel ALLRAIL_GET_RMS_NORM_KERNEL(ScalarType scalar) {
  switch (scalar) {
    case ScalarType::kBfloat16: return normalize_rows<Bfloat16>;
    case ScalarType::kFloat16: return normalize_rows<Float16>;
    case ScalarType::kFloat32: return normalize_rows<NativeFormat<float>>;
    default: return nullptr;
  }
}

}  // namespace allrail
