#pragma once

#include <cstdint>
#include <string_view>

namespace allrail {

// 64-bit FNV-1a, for values that ranks compare but that do not fit a header. Unlike std::hash it
// is the same in every build.
constexpr uint64_t compute_fingerprint(std::string_view bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : bytes) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001b3;
  return hash;
}

}  // namespace allrail
