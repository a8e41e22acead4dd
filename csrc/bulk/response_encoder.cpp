#include "bulk/response_encoder.h"

#include "bulk/lossless_chunk.h"

namespace allrail::bulk {

void ResponseEncoder::encode_response(StagedResponse& response) {
  if (response.bytes == nullptr) {
    if (!copier_) copier_.emplace(segment_list_, send_buffer_);
    copier_->read(response.offset, {response.slot, response.size}, response.blocks);
    response.bytes = response.slot;
  }
  const std::span bytes(response.bytes, response.size);
  ResponseHeader& header = response.header;
  const std::byte* payload = bytes.data();
  if (response.tries_encoding()) {
    scratch_.resize(kChunkSize + 1);
    if (try_encoding(response, bytes, scratch_.data())) {
      payload = scratch_.data();
      response.is_zero_copy = false;
    }
  }
  if (response.needs_digest) header.digest = compute_digest(bytes.data(), bytes.size());
  if (payload == response.slot || response.is_zero_copy) return;
  const size_t size = header.get_transferred_size(bytes.size());
  const auto copy = [&](CopyMode mode) { copy_bytes(response.slot, payload, size, mode); };
  is_peer_mapped_ ? slot_copier_.run_copy(size, copy) : copy(CopyMode::kPlain);
}

bool ResponseEncoder::try_encoding(StagedResponse& response, std::span<const std::byte> bytes,
                                   std::byte* output) const {
  std::optional<size_t> size;
  if (response.tries_delta)
    size = changes_->encode_delta(segment_list_, response.offset, bytes, output);
  const Encoding encoding = size ? Encoding::kDelta : Encoding::kLossless;
  if (!size && response.tries_lossless) {
    // Elements are aligned within a segment, which may follow one of any size.
    const size_t element_start =
        response.offer ? 0 : segment_list_.get_segment_start(response.offset + bytes.size() / 2);
    size = encode_chunk(bytes, element_start - response.offset, output);
  }
  if (!size) return false;
  response.header.encoding = encoding;
  response.header.encoded_size = static_cast<uint32_t>(*size);
  return true;
}

}  // namespace allrail::bulk
