#pragma once

#include <cstdint>

namespace allrail::codec {

// Returns two bf16 values that depend only on `index`, for measuring the codec's rate. About 3% of
// the exponents are escapes, as in a model's tensors.
constexpr uint32_t make_sample_word(uint32_t index) {
  uint32_t bits = (index + 1) * 0x9E3779B1;
  bits = (bits ^ bits >> 15) * 0x85EBCA6B;
  bits ^= bits >> 13;
  return (bits & 0x81FF81FF) | ((bits >> 9 & 15) == 0 ? 0x3E003800 : 0x3E003E00);
}

}  // namespace allrail::codec
