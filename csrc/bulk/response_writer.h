#pragma once

#include "bulk/device_slots.h"
#include "bulk/request_window.h"

namespace allrail::bulk {

// Decodes, verifies and stores a reader's responses. Each batch takes `copy_from_device`, then
// `decode`, `matches` and `write` for each response, then `synchronize`. Not thread-safe.
class ResponseWriter {
 public:
  // With `is_helper`, another writer on `endpoint` must outlive this one.
  ResponseWriter(const SegmentList& target, const BulkEndpoint& endpoint, bool is_helper = false)
      : target_(target), copier_(target, endpoint.get_recv_buffer(), is_helper) {}

  // Maps the source's DeviceSlots, if both ends are on GPUs of one host that can share memory. No
  // request may be outstanding.
  void import_device_slots(BulkEndpoint& endpoint, Duration timeout);
  // Whether requests may set `accepts_device_slot`.
  bool has_device_slots() const { return source_slots_ != nullptr; }
  size_t get_batch_size() const { return copier_.get_batch_size(); }

  void copy_from_device(std::span<Response> responses);
  // Points `response.bytes` at the decoded chunk. A delta is applied to a copy of the target's
  // bytes at `offset`. Returns false if the payload is malformed.
  [[nodiscard]] bool decode(Response& response, size_t offset);
  // Whether the decoded chunk matches `published_digest` or, without one, its header.
  bool matches(const Response& response, std::optional<uint64_t> published_digest = {});
  // The write is complete only after `synchronize`.
  void write(size_t offset, const Response& response, BlockList blocks = {});
  void synchronize();

 private:
  // Holds decoded chunks until they are written.
  struct DecodeBuffer {
    DecodeBuffer(const SegmentList& target, size_t chunk_count)
        : memory{StagingCopier::allocate_staging_buffer(target, chunk_count * kChunkSize), 0,
                 chunk_count * kChunkSize},
          copier(target, memory) {}

    MemorySpan memory;
    StagingCopier copier;
    size_t next_offset = 0;
  };

  std::span<std::byte> take_decode_slot(size_t size);
  void flush_deferred_copy();

  const SegmentList& target_;
  StagingCopier copier_;
  InterleavedCopy deferred_copy_;  // The last write, which runs during the next digest.
  std::optional<DecodeBuffer> decode_buffer_;
  std::shared_ptr<std::byte> source_slots_;
  std::optional<DeviceSlots> device_slots_;
};

}  // namespace allrail::bulk
