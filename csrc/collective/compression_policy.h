// Chooses each call's encoding, and whether this rank encodes its chunks.
//
// A call's `Header::encoding` is the same on all ranks. If it is lossy, every chunk is quantized.
// If it is kAuto or kLossless, each sender decides for each chunk, and marks the encoded ones.
#pragma once

#include <optional>

#include "collective/header.h"
#include "fabric/fabric.h"

namespace allrail {

// The speed of a rank's codec, for encoding and then decoding.
struct CodecSpeed {
  double bytes_per_second;
  double latency_seconds;  // Of one chunk on a GPU. Zero on a CPU, whose cost is proportional.
};

// Every rank must have the same options.
struct CompressionOptions {
  Compression setting = Compression::kNone;
  // kAuto encodes messages from this size, on links slower than this rate in bytes per second.
  size_t min_auto_bytes = SIZE_MAX;
  double max_link_rate = 0;
};

class CompressionPolicy {
 public:
  static constexpr size_t kUnknownSize = SIZE_MAX - 1;

  explicit CompressionPolicy(const Fabric& fabric) : fabric_(fabric) {}

  // Must not be called during a collective.
  void set_options(const CompressionOptions& options) { options_ = options; }
  // The options that suit this rank alone. A group uses its ranks' largest size and lowest rate.
  CompressionOptions compute_limits(CodecSpeed speed) const;

  // `requested` is the call's argument. `size_bytes` must be the same on all ranks, and is
  // kUnknownSize if it is not known yet. Throws if `requested` is lossy and the call is no float
  // sum.
  Compression select_encoding(const Header& header, size_t size_bytes,
                              std::optional<Compression> requested = {}) const {
    if (!requested && size_bytes < codec::LosslessLayout::kMinRawSize) return Compression::kNone;
    return select_for_large_call(header, size_bytes, requested);
  }

  // No rank encodes losslessly in a call whose get_max_bytes_sent() is below this.
  size_t get_min_lossless_bytes(Compression encoding) const {
    if (encoding == Compression::kAuto) return options_.min_auto_bytes;
    return encoding == Compression::kLossless ? codec::LosslessLayout::kMinRawSize : SIZE_MAX;
  }
  // Whether this rank does so in larger calls, given its rails' current rates. Thread-safe.
  bool should_encode(Compression encoding, bool is_on_gpu) const;

 private:
  Compression select_for_large_call(const Header& header, size_t size_bytes,
                                    std::optional<Compression> requested) const;
  // The bytes per second that this rank can send to all peers together. Infinite if unknown.
  double estimate_link_rate() const;

  const Fabric& fabric_;
  CompressionOptions options_;
};

}  // namespace allrail
