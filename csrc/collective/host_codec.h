#pragma once

#include <memory>

#include "codec/codec.h"
#include "collective/step_protocol.h"

namespace allrail {

// Encodes and decodes the chunks of one collective on the CPU.
class HostCodec {
 public:
  // The buffer holds one decoded chunk for each rank, then one encoded chunk for each step of the
  // window. Pages that no call uses are never touched.
  using Buffer = std::byte[];  // NOLINT(modernize-avoid-c-arrays)
  static std::unique_ptr<Buffer> allocate_buffer(const Layout& layout) {
    return std::make_unique_for_overwrite<Buffer>(
        (static_cast<size_t>(layout.rank_count) + layout.window) * layout.max_chunk_size);
  }

  HostCodec(const Layout& layout, const StepProtocol& protocol, ProgressWaiter& waiter,
            const Header& header, std::byte* buffer)
      : layout_(layout), protocol_(protocol), waiter_(waiter), header_(header), buffer_(buffer) {}

  // Returns an empty span if `chunk` should be sent raw. The result is valid until the next call.
  std::span<std::byte> encode(std::span<const std::byte> chunk) const {
    std::byte* encoded = get_encoded_buffer(0);
    return {encoded, encode_lossless(chunk, encoded, header_.dtype.scalar)};
  }

  // Decodes the current chunk of `peer` into `destination`, or into a buffer if that is null. Fails
  // the group if the chunk is corrupt.
  std::byte* decode(int peer, std::byte* destination, size_t size) const {
    if (destination == nullptr)
      destination = buffer_ + static_cast<size_t>(peer) * layout_.max_chunk_size;
    if (!decode_lossless({protocol_.get_received_payload(peer), size}, {destination, size}))
      waiter_.fail(make_corrupt_chunk_failure(peer));
    return destination;
  }

  codec::QuantizedFormat get_format() const { return header_.get_quantized_format(); }

  // With `keep`, the result stays available from get_kept_chunk() until the step is consumed.
  std::span<std::byte> quantize(std::span<const std::byte> chunk, bool keep) const {
    std::byte* encoded = get_encoded_buffer(keep ? protocol_.get_next_step() : 0);
    quantize_chunk(get_format(), chunk, encoded);
    return {encoded, get_format().get_encoded_size(chunk.size())};
  }
  const std::byte* get_kept_chunk() const {
    return get_encoded_buffer(protocol_.get_consume_step());
  }

 private:
  std::byte* get_encoded_buffer(uint64_t step) const {
    return buffer_ + (static_cast<size_t>(layout_.rank_count) + step % layout_.window) *
                         layout_.max_chunk_size;
  }

  const Layout& layout_;
  const StepProtocol& protocol_;
  ProgressWaiter& waiter_;
  const Header& header_;
  std::byte* buffer_;
};

}  // namespace allrail
