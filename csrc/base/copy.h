#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace allrail {

enum class CopyMode : uint8_t {
  kPlain,
  // This core writes `src` next, so its cache lines are prefetched in exclusive state.
  kPrefetchForWrite,
  kCrossCore,    // Another core reads `dst` and does not write to it.
  kNonTemporal,  // `dst` will not be read soon.
};

// An output of at least this size is evicted from the cache before it is read.
constexpr size_t kMinNonTemporalBytes = size_t{8} << 20;

void copy_large(std::byte* dst, const std::byte* src, size_t size, CopyMode mode) noexcept;

// memcpy for payloads. `mode` applies only to large copies.
inline void copy_bytes(std::byte* dst, const std::byte* src, size_t size,
                       CopyMode mode = CopyMode::kPlain) noexcept {
  constexpr size_t kLargeCopyBytes = 1024;
  if (size >= kLargeCopyBytes) return copy_large(dst, src, size, mode);
  std::memcpy(dst, src, size);
}

}  // namespace allrail
