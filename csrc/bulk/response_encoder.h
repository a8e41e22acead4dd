#pragma once

#include "base/cross_core_copier.h"
#include "bulk/bulk_endpoint.h"
#include "bulk/change_mask.h"
#include "bulk/offer_table.h"

namespace allrail::bulk {

// A response at the source, between its request's validation and its post.
struct StagedResponse {
  // Where its bytes are staged.
  enum class Path : uint8_t { kHost, kGpuSendBuffer, kDeviceSlot };

  bool tries_encoding() const { return tries_delta || tries_lossless; }

  size_t offset = 0;
  size_t size = 0;  // Zero if it has no content.
  OfferTable::OfferReference offer{};
  BlockList blocks{};
  Path path = Path::kHost;
  bool tries_delta = false;
  bool tries_lossless = false;
  bool needs_digest = false;
  std::byte* slot = nullptr;  // The send slot's payload.
  // The bytes, if they are in host memory already: in the content itself, or in `slot`.
  const std::byte* bytes = nullptr;
  // If set, the link reads `bytes` from the content, within `region` unless that is null.
  bool is_zero_copy = false;
  SourceRegion* region = nullptr;
  ResponseHeader header{};
};

// Fills the send slots and headers of responses on the host path. Not thread-safe.
class ResponseEncoder {
 public:
  // `changes` may be null if no response tries a delta.
  ResponseEncoder(const SegmentList& segment_list, const BulkEndpoint& endpoint,
                  const ChangeMask* changes)
      : segment_list_(segment_list),
        send_buffer_(endpoint.get_send_buffer()),
        is_peer_mapped_(endpoint.is_peer_mapped()),
        changes_(changes) {}

  void encode_response(StagedResponse& response);

 private:
  // Returns whether it wrote an encoding of `bytes` to `output`, which the header then describes.
  bool try_encoding(StagedResponse& response, std::span<const std::byte> bytes,
                    std::byte* output) const;

  const SegmentList& segment_list_;
  const MemorySpan send_buffer_;
  const bool is_peer_mapped_;
  const ChangeMask* changes_;
  std::optional<StagingCopier> copier_;
  CrossCoreCopier slot_copier_;
  std::vector<std::byte> scratch_;
};

}  // namespace allrail::bulk
