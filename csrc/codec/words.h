// Both formats are defined on rows of 32 words. A lane is one 32-bit column of those rows. The
// format code is a template over `Word`: one lane in a GPU thread, or a vector of adjacent lanes on
// a CPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "array/dtype.h"
#include "base/portable.h"

// Always inlined, so the linker cannot substitute code compiled for another instruction set.
#define ALLRAIL_CODEC_INLINE [[gnu::always_inline]] ALLRAIL_PORTABLE inline

#ifdef __CUDACC__
#define ALLRAIL_CODEC_UNROLL _Pragma("unroll")
#else
#define ALLRAIL_CODEC_UNROLL _Pragma("GCC unroll 32")
#endif

namespace allrail::codec {

constexpr uint32_t kLaneCount = 32;
constexpr size_t kRowBytes = kLaneCount * sizeof(uint32_t);
constexpr uint32_t kEachByte = 0x01010101;

constexpr bool is_encodable(ScalarType scalar) { return scalar <= ScalarType::kFloat32; }
constexpr size_t get_element_size(ScalarType scalar) {
  return scalar == ScalarType::kFloat32 ? 4 : 2;
}

// On a GPU, `address` must be aligned to T.
template <class T>
ALLRAIL_CODEC_INLINE T load_value(const std::byte* address) {
#ifdef __CUDA_ARCH__
  return *reinterpret_cast<const T*>(address);
#else
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
#endif
}

template <class T>
ALLRAIL_CODEC_INLINE void store_value(std::byte* address, T value) {
#ifdef __CUDA_ARCH__
  *reinterpret_cast<T*>(address) = value;
#else
  std::memcpy(address, &value, sizeof value);
#endif
}

template <class To, class From>
ALLRAIL_CODEC_INLINE To cast_bits(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

// Returns visit(std::integral_constant<ScalarType, scalar>). `scalar` must be encodable.
template <class Visit>
ALLRAIL_CODEC_INLINE auto visit_scalar_type(ScalarType scalar, Visit visit) {
  if (scalar == ScalarType::kBfloat16)
    return visit(std::integral_constant<ScalarType, ScalarType::kBfloat16>());
  if (scalar == ScalarType::kFloat16)
    return visit(std::integral_constant<ScalarType, ScalarType::kFloat16>());
  return visit(std::integral_constant<ScalarType, ScalarType::kFloat32>());
}

}  // namespace allrail::codec
