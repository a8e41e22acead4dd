// The lossy format of codec/quantized_format.h in kernels. Threads do not communicate.
#pragma once

#include "cuda/arithmetic.h"

namespace allrail::gpu {

using codec::QuantizedFormat;

template <class Format>
constexpr uint32_t kPackElements = kPackBytes / sizeof(typename Format::Stored);

template <class Format>
ALLRAIL_DEVICE WideValues<Format> load_values(const PackSpan& source, uint32_t element) {
  const size_t offset = element * sizeof(typename Format::Stored);
  return widen_pack<Format>(offset < source.size() ? load(source, offset) : BytePack{});
}

// The largest magnitude below `limit` in the block of `element`. Each thread of a block reads all
// of it, from the L1 cache.
template <class Format>
ALLRAIL_DEVICE uint32_t find_max_magnitude(const PackSpan& source, uint32_t element,
                                           uint32_t limit) {
  uint32_t maximum = 0;
  ALLRAIL_UNROLL
  for (uint32_t index = 0; index < QuantizedFormat::kBlockElements;
       index += kPackElements<Format>) {
    for (const float value : load_values<Format>(source, (element & ~31U) + index)) {
      const uint32_t magnitude = QuantizedFormat::get_magnitude(value);
      if (magnitude < limit && magnitude > maximum) maximum = magnitude;
    }
  }
  return maximum;
}

// Each thread quantizes one pack in each of a group's four rows.
template <class Format>
ALLRAIL_DEVICE void quantize_span(QuantizedFormat format, const PackSpan& source,
                                  std::byte* destination) {
  constexpr uint32_t kRowElements = codec::kRowBytes;
  constexpr uint32_t kPackWords = kPackElements<Format> / 4;
  const auto column_count =
      static_cast<uint32_t>(format.get_group_count(source.size()) * kRowElements);
  const GridStrideRange range = GridStrideRange::for_block_row();
  for (uint32_t column = range.first_pack_index * kPackElements<Format>; column < column_count;
       column += range.pack_stride * kPackElements<Format>) {
    std::byte* group = destination + column / kRowElements * format.get_group_bytes();
    std::array<std::array<uint32_t, 4>, kPackWords> codes{};
    ALLRAIL_UNROLL
    for (uint32_t row = 0; row < 4; ++row) {
      const uint32_t index = row * kRowElements + column % kRowElements;
      const uint32_t element = column / kRowElements * 4 * kRowElements + index;
      const uint32_t maximum = find_max_magnitude<Format>(source, element, UINT32_MAX);
      const bool is_extreme = format.is_extreme(maximum);
      const uint32_t scale = is_extreme ? format.make_extreme_scale(find_max_magnitude<Format>(
                                              source, element, QuantizedFormat::kInfinityBits))
                                        : format.make_scale(maximum);
      if (index % QuantizedFormat::kBlockElements == 0) {
        codec::store_value(group + format.get_scale_offset(index / QuantizedFormat::kBlockElements),
                           static_cast<uint16_t>(scale));
      }
      const float inverse_step = 1 / QuantizedFormat::get_step(scale);
      const WideValues<Format> values = load_values<Format>(source, element);
      ALLRAIL_UNROLL
      for (uint32_t i = 0; i < kPackElements<Format>; ++i) {
        const uint32_t code =
            is_extreme
                ? format.quantize_extreme(values[i], inverse_step)
                : reinterpret_bits<uint32_t>(format.quantize(values[i], inverse_step)) & 0xFF;
        codes[i / 4][row] |= code << i % 4 * 8;
      }
    }
    ALLRAIL_UNROLL
    for (uint32_t word = 0; word < kPackWords; ++word)
      format.store_codes(group + column % kRowElements + size_t{4} * word, codes[word].data());
  }
}

// Adds to `sums` the values of the pack whose raw offset is `offset`.
template <class Format>
ALLRAIL_DEVICE void add_quantized_pack(QuantizedFormat format, const std::byte* chunk,
                                       uint32_t offset, WideValues<Format>& sums) {
  const uint32_t element = offset / uint32_t{sizeof(typename Format::Stored)};
  const uint32_t index = element % QuantizedFormat::kGroupElements;
  const std::byte* group =
      chunk + element / QuantizedFormat::kGroupElements * format.get_group_bytes();
  const uint32_t scale = codec::load_value<uint16_t>(
      group + format.get_scale_offset(index / QuantizedFormat::kBlockElements));
  std::array<uint32_t, kPackElements<Format> / 4> codes;
  ALLRAIL_UNROLL
  for (size_t word = 0; word < codes.size(); ++word) {
    codes[word] = format.load_codes<uint32_t>(group + index % codec::kRowBytes + 4 * word,
                                              index / codec::kRowBytes);
  }
  const float step = QuantizedFormat::get_step(scale);
  ALLRAIL_UNROLL
  for (uint32_t i = 0; i < kPackElements<Format>; ++i) {
    const uint32_t code = codes[i / 4] >> i % 4 * 8 & 0xFF;
    sums[i] += (scale & QuantizedFormat::kExtremeBit) != 0
                   ? format.dequantize_extreme(code, step)
                   : format.dequantize(static_cast<float>(code), step);
  }
}

ALLRAIL_NOINLINE BytePack dequantize_pack(QuantizedFormat format, const std::byte* chunk,
                                          uint32_t offset) {
  return visit_float_format(format.scalar, [&](auto type) {
    WideValues<decltype(type)> values{};
    add_quantized_pack<decltype(type)>(format, chunk, offset, values);
    return narrow_pack<decltype(type)>(values);
  });
}

// `received` addresses the start of the peers' chunks. This rank contributes `local_chunk`, which
// is quantized, or else `local`.
ALLRAIL_NOINLINE BytePack sum_quantized_packs(const Header& header, int rank_count,
                                              ReceivedPacks received, const std::byte* local_chunk,
                                              BytePack local, uint32_t offset) {
  const QuantizedFormat format = header.get_quantized_format();
  return visit_float_format(format.scalar, [&](auto type) {
    using Format = decltype(type);
    WideValues<Format> sums{};
    for (int rank = 0; rank < rank_count; ++rank) {
      const std::byte* chunk = rank == received.rank ? local_chunk : received.get_address(rank);
      if (chunk != nullptr) {
        add_quantized_pack<Format>(format, chunk, offset, sums);
        continue;
      }
      const WideValues<Format> values = widen_pack<Format>(local);
      ALLRAIL_UNROLL
      for (size_t i = 0; i < sums.size(); ++i) sums[i] += values[i];
    }
    if (header.op == ReduceOp::kAvg) {
      for (float& sum : sums) sum /= static_cast<float>(rank_count);
    }
    return narrow_pack<Format>(sums);
  });
}

}  // namespace allrail::gpu
