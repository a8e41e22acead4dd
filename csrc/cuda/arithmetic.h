// Reductions of one BytePack, following the rules in array/reduce.h.
#pragma once

#include <cuda_fp16.h>

#include <type_traits>

#include "cuda/byte_pack.h"

namespace allrail::gpu {

template <class T>
ALLRAIL_DEVICE bool is_nan(T value) {
  return value != value;  // NOLINT(misc-redundant-expression)
}

// Each format defines a storage type (Stored) and an accumulation type (Wide).
struct Bfloat16 {
  using Stored = uint16_t;
  using Wide = float;
  static ALLRAIL_DEVICE float widen(uint16_t bits) {
    return reinterpret_bits<float>(uint32_t{bits} << 16);
  }
  static ALLRAIL_DEVICE uint32_t narrow_pair(float low, float high) {
    return narrow_to_bfloat16(low, high);
  }
};

struct Float16 {
  using Stored = uint16_t;
  using Wide = float;
  static ALLRAIL_DEVICE float widen(uint16_t bits) { return __half2float(__half_raw{bits}); }
  static ALLRAIL_DEVICE uint32_t narrow_pair(float low, float high) {
    return narrow_to_float16(low, high);
  }
};

template <class T, class Bits, Bits kNan>
struct Float {
  using Stored = Bits;
  using Wide = T;
  static ALLRAIL_DEVICE T widen(Bits bits) { return reinterpret_bits<T>(bits); }
  static ALLRAIL_DEVICE Bits narrow(T value) {
    return is_nan(value) ? kNan : reinterpret_bits<Bits>(value);
  }
};
using Float32 = Float<float, uint32_t, 0x7FC00000>;
using Float64 = Float<double, uint64_t, uint64_t{0x7FF8} << 48>;

template <class Visit>
ALLRAIL_DEVICE auto visit_float_format(ScalarType scalar, Visit visit) {
  if (scalar == ScalarType::kBfloat16) return visit(Bfloat16());
  return scalar == ScalarType::kFloat16 ? visit(Float16()) : visit(Float32());
}

// Wide enough for the exact sum of every rank's value.
template <class T>
struct Integer {
  using Stored = T;
  __extension__ using Wide =
      std::conditional_t<sizeof(T) == 8, __int128,
                         std::conditional_t<sizeof(T) == 4, int64_t, int32_t>>;
  static ALLRAIL_DEVICE Wide widen(T value) { return value; }
  static ALLRAIL_DEVICE T narrow(Wide value) { return static_cast<T>(value); }
};

template <class Format>
using WideValues = std::array<typename Format::Wide, kPackBytes / sizeof(typename Format::Stored)>;

template <class Format>
ALLRAIL_DEVICE WideValues<Format> widen_pack(BytePack pack) {
  WideValues<Format> values;
  const auto elements =
      reinterpret_bits<std::array<typename Format::Stored, std::tuple_size_v<WideValues<Format>>>>(
          pack);
  ALLRAIL_UNROLL
  for (size_t i = 0; i < values.size(); ++i) values[i] = Format::widen(elements[i]);
  return values;
}

template <class Format>
ALLRAIL_DEVICE BytePack narrow_pack(const WideValues<Format>& values) {
  if constexpr (std::is_same_v<Format, Bfloat16> || std::is_same_v<Format, Float16>) {
    return {Format::narrow_pair(values[0], values[1]), Format::narrow_pair(values[2], values[3]),
            Format::narrow_pair(values[4], values[5]), Format::narrow_pair(values[6], values[7])};
  } else {
    std::array<typename Format::Stored, std::tuple_size_v<WideValues<Format>>> elements;
    ALLRAIL_UNROLL
    for (size_t i = 0; i < values.size(); ++i) elements[i] = Format::narrow(values[i]);
    return reinterpret_bits<BytePack>(elements);
  }
}

template <class Format>
ALLRAIL_DEVICE BytePack add_packs(BytePack first, BytePack second) {
  WideValues<Format> sums = widen_pack<Format>(first);
  const WideValues<Format> addends = widen_pack<Format>(second);
  ALLRAIL_UNROLL
  for (size_t i = 0; i < sums.size(); ++i) sums[i] += addends[i];
  return narrow_pack<Format>(sums);
}

template <class Format, class T = typename Format::Wide>
ALLRAIL_DEVICE T combine(ReduceOp op, T a, T b) {
  if (op == ReduceOp::kSum || op == ReduceOp::kAvg) return a + b;
  const bool is_max = op == ReduceOp::kMax;
  if constexpr (std::is_floating_point_v<T>) {
    if (op == ReduceOp::kProd) return a * b;
    // Equal values differ only if they are zeros, and then by the sign bit.
    using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
    const auto a_bits = reinterpret_bits<Bits>(a);
    const auto b_bits = reinterpret_bits<Bits>(b);
    if (a == b) return reinterpret_bits<T>(is_max ? a_bits & b_bits : a_bits | b_bits);
    if (is_nan(b)) return b;
  } else if (op == ReduceOp::kProd) {
    return static_cast<typename Format::Stored>(static_cast<uint64_t>(a) *
                                                static_cast<uint64_t>(b));
  }
  return (is_max ? a < b : b < a) ? b : a;
}

struct NoOpInspector {
  ALLRAIL_DEVICE void operator()(int /*index*/, BytePack /*pack*/) const {}
};

// Reduces load_pack(0) to load_pack(rank_count - 1) in rank order. Each load is a bus round trip,
// so `kLoadsInFlight` loads are issued before the first is used. Calls inspect(rank, pack) on each
// pack before accumulating it.
template <class Format, int kLoadsInFlight, class LoadPack, class Inspect = NoOpInspector>
ALLRAIL_DEVICE BytePack reduce_pack(ReduceOp op, int rank_count, LoadPack load_pack,
                                    Inspect inspect = {}) {
  using Wide = typename Format::Wide;
  WideValues<Format> totals{};
  ALLRAIL_NO_UNROLL
  for (int batch_start = 0; batch_start < rank_count; batch_start += kLoadsInFlight) {
    std::array<BytePack, kLoadsInFlight> packs{};
    ALLRAIL_UNROLL
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (batch_start + i < rank_count) packs[static_cast<size_t>(i)] = load_pack(batch_start + i);
    }
    ALLRAIL_UNROLL
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (batch_start + i >= rank_count) break;
      inspect(batch_start + i, packs[static_cast<size_t>(i)]);
      const WideValues<Format> values = widen_pack<Format>(packs[static_cast<size_t>(i)]);
      ALLRAIL_UNROLL
      for (size_t element = 0; element < totals.size(); ++element)
        totals[element] = batch_start + i == 0
                              ? values[element]
                              : combine<Format>(op, totals[element], values[element]);
    }
  }
  if (op == ReduceOp::kAvg) {
    ALLRAIL_UNROLL
    for (size_t element = 0; element < totals.size(); ++element)
      totals[element] /= static_cast<Wide>(rank_count);
  }
  return narrow_pack<Format>(totals);
}

