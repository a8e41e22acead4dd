// XXH3 with the widest SIMD instruction set of this CPU. It detects accidental corruption. It is
// not cryptographic, so it does not protect against a malicious source.
#pragma once

#include <cstddef>
#include <cstdint>

namespace allrail::bulk {

// A copy to memory that will not be read soon. It waits for memory while a digest waits for the
// ALUs, so together they take no longer than the copy alone.
struct InterleavedCopy {
  std::byte* destination = nullptr;
  const std::byte* source = nullptr;
  size_t size = 0;
};

// Also performs `copy`, whose destination must not overlap `bytes`.
uint64_t compute_digest(const std::byte* bytes, size_t size, InterleavedCopy copy = {});

// Defined in digest_kernel.cpp, which is compiled once per instruction set.
uint64_t compute_avx512_digest(const std::byte* bytes, size_t size, InterleavedCopy copy);
uint64_t compute_avx2_digest(const std::byte* bytes, size_t size, InterleavedCopy copy);
uint64_t compute_baseline_digest(const std::byte* bytes, size_t size, InterleavedCopy copy);

}  // namespace allrail::bulk
