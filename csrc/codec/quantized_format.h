// The lossy format of int8 and int6, for the CPU and for kernels.
//
//   group | 4 rows of 8-bit codes, or 3 rows of 6-bit codes | 16 scales |
//
// A group is 512 elements, and the last one is padded with zeros. Each block of 32 consecutive
// elements has one bf16 scale. An element's value is (code - bias) * scale, which is exact in fp32.
//
// A scale's sign bit marks an extreme block, which has an infinity, a NaN, or a value so large that
// rounding it up could overflow. There, three codes mean NaN and the two infinities.
//
// The size of a chunk depends only on its element count, and every bit pattern is valid.
#pragma once

#include "codec/words.h"

namespace allrail::codec {

// Wire format.
struct QuantizedFormat {
  static constexpr size_t kBlockElements = 32;
  static constexpr size_t kGroupElements = 4 * kRowBytes;
  static constexpr size_t kGroupBlocks = kGroupElements / kBlockElements;
  static constexpr uint32_t kExtremeBit = 0x8000;
  static constexpr uint32_t kInfinityBits = 0x7F800000;

  constexpr uint32_t get_bias() const { return 1U << (code_bits - 1); }
  constexpr size_t get_scale_offset(size_t block) const {
    return kGroupElements / 8 * code_bits + block * sizeof(uint16_t);
  }
  constexpr size_t get_group_bytes() const { return get_scale_offset(kGroupBlocks); }
  constexpr size_t get_group_count(size_t raw_size) const {
    return (raw_size / get_element_size(scalar) + kGroupElements - 1) / kGroupElements;
  }
  constexpr size_t get_encoded_size(size_t raw_size) const {
    return get_group_count(raw_size) * get_group_bytes();
  }

  // Magnitudes are the bits of a float without its sign, which order like the values.
  ALLRAIL_CODEC_INLINE static uint32_t get_magnitude(float value) {
    return cast_bits<uint32_t>(value) & 0x7FFFFFFF;
  }
  ALLRAIL_CODEC_INLINE bool is_extreme(uint32_t max_magnitude) const {
    return max_magnitude >= get_magnitude(scalar == ScalarType::kFloat16 ? 64000.0F : 3.3e38F);
  }
  // Rounds up, so that every code is in range. The scale is normal, so its reciprocal is finite.
  ALLRAIL_CODEC_INLINE uint32_t make_scale(uint32_t max_magnitude) const {
    const float step = cast_bits<float>(max_magnitude) * (1 / static_cast<float>(get_bias() - 1));
    const uint32_t scale = (cast_bits<uint32_t>(step) + 0xFFFF) >> 16;
    return scale > kMinScale ? scale : kMinScale;
  }
  // Rounds down, so that no finite value grows beyond `max_finite_magnitude`.
  ALLRAIL_CODEC_INLINE uint32_t make_extreme_scale(uint32_t max_finite_magnitude) const {
    const float step = cast_bits<float>(max_finite_magnitude) / static_cast<float>(get_bias() - 2);
    const uint32_t scale = cast_bits<uint32_t>(step) >> 16;
    return (scale > kMinScale ? scale : kMinScale) | kExtremeBit;
  }
  ALLRAIL_CODEC_INLINE static float get_step(uint32_t scale) {
    return cast_bits<float>((scale & ~kExtremeBit) << 16);
  }

  // The code is the result's lowest byte. Adding 2^23 rounds to the nearest integer.
  template <class Float>
  ALLRAIL_CODEC_INLINE Float quantize(Float value, float inverse_step) const {
    return value * inverse_step + (0x1p23F + static_cast<float>(get_bias()));
  }
  ALLRAIL_CODEC_INLINE uint32_t quantize_extreme(float value, float inverse_step) const {
    const uint32_t max_code = 2 * get_bias() - 1;
    if (get_magnitude(value) > kInfinityBits) return 0;
    if (get_magnitude(value) == kInfinityBits) return value < 0 ? 1 : max_code;
    const uint32_t code = cast_bits<uint32_t>(quantize(value, inverse_step)) & 0xFF;
    return code < 2 ? 2 : (code < max_code ? code : max_code - 1);
  }

  template <class Float>
  ALLRAIL_CODEC_INLINE Float dequantize(Float code, float step) const {
    return (code - static_cast<float>(get_bias())) * step;
  }
  ALLRAIL_CODEC_INLINE float dequantize_extreme(uint32_t code, float step) const {
    if (code == 0) return cast_bits<float>(0x7FC00000U);
    if (code == 1) return -cast_bits<float>(kInfinityBits);
    if (code == 2 * get_bias() - 1) return cast_bits<float>(kInfinityBits);
    return dequantize(static_cast<float>(code), step);
  }

  // Stores the words at one column of the four rows of codes, which have one code in each byte.
  // With 6 bits, the last row is spread over the two spare bits of the others.
  template <class Word>
  ALLRAIL_CODEC_INLINE void store_codes(std::byte* column, const Word* codes) const {
    ALLRAIL_CODEC_UNROLL
    for (uint32_t row = 0; row < 3; ++row) {
      store_value(column + row * kRowBytes,
                  code_bits == 8 ? codes[row]
                                 : codes[row] | (codes[3] << (6 - 2 * row) & 0xC0 * kEachByte));
    }
    if (code_bits == 8) store_value(column + 3 * kRowBytes, codes[3]);
  }
  template <class Word>
  ALLRAIL_CODEC_INLINE Word load_codes(const std::byte* column, size_t row) const {
    if (code_bits == 8) return load_value<Word>(column + row * kRowBytes);
    if (row < 3) return load_value<Word>(column + row * kRowBytes) & 0x3F * kEachByte;
    Word codes{};
    ALLRAIL_CODEC_UNROLL
    for (uint32_t part = 0; part < 3; ++part)
      codes |= (load_value<Word>(column + part * kRowBytes) & 0xC0 * kEachByte) >> (6 - 2 * part);
    return codes;
  }

  ScalarType scalar;
  uint32_t code_bits;  // 8 or 6.

 private:
  static constexpr uint32_t kMinScale = 0x0080;
};

}  // namespace allrail::codec
