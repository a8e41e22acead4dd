#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>

#include "base/fingerprint.h"

namespace allrail {

// The element types that can be reduced. All others are kOpaque and can only be copied.
// Wire format.
enum class ScalarType : uint8_t {
  kBfloat16,
  kFloat16,
  kFloat32,
  kFloat64,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUint8,
  kUint16,
  kUint32,
  kUint64,
  kOpaque,
};
constexpr std::array<std::string_view, 12> kScalarNames{"bfloat16", "float16", "float32", "float64",
                                                        "int8",     "int16",   "int32",   "int64",
                                                        "uint8",    "uint16",  "uint32",  "uint64"};

// Wire format.
enum class ReduceOp : uint8_t { kSum, kAvg, kMax, kMin, kProd };
constexpr std::array<std::string_view, 5> kReduceOpNames{"sum", "avg", "max", "min", "prod"};

// An element type, named as NumPy names it so that ranks may use different array libraries.
// Wire format.
struct DType {
  constexpr DType() = default;
  constexpr DType(std::string_view full_name, size_t element_size)
      : size(static_cast<uint32_t>(element_size)),
        scalar(static_cast<ScalarType>(std::ranges::find(kScalarNames, full_name) -
                                       kScalarNames.begin())) {
    std::copy_n(full_name.begin(), std::min(full_name.size(), name_chars.size()),
                name_chars.begin());
    if (full_name.size() <= name_chars.size()) return;
    // A longer name is truncated and ends in '~' and 50 bits of its fingerprint, to stay distinct.
    constexpr std::string_view kDigits = "0123456789abcdefghijklmnopqrstuv";
    constexpr size_t kPrefixLength = 4;
    name_chars[kPrefixLength] = '~';
    uint64_t fingerprint = compute_fingerprint(full_name);
    for (size_t index = kPrefixLength + 1; index < name_chars.size(); ++index, fingerprint /= 32)
      name_chars[index] = kDigits[fingerprint % 32];
  }

  std::string_view get_name() const {
    return {name_chars.begin(), std::ranges::find(name_chars, '\0')};
  }
  bool operator==(const DType&) const = default;

  uint32_t size = 0;
  std::array<char, 15> name_chars{};
  ScalarType scalar = ScalarType::kOpaque;
};

}  // namespace allrail
