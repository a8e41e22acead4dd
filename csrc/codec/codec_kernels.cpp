// Compiled once per instruction set, with ALLRAIL_GET_CODEC naming the entry point. The quantizing
// loops have fixed trip counts, so that the compiler vectorizes them.
#include <utility>

#include "array/simd_formats.h"
#include "base/ranks.h"
#include "codec/codec.h"
#include "codec/vector_lanes.h"

namespace allrail {
namespace {

using codec::kRowBytes;
using codec::LosslessLayout;
using codec::QuantizedFormat;

template <ScalarType kScalar>
using VectorGroup = codec::LosslessGroup<VectorLanes, kScalar>;

size_t estimate_encoded_size(ScalarType scalar, const std::byte* source, size_t size) {
  constexpr size_t kSampleCount = 4;
  const LosslessLayout layout{scalar, size};
  size_t escape_count = 0;
  for (size_t sample = 0; sample < kSampleCount; ++sample) {
    const size_t group = (2 * sample + 1) * layout.get_group_count() / (2 * kSampleCount);
    escape_count += codec::visit_scalar_type(scalar, [&](auto type) {
      return VectorGroup<type.value>(size, group).count_escapes(source);
    });
  }
  return layout.get_escapes_offset() + escape_count * layout.get_group_count() / kSampleCount;
}

[[gnu::flatten]] size_t encode_groups(ScalarType scalar, const std::byte* source, size_t size,
                                      std::byte* destination) {
  const LosslessLayout layout{scalar, size};
  if (layout.get_escapes_offset() > layout.get_max_encoded_size()) return 0;
  store(destination + layout.get_rows_offset(0) - kRowBytes, std::array<std::byte, kRowBytes>{});
  store(destination,
        codec::ChunkHeader{static_cast<uint32_t>(size), static_cast<uint32_t>(scalar)});
  return codec::visit_scalar_type(scalar, [&](auto type) -> size_t {
    auto end = static_cast<uint32_t>(layout.get_escapes_offset());
    for (size_t group = 0; group < layout.get_group_count(); ++group) {
      VectorGroup<type.value>(size, group).encode(source, destination, [&](uint32_t count) {
        return (end += count) - count;
      });
      if (end > layout.get_max_encoded_size()) return 0;
    }
    return end;
  });
}

[[gnu::flatten]] bool decode_groups(LosslessLayout layout, const std::byte* encoded,
                                    size_t encoded_size, std::byte* destination) {
  return codec::visit_scalar_type(layout.scalar, [&](auto type) {
    for (size_t group = 0; group < layout.get_group_count(); ++group) {
      if (!VectorGroup<type.value>(layout.raw_size, group)
               .decode(encoded, encoded_size, destination))
        return false;
    }
    return true;
  });
}

constexpr size_t kBlockElements = QuantizedFormat::kBlockElements;
constexpr size_t kGroupElements = QuantizedFormat::kGroupElements;
constexpr size_t kGroupBlocks = QuantizedFormat::kGroupBlocks;
constexpr size_t kFloatLanes = kVectorBytes / sizeof(float);

template <class T>
struct alignas(64) GroupArray : std::array<T, kGroupElements> {
  std::byte* get_bytes(size_t index) { return reinterpret_cast<std::byte*>(&(*this)[index]); }
};

// Converts one group to fp32. If `size` is less than a group, the rest is zero.
void widen_group(ScalarType scalar, const std::byte* source, size_t size,
                 GroupArray<float>& values) {
  std::array<std::byte, sizeof values> padded;
  if (size < kGroupElements * codec::get_element_size(scalar)) {
    padded.fill({});
    __builtin_memcpy(padded.data(), source, size);
    source = padded.data();
  }
  if (scalar == ScalarType::kBfloat16) {
    for (size_t i = 0; i < kGroupElements; ++i)
      values[i] = bits_as<float>(uint32_t{load<uint16_t>(source + 2 * i)} << 16);
  } else if (scalar == ScalarType::kFloat16) {
    for (size_t i = 0; i < kGroupElements; i += kFloatLanes)
      store(values.get_bytes(i), convert_half_to_float(load<HalfVector>(source + 2 * i)));
  } else {
    __builtin_memcpy(values.data(), source, sizeof values);
  }
}

[[gnu::cold]] uint16_t quantize_extreme_block(QuantizedFormat format, const float* values,
                                              uint8_t* codes) {
  uint32_t max_finite = 0;
  for (size_t i = 0; i < kBlockElements; ++i) {
    const uint32_t magnitude = QuantizedFormat::get_magnitude(values[i]);
    if (magnitude < QuantizedFormat::kInfinityBits && magnitude > max_finite)
      max_finite = magnitude;
  }
  const uint32_t scale = format.make_extreme_scale(max_finite);
  for (size_t i = 0; i < kBlockElements; ++i) {
    codes[i] = static_cast<uint8_t>(
        format.quantize_extreme(values[i], 1 / QuantizedFormat::get_step(scale)));
  }
  return static_cast<uint16_t>(scale);
}

void quantize_group(QuantizedFormat format, const GroupArray<float>& values, std::byte* group) {
  std::array<uint32_t, kGroupBlocks> maxima;
  for (size_t block = 0; block < kGroupBlocks; ++block) {
    uint32_t maximum = 0;
#pragma GCC unroll 4
    for (size_t i = 0; i < kBlockElements; ++i) {
      const uint32_t magnitude = QuantizedFormat::get_magnitude(values[block * kBlockElements + i]);
      maximum = magnitude > maximum ? magnitude : maximum;
    }
    maxima[block] = maximum;
  }
  std::array<uint16_t, kGroupBlocks> scales;
  std::array<float, kGroupBlocks> inverse_steps;
  for (size_t block = 0; block < kGroupBlocks; ++block) {
    const uint32_t scale = format.make_scale(maxima[block]);
    scales[block] = static_cast<uint16_t>(scale);
    inverse_steps[block] = 1 / QuantizedFormat::get_step(scale);
  }
  GroupArray<uint8_t> codes;
  for (size_t block = 0; block < kGroupBlocks; ++block) {
    const size_t first = block * kBlockElements;
    for (size_t i = 0; i < kBlockElements; ++i) {
      codes[first + i] = static_cast<uint8_t>(
          bits_as<uint32_t>(format.quantize(values[first + i], inverse_steps[block])));
    }
    if (format.is_extreme(maxima[block]))
      scales[block] = quantize_extreme_block(format, &values[first], &codes[first]);
  }
  for (size_t column = 0; column < kRowBytes; column += kVectorBytes) {
    Uint32Vector rows[4];  // NOLINT(modernize-avoid-c-arrays)
    for (size_t row = 0; row < 4; ++row)
      rows[row] = load<Uint32Vector>(codes.get_bytes(row * kRowBytes + column));
    format.store_codes(group + column, rows);
  }
  store(group + format.get_scale_offset(0), scales);
}

void quantize_groups(QuantizedFormat format, const std::byte* source, size_t size,
                     std::byte* destination) {
  const size_t group_size = kGroupElements * codec::get_element_size(format.scalar);
  for (size_t offset = 0; offset < size; offset += group_size) {
    GroupArray<float> values;
    widen_group(format.scalar, source + offset, size - offset, values);
    quantize_group(format, values, destination);
    destination += format.get_group_bytes();
  }
}

// Loads a vector's worth of integers of `kBytes` bytes, and zero-extends each to its lane. GCC
// compiles this shuffle to one instruction, unlike a vector conversion.
template <size_t kBytes, size_t... kIndices>
Vector<int32_t> load_extended(const std::byte* source, std::index_sequence<kIndices...> /*lanes*/) {
  using Narrow = std::conditional_t<kBytes == 1, uint8_t, uint16_t>;
  constexpr size_t kRatio = sizeof(int32_t) / kBytes;
  const auto values = load<Vector<Narrow>>(source);
  return bits_as<Vector<int32_t>>(__builtin_shufflevector(
      values, Vector<Narrow>{},
      (kIndices % kRatio == 0 ? kIndices / kRatio : kIndices + sizeof...(kIndices))...));
}

// The fp32 sums of one block, in the vectors that `Format` converts elements to.
template <class Format>
class BlockSum {
 public:
  static constexpr size_t kRawBytes = kBlockElements * sizeof(float) / Format::kParts;