// Addresses the BytePack at one offset in every peer's received chunk.
struct ReceivedPacks {
  ALLRAIL_DEVICE std::byte* get_address(int peer) const {
    const uint32_t offset = static_cast<uint32_t>(peer < rank ? peer : peer - 1) * stride;
    return first_address + offset;
  }
  ALLRAIL_DEVICE BytePack operator[](int peer) const { return load_volatile(get_address(peer)); }
  ALLRAIL_DEVICE BytePack load_first() const { return load_volatile(first_address); }

  std::byte* first_address;
  uint32_t stride;
  int rank;
};

// Like ReceivedPacks, where the peers whose indices are in `decoded_mask` have been decoded.
struct DecodedPacks {
  ALLRAIL_DEVICE BytePack operator[](int peer) const {
    return (decoded_mask >> (peer < rank ? peer : peer - 1) & 1) != 0
               ? ReceivedPacks{first_decoded, decoded_stride, rank}[peer]
               : ReceivedPacks{first_raw, raw_stride, rank}[peer];
  }
  ALLRAIL_DEVICE BytePack load_first() const { return (*this)[rank == 0 ? 1 : 0]; }

  std::byte* first_raw;
  std::byte* first_decoded;
  uint64_t decoded_mask;
  uint32_t raw_stride;
  uint32_t decoded_stride;
  int rank;
};

template <class Format>
struct SumReduction {
  template <class Received>
  static ALLRAIL_DEVICE BytePack reduce(const Header& /*header*/, int rank_count,
                                        const PackSpan& local, uint32_t offset,
                                        const Received& received) {
    if (rank_count == 2) return add_packs<Format>(load(local, offset), received.load_first());
    return reduce_pack<Format, 2>(ReduceOp::kSum, rank_count, [&](int rank) {
      return rank == received.rank ? load(local, offset) : received[rank];
    });
  }
};

struct GenericReduction {
  template <class Received>
  static ALLRAIL_DEVICE BytePack reduce(const Header& header, int rank_count,
                                        const ArraySlice& local, uint32_t offset,
                                        const Received& received) {
    return reduce(header.dtype.scalar, header.op, rank_count, load(local, offset), received);
  }

 private:
  template <class Received>
  static ALLRAIL_NOINLINE BytePack reduce(ScalarType scalar, ReduceOp op, int rank_count,
                                          BytePack local, Received received) {
    const auto load_rank_pack = [&](int rank) {
      return rank == received.rank ? local : received[rank];
    };
    switch (scalar) {
      case ScalarType::kBfloat16: return reduce_pack<Bfloat16, 4>(op, rank_count, load_rank_pack);
      case ScalarType::kFloat16: return reduce_pack<Float16, 4>(op, rank_count, load_rank_pack);
      case ScalarType::kFloat32: return reduce_pack<Float32, 4>(op, rank_count, load_rank_pack);
      case ScalarType::kFloat64: return reduce_pack<Float64, 1>(op, rank_count, load_rank_pack);
      case ScalarType::kInt8:
        return reduce_pack<Integer<int8_t>, 1>(op, rank_count, load_rank_pack);
      case ScalarType::kInt16:
        return reduce_pack<Integer<int16_t>, 1>(op, rank_count, load_rank_pack);
      case ScalarType::kInt32:
        return reduce_pack<Integer<int32_t>, 1>(op, rank_count, load_rank_pack);
      case ScalarType::kInt64:
        return reduce_pack<Integer<int64_t>, 1>(op, rank_count, load_rank_pack);
      case ScalarType::kUint8:
        return reduce_pack<Integer<uint8_t>, 1>(op, rank_count, load_rank_pack);
      case ScalarType::kUint16:
        return reduce_pack<Integer<uint16_t>, 1>(op, rank_count, load_rank_pack);
      case ScalarType::kUint32:
        return reduce_pack<Integer<uint32_t>, 1>(op, rank_count, load_rank_pack);
      default: return reduce_pack<Integer<uint64_t>, 1>(op, rank_count, load_rank_pack);
    }
  }
};

}  // namespace allrail::gpu
