// The checksum of data that is sent from GPU memory. Unlike a digest, it is a sum of independent
// terms, so each thread of a kernel computes a part and the CPU gets the same value.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "base/portable.h"

namespace allrail::gpu {

// Sums the terms of every `word_stride`-th 64-bit word from `first_word` on. A last partial word is
// padded with zeros. `bytes` must be 8-byte aligned.
// Wire format.
ALLRAIL_PORTABLE inline uint64_t compute_checksum(const std::byte* bytes, size_t size,
                                                  size_t first_word = 0, size_t word_stride = 1) {
  const auto compute_term = [](size_t index, uint64_t word) {
    const uint64_t keyed = word ^ ((index + 1) * 0x9E3779B97F4A7C15);
    return (keyed & UINT32_MAX) * (keyed >> 32) + word;
  };
  uint64_t sum = 0;
  size_t index = first_word;
  for (; index < size / 8; index += word_stride) {
    uint64_t word = 0;
    memcpy(&word, __builtin_assume_aligned(bytes + 8 * index, 8), sizeof word);
    sum += compute_term(index, word);
  }
  if (8 * index >= size) return sum;
  uint64_t word = 0;
  for (size_t offset = 8 * index; offset < size; ++offset)
    word |= static_cast<uint64_t>(bytes[offset]) << (offset % 8 * 8);
  return sum + compute_term(index, word);
}

}  // namespace allrail::gpu