  // Reads up to a vector beyond the block's codes.
  void add_codes(QuantizedFormat format, const std::byte* codes, uint32_t scale) {
    const float step = QuantizedFormat::get_step(scale);
    for_each_part([&](size_t part) {
      const Vector<int32_t> part_codes = load_codes(codes, part);
      parts_[part] +=
          (scale & QuantizedFormat::kExtremeBit) != 0
              ? dequantize_extreme(format, part_codes, step)
              : format.dequantize(__builtin_convertvector(part_codes, FloatVector), step);
    });
  }
  void add_raw(const std::byte* raw) {
    for_each_part([&](size_t part) {
      parts_[part] += Format::decode(raw + part / Format::kParts * kVectorBytes,
                                     static_cast<int>(part % Format::kParts));
    });
  }
  void store_quotient(std::byte* out, float divisor) {
    if (divisor != 1) for_each_part([&](size_t part) { parts_[part] /= divisor; });
    for_each_part([&](size_t part) {
      if (part % Format::kParts == 0)
        Format::encode(out + part / Format::kParts * kVectorBytes, &parts_[part]);
    });
  }

 private:
  static constexpr size_t kPartCount = kBlockElements / kFloatLanes;

  template <class Visit>
  static void for_each_part(Visit visit) {
    ALLRAIL_CODEC_UNROLL
    for (size_t part = 0; part < kPartCount; ++part) visit(part);
  }

