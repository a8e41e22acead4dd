// Compiled once per instruction set, with ALLRAIL_DIGEST defined as the function's name.
#ifndef __clang__  // GCC 12's AVX-512 header triggers these warnings.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#define XXH_INLINE_ALL
#include <xxhash.h>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#include <cstring>

#include "bulk/digest.h"

namespace allrail::bulk {
namespace {

constexpr size_t kLineBytes = 64;
constexpr size_t kInterleaveBytes = 1024;

// Copies the first `size` bytes of `copy`, and removes them from it.
void copy_prefix(InterleavedCopy& copy, size_t size) {
  size = size < copy.size ? size : copy.size;
  size_t offset = 0;  // NOLINT(misc-const-correctness): it changes only with AVX2.
#ifdef __AVX2__
  if (reinterpret_cast<uintptr_t>(copy.destination) % kLineBytes == 0) {
    for (; offset + kLineBytes <= size; offset += kLineBytes) {
      const auto* source = reinterpret_cast<const __m256i*>(copy.source + offset);
      auto* destination = reinterpret_cast<__m256i*>(copy.destination + offset);
      const __m256i low = _mm256_loadu_si256(source);
      const __m256i high = _mm256_loadu_si256(source + 1);
      _mm256_stream_si256(destination, low);
      _mm256_stream_si256(destination + 1, high);
    }
  }
#endif
  if (offset != size) std::memcpy(copy.destination + offset, copy.source + offset, size - offset);
  copy = {copy.destination + size, copy.source + size, copy.size - size};
}

}  // namespace

uint64_t ALLRAIL_DIGEST(const std::byte* bytes, size_t size, InterleavedCopy copy) {
  if (copy.size == 0) return XXH3_64bits(bytes, size);
  XXH3_state_t state{};
  XXH3_64bits_reset(&state);
  copy_prefix(copy, -reinterpret_cast<uintptr_t>(copy.destination) % kLineBytes);
  for (size_t offset = 0; offset < size; offset += kInterleaveBytes) {
    copy_prefix(copy, kInterleaveBytes);
    XXH3_64bits_update(&state, bytes + offset,
                       size - offset < kInterleaveBytes ? size - offset : kInterleaveBytes);
  }
  copy_prefix(copy, copy.size);
#ifdef __AVX2__
  _mm_sfence();
#endif
  return XXH3_64bits_digest(&state);
}

}  // namespace allrail::bulk
