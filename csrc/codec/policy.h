// Decides whether lossless encoding makes a transfer faster.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace allrail {

// The user's choice. kAuto is lossless where that is faster, and kLossless is so at any link rate.
// Wire format.
enum class Compression : uint8_t { kNone, kAuto, kLossless, kInt8, kInt6 };
constexpr std::array<std::string_view, 5> kCompressionNames{"none", "auto", "lossless", "int8",
                                                            "int6"};

constexpr std::string_view get_compression_name(Compression compression) {
  return kCompressionNames[static_cast<size_t>(compression) % kCompressionNames.size()];
}
constexpr bool is_lossy(Compression compression) { return compression >= Compression::kInt8; }
constexpr bool is_lossless(Compression compression) {
  return compression == Compression::kAuto || compression == Compression::kLossless;
}

// The fraction of a bf16 tensor's bytes that lossless encoding saves.
constexpr double kLosslessSavedFraction = 0.28;

// The raw bytes per second that one core encodes and then decodes. The first call measures it, in
// under a millisecond.
double get_cpu_codec_rate();

// Assumes the worst case, in which encoding never overlaps with transmission. That is so for a
// message of one chunk, and for a TCP link that is limited by the same core.
constexpr bool is_lossless_faster(double link_bytes_per_second, double codec_bytes_per_second) {
  return link_bytes_per_second < kLosslessSavedFraction * codec_bytes_per_second;
}

}  // namespace allrail
