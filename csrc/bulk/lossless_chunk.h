// The lossless codec for a chunk that starts and ends anywhere, even inside an element.
//
//   | head size (1) | head | tail | the codec's encoding of the whole 32-bit words between them |
#pragma once

#include <cstring>

#include "codec/codec.h"

namespace allrail::bulk {

constexpr size_t kCodecWordBytes = 4;

// An element starts at `element_offset` from `bytes`, modulo 2**64. `output` must hold
// `bytes.size()` + 1 bytes. Returns the encoded size, or nullopt if the chunk should be sent raw.
// Wire format.
inline std::optional<size_t> encode_chunk(std::span<const std::byte> bytes, size_t element_offset,
                                          std::byte* output) {
  if (bytes.size() < 2 * kCodecWordBytes) return std::nullopt;
  const size_t head_size = element_offset % kCodecWordBytes;
  const size_t raw_size = head_size + (bytes.size() - head_size) % kCodecWordBytes;
  const size_t size =
      encode_lossless(bytes.subspan(head_size, bytes.size() - raw_size), output + 1 + raw_size);
  if (size == 0) return std::nullopt;
  output[0] = static_cast<std::byte>(head_size);
  std::memcpy(output + 1, bytes.data(), head_size);
  std::memcpy(output + 1 + head_size, bytes.last(raw_size - head_size).data(),
              raw_size - head_size);
  return 1 + raw_size + size;
}

// Returns false if `encoded` is corrupt, or is not a chunk of `chunk.size()` bytes.
[[nodiscard]] inline bool decode_chunk(std::span<const std::byte> encoded,
                                       std::span<std::byte> chunk) {
  if (std::min(encoded.size(), chunk.size()) < 2 * kCodecWordBytes) return false;
  const auto head_size = static_cast<size_t>(encoded[0]);
  if (head_size >= kCodecWordBytes) return false;
  const size_t raw_size = head_size + (chunk.size() - head_size) % kCodecWordBytes;
  std::memcpy(chunk.data(), &encoded[1], head_size);
  std::memcpy(chunk.last(raw_size - head_size).data(), &encoded[1 + head_size],
              raw_size - head_size);
  return decode_lossless(encoded.subspan(1 + raw_size),
                         chunk.subspan(head_size, chunk.size() - raw_size));
}

}  // namespace allrail::bulk