  static Vector<int32_t> load_codes(const std::byte* codes, size_t part) {
    if constexpr (std::is_same_v<Format, Bfloat16>) {
      const Vector<int32_t> pairs = load_extended<2>(codes + part / 2 * 2 * kFloatLanes,
                                                     std::make_index_sequence<kVectorBytes / 2>());
      return part % 2 == 0 ? pairs & 0xFF : pairs >> 8;
    } else {
      return load_extended<1>(codes + part * kFloatLanes, std::make_index_sequence<kVectorBytes>());
    }
  }

  [[gnu::cold, gnu::noinline]] static FloatVector dequantize_extreme(QuantizedFormat format,
                                                                     Vector<int32_t> codes,
                                                                     float step) {
    FloatVector values{};
    for (size_t lane = 0; lane < kFloatLanes; ++lane)
      values[lane] = format.dequantize_extreme(static_cast<uint32_t>(codes[lane]), step);
    return values;
  }

  FloatVector parts_[kPartCount]{};  // NOLINT(modernize-avoid-c-arrays)
};

// Sums one whole group. `raw` is that group of the raw source, if there is one.
template <class Format>
[[gnu::flatten]] void sum_group(QuantizedFormat format, const QuantizedSources& sources,
                                size_t group_offset, const std::byte* raw, std::byte* out) {
  const size_t source_count = sources.chunks.size();
  const size_t raw_index = sources.raw_index;
  const float divisor = sources.divisor;
  alignas(64) std::array<std::byte, kMaxRanks * kGroupElements + kVectorBytes> codes;
  std::array<const std::byte*, kMaxRanks> scales;
  for (size_t index = 0; index < source_count; ++index) {
    if (index == raw_index) continue;
    const std::byte* group = sources.chunks[index] + group_offset;
    scales[index] = group + format.get_scale_offset(0);
    ALLRAIL_CODEC_UNROLL
    for (size_t offset = 0; offset < kGroupElements; offset += kVectorBytes) {
      store(&codes[index * kGroupElements + offset],
            format.load_codes<Uint32Vector>(group + offset % kRowBytes, offset / kRowBytes));
    }
  }
  for (size_t block = 0; block < kGroupBlocks; ++block) {
    BlockSum<Format> sum;
    for (size_t index = 0; index < source_count; ++index) {
      index == raw_index
          ? sum.add_raw(raw + block * sum.kRawBytes)
          : sum.add_codes(format, &codes[index * kGroupElements + block * kBlockElements],
                          load<uint16_t>(scales[index] + block * sizeof(uint16_t)));
    }
    sum.store_quotient(out + block * sum.kRawBytes, divisor);
  }
}

void sum_groups(QuantizedFormat format, const QuantizedSources& sources, std::byte* out,
                size_t size) {
  const auto sum = format.scalar == ScalarType::kBfloat16  ? sum_group<Bfloat16>
                   : format.scalar == ScalarType::kFloat16 ? sum_group<Float16>
                                                           : sum_group<NativeFormat<float>>;
  const size_t group_size = kGroupElements * codec::get_element_size(format.scalar);
  const bool has_raw = sources.raw_index < sources.chunks.size();
  const std::byte* raw = has_raw ? sources.chunks[sources.raw_index] : out;
  size_t offset = 0;
  size_t group_offset = 0;
  for (; offset + group_size <= size;
       offset += group_size, group_offset += format.get_group_bytes())
    sum(format, sources, group_offset, raw + offset, out + offset);
  if (offset == size) return;
  std::array<std::byte, kGroupElements * sizeof(float)> padded{};
  if (has_raw) __builtin_memcpy(padded.data(), raw + offset, size - offset);
  sum(format, sources, group_offset, padded.data(), padded.data());
  __builtin_memcpy(out + offset, padded.data(), size - offset);
}

}  // namespace

const CodecKernels& ALLRAIL_GET_CODEC() {
  static constexpr CodecKernels kKernels{estimate_encoded_size, encode_groups, decode_groups,
                                         quantize_groups, sum_groups};
  return kKernels;
}

}  // namespace allrail
