#pragma once

#include "bulk/bulk_endpoint.h"
#include "gpu/checksum_batch.h"

namespace allrail::bulk {

// Stages a batch of a source's responses in the mesh's GpuSendBuffer, and posts them from there.
// The order of calls is `read`, `finish_reads`, `queue_message`, `post_messages`.
class GpuStager {
 public:
  GpuStager(const SegmentList& segment_list, const BulkEndpoint& endpoint, GpuSendBuffer& buffer)
      : endpoint_(endpoint),
        buffer_(buffer),
        device_(segment_list.get_device()),
        copier_(segment_list,
                {buffer.to_mapped_address(endpoint.get_send_buffer().data()),
                 endpoint.get_send_buffer().size},
                buffer.to_device_address(endpoint.get_send_buffer().data())),
        checksums_(device_) {}

  // Unless it is null, `checksum` is set by `finish_reads`.
  void read(uint64_t message_index, size_t offset, size_t size, BlockList blocks,
            uint64_t* checksum) {
    const std::byte* payload = endpoint_.get_send_payload(message_index);
    copier_.read(offset, {buffer_.to_mapped_address(payload), size}, blocks);
    if (checksum != nullptr)
      checksums_.add_range({buffer_.to_device_address(payload), size}, *checksum);
  }

  void finish_reads() {
    copier_.synchronize();
    checksums_.compute_checksums();
  }

  // `request` is the write that would send the message from the arena, where its header is.
  void queue_message(WriteRequest request, size_t payload_size) {
    Write& write = request.write;
    if (write.size != payload_size)
      device_->enqueue_copy(buffer_.to_device_address(write.source), write.source,
                            write.size - payload_size);
    buffer_.redirect_write(write);
    messages_.push(request);
  }

  void post_messages() {
    if (!messages_.empty()) device_->synchronize_stream(device_->get_internal_stream());
    for (; !messages_.empty(); messages_.pop()) endpoint_.get_channel().post(messages_.front());
  }

 private:
  const BulkEndpoint& endpoint_;
  GpuSendBuffer& buffer_;
  std::shared_ptr<gpu::Device> device_;
  StagingCopier copier_;
  gpu::ChecksumBatch checksums_;
  Queue<WriteRequest, BulkEndpoint::kSlotCount> messages_;
};

}  // namespace allrail::bulk
