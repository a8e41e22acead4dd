// Loads and stores of single elements whose type is known only at run time, on the CPU or a GPU.
// Addresses may be unaligned.
#pragma once

#include <cstring>

#include "array/dtype.h"
#include "base/portable.h"

namespace allrail {

template <class T>
ALLRAIL_PORTABLE T load_element(const void* address) {
  T value;
  memcpy(&value, address, sizeof value);
  return value;
}

// `size` is 4 or 8.
ALLRAIL_PORTABLE inline int64_t load_integer(const std::byte* address, size_t size) {
  return size == 4 ? load_element<int32_t>(address) : load_element<int64_t>(address);
}

ALLRAIL_PORTABLE inline void store_integer(std::byte* address, size_t size, int64_t value) {
  const auto narrow_value = static_cast<int32_t>(value);
  if (size == 4) {
    memcpy(address, &narrow_value, sizeof narrow_value);
  } else {
    memcpy(address, &value, sizeof value);
  }
}

// `scalar` is a floating-point type.
ALLRAIL_PORTABLE inline float load_float(const std::byte* address, ScalarType scalar) {
  if (scalar == ScalarType::kFloat32) return load_element<float>(address);
  if (scalar == ScalarType::kFloat64) return static_cast<float>(load_element<double>(address));
  const uint32_t bits = load_element<uint16_t>(address);
  const auto to_float = [](uint32_t word) { return load_element<float>(&word); };
  if (scalar == ScalarType::kBfloat16) return to_float(bits << 16);
  const uint32_t magnitude = bits & 0x7FFF;
  const uint32_t exponent_bias = magnitude >= 0x7C00 ? 224 : 112;
  const float value = magnitude < 0x400 ? static_cast<float>(magnitude) * 0x1p-24F
                                        : to_float((magnitude << 13) + (exponent_bias << 23));
  return bits == magnitude ? value : -value;
}

}  // namespace allrail
