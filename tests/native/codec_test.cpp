// Every buffer has exactly the documented size, so that AddressSanitizer sees any overrun.
#include "codec/codec.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <vector>

#include "array/reduce.h"
#include "codec/policy.h"

namespace allrail {
namespace {

using CodecBuffer = std::vector<std::byte>;
constexpr std::array kEncodableScalars{ScalarType::kBfloat16, ScalarType::kFloat16,
                                       ScalarType::kFloat32};

// Normally distributed values. One in `outlier_period` is replaced by random bits, which include
// NaNs, infinities and subnormals.
CodecBuffer make_float_chunk(ScalarType scalar, size_t size, std::mt19937& random,
                             size_t outlier_period = 200) {
  CodecBuffer chunk(size);
  std::normal_distribution<float> normal;
  const size_t element_size = codec::get_element_size(scalar);
  for (size_t offset = 0; offset < size; offset += element_size) {
    auto bits = std::bit_cast<uint32_t>(normal(random));
    if (scalar == ScalarType::kBfloat16) bits >>= 16;
    if (scalar == ScalarType::kFloat16)
      bits = (bits >> 16 & 0x8000) | (((bits >> 13) - (112 << 10)) & 0x7FFF);
    if (random() % outlier_period == 0) bits = static_cast<uint32_t>(random());
    std::memcpy(&chunk[offset], &bits, element_size);
  }
  return chunk;
}

CodecBuffer encode_chunk(const CodecBuffer& raw) {
  CodecBuffer encoded(raw.size());
  const size_t size = encode_lossless(raw, encoded.data());
  return {encoded.data(), encoded.data() + size};
}

TEST(Codec, InstructionSetsWriteAndReadTheSameLosslessBytes) {
  std::mt19937 random(1);
  for (const ScalarType scalar : kEncodableScalars) {
    for (const size_t size : {16384U, 40'004U, 65'532U, 255U << 10}) {
      const CodecBuffer raw = make_float_chunk(scalar, size, random);
      const CodecBuffer expected = encode_chunk(raw);
      ASSERT_FALSE(expected.empty());
      for (const InstructionSet& set : get_instruction_sets()) {
        CodecBuffer encoded(size);
        encoded.resize(set.get_codec().encode(scalar, raw.data(), size, encoded.data()));
        EXPECT_EQ(encoded, expected) << set.name;
        CodecBuffer decoded(size);
        EXPECT_TRUE(set.get_codec().decode({scalar, size}, expected.data(), expected.size(),
                                           decoded.data()));
        EXPECT_EQ(decoded, raw) << set.name;
      }
    }
  }
}

TEST(Codec, EveryHalfPrecisionValueSurvivesAsACodeAndAsAnEscape) {
  std::mt19937 random(2);
  for (const ScalarType scalar : {ScalarType::kBfloat16, ScalarType::kFloat16}) {
    for (const size_t stride : {2U, 32U}) {
      CodecBuffer raw = make_float_chunk(scalar, stride << 16, random);
      for (size_t value = 0; value < 1 << 16; ++value) std::memcpy(&raw[value * stride], &value, 2);
      CodecBuffer decoded(raw.size());
      ASSERT_TRUE(decode_lossless(encode_chunk(raw), decoded));
      EXPECT_EQ(decoded, raw);
    }
  }
}

TEST(Codec, NormalValuesShrinkAndRandomBytesStayRaw) {
  std::mt19937 random(3);
  constexpr size_t kSize = 256 << 10;
  for (const auto& [scalar, min_ratio] :
       {std::pair(ScalarType::kBfloat16, 1.4), std::pair(ScalarType::kFloat16, 1.1),
        std::pair(ScalarType::kFloat32, 1.16)}) {
    const size_t size = encode_chunk(make_float_chunk(scalar, kSize, random, SIZE_MAX)).size();
    EXPECT_GT(size, 0U);
    EXPECT_LT(static_cast<double>(size), kSize / min_ratio);
  }
  CodecBuffer raw = make_float_chunk(ScalarType::kBfloat16, kSize, random, 1);
  EXPECT_TRUE(encode_chunk(raw).empty());
  CodecBuffer encoded(kSize);  // Without the samples' verdict, the encoder runs out of space.
  for (const InstructionSet& set : get_instruction_sets())
    EXPECT_EQ(set.get_codec().encode(ScalarType::kBfloat16, raw.data(), kSize, encoded.data()), 0U);
  for (const size_t size : {0U, 2U, 16380U, 16386U})
    EXPECT_TRUE(encode_chunk(CodecBuffer(size)).empty());
}

TEST(Codec, CorruptChunksAreErrors) {
  std::mt19937 random(4);
  for (const ScalarType scalar : kEncodableScalars) {
    const CodecBuffer raw = make_float_chunk(scalar, 24'004, random);
    const CodecBuffer intact = encode_chunk(raw);
    ASSERT_FALSE(intact.empty());
    int error_count = 0;
    constexpr int kTrialCount = 2000;
    for (int trial = 0; trial < kTrialCount; ++trial) {
      const size_t size = trial % 8 == 0 ? random() % intact.size() : intact.size();
      CodecBuffer encoded(intact.data(), intact.data() + size);
      // Half of the trials change only the header and the first descriptors.
      const size_t range = trial % 2 == 0 ? size : 48;
      for (int count = trial % 8 * (trial % 3 == 0 ? 5 : 1); count > 0; --count)
        encoded[random() % range] ^= static_cast<std::byte>(1U << random() % 8);
      CodecBuffer decoded(raw.size());
      if (decode_lossless(encoded, decoded)) {
        ASSERT_EQ(decoded, raw) << "trial " << trial;  // The padding changed, or the flips cancel.
      } else {
        ++error_count;
      }
    }
    EXPECT_GT(error_count, kTrialCount * 99 / 100);
    CodecBuffer longer(raw.size() + 4);
    EXPECT_FALSE(decode_lossless(intact, longer));
  }
}

TEST(Codec, InstructionSetsQuantizeAndSumIdentically) {
  std::mt19937 random(5);
  for (const ScalarType scalar : kEncodableScalars) {
    for (const uint32_t code_bits : {8U, 6U}) {
      const codec::QuantizedFormat format{scalar, code_bits};
      for (const size_t size : {4U, 1020U, 100'004U}) {
        const CodecBuffer raw = make_float_chunk(scalar, size, random, 20);
        CodecBuffer expected_codes(format.get_encoded_size(size));
        quantize_chunk(format, raw, expected_codes.data());
        const std::array<const std::byte*, 2> chunks{expected_codes.data(), raw.data()};
        const QuantizedSources sources{chunks, 1, 2};
        CodecBuffer expected_sum(size);
        sum_quantized(format, sources, expected_sum);
        for (const InstructionSet& set : get_instruction_sets()) {
          CodecBuffer codes(expected_codes.size());
          set.get_codec().quantize(format, raw.data(), size, codes.data());
          EXPECT_EQ(codes, expected_codes) << set.name;
          CodecBuffer sum(size);
          set.get_codec().sum(format, sources, sum.data(), size);
          EXPECT_EQ(sum, expected_sum) << set.name;
        }
      }
    }
  }
}

TEST(Codec, QuantizationErrorIsAtMostHalfAStep) {
  std::vector<float> values(1000);
  for (size_t i = 0; i < values.size(); ++i) values[i] = std::sin(static_cast<float>(i));
  for (const uint32_t code_bits : {8U, 6U}) {
    const codec::QuantizedFormat format{ScalarType::kFloat32, code_bits};
    CodecBuffer codes(format.get_encoded_size(sizeof(float) * values.size()));
    quantize_chunk(format, std::as_bytes(std::span(values)), codes.data());
    std::vector<float> decoded(values.size());
    const std::array<const std::byte*, 1> chunks{codes.data()};
    sum_quantized(format, {chunks}, std::as_writable_bytes(std::span(decoded)));
    for (size_t i = 0; i < values.size(); ++i)
      ASSERT_NEAR(decoded[i], values[i], 0.505 / (format.get_bias() - 1));
  }
}

TEST(Codec, OnlyLinksSlowerThanTheCodecAreEncoded) {
  const double rate = get_cpu_codec_rate();
  EXPECT_TRUE(is_lossless_faster(rate / 10, rate));
  EXPECT_FALSE(is_lossless_faster(rate, rate));
}

}  // namespace
}  // namespace allrail
