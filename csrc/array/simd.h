// Vector types with the width of the including file's instruction set. Everything has internal
// linkage, so the linker cannot substitute code compiled for another instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __x86_64__
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

namespace allrail {
namespace {  // NOLINT(misc-anonymous-namespace-in-header): compiled once per instruction set.

#if defined(__AVX512F__)
inline constexpr size_t kVectorBytes = 64;
#elif defined(__AVX2__)
inline constexpr size_t kVectorBytes = 32;
#else
inline constexpr size_t kVectorBytes = 16;
#endif

template <class T, size_t kBytes>
struct VectorOf {
  using Type [[gnu::vector_size(kBytes)]] = T;
};
template <class T, size_t kBytes = kVectorBytes>
using Vector = typename VectorOf<T, kBytes>::Type;

using FloatVector = Vector<float>;
using Uint32Vector = Vector<uint32_t>;
using HalfVector = Vector<uint16_t, kVectorBytes / 2>;

template <class To, class From>
To bits_as(From source) {
  return __builtin_bit_cast(To, source);
}

template <class V>
V load(const std::byte* source) {
  V value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

template <class V>
void store(std::byte* destination, V value) {
  __builtin_memcpy(destination, &value, sizeof value);
}

// fp16 to fp32 and back, rounding to nearest even.
#if defined(__AVX512F__)
inline FloatVector convert_half_to_float(HalfVector halves) {
  return _mm512_maskz_cvtph_ps(0xFFFF, bits_as<__m256i>(halves));
}
inline HalfVector convert_float_to_half(FloatVector floats) {
  return bits_as<HalfVector>(_mm512_maskz_cvtps_ph(0xFFFF, floats, 0));
}
#elif defined(__AVX2__)
inline FloatVector convert_half_to_float(HalfVector halves) {
  return _mm256_cvtph_ps(bits_as<__m128i>(halves));
}
inline HalfVector convert_float_to_half(FloatVector floats) {
  return bits_as<HalfVector>(_mm256_cvtps_ph(floats, 0));
}
#elif defined(__aarch64__)
inline FloatVector convert_half_to_float(HalfVector halves) {
  return vcvt_f32_f16(bits_as<float16x4_t>(halves));
}
inline HalfVector convert_float_to_half(FloatVector floats) {
  return bits_as<HalfVector>(vcvt_f16_f32(floats));
}
#else
inline FloatVector convert_half_to_float(HalfVector halves) {
  const auto bits = __builtin_convertvector(halves, Uint32Vector);
  const Uint32Vector shifted = (bits & 0x7FFF) << 13;
  // The product corrects the exponent's bias and normalises subnormals.
  const auto finite = bits_as<Uint32Vector>(bits_as<FloatVector>(shifted) * 0x1p112F);
  return bits_as<FloatVector>(((bits & 0x7C00) == 0x7C00 ? shifted | 0x7F800000 : finite) |
                              (bits & 0x8000) << 16);
}

inline HalfVector convert_float_to_half(FloatVector floats) {
  const Uint32Vector magnitude = bits_as<Uint32Vector>(floats) & 0x7FFFFFFF;
  // One unit in the last place of 0.5 is the smallest fp16, so this sum does the rounding.
  const Uint32Vector subnormal =
      bits_as<Uint32Vector>(bits_as<FloatVector>(magnitude) + 0.5F) - 0x3F000000;
  const Uint32Vector normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  Uint32Vector result = magnitude < (113 << 23) ? subnormal : (normal < 0x7C00 ? normal : 0x7C00);
  result = magnitude > 0x7F800000 ? 0x7E00 : result;
  return __builtin_convertvector(result | (bits_as<Uint32Vector>(floats) >> 16 & 0x8000),
                                 HalfVector);
}
#endif

}  // namespace
}  // namespace allrail
