// Compiled once per instruction set, with macros naming the entry points.
#include <type_traits>

#include "array/reduce.h"
#include "array/simd_formats.h"

namespace allrail {
namespace {

template <ReduceOp kOp, class T>
Vector<T> combine_vectors(Vector<T> a, Vector<T> b) {
  if constexpr (kOp == ReduceOp::kSum || kOp == ReduceOp::kAvg) {
    return a + b;
  } else if constexpr (kOp == ReduceOp::kProd) {
    return a * b;
  } else {
    // NOLINTNEXTLINE(misc-const-correctness): it changes only where T is a float.
    Vector<T> result = (kOp == ReduceOp::kMax ? a < b : b < a) ? b : a;
    if constexpr (std::is_floating_point_v<T>) {
      // Equal values differ only if they are zeros, and then by the sign bit.
      const auto a_bits = bits_as<Uint32Vector>(a);
      const auto b_bits = bits_as<Uint32Vector>(b);
      result = a == b
                   ? bits_as<Vector<T>>(kOp == ReduceOp::kMax ? a_bits & b_bits : a_bits | b_bits)
                   : result;
      result = is_nan(b) ? b : result;
    }
    return result;
  }
}

// `weights` is nullptr, or points to a factor for each source.
template <class Format, ReduceOp kOp, class GetSource, class Weights = std::nullptr_t>
[[gnu::always_inline]] inline void reduce_vector(std::byte* out, int source_count,
                                                 GetSource get_source, Weights weights = nullptr) {
  const auto load_part = [&](int rank, int part) {
    if constexpr (std::is_null_pointer_v<Weights>) {
      return Format::decode(get_source(rank), part);
    } else {
      return Format::decode(get_source(rank), part) * weights[rank];
    }
  };
  using T = typename Format::Element;
  Vector<T> parts[Format::kParts];  // NOLINT(modernize-avoid-c-arrays)
  for (int part = 0; part < Format::kParts; ++part) parts[part] = load_part(0, part);
  for (int rank = 1; rank < source_count; ++rank) {
    for (int part = 0; part < Format::kParts; ++part) {
      parts[part] = combine_vectors<kOp, T>(parts[part], load_part(rank, part));
    }
  }
  if constexpr (kOp == ReduceOp::kAvg) {
    for (Vector<T>& part : parts) part /= static_cast<T>(source_count);
  }
  Format::encode(out, parts);
}

template <class Format, ReduceOp kOp, class Weights = std::nullptr_t>
void reduce_partial_vector(std::byte* out, const std::byte* const* sources, int source_count,
                           size_t offset, size_t end, std::byte* backup,
                           Weights weights = nullptr) {
  if (offset == end) return;
  Uint32Vector padded{};
  auto* padded_bytes = reinterpret_cast<std::byte*>(&padded);
  reduce_vector<Format, kOp>(
      padded_bytes, source_count,
      [=](int rank) {
        __builtin_memcpy(padded_bytes, sources[rank] + offset, end - offset);
        return padded_bytes;
      },
      weights);
  if (backup != nullptr) __builtin_memcpy(backup + offset, out + offset, end - offset);
  __builtin_memcpy(out + offset, padded_bytes, end - offset);
}

template <class Format, ReduceOp kOp>
void reduce_buffers(std::byte* out, const std::byte* const* sources, int source_count,
                    size_t size_bytes, std::byte* backup) {
  // From `begin` on, no store straddles two cache lines.
  const size_t alignment_gap = -reinterpret_cast<uintptr_t>(out) % kVectorBytes;
  const size_t begin =
      size_bytes >= 4096 && alignment_gap % sizeof(double) == 0 ? alignment_gap : 0;
  const size_t end = size_bytes - (size_bytes - begin) % kVectorBytes;
  reduce_partial_vector<Format, kOp>(out, sources, source_count, 0, begin, backup);
  const auto reduce_at = [=](size_t offset, int count, auto get_source) {
    const auto previous = backup != nullptr ? load<Uint32Vector>(out + offset) : Uint32Vector{};
    reduce_vector<Format, kOp>(out + offset, count, get_source);
    if (backup != nullptr) store(backup + offset, previous);
  };
  if (source_count == 2) {
    const std::byte* first = sources[0];
    const std::byte* second = sources[1];
#pragma GCC unroll 2
    for (size_t offset = begin; offset < end; offset += kVectorBytes) {
      // Without prefetching, the 16-bit formats' longer arithmetic delays the loads of cache lines
      // that the peer's core holds.
      __builtin_prefetch(first + offset + 1024);
      __builtin_prefetch(second + offset + 1024);
      reduce_at(offset, 2, [=](int rank) { return (rank == 0 ? first : second) + offset; });
    }
  } else {
    for (size_t offset = begin; offset < end; offset += kVectorBytes) {
      reduce_at(offset, source_count, [=](int rank) { return sources[rank] + offset; });
    }
  }
  reduce_partial_vector<Format, kOp>(out, sources, source_count, end, size_bytes, backup);
}

template <class Format>
void compute_weighted_sum(std::byte* out, const std::byte* const* sources, const float* weights,
                          int source_count, size_t size_bytes) {
  const size_t end = size_bytes - size_bytes % kVectorBytes;
  for (size_t offset = 0; offset < end; offset += kVectorBytes) {
    reduce_vector<Format, ReduceOp::kSum>(
        out + offset, source_count, [=](int index) { return sources[index] + offset; }, weights);
  }
  reduce_partial_vector<Format, ReduceOp::kSum>(out, sources, source_count, end, size_bytes,
                                                nullptr, weights);
}

template <class T>
void compute_integer_mean(std::byte* out, const std::byte* const* sources, int source_count,
                          size_t size_bytes, std::byte* backup) {
  __extension__ using Wide = std::conditional_t<sizeof(T) == 8, __int128, int64_t>;
  for (size_t offset = 0; offset < size_bytes; offset += sizeof(T)) {
    Wide sum = 0;
    for (int rank = 0; rank < source_count; ++rank) sum += load<T>(sources[rank] + offset);
    if (backup != nullptr) store(backup + offset, load<T>(out + offset));
    store(out + offset, static_cast<T>(sum / source_count));
  }
}

template <class Format>
ReduceKernel select_float_kernel(ReduceOp op) {
  switch (op) {
    case ReduceOp::kSum: return reduce_buffers<Format, ReduceOp::kSum>;
    case ReduceOp::kAvg: return reduce_buffers<Format, ReduceOp::kAvg>;
    case ReduceOp::kMax: return reduce_buffers<Format, ReduceOp::kMax>;
    case ReduceOp::kMin: return reduce_buffers<Format, ReduceOp::kMin>;
    case ReduceOp::kProd: return reduce_buffers<Format, ReduceOp::kProd>;
  }
  return nullptr;
}

template <class T>
ReduceKernel select_integer_kernel(ReduceOp op) {
  using UnsignedFormat = NativeFormat<std::make_unsigned_t<T>>;
  switch (op) {
    case ReduceOp::kSum: return reduce_buffers<UnsignedFormat, ReduceOp::kSum>;
    case ReduceOp::kAvg: return compute_integer_mean<T>;
    case ReduceOp::kMax: return reduce_buffers<NativeFormat<T>, ReduceOp::kMax>;
    case ReduceOp::kMin: return reduce_buffers<NativeFormat<T>, ReduceOp::kMin>;
    case ReduceOp::kProd: return reduce_buffers<UnsignedFormat, ReduceOp::kProd>;
  }
  return nullptr;
}

}  // namespace

ReduceKernel ALLRAIL_GET_REDUCE_KERNEL(ScalarType scalar, ReduceOp op) {
  switch (scalar) {
    case ScalarType::kBfloat16: return select_float_kernel<Bfloat16>(op);
    case ScalarType::kFloat16: return select_float_kernel<Float16>(op);
    case ScalarType::kFloat32: return select_float_kernel<NativeFormat<float>>(op);
    case ScalarType::kFloat64: return select_float_kernel<NativeFormat<double>>(op);
    case ScalarType::kInt8: return select_integer_kernel<int8_t>(op);
    case ScalarType::kInt16: return select_integer_kernel<int16_t>(op);
    case ScalarType::kInt32: return select_integer_kernel<int32_t>(op);
    case ScalarType::kInt64: return select_integer_kernel<int64_t>(op);
    case ScalarType::kUint8: return select_integer_kernel<uint8_t>(op);
    case ScalarType::kUint16: return select_integer_kernel<uint16_t>(op);
    case ScalarType::kUint32: return select_integer_kernel<uint32_t>(op);
    case ScalarType::kUint64: return select_integer_kernel<uint64_t>(op);
    case ScalarType::kOpaque: break;
  }
  return nullptr;
}

WeightedSumKernel ALLRAIL_GET_WEIGHTED_SUM_KERNEL(ScalarType scalar) {
  if (scalar == ScalarType::kBfloat16) return compute_weighted_sum<Bfloat16>;
  return scalar == ScalarType::kFloat16 ? compute_weighted_sum<Float16>
                                        : compute_weighted_sum<NativeFormat<float>>;
}

}  // namespace allrail
